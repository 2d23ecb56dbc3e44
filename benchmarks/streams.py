"""Two one-thread CPU stages against one, and against the prediction from measured costs.

python -m benchmarks.streams MODEL...
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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


def rate_of(calls: list[Callable[[], object]], count: int) -> float:
    """Of whole models, with a thread for each."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: [call() for _ in range(count)], calls))
    return len(calls) * count / (time.perf_counter() - start)


def rates(model: Path, runner: tac_opt.Runner) -> list[tuple[float, float, float]]:
    """Inputs a second in each window: of one thread, of two stages, and of two replicas."""
    entry, count = runner.signature(), max(10, int(SECONDS * 1e6 / runner.plan.period))
    inputs = make_inputs(entry.inputs, None, np.random.default_rng(0))
    replicas = [CpuModel(model).repeater([*inputs.values()]) for _ in range(2)]
    return [
        (
            rate_of(replicas[:1], count // 2),
            time_stream(runner, inputs, entry.key, count).inputs_per_second,
            rate_of(replicas, count // 2),
        )
        for _ in range(WINDOWS)
    ]


def main() -> None:
    rows = []
    for model in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            runner = planned(model, Path(folder))
            windows, predicted = rates(model, runner), 1e6 / runner.plan.period
        for name, summary in (("best", np.max), ("median", np.median)):
            one, two, replicas = summary(windows, axis=0)
            gains = f"{two / one:.2f}×", f"{two / predicted - 1:+.0%}", f"{replicas / one:.2f}×"
            rows.append([f"`{model.stem}`", name, f"{one:.1f}", f"{two:.1f}", *gains])
    print_table(
        [
            "Network",
            "Window",
            "One stage",
            "Two",
            "Gain",
            "Against the prediction",
            "Gain of replicas",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
