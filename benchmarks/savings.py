"""What the optimum saves over each baseline on real models, under each profile's own prices.

Usage: python -m benchmarks.savings [FOLDER OF MODELS [PROFILE ...]]
"""

import sys
from statistics import median

import tac_opt
from benchmarks.common import print_table, real_models
from tac_opt.planner.baselines.threads import threads_of

PROFILES = ("galaxy-s25", "pixel-9", "phone", "coral", "ethos-u55", "tac")
SETUPS = {name: {"profile": name} for name in PROFILES} | {
    "tac --keep-types --no-rewrites": {"profile": "tac", "keep_types": True, "rewrites": False}
}


def savings(plan: tac_opt.Plan) -> dict[str, float | None]:
    """With one accelerator, `delegate` repeats that one's baseline. Only some models have one
    with more threads, so it has no column."""
    names = [name for name in plan.baselines if name != "delegate" or len(plan.devices) > 2]
    names = [name for name in names if not threads_of(name)]
    own = {n: plan.saving_over(n) if plan.baselines[n].feasible else None for n in names}
    return {"best": plan.gain, **own}


def main() -> None:
    summary = []
    for label in sys.argv[2:] or SETUPS:
        plans = [tac_opt.solve(model, **SETUPS[label]) for model in real_models()]
        assert all(plan.status == "optimal" for plan in plans)
        rows = [(plan, savings(plan)) for plan in plans if plan.ops]
        print(f"`{label}`")
        print_table(
            ["Model", "Optimal", "Accelerated", "Best baseline", *rows[0][1]],
            [
                [
                    plan.model,
                    f"{plan.cost.total:,.1f}",
                    f"{plan.accelerated:.1%}",
                    plan.rival,
                ]
                + ["infeasible" if saving is None else f"{saving:.1%}" for saving in own.values()]
                for plan, own in rows
            ],
        )
        for name in rows[0][1]:
            known = [own[name] for _, own in rows if own[name] is not None]
            figures = [
                f"{median(known):.1%}",
                f"{max(known):.1%}",
                f"{sum(saving <= 0 for saving in known)} of {len(known)}",
            ]
            summary.append([f"`{label}`", "**best**" if name == "best" else f"`{name}`", *figures])
    print_table(["Profile", "Baseline", "Median saving", "Largest", "No gain"], summary)


if __name__ == "__main__":
    main()
