"""How far exported plans with widened ops are from their quantized originals."""

import tempfile

import tac_opt
from benchmarks.common import print_table, real_models


def largest(checks) -> str:
    check = max(checks, key=lambda check: check.error)
    return f"{check.error:.2g} {'steps' if check.unit == 'steps' else 'of the peak'}"


def main() -> None:
    rows = []
    for model in real_models():
        stored = tac_opt.solve(model, profile="tac", rewrites=False, keep_types=True)
        with tempfile.TemporaryDirectory() as folder:
            plan = tac_opt.solve(model, profile="tac", rewrites=False, output=folder)
            pairs = zip(plan.ops, stored.ops, strict=True)
            if not (widened := sum(a.inference_type != b.inference_type for a, b in pairs)):
                continue
            try:
                result = tac_opt.verify(model, folder)
            except tac_opt.TacOptError:
                continue  # the stock interpreter cannot run the original
        assert result.ok
        rows.append([model.stem, widened, largest(result.functions), largest(result.outputs)])
    print_table(["Model", "Widened ops", "Largest error of one op", "At the outputs"], rows)


if __name__ == "__main__":
    main()
