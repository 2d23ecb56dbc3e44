"""Peak memory of solving and exporting a model with 3 GB of weights.

Needs 10 GB of disk. With --verify it also runs the export, which needs far more memory.
"""

import os
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from tac_opt.model import Buffer, Model, Op, Subgraph, Tensor
from tac_opt.base.isolation import run_isolated
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import write_model

LAYERS, WIDTH = 45, 4096


def _weights(layer: int, width: int) -> memoryview:
    values = np.random.default_rng(layer).random(width * width, np.float32) - np.float32(0.5)
    return memoryview(values * np.float32((12 / width) ** 0.5)).cast("B")


def layered_model(layers: int, width: int, outside: bool = True) -> Model:
    """Fully connected layers, whose weights are made only as they are written."""
    tensors, ops = [Tensor("input", "float32", (1, width))], []
    for layer in range(layers):
        data = Buffer(4 * width * width, partial(_weights, layer, width), outside)
        weights = Tensor(f"weights_{layer}", "float32", (width, width), data=data)
        tensors.append(Tensor(f"layer_{layer}", "float32", (1, width)))
        ops.append(
            Op(
                "FULLY_CONNECTED",
                (tensors[-2], weights, None),
                (tensors[-1],),
                {"keep_num_dims": False},
            )
        )
    return Model([Subgraph("main", ops, tensors[:1], tensors[-1:])])


def checksums(paths: list[Path]) -> list[int]:
    """Of each layer's weights in the files, sorted."""
    ops = (op for path in paths for _, op in read_model(path).all_ops())
    layers = (op.operands[1].data for op in ops if op.type in ("FULLY_CONNECTED", "CONV_2D"))
    return sorted(zlib.crc32(data.load()) for data in layers if data)


def _measure(*arguments: object) -> list[object]:
    """A child's peak starts from its parent's, so this process must stay small."""
    start = time.monotonic()
    command = [sys.executable, "-m", "tac_opt", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return [f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB", f"{time.monotonic() - start:.1f} s"]


def write_huge_model(path: Path) -> None:
    with path.open("wb") as file:
        write_model(layered_model(LAYERS, WIDTH), file)


def main() -> None:
    from benchmarks import huge_weights as importable  # a child cannot find `__main__`'s functions

    with tempfile.TemporaryDirectory() as folder:
        model, export = Path(folder, "huge.tflite"), Path(folder, "export")
        run_isolated(importable.write_huge_model, model)
        print(f"{model.stat().st_size:,} bytes\n")
        rows = [
            ["`solve`", *_measure("solve", model)],
            ["`solve -o`", *_measure("solve", model, "-o", export)],
        ]
        if "--verify" in sys.argv:
            flags = ("--calls", 1, "--time-limit", 600)
            rows.append(["`verify`", *_measure("verify", model, export, *flags)])
        print_table(["command", "peak RSS", "time"], rows)
        expected = checksums([model])
        for files in ([export / "model.tflite"], list(export.glob("func_*.tflite"))):
            if checksums(files) != expected:
                sys.exit(f"the weights of {files[0].name} differ")
        print(f"All {len(expected)} layers read back the same, whole and by function.")


if __name__ == "__main__":
    main()
