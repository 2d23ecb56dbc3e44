"""Times each model beside its deployed file, in turns, on this machine's GPU and CPU.

python -m benchmarks.gpu_speed FOLDER_OR_FILE... [--jobs N] [--inputs FILE.npz]

The files are the default ones, checked on this GPU. Both sides have the precision that the file
asks for. A time includes writing the inputs and reading the outputs.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import tac_opt
from benchmarks.common import print_table
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import ON_CPU, Feed, feed_of, make_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Pace, Patience
from tac_opt.tflite.reader import read_model
from testkit.whole_networks import peak_error, sample_inputs

ON_GPU, THREADS = ("GPU", "CPU"), 4
PACE = Pace(batch_seconds=0.05, rounds=9, seconds=1.5)


def deployed(folder: str, inputs: Path | None, model: Path) -> tac_opt.Plan:
    return tac_opt.solve(model, deploy=Path(folder, model.name), inputs=inputs)


def row(model: Path, plan: tac_opt.Plan, inputs: Path | None) -> list[object]:
    before, after = read_model(model), read_model(plan.deploy.file)
    feed = feed_of(before, sample_inputs(model))
    if inputs:
        feed = Feed(feed.key, {name: rows[:1] for name, rows in np.load(inputs).items()})
    job = partial(make_job, feeds=[feed], threads=THREADS)
    on_gpu = partial(job, accelerators=ON_GPU, float16=plan.deploy.gpu_precision == "float16")
    jobs = {"cpu": job(before, accelerators=ON_CPU), "stock": on_gpu(before), "file": on_gpu(after)}
    with LocalTarget(Patience(120, "")) as target:
        outputs = {}
        for name, each in jobs.items():
            with suppress(*JOB_FAILURES):
                (outputs[name],) = target.run(each)
        rounds = target.time([jobs[name] for name in outputs], PACE)
    ms = {name: median(times) / 1000 for name, times in zip(outputs, rounds, strict=True)}
    times = [f"{ms[name]:.3g}" if name in ms else "fails" for name in jobs]
    gain = min(ms["cpu"], ms.get("stock", np.inf)) / ms.get("file", np.inf)
    errors = [
        f"{peak_error(outputs['cpu'], outputs[name]):.0e}" if name in outputs else ""
        for name in ("stock", "file")
    ]
    return [model.stem, *times, f"{gain:.1f}×", *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="models to deploy at once")
    parser.add_argument("--inputs", type=Path, help="samples, which allow float16")
    asked = parser.parse_args()
    models = [file for path in asked.paths for file in sorted(path.glob("*.tflite")) or [path]]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(asked.jobs) as pool:
            plans = list(pool.map(partial(deployed, folder, asked.inputs), models))
        for model, plan in zip(models, plans, strict=True):
            rows.append(row(model, plan, asked.inputs))
            checks = [(check.device, check.passed, check.precision) for check in plan.deploy.checks]
            print(*rows[-1], checks, *plan.deploy.repairs, sep=" | ", flush=True)
    times = [f"Input, {THREADS} threads, ms", "Input on the GPU", "File on the GPU"]
    print_table(["Network", *times, "Over the faster", "Input's error", "File's"], rows)


if __name__ == "__main__":
    main()
