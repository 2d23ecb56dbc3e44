"""What the benchmarks share."""

import sys
import time
from pathlib import Path
from statistics import median

from tac_opt.base import Array
from tac_opt.runtime.litert import CpuModel

ROOT = Path(__file__).resolve().parents[1]
DETECTOR = ROOT / "examples" / "detector.tflite"
SHARED = ROOT.parent / "shared"
DEFAULT_MODELS = SHARED / "models"
TIMING_SECONDS = 4
LEAST_ROUNDS = 7


def real_models() -> list[Path]:
    """The .tflite files of the folder named on the command line."""
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MODELS
    return sorted(folder.glob("*.tflite")) or sys.exit(f"no .tflite files in {folder}")


def print_table(header: list[str], rows: list[list[object]]) -> None:
    """As Markdown, ready for the manual."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def relative_time(original: Path, export: Path, inputs: list[Array]) -> float:
    """The median over pairs of calls on one thread, so that drifting load cancels."""
    calls = [CpuModel(path).repeater(inputs) for path in (original, export)]
    ratios, end = [], time.perf_counter() + TIMING_SECONDS
    while len(ratios) < LEAST_ROUNDS or time.perf_counter() < end:
        times = []
        for call in calls:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        ratios.append(times[1] / times[0])
    return median(ratios)
