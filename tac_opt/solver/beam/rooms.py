"""Chooses the memories whose room an estimate knows, and the units in which it counts that."""

import math

import numpy as np

from tac_opt.base import Array
from tac_opt.solver.beam.course import Course
from tac_opt.solver.beam.estimates import Estimates

_MOST_CELLS = 24_000_000  # of all its tables
_MOST_ROOMS, _LEAST_ROOMS = 1024, 8  # of one memory
# Below their best values, the multipliers only make up for what rounding to units overlooks.
_SHARES = (0, 0.7, 0.95)
_SLIGHT_LOSS = 0.06  # of a memory


def with_rooms(course: Course, plain: Estimates, best: Array) -> list[Estimates]:
    """One, or none if no memory binds or the graph is too wide. `best` are the multipliers."""
    quantities, affordable = course.quantities, _MOST_CELLS / max(plain.cells, 1)
    hard = {stock.quantity for stock in quantities.stocks}.difference(quantities.caches.values())
    worths = {quantity: best[quantity] * quantities.limits[quantity] for quantity in sorted(hard)}
    memories = sorted(filter(worths.get, worths), key=worths.__getitem__, reverse=True)[:2]
    units, loss = _units(course, memories, affordable)
    if loss > _SLIGHT_LOSS:
        units, _ = _units(course, memories, affordable / len(_SHARES))
    rooms = math.prod(quantities.limits[quantity] // unit + 1 for quantity, unit in units.items())
    shares = _SHARES[: max(1, int(affordable / rooms))]
    vectors = np.tile(best, (len(shares), 1))
    vectors[:, [*units]] *= np.array(shares)[:, None]
    return [Estimates(course, [*vectors], units)] if units else []


def _units(course: Course, memories: list[int], rooms: float) -> tuple[dict[int, int], float]:
    """By quantity, for so many rooms in all; and the largest share that rounding overlooks."""
    memories = memories[: int(math.log(max(rooms, 1), _LEAST_ROOMS))]
    sizes = np.array(
        [t.reshape(-1, t.shape[-1]).max(axis=0) for factors in course.amounts for _, t in factors]
    )
    units, loss = {}, 0.0
    for position, quantity in enumerate(reversed(memories)):
        limit, amounts = course.quantities.limits[quantity], sizes[:, quantity].astype(np.int64)
        most = min(rooms ** (1 / (len(memories) - position)), _MOST_ROOMS)
        finest = int(limit // int(most)) + 1
        # A unit that divides the large sizes may beat a finer one.
        large = np.unique(amounts[amounts >= finest])
        parts = (large // finest)[:, None] // np.array([1, 1.1, 1.25, 1.5, 2, 3, 4])
        tried = np.unique(np.append(large[:, None] // np.maximum(parts, 1), finest)).astype(
            np.int64
        )
        losses = (amounts[:, None] % tried).sum(axis=0)
        units[quantity], loss = (
            int(tried[losses.argmin()]),
            max(loss, losses.min() / max(amounts.sum(), 1)),
        )
        rooms /= limit // units[quantity] + 1
    return units, loss
