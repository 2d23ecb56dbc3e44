"""Peak memory of `tac-opt verify` on 1 GB of weights, against 2.5 times those plus 0.5 GB.

    python -m benchmarks.verify_memory [GIGABYTES [CASE...]]

The figure is the sum of the peak resident sizes of the command and its children, mapped files
included. It needs Linux, and ten times the weights on disk.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from tac_opt.model import Buffer, Model, Op, Quantization, Signature, Subgraph, Tensor
from tac_opt.tflite.writer import write_model

WIDTH = 4096
ON_THE_CPU = ["--devices", "CPU"]
ON_THE_GPU = ["--profile", "tac", "--no-rewrites", "--pin", "name:layer=GPU"]
ALTERNATING = [
    *ON_THE_GPU[:3],
    "--pin",
    "name:layer.*[02468]$=GPU",
    "--pin",
    "name:layer.*[13579]$=CPU",
]
# By name: the weights' type, the model's form, and the flags of `solve`.
CASES = {
    "one function": ("float32", "plain", ON_THE_CPU),
    "many functions": ("float32", "plain", ALTERNATING),
    "all on the GPU": ("float32", "plain", ON_THE_GPU),
    "a variable": ("float32", "stateful", ALTERNATING),
    "two signatures": ("float32", "shared", ON_THE_CPU),
    "float16": ("float16", "plain", ON_THE_CPU),
    "int8 as stored": ("int8", "plain", ON_THE_CPU),
    "int8 widened": ("int8", "plain", ON_THE_GPU),
}
SPREAD = (3 / WIDTH) ** 0.5  # of weights that keep the size of their input


def _values(layer: int, dtype: str) -> memoryview:
    values = np.random.default_rng(layer).random(WIDTH * WIDTH, np.float32) * 2 - 1
    return memoryview((values * (127 if dtype == "int8" else SPREAD)).astype(dtype)).cast("B")


def _subgraph(buffers: list[Buffer], dtype: str, stateful: bool) -> Subgraph:
    def activation(name: str) -> Tensor:
        if dtype == "int8":
            return Tensor(name, dtype, (1, WIDTH), Quantization.of(0.05))
        return Tensor(name, "float32", (1, WIDTH))

    x = first = activation("input")
    ops = []
    if stateful:
        handle, old, x = Tensor("handle", "resource", ()), activation("old"), activation("sum")
        ops.append(Op("VAR_HANDLE", (), (handle,), {"shared_name": b"last"}))
        ops.append(Op("ASSIGN_VARIABLE", (handle, first), ()))
        ops.append(Op("READ_VARIABLE", (handle,), (old,)))
        ops.append(Op("ADD", (first, old), (x,)))
    for number, data in enumerate(buffers):
        steps = Quantization.of(SPREAD / 127) if dtype == "int8" else None
        weights = Tensor(f"weights_{number}", dtype, (WIDTH, WIDTH), steps, data)
        if dtype == "float16":
            stored, weights = weights, replace(weights, dtype="float32", data=None)
            ops.append(Op("DEQUANTIZE", (stored,), (weights,), version=3))
        y = activation(f"layer_{number}")
        ops.append(Op("FULLY_CONNECTED", (x, weights, None), (y,), {"keep_num_dims": False}))
        x = y
    if stateful:
        ops.append(Op("ASSIGN_VARIABLE", (handle, x), ()))
    return Subgraph("main", ops, [first], [x])


def write_layers(path: Path, gigabytes: float, dtype: str, form: str) -> int:
    """Returns the bytes of the weights."""
    size = WIDTH * WIDTH * np.dtype(dtype).itemsize
    layers = range(max(2, round(gigabytes * 1e9 / size)))
    buffers = [Buffer(size, partial(_values, layer, dtype), outside=True) for layer in layers]
    graphs = [_subgraph(buffers, dtype, form == "stateful") for _ in range(1 + (form == "shared"))]
    signatures = [
        Signature(f"entry_{n}", n, {"x": graph.inputs[0]}, {"y": graph.outputs[0]})
        for n, graph in enumerate(graphs)
    ]
    with path.open("wb") as file:
        write_model(Model(graphs, signatures), file)
    return size * len(buffers)


def _note_peaks(process: str, peaks: dict[str, int]) -> None:
    with suppress(OSError):  # it has just ended
        for line in Path("/proc", process, "status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                peaks[process] = 1024 * int(line.split()[1])
        for children in Path("/proc", process, "task").glob("*/children"):
            for child in children.read_text().split():
                _note_peaks(child, peaks)


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def tac_opt(*arguments: object) -> tuple[int, float]:
    """Runs the command, and returns its bytes and its seconds of CPU time."""
    command, start = [sys.executable, "-m", "tac_opt", *map(str, arguments)], _cpu_seconds()
    child, peaks = subprocess.Popen(command, stdout=subprocess.DEVNULL), {}
    while child.poll() is None:
        _note_peaks(str(child.pid), peaks)
        time.sleep(0.02)
    if child.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    if arguments[0] == "verify" and len(peaks) < 2:
        sys.exit("this kernel does not list a process's children under /proc")
    return sum(peaks.values()), _cpu_seconds() - start


def main() -> None:
    gigabytes, rows, over = float(sys.argv[1]) if sys.argv[1:] else 1, [], []
    for name in sys.argv[2:] or CASES:
        dtype, form, flags = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            model, export = Path(folder, "layers.tflite"), Path(folder, "export")
            weights = write_layers(model, gigabytes, dtype, form)
            tac_opt("solve", model, *flags, "-o", export)
            files = [path.stat().st_size for path in export.glob("func_*.tflite")]
            peak, seconds = tac_opt("verify", model, export, "--time-limit", 3600)
        limit = 2.5 * weights + 0.5e9
        sizes = [f"{size / 1e9:.2f} GB" for size in (weights, sum(files), peak, limit)]
        rows.append([name, len(files), *sizes, f"{seconds:.0f} s"])
        print(*rows[-1], sep=", ", file=sys.stderr)
        over += [name] * (peak > limit)
    print_table(["Case", "Functions", "Weights", "Exported", "Peak", "Limit", "CPU time"], rows)
    if over:
        sys.exit(f"over the limit: {', '.join(over)}")


if __name__ == "__main__":
    main()
