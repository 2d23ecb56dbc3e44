"""Two one-thread CPU stages against one, and against the prediction from measured costs.

python -m benchmarks.streams MODEL...
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import tac_opt
from benchmarks.common import print_table
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import make_inputs
from tac_opt.runtime.timing import time_stream

ROUNDS = 5  # a shared machine's speed drifts, so each round measures, plans and runs anew
SECONDS = 2


def one_round(model: Path, folder: Path) -> tuple[float, float, float]:
    """Inputs a second: of the whole model on one thread, of two stages, and predicted for those."""
    costs, export = folder / "costs.json", folder / "export"
    command = [sys.executable, "-m", "tac_opt", "measure", model, "--devices", "CPU", "-o", costs]
    subprocess.run(command, check=True, capture_output=True)
    settings = {"devices": "CPU", "overrides": {"CPU.count": 2}, "objective": "throughput"}
    plan = tac_opt.solve(model, output=export, costs=costs, time_limit=10, **settings)
    runner, count = tac_opt.Runner(export), max(10, int(SECONDS * 1e6 / plan.period))
    entry = runner.signature()
    inputs = make_inputs(entry.inputs, None, np.random.default_rng(0))
    alone = CpuModel(model).repeater([*inputs.values()])
    two = time_stream(runner, inputs, entry.key, count)
    start = time.perf_counter()
    for _ in range(count // 2):
        alone()
    one = count // 2 / (time.perf_counter() - start)
    return one, two.inputs_per_second, two.predicted_inputs_per_second


def main() -> None:
    rows = []
    for model in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            one, two, predicted = np.transpose(
                [one_round(model, Path(folder)) for _ in range(ROUNDS)]
            )
        gains, errors = two / one, two / predicted - 1
        gain = f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
        error = f"{median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})"
        rows.append([f"`{model.stem}`", f"{median(one):.1f}", f"{median(two):.1f}", gain, error])
    print_table(
        ["Network", "One stage, inputs/s", "Two", "Times as many", "Against the prediction"], rows
    )


if __name__ == "__main__":
    main()
