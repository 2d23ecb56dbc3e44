"""The commands of the speed benchmark, here and in another checkout, taking turns.

Usage: python -m benchmarks.regression FOLDER_OF_MODELS OTHER_CHECKOUT
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import median

from benchmarks.common import ROOT, print_table, real_models
from benchmarks.speed import LAUNCH_FLAGS, SIZES, TAC_FLAGS, command, process, real_cases


def both(other: Path, model: Path, flags: list[str], repeat: int) -> tuple[float, float]:
    """The least seconds there and here. `python -m` takes the package from its own folder."""
    seconds = {other: [], ROOT: []}
    for checkout in [other, ROOT] * repeat:
        with chdir(checkout):
            seconds[checkout].append(command(model, *flags)[0])
    return min(seconds[other]), min(seconds[ROOT])


def row(label: str, there: float, here: float) -> list[object]:
    return [label, f"{there:.2f}", f"{here:.2f}", f"{here / there - 1:+.0%}"]


def main() -> None:
    other, rows = Path(sys.argv[2]).resolve(), []
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            process("-m", "testkit.generated", size, model := Path(folder, f"{size}.tflite"))
            for name, flags in (("`tac`", TAC_FLAGS), ("launches", LAUNCH_FLAGS)):
                rows.append(row(f"{size:,} ops, {name}", *both(other, model, flags, repeat=5)))
    real = {
        f"{model.stem} {' '.join(flags)}": both(other, model.resolve(), flags, repeat=2)
        for model, flags in real_cases(real_models())
    }
    rows.append(row(f"{len(real)} real commands", *map(sum, zip(*real.values(), strict=True))))
    changes = {label: here / there - 1 for label, (there, here) in real.items()}
    rows += [row(label, *real[label]) for label in sorted(real, key=changes.get)[:-13:-1]]
    print_table(["Command", "Seconds there", "Seconds here", "Change"], rows)
    print(f"The median change of a real command is {median(changes.values()):+.0%}.")


if __name__ == "__main__":
    main()
