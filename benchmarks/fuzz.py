"""Mutated models through the commands, under caps on memory and time.

python -m benchmarks.fuzz FOLDER_OF_MODELS [--count 10000] [--first SEED]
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
from testkit.fuzz_trials import originals, try_commands, write_mutant

MEMORY_BYTES = 4 << 30
SECONDS = 10


class Hang(BaseException):
    """Not an Exception, so that nothing in the tool can swallow it."""


def _give_up(*_: object) -> None:
    raise Hang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="?", type=Path, default=DEFAULT_MODELS)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    sources = originals([DETECTOR, *sorted(arguments.models.glob("*.tflite"))])
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, _give_up)
    ends: Counter[str] = Counter()
    faults, slowest, start = set(), 0.0, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.count):
            path, label = write_mutant(sources, seed, Path(folder, "trial"))
            signal.setitimer(signal.ITIMER_REAL, SECONDS)
            try:
                ends[try_commands(path, seed)] += 1
            except (Exception, Hang) as error:
                ends["faults"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                own = [
                    f"{Path(f.filename).name}:{f.lineno}" for f in frames if "tac_opt" in f.filename
                ]
                if (place := " > ".join(own[-4:])) not in faults:
                    faults.add(place)
                    print(f"{label}\n  {place}\n  {error!r:.300}", flush=True)
            slowest = max(slowest, SECONDS - signal.setitimer(signal.ITIMER_REAL, 0)[0])
    columns = ["refused", "solved", "exported", "faults"]
    times = [f"{slowest:.1f} s", f"{time.monotonic() - start:.0f} s"]
    print_table(
        ["originals", *columns, "slowest", "in all"],
        [[len(sources), *(ends[c] for c in columns), *times]],
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
