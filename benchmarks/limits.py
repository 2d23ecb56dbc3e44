"""Which models are proved within 10 s under limits, and as pipelines.

python -m benchmarks.limits [MODELS]
"""

import sys
import time
from pathlib import Path
from statistics import median

import tac_opt
from benchmarks.common import print_table, real_models
from tac_opt.graph.extraction import weight_bytes
from tac_opt.tflite.reader import read_model

SECONDS = 10
TAC = {"profile": "tac", "devices": "GPU,NNAPI"}
STREAM = {"objective": "throughput"}


def cases(model: Path) -> dict[str, dict]:
    weights = weight_bytes(op for _, op in read_model(model).all_ops())
    memory = {"GPU.weight_memory": weights // 2, "NNAPI.weight_memory": weights // 4}
    return {
        "1 partition": TAC | {"max_partitions": 1},
        "3 partitions": TAC | {"max_partitions": 3},
        "Weights": TAC | {"overrides": memory},
        "Weights, 3 partitions": TAC | {"overrides": memory, "max_partitions": 3},
        "Galaxy S25 stream": STREAM,
        "Four Edge TPUs": STREAM | {"profile": "coral", "overrides": {"EDGETPU.count": 4}},
    }


def binds(model: Path, plan: tac_opt.Plan) -> bool:
    """Whether the limits cost anything, or the stream keeps several devices busy."""
    if plan.period is not None:
        return plan.period < plan.cost.total
    return plan.cost.total > tac_opt.solve(model, **TAC).cost.total


def main() -> None:
    results: dict[str, list[tuple[float, bool, bool]]] = {}
    unproved = []
    for model in real_models():
        for case, settings in cases(model).items():
            start = time.perf_counter()
            plan = tac_opt.solve(model, time_limit=SECONDS, **settings)
            seconds, is_proved = time.perf_counter() - start, plan.status == "optimal"
            print(f"{model.stem}, {case}: {plan.status}, {seconds:.1f} s", file=sys.stderr)
            results.setdefault(case, []).append((seconds, is_proved, binds(model, plan)))
            if not is_proved:
                unproved.append([f"`{model.stem}`", f"{len(plan.ops):,}", case, f"{plan.gap:.2%}"])
    rows = []
    for case, runs in results.items():
        proved = [seconds for seconds, is_proved, _ in runs if is_proved]
        binding = [seconds for seconds, _, is_binding in runs if is_binding]
        counts = len(binding), f"{len(proved)} of {len(runs)}"
        rows.append([case, *counts, f"{median(binding):.2f}", f"{max(proved):.1f}"])
    print_table(["Case", "Binds on", "Proved", "Median there, s", "Slowest proof, s"], rows)
    print_table(["Not proved", "Ops", "Case", "Gap"], unproved)


if __name__ == "__main__":
    main()
