"""Gives networks to the real GPU accelerator and Qualcomm's compiler, before and after a solve.

python -m benchmarks.whole_models FOLDER [NAME ...] prints a row for each, and then the totals.
"""

import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tac_opt
from benchmarks.common import print_table, real_models, relative_time
from tac_opt.base import TacOptError
from tac_opt.formulation.recipes import applies
from tac_opt.planner.baselines import RIGHT_RESULTS
from tac_opt.tflite.reader import read_model
from tac_opt.transforms.rewrite import rewritten
from tac_opt.transforms.rewrites.weights import WeightsToFloat
from testkit.graphs import save
from testkit.whole_networks import (
    Taken,
    cpu_outputs,
    gpu_outputs,
    gpu_takes,
    npu_takes,
    peak_error,
    sample_inputs,
)

HEADER = ["Network", "GPU ops", "NPU partitions", "GPU speed-up", "NPU speed-up"]
HEADER += ["Error on CPU", "on GPU", "CPU time, GPU's file", "NPU's file", "Solve"]


@dataclass
class Result:
    """For one device."""

    before: Taken
    after: Taken
    speedup: float  # estimated, over the best baseline
    cpu_error: float
    cpu_time: float  # over the original's
    seconds: float
    gpu_error: float | None = None


def with_float_weights(path: Path, folder: Path) -> Path:
    """Only a CPU rounds the input of an op with 8-bit weights, so this is the reference."""
    model, rewrite = read_model(path), WeightsToFloat()
    if not any(applies(rewrite, op) for _, op in model.all_ops()):
        return path
    return save(rewritten(model, lambda _, op: rewrite if applies(rewrite, op) else None), folder)


def on_device(path: Path, device: str, folder: Path) -> Result:
    start = time.perf_counter()
    tac_opt.solve(path, devices=device)
    seconds = time.perf_counter() - start
    plan = tac_opt.solve(path, devices=device, output=folder / device)
    file, inputs = folder / device / "model.tflite", sample_inputs(path)
    unrounded = cpu_outputs(with_float_weights(path, folder), inputs)
    is_unpacked = "WeightsToFloat" in plan.rewriting.ops
    expected = unrounded if is_unpacked else cpu_outputs(path, inputs)
    if device == "GPU":
        taken = gpu_takes(path), gpu_takes(file)
    else:
        taken = npu_takes(path)[0], npu_takes(file, "apply")[0]
    cpu_error = peak_error(expected, cpu_outputs(file, inputs))
    # A stock tool that may be wrong counts too, as it often is right.
    rivals = (own for own in plan.baselines.values() if set(own.violations) <= {RIGHT_RESULTS})
    speed_up = min(own.total for own in rivals) / plan.cost.total
    result = Result(*taken, speed_up, cpu_error, relative_time(path, file, inputs), seconds)
    if device == "GPU" and result.after.is_whole:
        result.gpu_error = peak_error(unrounded, gpu_outputs(file, inputs))
    return result


def row(name: str, gpu: Result, npu: Result) -> list[object]:
    def partitions(taken: Taken) -> str:
        left = taken.of - taken.ops
        return f"{taken.partitions}" + f" (+{left} ops on the CPU)" * bool(left)

    return [
        name,
        f"{gpu.before.ops} of {gpu.before.of} → {gpu.after.ops} of {gpu.after.of}",
        f"{partitions(npu.before)} → {partitions(npu.after)}",
        *(f"{own.speedup:.1f}x" for own in (gpu, npu)),
        f"{max(gpu.cpu_error, npu.cpu_error):.0e}",
        "" if gpu.gpu_error is None else f"{gpu.gpu_error:.0e}",
        *(f"{own.cpu_time - 1:+.1%}" for own in (gpu, npu)),
        f"{max(gpu.seconds, npu.seconds):.1f} s",
    ]


def main() -> None:
    results: dict[str, list[Result]] = {}
    for path in (path for path in real_models() if path.stem in (sys.argv[2:] or [path.stem])):
        try:
            with tempfile.TemporaryDirectory() as folder:
                results[path.stem] = [on_device(path, own, Path(folder)) for own in ("GPU", "NPU")]
            print(*row(path.stem, *results[path.stem]), sep=" | ", file=sys.stderr, flush=True)
        except TacOptError as error:
            print(f"{path.stem} failed: {error}", flush=True)
    print_table(HEADER, [row(name, *own) for name, own in results.items()])
    for position, device in enumerate(["GPU", "NPU"]):
        split = [own[position] for own in results.values() if not own[position].before.is_whole]
        whole = sum(own.after.is_whole for own in split)
        print(f"{device}: of {len(results)}, it splits {len(split)}, and {whole} come out whole")


if __name__ == "__main__":
    main()
