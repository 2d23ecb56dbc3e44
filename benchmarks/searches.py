"""What CP-SAT and the beam search are each worth, on easy and on hard cases.

python -m benchmarks.searches [MODELS [CHECKOUT]], where the default search of another checkout is
one more column. Each column has a process, and they take turns.
"""

import gc
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import tac_opt
from benchmarks.common import ROOT, print_table, real_models
from benchmarks.limits import cases

SECONDS = 10
WEIGHTS, CAPPED = "Weights", "Weights, 3 partitions"
PHONE, TPUS = "Galaxy S25 stream", "Four Edge TPUs"
# A case is easy if CP-SAT proves it within 0.1 of its deterministic seconds.
GROUPS = {
    "Easy, weights": {
        WEIGHTS: "dtln_while face_detect_short_f16 mobilenet_v2_uint8 selfie_segmentation",
        CAPPED: "dtln_while mobilenet_v2_uint8 person_detect_int8 ssd_mobilenet_v1_uint8",
    },
    "Easy, streams": {
        PHONE: "conformer deeplabv3_f32 dtln_while face_detect_short_f16 selfie_segmentation",
        TPUS: "mobilenet_v2_uint8",
    },
    "Hard, weights": {
        WEIGHTS: "conformer deeplabv3_f32 face_detect_sparse movenet_int8",
        CAPPED: "deeplabv3_f32 selfie_segmentation",
    },
    "Hard, streams": {
        PHONE: "face_mesh_attention mobilenet_v2_uint8 movenet_int8 ssd_mobilenet_v1_uint8",
        TPUS: "movenet_int8",
    },
}


def serve(search: str) -> None:
    """Solves the case on each line of its input. Loading the solvers is not timed."""
    gc.set_threshold(2_000_000)  # as the command does
    for solver in ("auto", "cp-sat"):
        tac_opt.solve(ROOT / "examples" / "detector.tflite", objective="throughput", solver=solver)
    if search == "beam":
        from testkit.problems import leave_out_cp_sat

        leave_out_cp_sat()
    for model, settings in map(json.loads, sys.stdin):
        solver = "cp-sat" if search == "cp-sat" else "auto"
        start, cpu_start = time.perf_counter(), time.process_time()
        plan = tac_opt.solve(model, time_limit=SECONDS, solver=solver, **settings)
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
        optimum = [plan.period, plan.cost.total] if plan.status == "optimal" else None
        print(json.dumps([optimum, *seconds]), flush=True)


def start(search: str, checkout: Path) -> subprocess.Popen:
    command = [sys.executable, __file__, "--serve", search]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)


def compare(workers: dict[str, subprocess.Popen], model: Path, case: str) -> list[list]:
    """By column: the optimum if it was proved, the seconds, and those of the CPU."""
    results = []
    for worker in workers.values():
        print(json.dumps([str(model), cases(model)[case]]), file=worker.stdin, flush=True)
        results.append(json.loads(worker.stdout.readline()))
    optima = [optimum for optimum, _, _ in results if optimum]
    assert all(optimum == optima[0] for optimum in optima), (model, case, optima)
    print(f"{model.stem}, {case}:", *(summary([each]) for each in results), file=sys.stderr)
    return results


def summary(results: list[list]) -> str:
    optima, seconds, cpu_seconds = zip(*results, strict=True)
    proved = sum(optimum is not None for optimum in optima)
    return f"{sum(seconds):.1f} s, CPU {sum(cpu_seconds):.1f} s ({proved})"


def main() -> None:
    models = {model.stem: model for model in real_models()}
    columns = {"CP-SAT alone": "cp-sat", "Beam search alone": "beam", "Default": "default"}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(start(how, ROOT)) for name, how in columns.items()}
        for checkout in sys.argv[2:]:
            workers[checkout] = stack.enter_context(start("default", Path(checkout).resolve()))
        rows = []
        for group, by_case in GROUPS.items():
            chosen = [(name, case) for case, names in by_case.items() for name in names.split()]
            results = [compare(workers, models[name], case) for name, case in chosen]
            rows.append([group, len(chosen), *map(summary, zip(*results, strict=True))])
    print_table(["Kind", "Cases", *workers], rows)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
