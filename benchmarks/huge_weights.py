"""Peak memory of solving and exporting a model with 3 GB of weights.

Needs 10 GB of disk. With --verify it also runs the export.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table
from tac_opt.base.isolation import run_isolated
from tac_opt.tflite.writer import write_model
from testkit.generated import checksums, layered_model

LAYERS, WIDTH = 45, 4096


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
