"""Trained models in integers, by tac-opt and by ai-edge-quantizer, judged on unseen samples.

python -m benchmarks.trained_integers FOLDER [PYTHON]

`benchmarks/convert_trained.py` fills the folder. PYTHON is one that has ai-edge-quantizer.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tac_opt
from benchmarks.common import ROOT, print_table
from tac_opt.graph.entry_points import signature_ports
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.execution import real_values
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import load_arrays, unstacked
from tac_opt.tflite.reader import read_model

FLAGS = {
    "resnet18": ["", "--io-type int8", "--max-error 0.01"],
    "dinov2_small": ["", "--max-error 0.1"],
}
# With the most samples to judge on, since its int16 layers take over a second for each.
RECIPES = {"static_wi8_ai8": None, "static_wi8_ai16": 100}
HEADER = (
    "Model,Made by,int8 / int16,Samples,Top-1,Least cosine,Worst error,Estimated µs,Wall s,CPU s"
)


def outputs(file: Path, data: Path, count: int | None) -> Iterator[np.ndarray]:
    model, running = read_model(file), CpuModel(file)
    (entry,), (ports,) = model.entries(), signature_ports(model)
    ((name, tensor),) = entry.outputs.items()
    for sample in unstacked(load_arrays(data), ports.inputs, str(data))[:count]:
        yield real_values(tensor, running.call(entry, sample)[name])


def judged(expected: list[np.ndarray], file: Path, data: Path, count: int | None) -> list[object]:
    tally = AgreementTally()
    for wanted, got in zip(expected[:count], outputs(file, data, count), strict=True):
        tally.add(wanted, got)
    found = tally.result
    return [len(expected[:count]), f"{found.top1:.1%}", f"{found.cosine:.4f}", f"{found.error:.3f}"]


def timed(*command: object) -> list[str]:
    """Its wall and CPU seconds."""
    start, before = time.perf_counter(), os.times()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return [f"{time.perf_counter() - start:.0f}", f"{cpu:.0f}"]


def rows_of(model: Path, python: str | None, folder: Path) -> Iterator[list[object]]:
    seen, unseen = (model.with_suffix(f".{part}.npz") for part in ("seen", "unseen"))
    file, saved = folder / "made.tflite", folder / "plan.json"
    expected = list(outputs(model, unseen, None))
    yield ["float", *[""] * 5, f"{tac_opt.solve(model).cost.total:,.0f}", "", ""]
    for flags in FLAGS[model.stem]:
        asked = ("--calibration", seen, *flags.split(), "--deploy", file, "--json", saved)
        seconds = timed(sys.executable, "-m", "tac_opt", "solve", model, *asked)
        plan = tac_opt.Plan.load(saved)
        shares = "{int8:.0%} / {int16:.0%}".format(**plan.accuracy.arithmetic)
        figures = [*judged(expected, file, unseen, None), f"{plan.cost.total:,.0f}", *seconds]
        yield [f"tac-opt {flags}".strip(), shares, *figures]
    for name, count in RECIPES.items() if python else ():
        seconds = timed(python, ROOT / "benchmarks/quantize_static.py", model, seen, name, file)
        total = tac_opt.solve(file).cost.total
        yield [name, "", *judged(expected, file, unseen, count), f"{total:,.0f}", *seconds]


def main() -> None:
    models, python = Path(sys.argv[1]), next(iter(sys.argv[2:]), None)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in FLAGS:
            for row in rows_of(models / f"{name}.tflite", python, Path(folder)):
                rows.append([name, *row])
                print(*rows[-1], sep=", ", file=sys.stderr)
    print_table(HEADER.split(","), rows)


if __name__ == "__main__":
    main()
