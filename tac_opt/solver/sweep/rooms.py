"""Chooses the units in which an estimate counts the room that is left in the tightest memories."""

import math

import numpy as np

from tac_opt.base import Array
from tac_opt.solver.sweep.course import Course
from tac_opt.solver.sweep.estimates import Estimates

_MOST_CELLS = 18_000_000  # of all its tables
_MOST_ROOMS, _LEAST_ROOMS = 1024, 8  # of one memory
# Below their best values, the multipliers only make up for what rounding to units overlooks.
_SHARES = (0, 0.7, 0.95)


def with_rooms(course: Course, plain: Estimates, best: Array) -> list[Estimates]:
    """One, or none if no memory binds or the graph is too wide. `best` are the multipliers."""
    quantities = course.quantities
    hard = (
        own.quantity for own in quantities.stocks if own.quantity not in quantities.caches.values()
    )
    worths = {quantity: best[quantity] * quantities.limits[quantity] for quantity in hard}
    binding = sorted((q for q in worths if worths[q] > 0), key=worths.__getitem__, reverse=True)[:2]
    affordable = _MOST_CELLS / len(_SHARES) / max(plain.cells, 1)
    binding = binding[: int(math.log(max(affordable, 1), _LEAST_ROOMS))]
    units = {}
    for position, quantity in enumerate(binding):
        rooms = min(affordable ** (1 / (len(binding) - position)), _MOST_ROOMS)
        units[quantity] = _unit(course, quantity, int(rooms))
        affordable /= quantities.limits[quantity] // units[quantity] + 1
    vectors = np.tile(best, (len(_SHARES), 1))
    vectors[:, binding] *= np.array(_SHARES)[:, None]
    return [Estimates(course, [*vectors], units)] if units else []


def _unit(course: Course, quantity: int, rooms: int) -> int:
    """The one by which the sizes lose least when they are rounded down."""
    factors = (own for step in range(len(course.steps)) for own in course.amounts[step])
    sizes = np.array([own.table[..., quantity].max() for own in factors], np.int64)
    finest = int(course.quantities.limits[quantity] // rooms) + 1
    large = np.unique(sizes[sizes >= finest])
    parts = (large // finest)[:, None] // np.array([1, 1.1, 1.25, 1.5, 2])
    units = np.unique(np.append(large[:, None] // np.maximum(parts, 1), finest)).astype(np.int64)
    return int(units[(sizes[:, None] % units).sum(axis=0).argmin()])
