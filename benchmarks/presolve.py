"""What each reduction is worth: searches without it, on real and on generated models.

Usage: python -m benchmarks.presolve [FOLDER_OF_MODELS]
"""

import gc
import time

from benchmarks.common import DETECTOR, print_table, real_models
from tac_opt.base import Clock
from tac_opt.placement import Problem
from tac_opt.runtime.true_shapes import read_sized_model
from tac_opt.solver import presolve
from tac_opt.solver.optimize import optimize
from testkit import peers
from testkit.generated import generated_model
from testkit.problems import problem_of

OPS = 100_000
REPEATS = 3
# A slow CPU makes launches worth their price.
LAUNCHES = {"profile": "phone", "overrides": {"CPU.op_cost_scale": 40}}
SETUPS = [
    {"profile": "phone"},
    {"profile": "phone", "overrides": {"CPU.op_cost_scale": 4}},
    {"profile": "coral"},
    {"profile": "ethos-u55"},
]


def search(problems: list[Problem]) -> tuple[float, int]:
    """The CPU seconds of all searches, and how many of them needed CP-SAT."""
    start = time.process_time()
    provers = [optimize(problem, [], Clock(60), presolve=True).proved_by for problem in problems]
    return time.process_time() - start, len(provers) - provers.count("presolve")


def main() -> None:
    gc.set_threshold(2_000_000)  # as the command does
    peers.ours(problem_of(generated_model(50)), presolve=False)  # imports
    models, generated = (
        list(map(read_sized_model, [DETECTOR, *real_models()])),
        generated_model(OPS),
    )
    real = [problem_of(model, **settings) for model in models for settings in SETUPS]
    groups = {
        f"{len(real)} real problems": real,
        f"{len(models)} real, `tac`": [problem_of(m, **peers.THREE_DEVICES) for m in models],
        f"{OPS:,} ops, `tac`": [problem_of(generated, **peers.THREE_DEVICES)],
        f"{OPS:,} ops, slow CPU": [problem_of(generated, **LAUNCHES)],
    }
    rows, reductions = [], presolve.REDUCTIONS
    for dropped in (None, *reductions):
        presolve.REDUCTIONS = [kept for kept in reductions if kept is not dropped]
        rows.append([f"`{dropped.run.__name__}`" if dropped else "Nothing"])
        for problems in groups.values():
            runs = [search(problems)]
            runs += [search(problems) for _ in range(REPEATS - 1) if runs[0][0] < 10]
            rows[-1].append("{:.2f} s ({})".format(*min(runs)))
    print_table(["Left out", *groups], rows)


if __name__ == "__main__":
    main()
