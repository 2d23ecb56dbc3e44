"""What the optimum saves over each baseline on real models, under each profile's own prices."""

from statistics import median

import tac_opt
from benchmarks.common import print_table, real_models

SETUPS = {
    "`phone`": {"profile": "phone"},
    "`coral`": {"profile": "coral"},
    "`ethos-u55`": {"profile": "ethos-u55"},
    "`tac`": {"profile": "tac"},
    "`tac --keep-types --no-rewrites`": {"profile": "tac", "keep_types": True, "rewrites": False},
}
BASELINES = ("cpu", "greedy", "tac", "delegate")


def saving(plan: tac_opt.Plan, name: str) -> float | None:
    baseline = plan.baselines[name]
    return 1 - plan.cost.total / baseline.total if baseline.feasible else None


def main() -> None:
    summary = []
    for label, settings in SETUPS.items():
        plans = [tac_opt.solve(model, **settings) for model in real_models()]
        assert all(plan.status == "optimal" for plan in plans)
        plans = [plan for plan in plans if plan.ops]
        savings = {name: [saving(plan, name) for plan in plans] for name in BASELINES}
        print(label)
        print_table(
            ["Model", "Optimal", *BASELINES],
            [
                [plan.model, f"{plan.cost.total:,.1f}"]
                + ["infeasible" if s is None else f"{s:.1%}" for s in row]
                for plan, *row in zip(plans, *savings.values(), strict=True)
            ],
        )
        for name, column in savings.items():
            known = [value for value in column if value is not None]
            spread = f"{min(known):.1%} to {max(known):.1%}"
            ties = f"{known.count(0)} of {len(known)}"
            summary.append([label, f"`{name}`", f"{median(known):.1%}", spread, ties])
    print_table(["Profile", "Baseline", "Median saving", "Range", "No gain"], summary)


if __name__ == "__main__":
    main()
