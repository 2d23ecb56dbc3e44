"""Deploys random small graphs, and compares each file with its input on the real runtimes.

python -m benchmarks.differential [--first SEED] [--count N] [--device gpu|npu|web|fleet] [--check]
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

from testkit.differential.generator import random_case
from testkit.differential.shrinking import describe, shrink
from testkit.differential.trial import FAULTS, FLEET, Bench


def bench_for(device: str, folder: Path, check: bool) -> Bench:
    if device == "gpu":
        return Bench(folder, check=check)
    if device == "fleet":
        return Bench(folder, check=check, **FLEET)
    if device == "web":
        from testkit.differential.web import web_bench

        return web_bench(folder, check=check)
    from testkit.differential.npu import on_the_npu

    return Bench(folder, "NPU", on_the_npu, check=check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="of graphs that the CPU runs")
    parser.add_argument("--device", choices=["gpu", "npu", "web", "fleet"], default="gpu")
    parser.add_argument("--check", action="store_true", help="deploy with the default check on")
    parser.add_argument("--no-shrink", action="store_true", help="print failing graphs whole")
    asked = parser.parse_args()
    faults: Counter[str | None] = Counter()
    used = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        bench_for(asked.device, Path(folder), asked.check) as bench,
    ):
        for seed in itertools.count(asked.first):
            if (verdict := bench.verdict(case := random_case(seed))) is None:
                continue
            faults[verdict.fault] += 1
            used += verdict.uses_device
            if verdict.fault:
                if not asked.no_shrink:
                    case, verdict = shrink(bench, case, verdict)
                print(f"seed {seed}, {verdict.fault}: {verdict.detail}", flush=True)
                print(describe(case), flush=True)
            if faults.total() >= asked.count:
                break
    print(f"{faults.total()} graphs from seeds {asked.first} to {seed}")
    print(f"{used} use the {bench.device}")
    print(", ".join(f"{faults[fault]} {fault}" for fault in FAULTS))
    sys.exit(faults.total() > faults[None])


if __name__ == "__main__":
    main()
