"""Mutated models, containers and MLIR through the commands, under caps on memory and time.

python -m benchmarks.fuzz FOLDER_OF_MODELS [--count 10000] [--first SEED] [--only KIND]
"""

import argparse
import faulthandler
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.common import DEFAULT_MODELS, DETECTOR, print_table
from testkit import fuzz_trials
from testkit.fuzz_containers import container_mutant
from testkit.fuzz_mlir import mlir_mutant
from testkit.fuzzing import mutant

MEMORY_BYTES = 4 << 30
SECONDS = 10
# How each kind of original is made from the models, how it is damaged, and how it is tried.
KINDS = {
    "models": (list, mutant, fuzz_trials.try_commands),
    "containers": (list, container_mutant, fuzz_trials.try_container),
    "mlir": (fuzz_trials.mlir_originals, mlir_mutant, fuzz_trials.try_mlir),
}
ENDS = ["refused", "converter crashed", "solved", "exported", "faults"]


class Hang(BaseException):
    """Not an Exception, so that nothing in the tool can swallow it."""


def _give_up(*_: object) -> None:
    raise Hang


def fuzz(kind: str, models: list[tuple[str, bytes]], seeds: range) -> dict[str, object]:
    """One row of the table. Prints the first fault at each place in the code."""
    prepare, mutate, attempt = KINDS[kind]
    sources = prepare(models)
    ends = Counter(dict.fromkeys(ENDS, 0))
    places, slowest, start = set(), 0.0, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            path, label = fuzz_trials.write_mutant(sources, seed, Path(folder, "trial"), mutate)
            signal.setitimer(signal.ITIMER_REAL, SECONDS)
            try:
                ends[attempt(path, seed)] += 1
            except (Exception, Hang) as error:
                ends["faults"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                own = [
                    f"{Path(f.filename).name}:{f.lineno}" for f in frames if "tac_opt" in f.filename
                ]
                if (place := " > ".join(own[-4:])) not in places or isinstance(
                    error, AssertionError
                ):
                    places.add(place)
                    print(f"{kind}, {label}\n  {place}\n  {error!r:.300}", flush=True)
            slowest = max(slowest, SECONDS - signal.setitimer(signal.ITIMER_REAL, 0)[0])
    times = {"slowest": f"{slowest:.1f} s", "in all": f"{time.monotonic() - start:.0f} s"}
    return {"mutants of": kind, "originals": len(sources), **ends, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="?", type=Path, default=DEFAULT_MODELS)
    parser.add_argument("--count", type=int, default=10_000, help="of each kind")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", choices=KINDS)
    arguments = parser.parse_args()
    models = fuzz_trials.originals([DETECTOR, *sorted(arguments.models.glob("*.tflite"))])
    seeds = range(arguments.first, arguments.first + arguments.count)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, _give_up)
    with fuzz_trials.one_converter():
        rows = [fuzz(kind, models, seeds) for kind in KINDS if arguments.only in (None, kind)]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    sys.exit(any(row["faults"] for row in rows))


if __name__ == "__main__":
    main()
