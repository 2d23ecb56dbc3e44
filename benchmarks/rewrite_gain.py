"""What rewrites add to the optimum on real models."""

import tac_opt
from benchmarks.common import print_table, real_models


def main() -> None:
    rows = []
    for profile in ("galaxy-s25", "tac"):
        gains = {}
        for model in real_models():
            without, best = (
                tac_opt.solve(model, profile=profile, rewrites=r) for r in (False, True)
            )
            assert best.cost.total <= without.cost.total
            if best.cost.total < without.cost.total:
                gains[model.stem] = 1 - best.cost.total / without.cost.total
        largest = sorted(gains, key=gains.get, reverse=True)[:4]
        best_cases = ", ".join(f"{name} {gains[name]:.1%}" for name in largest)
        rows.append([f"`{profile}`", f"{len(gains)} of {len(real_models())}", best_cases])
    print_table(["Profile", "Models that gain", "Largest gains"], rows)


if __name__ == "__main__":
    main()
