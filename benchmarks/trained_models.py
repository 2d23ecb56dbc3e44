"""Deploys trained models, and judges them on real inputs that the tool did not see.

python -m benchmarks.trained_models FOLDER gpu|npu|time [NAME ...], on the files of convert_trained.
`gpu` needs a Vulkan driver with float16, and `npu` Qualcomm's toolchain.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tac_opt
from benchmarks.common import print_table
from tac_opt.float16.repair import REPAIRS
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.engines import GpuModel
from tac_opt.runtime.litert import CpuModel

UNSEEN, IN_FLOAT32, ON_NPU = 32, 3, 4  # samples


def unseen(model, count):
    with np.load(model.with_suffix(".unseen.npz")) as arrays:
        return {name: arrays[name][:count] for name in sorted(arrays)}


def compared(model, run, count):
    """The tool's own figures, and the error of the worst sample against that sample's own size."""
    tally = AgreementTally()
    reference, columns, errors = CpuModel(model, 2), unseen(model, count).values(), []
    for inputs in ([column[n : n + 1] for column in columns] for n in range(count)):
        expected = reference(inputs)[0].astype(float)
        tally.add(expected, actual := run(inputs)[0])
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return tally.result, float(np.max(errors))


def percent(share):
    return f"{100 * share:.2g}%" if share < 1 else "over 100%"


def deploy(model, file, device, is_sampled, **settings):
    inputs = model.with_suffix(".seen.npz") if is_sampled else None
    return tac_opt.solve(model, devices=device, deploy=file, inputs=inputs, check=False, **settings)


def on_gpu(model, file):
    def measured(plan):
        float16 = plan.deploy.gpu_precision == "float16"
        # Without the CPU among its accelerators, a file loads only if the GPU takes it whole.
        gpu = GpuModel(file, cpu_threads=int(plan.accelerated < 1), float16=float16)
        return plan.deploy.gpu_precision, *compared(model, gpu, UNSEEN if float16 else IN_FLOAT32)

    blind = deploy(model, file, "GPU", is_sampled=False)
    asked, _, blind_error = measured(blind)
    plan = deploy(model, file, "GPU", is_sampled=True)
    precision, agreement, error = measured(plan)
    done = [name for name in plan.rewriting.ops if name in REPAIRS]
    stored = plan.float16.as_stored
    return [
        percent(stored.error) if stored else "",
        ", ".join(done) or "none",
        precision + f", {plan.accelerated:.0%} on the GPU" * (plan.accelerated < 1),
        percent(error) + f" ({percent(agreement.error)})" * (agreement.error < 0.8 * error),
        f"{plan.cost.total / blind.float16.total_in_float16 - 1:+.1%}",
        f"{compared(model, CpuModel(file, 2), IN_FLOAT32)[1]:.1g}",
        f"{asked}, {blind_error:.1g}",
    ]


def on_npu(model, file):
    np.savez(inputs := file.with_suffix(".npz"), **unseen(model, ON_NPU))
    row = []
    for is_sampled in (True, False):
        plan = deploy(model, file, "NPU", is_sampled)
        result = tac_opt.verify(model, file, inputs=inputs, on_devices=True, time_limit=900)
        error = max(check.agreement.error for check in result.on_devices.outputs)
        row.append(f"{percent(error)}, {plan.accelerated:.0%} there")
    return row


def seconds(model, file):
    row = []
    for is_sampled in (False, True):
        start = time.perf_counter()
        deploy(model, file, "GPU", is_sampled)
        row.append(time.perf_counter() - start)
    return [f"{model.stat().st_size / 1e6:.0f}", f"{row[0]:.1f}", f"{row[1] - row[0]:.1f}"]


TABLES = {
    "gpu": (
        on_gpu,
        ["Input, emulated", "Repair", "Asks for", "Worst", "Estimate", "On the CPU", "No samples"],
    ),
    "npu": (on_npu, ["With samples", "Without"]),
    "time": (seconds, ["MB", "Deploy, s", "Samples add, s"]),
}


def main() -> None:
    folder, table, *names = sys.argv[1:]
    (measure, header), rows = TABLES[table], []
    models = [Path(folder, f"{name}.tflite") for name in names] or Path(folder).glob("*.tflite")
    with tempfile.TemporaryDirectory() as scratch:
        for model in models:
            rows.append([f"`{model.stem}`", *measure(model, Path(scratch, "fast.tflite"))])
            print(rows[-1], file=sys.stderr)
    print_table(["Model", *header], rows)


if __name__ == "__main__":
    main()
