"""The peak bytes of activations that plans report, against what LiteRT's planner allocates.

python -m benchmarks.arenas MODEL...
"""

import sys
import tempfile
from pathlib import Path

import tac_opt
from benchmarks.common import print_table
from testkit.arenas import planned_bytes


def ratios(model: Path, folder: Path, **overrides: int) -> list[tuple[float, float]]:
    """For each function, to the reference kernels' arena, and to the optimized kernels'."""
    overrides = {f"CPU.{key}": value for key, value in overrides.items()}
    plan = tac_opt.solve(model, output=folder, devices="CPU", overrides=overrides)
    return [
        tuple(
            own.activation_bytes / planned_bytes(folder / own.file, kind) for kind in (False, True)
        )
        for own in plan.functions
        if own.file and own.activation_bytes > 10_000
    ]


def main() -> None:
    rows = []
    for model in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            (reference, optimized), *_ = ratios(model, Path(folder, "whole"))
            blocks = [own for own, _ in ratios(model, Path(folder, "blocks"), max_partition_ops=12)]
        spread = f"{min(blocks):.2f} to {max(blocks):.2f}"
        rows.append([f"`{model.stem}`", f"{reference:.2f}", spread, f"{optimized:.2f}"])
    print_table(["Model", "Whole", "In blocks of 12 ops", "Whole, optimized kernels"], rows)


if __name__ == "__main__":
    main()
