"""What `tac-opt tune` finds: on a simulated device, with a wrong profile, and in failing networks.

Usage: python -m benchmarks.tuning simulated FILE.tflite ...
       python -m benchmarks.tuning wrong-profile FILE.tflite ...
       python -m benchmarks.tuning failing FILE.tflite ...
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tac_opt
from benchmarks.common import print_table
from tac_opt.base.text import percent
from tac_opt.checking.feeds import draw_feeds
from tac_opt.report.tuning import tuning_view
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import make_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Pace, Patience
from tac_opt.tflite.reader import read_model
from testkit.simulated_device import simulate

PROFILES = {"galaxy-s25": 5000, "pixel-9": 6000}  # with their first seeds
NEAR = 1.03


def simulated(models: list[Path], _: Path) -> None:
    rows: list[list[object]] = []
    for profile, first in PROFILES.items():
        results = []
        for seed, model in enumerate(models, first):
            try:
                results.append(own := simulate(model, profile, seed))
                print(profile, model.stem, own, file=sys.stderr, flush=True)
            except tac_opt.TacOptError as error:
                print(profile, model.stem, error, file=sys.stderr, flush=True)
        trials, row = [own.trials for own in results], [profile, len(results)]
        for ratios in ([own.untuned for own in results], [own.tuned for own in results]):
            row.append(f"{sum(ratio <= NEAR for ratio in ratios)} ({max(ratios) - 1:+.1%})")
        rows.append([*row, f"{median(trials):g} ({max(trials)})"])
    near = [f"{command} within 3% (worst)" for command in ("`solve`", "`tune`")]
    print_table(["Profile", "Models", *near, "Trials (most)"], rows)


def wrong_profile(models: list[Path], file: Path) -> None:
    """The result is timed again, in a new process, against the input as stock runtimes run it."""
    rows: list[list[object]] = []
    for model in models:
        solved = tac_opt.solve(model, devices="GPU", deploy=file.with_name("solved.tflite"))
        start = time.monotonic()
        plan = tac_opt.tune(model, deploy=file)
        seconds = time.monotonic() - start
        entrants = [(file, plan.deploy.accelerators), (model, ["CPU"]), (model, ["GPU", "CPU"])]
        entrants.append((solved.deploy.file, solved.deploy.accelerators))
        tuned, *baselines, untuned = _timed(model, entrants)
        best = min(baselines)
        row = [model.stem, len(plan.tuning.trials), f"{seconds:.0f} s", plan.tuning.winner]
        rows.append([*row, f"{best:,.0f}", f"{untuned / best:.2f}", f"{tuned / best:.2f}"])
        print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Model", "Trials", "Took", "Winner", "Fastest baseline, µs", "`solve`", "`tune`"]
    print_table(header, rows)


def _timed(model: Path, entrants: list[tuple[Path, list[str]]]) -> list[float]:
    feeds = draw_feeds(model, model.name, None, None, 0, 1)
    jobs = [make_job(read_model(path), feeds, asked, float16=True) for path, asked in entrants]
    times = {}
    with LocalTarget(Patience(600, "")) as target:
        # The CPU's files take turns apart from the GPU's, which leave every cache cold.
        groups = [[job for job in jobs if len(job.accelerators) == 1]]
        for group in groups + [[job] for job in jobs if job not in groups[0]]:
            try:
                batches = target.time(group, Pace(0.02, rounds=5, seconds=4))
                times |= zip(group, map(median, batches), strict=True)
            except JOB_FAILURES:
                times |= dict.fromkeys(group, float("inf"))
    return [times[job] for job in jobs]


def failing(models: list[Path], file: Path) -> None:
    rows: list[list[object]] = []
    for model in models:
        start = time.monotonic()
        plan = tac_opt.tune(model, deploy=file, devices="GPU", timing=False)
        seconds = time.monotonic() - start
        checked = tac_opt.verify(model, file, on_devices=True, seed=1, calls=1, time_limit=600)
        error = max(check.error for check in checked.on_devices.outputs)
        verdict = f"{'right' if checked.ok else 'WRONG'}, {error:.1g}"
        rows.append([model.stem, percent(plan.accelerated), verdict, f"{seconds:.0f} s"])
        print(model.stem, *(text for text, _ in tuning_view(plan.tuning).faults), sep="\n  ")
    print_table(["Network", "On the GPU", "On other inputs", "Took"], rows)


if __name__ == "__main__":
    parts = {"simulated": simulated, "wrong-profile": wrong_profile, "failing": failing}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        parts[sys.argv[1]](list(map(Path, sys.argv[2:])), Path(folder, "tuned.tflite"))
