"""Two one-thread CPU stages against one, and against the prediction from measured costs.

python -m benchmarks.streams MODEL...
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tac_opt
from benchmarks.common import print_table
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import make_inputs
from tac_opt.runtime.timing import time_stream

# A shared host slows each core now and then, so all is timed repeatedly, in short windows.
MEASUREMENTS, WINDOWS, SECONDS = 3, 25, 0.3
TWO_CPUS = {"devices": "CPU", "overrides": {"CPU.count": 2}, "objective": "throughput"}


def planned(model: Path, folder: Path) -> tac_opt.Runner:
    """From the measurement that was least disturbed."""
    totals = {}
    for costs in (folder / f"{number}.json" for number in range(MEASUREMENTS)):
        command = [sys.executable, "-m", "tac_opt", "measure", model, "--devices", "CPU"]
        subprocess.run([*command, "-o", costs], check=True, capture_output=True)
        totals[costs] = tac_opt.solve(model, costs=costs, devices="CPU").cost.total
    least = min(totals, key=totals.get)
    tac_opt.solve(model, output=folder / "plan", costs=least, time_limit=10, **TWO_CPUS)
    return tac_opt.Runner(folder / "plan")


def rates(model: Path, runner: tac_opt.Runner) -> tuple[list[float], list[float]]:
    """Inputs a second in each window: of the whole model on one thread, and of two stages."""
    entry, count = runner.signature(), max(10, int(SECONDS * 1e6 / runner.plan.period))
    inputs = make_inputs(entry.inputs, None, np.random.default_rng(0))
    alone, one, two = CpuModel(model).repeater([*inputs.values()]), [], []
    for _ in range(WINDOWS):
        two.append(time_stream(runner, inputs, entry.key, count).inputs_per_second)
        start = time.perf_counter()
        for _ in range(count // 2):
            alone()
        one.append(count // 2 / (time.perf_counter() - start))
    return one, two


def main() -> None:
    rows = []
    for model in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            runner = planned(model, Path(folder))
            windows, predicted = rates(model, runner), 1e6 / runner.plan.period
        row = [f"`{model.stem}`", f"{predicted:.1f}"]
        for summary in (max, np.median):
            one, two = map(summary, windows)
            row += [f"{one:.1f} → {two:.1f}", f"{two / one:.2f}×", f"{two / predicted - 1:+.0%}"]
        rows.append(row)
    columns = [own for kind in ("Best", "Median") for own in (f"{kind} window", "Gain", "Error")]
    print_table(["Network", "Predicted", *columns], rows)


if __name__ == "__main__":
    main()
