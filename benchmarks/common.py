"""What the benchmarks share."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DETECTOR = ROOT / "examples" / "detector.tflite"
SHARED = ROOT.parent / "shared"
DEFAULT_MODELS = SHARED / "models"


def real_models() -> list[Path]:
    """The .tflite files of the folder named on the command line."""
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MODELS
    return sorted(folder.glob("*.tflite")) or sys.exit(f"no .tflite files in {folder}")


def print_table(header: list[str], rows: list[list[object]]) -> None:
    """As Markdown, ready for the manual."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()
