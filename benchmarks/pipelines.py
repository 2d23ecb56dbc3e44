"""Proves the periods of public pipeline workloads, beside an untuned CP-SAT model.

python -m benchmarks.pipelines [WORKLOADS]
"""

import math
import sys
import time
from pathlib import Path

from benchmarks.common import SHARED, print_table
from testkit.pipelines import PUBLISHED_PERIODS, read_workload, solve_workload, untuned_period

UNTUNED_SECONDS = 60


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else SHARED / "pipelines"
    rows, our_total, untuned_total = [], 0.0, 0.0
    for name, published in PUBLISHED_PERIODS.items():
        workload, start = read_workload(folder / f"{name}.json"), time.perf_counter()
        solution, middle = solve_workload(workload), time.perf_counter()
        theirs, end = untuned_period(workload, UNTUNED_SECONDS), time.perf_counter()
        period = solution.best.total
        assert solution.proved_by, name
        for other in (published, theirs or period):
            assert math.isclose(period, other, abs_tol=3e-4), (name, period, other)
        untuned = f"{end - middle:.1f}" if theirs else f"over {UNTUNED_SECONDS}"
        nodes, accelerators = len(workload["nodes"]), workload["maxFPGAs"]
        rows.append(
            [f"`{name}`", nodes, accelerators, f"{period:.4f}", f"{middle - start:.1f}", untuned]
        )
        our_total, untuned_total = our_total + middle - start, untuned_total + end - middle
    rows.append(["All", "", "", "", f"{our_total:.1f}", f"{untuned_total:.1f}"])
    print_table(["Workload", "Nodes", "Accelerators", "Period", "tac-opt, s", "Untuned, s"], rows)


if __name__ == "__main__":
    main()
