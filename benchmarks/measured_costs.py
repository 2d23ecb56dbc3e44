"""How well measured costs predict whole models on the CPU, and plans on the GPU and the CPU.

Usage: python -m benchmarks.measured_costs [FOLDER_OF_MODELS]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import tac_opt
from benchmarks.common import print_table, real_models
from tac_opt.base import TacOptError
from tac_opt.formulation.cost_file import load_costs
from tac_opt.measure.stopwatch import Stopwatch, Workload, workload_of
from tac_opt.runtime.samples import random_array
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.target import Patience, Target
from tac_opt.tflite.reader import read_model

TOLERANCE = 0.25
WHOLE_MODEL_SECONDS = 0.3
# The CPU always beats a software GPU, so pins split these models.
MIXED_PLANS = {
    "resnet8_f32": "index:0-7=GPU",
    "vww_int8": "index:0-12=GPU",
    "face_detect_short_f16": "index:0-60=GPU",
}


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "tac_opt", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise TacOptError(done.stderr.strip())
    return done.stdout


def whole_model_us(path: Path, host: Target) -> float:
    """One call of each signature, which is what a plan prices, timed as ops are."""
    model, random = read_model(path), np.random.default_rng(0)
    total = 0.0
    for index in dict.fromkeys(entry.subgraph for entry in model.entries()):
        graph = model.subgraphs[index]
        if index == 0:
            inputs = [random_array(t.dtype, t.shape, random) for t in graph.inputs]
            workload = Workload(model, inputs)
        else:  # the interpreter's bare call reaches only a file's first subgraph
            workload = workload_of(model, graph.ops, graph.outputs, {})
        total += Stopwatch(host).on_cpu([workload], WHOLE_MODEL_SECONDS)[0]
    return total


def compare_on_cpu(models: list[Path], costs: Path) -> None:
    rows: list[list[object]] = []
    errors, unrunnable = [], []
    for path in models:
        with LocalTarget(Patience(30, "it may never end")) as host:
            try:
                before = whole_model_us(path, host)
            except TacOptError:
                unrunnable.append(path.stem)
                continue
            command("measure", path, "-o", costs, "--devices", "CPU")
            real = min(before, whole_model_us(path, host))
        predicted = tac_opt.solve(path, costs=costs, devices="CPU").cost.total
        ops = load_costs(costs, path).devices["CPU"].ops
        timed = f"{sum(op.us is not None for op in ops)} of {len(ops)}"
        errors.append(predicted / real - 1)
        rows.append([path.stem, timed, f"{predicted:,.1f}", f"{real:,.1f}", f"{errors[-1]:+.0%}"])
    print_table(["Model", "Ops timed", "Predicted µs", "Real µs", "Error"], rows)
    sizes = [abs(error) for error in errors]
    print(
        f"{sum(size <= TOLERANCE for size in sizes)} of {len(sizes)} within {TOLERANCE:.0%}; "
        f"median error {median(sizes or [0]):.0%}. LiteRT cannot run: {', '.join(unrunnable)}\n",
        flush=True,
    )


def compare_mixed_plans(models: list[Path], costs: Path) -> None:
    rows: list[list[object]] = []
    for path in (path for path in models if path.stem in MIXED_PLANS):
        folder = costs.with_name(path.stem)
        command("measure", path, "-o", costs, "--devices", "CPU,GPU")
        pins = [MIXED_PLANS[path.stem]]
        tac_opt.solve(path, output=folder, costs=costs, devices="GPU,CPU", pins=pins)
        functions = json.loads(command("run", folder, "--repeat", 30, "--json", "-"))["functions"]
        parts = {f["name"]: [f] for f in functions} | {"whole plan": functions}
        for name, part in parts.items():
            predicted, real = (sum(f[key] for f in part) for key in ("predicted", "measured_us"))
            error = f"{predicted / real - 1:+.0%}"
            rows.append([path.stem, name, f"{predicted:,.0f}", f"{real:,.0f}", error])
    print_table(["Model", "Function", "Predicted µs", "`tac-opt run` µs", "Error"], rows)


def main() -> None:
    models = real_models()
    with tempfile.TemporaryDirectory() as folder:
        try:
            compare_on_cpu(models, Path(folder, "costs.json"))
            compare_mixed_plans(models, Path(folder, "costs.json"))
        except TacOptError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
