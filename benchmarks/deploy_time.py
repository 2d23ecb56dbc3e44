"""What the default check adds to a deploy, and what awkward inputs take. For Linux.

python -m benchmarks.deploy_time NETWORKS CASES
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import print_table
from tac_opt.base.processes import resident_bytes

_REPEATS = 3
NO_GPU = {"VK_ICD_FILENAMES": "none"}


def _family(pid: int) -> list[int]:
    try:
        lists = [task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return []
    return [pid, *(own for child in " ".join(lists).split() for own in _family(int(child)))]


def _run(arguments: list[object], environment: dict[str, str]) -> tuple[float, int, int]:
    """Its seconds, the peak bytes of all its processes together, and its lines of progress."""
    command, peak = [sys.executable, "-m", "tac_opt", "solve", *map(str, arguments)], 0
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=log
        )
        while child.poll() is None:
            peak = max(peak, sum(map(resident_bytes, _family(child.pid))))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        log.seek(0)
        lines = [line for line in log if not line.startswith("warning")]
    assert child.returncode == 0, lines
    return seconds, peak, len(lines)


def main() -> None:
    networks, cases = map(Path, sys.argv[1:3])
    swin, skips, rows = networks / "swin_tiny.tflite", cases / "skips_3000.tflite", []
    with tempfile.TemporaryDirectory() as folder:
        deploy, gpu = (
            ["--profile", "galaxy-s25", "--deploy", Path(folder, "fast.tflite")],
            ["--devices", "GPU"],
        )
        calls = [
            (swin, [*deploy, "--no-check"], NO_GPU),
            (swin, deploy, NO_GPU),
            (swin, [*gpu, *deploy, "--no-check"], NO_GPU),
            (swin, [*gpu, *deploy], NO_GPU),
            (swin, [*gpu, *deploy], {}),
            (skips, [], {}),
            (skips, deploy, {}),
            *((cases / f"bomb_{kind}.tflite", deploy, {}) for kind in ("fill", "slow")),
        ]
        for model, flags, environment in calls:
            seconds, peaks, lines = zip(
                *(_run([model, *flags], environment) for _ in range(_REPEATS)), strict=True
            )
            shown = " ".join(flag for flag in flags if isinstance(flag, str))
            machine = "No GPU" if environment else "With its GPU"
            figures = f"{median(seconds):.1f} s", f"{max(peaks) / 1e9:.2f} GB", max(lines)
            rows.append([f"`{model.stem}`", shown and f"`{shown}`", machine, *figures])
    print_table(["Model", "Flags", "Machine", "Time", "Memory", "Lines of progress"], rows)


if __name__ == "__main__":
    main()
