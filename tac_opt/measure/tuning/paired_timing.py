"""Times a file against the best so far, until it is clear whether it is faster."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from tac_opt.runtime.targets.job import Job
from tac_opt.runtime.targets.target import Pace, Target

_PACE = Pace(batch_seconds=0.02)
_LEAST_GAIN = 0.01
_LEAST_DEVIATION = 0.01  # a few batches can agree by chance
_SECONDS, _SLOW_SECONDS = 30, 3
# After these numbers of rounds: Student's t for 99% confidence.
_LOOKS = {2: 31.8, 3: 7.0, 5: 3.75, 10: 2.82, 20: 2.54, 40: 2.43, 80: 2.37}
_USUAL_ROUNDS = 10


@dataclass
class Timing:
    """A file's batches. Its `level` is the logarithm of its time over that of the first file."""

    batches: list[float] = field(default_factory=list)
    level: float = 0.0
    error: float = 0.0  # the standard error of that

    @property
    def spread(self) -> float | None:
        if len(self.batches) < 2:
            return None
        low, middle, high = np.percentile(self.batches, [25, 50, 75])
        return float((high - low) / middle)


def time_alone(target: Target, job: Job, timing: Timing) -> None:
    """Adds batches to the `timing` of a job that has nothing to be compared with."""
    for is_last in _rounds():
        timing.batches += target.time([job], _PACE)[0]
        if is_last is not None:
            return


def race(target: Target, job: Job, timing: Timing, best: Job, lead: Timing, can_win: bool) -> bool:
    """Whether `job` beats the `best` beyond the noise. Adds to their timings, `timing` and `lead`.

    Only the ratios within a round count, so a machine that warms up or gets busy favours neither.
    """
    ratios: list[float] = []
    for is_last in _rounds():
        order = 1 if len(ratios) % 2 else -1
        (us,), (best_us,) = target.time([job, best][::order], _PACE)[::order]
        timing.batches.append(us)
        lead.batches.append(best_us)
        ratios.append(math.log(us / best_us))
        mean, timing.error = _mean_and_error(ratios)
        timing.level = lead.level + mean
        if is_last is None:
            continue
        margin = timing.error * min(t for count, t in _LOOKS.items() if count <= len(ratios))
        if can_win and mean + margin < 0 and mean < -_LEAST_GAIN:
            return True
        if is_last or not can_win or mean - margin > -_LEAST_GAIN:
            break
    return False


def measured_us(timings: Sequence[Timing]) -> list[float | None]:
    """Each file's time, on the machine as it was in the median batch."""
    first = [batch / math.exp(t.level) for t in timings for batch in t.batches]
    return [median(first) * math.exp(t.level) if t.batches else None for t in timings]


def _rounds() -> Iterator[bool | None]:
    """Before each round: None if it is too early to stop after it, else whether it is the last."""
    start, slowest = time.monotonic(), max(_LOOKS)
    for count in range(1, slowest + 1):
        spent = time.monotonic() - start
        if count > 3 and spent > _SECONDS:
            yield True
        elif count in _LOOKS and (count >= _USUAL_ROUNDS or spent > _SLOW_SECONDS):
            yield count == slowest
        else:
            yield None


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """An interruption can spoil a batch by any amount, so outliers are pulled in."""
    middle = median(values)
    reach = max(4.5 * median(abs(value - middle) for value in values), _LEAST_DEVIATION)
    kept = np.clip(values, middle - reach, middle + reach)
    deviation = float(kept.std(ddof=1)) if len(values) > 1 else 0.1
    return float(kept.mean()), max(deviation, _LEAST_DEVIATION) / math.sqrt(len(values))
