"""Whether every model that runs as it is also runs once deployed, on the CPU and on the real GPU.

python -m benchmarks.never_worse FOLDER_OR_FILE... [--no-check]

Each is deployed twice: by default, and with all that can go on the GPU. Both files are tried on the
GPU, whatever they ask for, without the verifier: a file only has to load and give its outputs.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np

import tac_opt
from tac_opt.base.isolation import run_isolated
from tac_opt.runtime.engines import GpuModel, Interpreted
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.reader import read_model

CALLS = {
    "fleet": {},
    "S25": {"profile": "galaxy-s25"},
    "GPU": {"devices": "GPU", "overrides": {"CPU.op_cost_scale": 1e6}},
}
_SECONDS = {"CPU": 20, "GPU": 240}
_LARGEST_RUN = 20_000_000  # bytes; a software GPU only compiles a larger file


def _run(path: Path, device: str) -> None:
    random, ports = np.random.default_rng(0), read_model(path).subgraphs[0].inputs
    inputs = [random_array(tensor.dtype, tensor.shape, random) for tensor in ports]
    if device == "CPU":
        Interpreted(path)(inputs)
    elif (model := GpuModel(path, cpu_threads=1)) and path.stat().st_size < _LARGEST_RUN:
        model(inputs)


def failure(path: Path, device: str) -> str | None:
    try:
        run_isolated(_run, path, device, seconds=_SECONDS[device], memory=4 << 30)
    except tac_opt.TacOptError as error:
        return str(error)
    return None


def outcomes(model: Path, file: Path, check: bool) -> Iterator[str]:
    """Also prints a line for each deploy, with its failures, repairs and what was not checked."""
    if failure(model, "CPU"):
        yield "do not run as they are"
        return
    devices = ["CPU", *["GPU"] * (failure(model, "GPU") is None)]
    for call, settings in CALLS.items():
        start = time.perf_counter()
        try:
            plan = tac_opt.solve(model, deploy=file, check=check, **settings)
        except tac_opt.TacOptError as error:
            print(model.stem, call, f"REFUSED: {error}", sep=" | ", flush=True)
            yield f"{call}: REFUSED"
            continue
        facts = [f"{time.perf_counter() - start:.1f} s", f"{plan.accelerated:.0%}"]
        for device in devices:
            cause = failure(file, device)
            facts += [f"FAILS on the {device}: {cause}"] * bool(cause)
            yield f"{call}: {'FAIL' if cause else 'run'} on the {device}"
        yield from [f"{call}: repaired"] * bool(plan.deploy.repairs)
        unchecked = (f"{c.device}: {c.detail}" for c in plan.deploy.checks if not c.passed)
        print(model.stem, call, *facts, *plan.deploy.repairs, *unchecked, sep=" | ", flush=True)


def main() -> None:
    paths = [Path(text) for text in sys.argv[1:] if text != "--no-check"]
    models = [file for path in paths for file in sorted(path.glob("*.tflite")) or [path]]
    with tempfile.TemporaryDirectory() as folder:
        file, check = Path(folder, "fast.tflite"), "--no-check" not in sys.argv
        counts = Counter(what for model in models for what in outcomes(model, file, check))
    print(*(f"{count:4} {what}" for what, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    import_module("benchmarks.never_worse").main()  # so that children can import `_run`
