"""Estimated latency against the error budget, for two float models on an Ethos-U55."""

import tempfile
from pathlib import Path

import numpy as np

import tac_opt
from benchmarks.common import print_table, real_models

MODELS = ("resnet8_f32", "mobilenet_v1_f32_metadata")
BUDGETS = (1, 0.1, 0.03, 0.01, 0)


def smooth_images(count: int, shape: tuple[int, ...], model: str) -> np.ndarray:
    """Sums of a few slow waves, in the range that the model was trained on."""
    random = np.random.default_rng(0)
    y, x = np.meshgrid(*(np.linspace(0, 1, size) for size in shape[:2]), indexing="ij")
    rates = random.normal(0, 7, (2, 6, count, 1, 1, shape[2]))
    phases = random.uniform(0, 2 * np.pi, rates.shape[1:])
    images = np.tanh(np.sin(rates[0] * y[..., None] + rates[1] * x[..., None] + phases).sum(0) / 3)
    return (127.5 * (images + 1) if model == "resnet8_f32" else images).astype(np.float32)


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
