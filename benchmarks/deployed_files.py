"""Whether the real tools follow deployed files, and what marks cost on the CPU.

python -m benchmarks.deployed_files random | gpu FOLDER... | npu FOLDER... | both FOLDER...
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.common import print_table, relative_time
from tac_opt import TacOptError, verify
from tac_opt.backends.gpu.choosing import choose_marks
from tac_opt.base import Array
from tac_opt.base.isolation import run_isolated
from tac_opt.export.folder import export
from tac_opt.export.whole import whole_model
from tac_opt.planner.pipeline import Outcome
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.deployed_files import (
    FREE_GPU,
    FREE_NPU,
    deploy_with_random_pins,
    loads,
    on_real_gpu,
    planned_on_gpu,
    random_trial,
    run_export,
    run_with_gpu,
    runs_only,
    scattered_pins,
)
from testkit.epochs import fewest_fences, random_epoch_graph
from testkit.whole_networks import cpu_outputs, peak_error

RANDOM_GRAPHS = 200
DRAWS = {"no pins": None, "scattered": scattered_pins, "runs": runs_only}
MODES = {"gpu": ["GPU"], "npu": ["NPU"], "both": ["NPU", "GPU"]}
NEVER_ENDS = {"nested_while"}  # on most inputs


def marks_of(outcome: Outcome) -> str:
    counts = Counter(mark.kind for mark in outcome.plan.deploy.marks)
    return ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"


def inputs_for(path: Path) -> list[Array]:
    random, inputs = np.random.default_rng(0), read_model(path).subgraphs[0].inputs
    return [random_array(tensor.dtype, tensor.shape, random) for tensor in inputs]


def fences_against_enumeration() -> None:
    """On graphs that three fences or fewer can steer. These seeds did not inform the code."""
    tally: Counter[str] = Counter()
    for random in map(Random, range(10_000, 11_000)):
        graph = random_epoch_graph(random, random.randint(4, 10))
        if least := fewest_fences(graph, 3):
            cost = choose_marks(graph, 1, set()).cost
            tally["a version" if cost.versions else f"{cost.marks - least} more fences"] += 1
    print(f"against the fewest fences: {dict(tally)}", flush=True)


def random_graphs(folder: Path) -> None:
    trials, seed = [], 0
    while len(trials) < RANDOM_GRAPHS:
        trials += filter(None, [random_trial(seed, folder)])
        seed += 1
    plans = [trial.outcome.plan for trial in trials]
    kinds = Counter(k for p in plans for k in {mark.kind for mark in p.deploy.marks} or {"none"})
    planned = sum(op.device == "GPU" for plan in plans for op in plan.ops)
    print(f"{sum(t.is_exact for t in trials)} of {len(trials)} exact, from {seed} seeds")
    print(f"largest error {max(t.error for t in trials):.0e}; plans by kind of mark: {dict(kinds)}")
    print(f"{sum(t.traced for t in trials)} of {planned} planned ops traced by their rounding")
    print(f"{sum(plan.status == 'optimal' for plan in plans)} proved optimal")


def on_the_gpu(path: Path, file: Path, outcome: Outcome) -> list[object]:
    """A GPU runs 8-bit ops in float, so outputs that differ are held to those of separate files."""
    followed = yes_if(on_real_gpu(file, None)[:2] == planned_on_gpu(outcome))
    if path.stem in NEVER_ENDS:
        return [followed]
    inputs = inputs_for(file)
    try:
        outputs = run_isolated(run_with_gpu, file, inputs, seconds=900)
    except TacOptError:
        return [followed, "did not run"]
    errors = [peak_error(cpu_outputs(path, inputs), outputs)]
    if errors[0] > 1e-4:
        errors.append(peak_error(as_separate_files(outcome, file, inputs), outputs))
    return [followed, *(f"{error:.0e}" for error in errors)]


def as_separate_files(outcome: Outcome, file: Path, inputs: list[Array]) -> list[Array]:
    model = read_model(file)
    graph, entry = model.subgraphs[0], model.entries()[0]
    export(outcome, folder := file.with_name("separate"), [])
    named = {name: inputs[graph.inputs.index(tensor)] for name, tensor in entry.inputs.items()}
    chained = run_isolated(run_export, folder, named, seconds=900)
    by_tensor = dict(zip(entry.outputs.values(), chained, strict=True))
    return [by_tensor[tensor] for tensor in graph.outputs]


def yes_if(holds: object) -> str:
    return "yes" if holds else "NO"


def on_the_cpu(path: Path, file: Path, outcome: Outcome) -> list[object]:
    unmarked = file.with_name("unmarked.tflite")
    unmarked.write_bytes(model_bytes(whole_model(outcome)))
    size = unmarked.stat().st_size
    growth = f"{file.stat().st_size / size - 1:+.1%} of {size / 1000:.0f} kB"
    if path.stem in NEVER_ENDS:
        return ["", "", growth]
    time = (
        f"{relative_time(unmarked, file, inputs_for(file)) - 1:+.1%}"
        if outcome.plan.deploy.marks
        else ""
    )
    return [yes_if(verify(path, file, calls=1, time_limit=600).ok), time, growth]


def row(path: Path, draw: str, devices: list[str], folder: Path) -> list[object] | None:
    """None if the plan uses no accelerator."""
    # With free launches, small models use the accelerators too.
    file, overrides = folder / "deployed.tflite", (FREE_GPU | FREE_NPU if DRAWS[draw] else {})

    def deployed(**settings: object) -> Outcome:
        way = (Random(f"{path.stem} {draw}"), path, file, devices, DRAWS[draw])
        return deploy_with_random_pins(*way, overrides=overrides, **settings)

    outcome = deployed()
    plan = outcome.plan
    if plan.deploy.accelerators == ["CPU"]:
        return None
    cells = [path.stem, draw, plan.status, dict(plan.partitions), marks_of(outcome)]
    try:
        cells += on_the_cpu(path, file, outcome)
    except TacOptError as error:
        cells += [str(error)[:80], "", ""]
    try:
        if "NPU" not in plan.deploy.accelerators:
            return [*cells, *on_the_gpu(path, file, outcome)]
        return [*cells, yes_if(deployed(compile=True).plan.deploy.compilation)]
    except TacOptError as error:
        return [*cells, f"NO: {str(error)[:200]}"]


def main() -> None:
    mode, *places = sys.argv[1:]
    paths = [p for own in map(Path, places) for p in sorted(own.glob("*.tflite")) or [own]]
    with tempfile.TemporaryDirectory() as folder:
        if mode == "random":
            fences_against_enumeration()
            return random_graphs(Path(folder))
        header = ["Model", "Pins", "Status", "Partitions", "Marks", "Verified", "CPU time", "Size"]
        print_table([*header, "Followed", "GPU against the original", "against separate files"], [])
        for path in filter(loads, paths) if mode == "gpu" else paths:
            for draw in DRAWS:
                if cells := row(path, draw, MODES[mode], Path(folder)):
                    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return None


if __name__ == "__main__":
    main()
