"""Estimated latency against the error budget, for two float models on an Ethos-U55."""

import tempfile
from pathlib import Path

import numpy as np

import tac_opt
from benchmarks.common import print_table, real_models
from testkit.generated import smooth_images

MODELS = ("resnet8_f32", "mobilenet_v1_f32_metadata")
BUDGETS = (1, 0.1, 0.03, 0.01, 0)


def main() -> None:
    rows = []
    for model in (model for model in real_models() if model.stem in MODELS):
        (port,) = tac_opt.solve(model).signatures[0].inputs
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data.npz")
            np.savez(data, **{port.name: smooth_images(16, port.shape[1:], model.stem)})
            for budget in BUDGETS:
                plan = tac_opt.solve(model, profile="ethos-u55", calibration=data, max_error=budget)
                floats = sum(op.inference_type == "FLOAT" for op in plan.ops)
                error, total = plan.accuracy.measured_error, plan.cost.total / 1000
                rows.append(
                    [
                        model.stem,
                        budget,
                        f"{error:.3f}",
                        f"{floats} of {len(plan.ops)}",
                        f"{total:.1f}",
                    ]
                )
    print_table(["Model", "Budget", "Measured error", "Float ops", "Estimated ms"], rows)


if __name__ == "__main__":
    main()
