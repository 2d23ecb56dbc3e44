"""Dynamic programming for problems with limits, on which the LP relaxation says little.

A *sweep* goes through the ops once, and holds every partial placement that no other beats and that
an estimate does not rule out. If they all have room, its best is optimal. If not, it still gives a
good placement and a bound, and the next sweep is wider.
"""

import math

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import Boundaries, Score, Weights
from tac_opt.solver.state import SearchState
from tac_opt.solver.sweep.course import Course
from tac_opt.solver.sweep.estimates import Estimates
from tac_opt.solver.sweep.layouts import Layouts, list_layouts
from tac_opt.solver.sweep.multipliers import Multipliers
from tac_opt.solver.sweep.order import sweep_order
from tac_opt.solver.sweep.quantities import Quantities
from tac_opt.solver.sweep.walk import Walk

_FIRST_WIDTH, _GROWTH, _MOST_WIDTH = 100, 8, 100_000
_MOST_EFFORT = 20_000_000  # rows, summed over all steps of all sweeps
_STEP_EFFORT = 200  # what a step costs besides its rows
_ROUNDS = 5  # of the search for multipliers, before each wider sweep
_MOST_QUANTITIES, _MOST_CHARGES = 48, 62
DEBUG = False


def run_sweeps(state: SearchState) -> None:
    problem = state.problem
    order = sweep_order(problem)
    quantities = Quantities.of(problem, [*order])
    too_many = len(quantities) > _MOST_QUANTITIES or len(Boundaries.of(problem).charges) > _MOST_CHARGES
    if too_many or not order or not problem.usable.any(axis=1).all():
        return
    layouts = {}
    for subgraph in order:
        alike = problem.interchangeable if subgraph == [*order][-1] else []
        if listed := list_layouts(problem, problem.subgraphs[subgraph], alike):
            layouts[subgraph] = Layouts(problem, listed, quantities.of_launches(subgraph))
    price = quantities.period_price
    kinds = [True] if price is not None else [False, True] if quantities.loads else [False]
    families = [Multipliers(quantities, of_period) for of_period in kinds]
    watched: set[int] = set()
    course = Course(problem, order, quantities, watched)
    width, effort = _FIRST_WIDTH, 0
    while state.is_open and width <= _MOST_WIDTH and effort < _MOST_EFFORT:
        for family in families:
            family.improve(course, _ROUNDS, state.clock)
        estimates = Estimates(course, np.vstack([family.vectors() for family in families]))
        ceiling = min(state.upper_bound / (price or 1) - 1, np.finfo(float).max)
        room = min(width, max(_FIRST_WIDTH, (_MOST_EFFORT - effort) // len(course.steps)))
        if DEBUG:
            import time; t=time.time()
        if (result := Walk(course, layouts, estimates, ceiling, room).run(state.clock)) is None:
            return
        effort += result.effort + _STEP_EFFORT * len(course.steps)
        misjudged = _consider(state, result.finalists, price or 1)
        least = min([result.left_out, *(value for value, _ in result.finalists)])
        least = math.ceil(least) * (price or 1) if math.isfinite(least) else least
        state.raise_bound(min(least, state.upper_bound), "presolve")
        state.on_bound(state.lower_bound)
        if DEBUG:
            print(f"  w{room} eff {result.effort} t {time.time()-t:.2f} at {time.time()%1000:.2f} root {families[0]._bound:.7g} left {result.left_out:.7g} fin {[f[0] for f in result.finalists[:1]]} ub {state.upper_bound:.9g} shared {len(course.shared)} lay {len(layouts)} mis {misjudged and [v.name for v in misjudged.violations]}")
        if misjudged and (missed := _undercounted(course, misjudged)):
            watched |= missed
            course = Course(problem, order, quantities, watched)
        elif math.isinf(result.left_out):
            return
        else:
            width *= _GROWTH


def _consider(state: SearchState, finalists: list[tuple[float, Array]], price: float) -> Score | None:
    """Returns the best one's true score, if the sweep thought too well of it."""
    found = [state.consider(sites) for value, sites in finalists if value * price < state.upper_bound]
    return found[0] if found and finalists[0][0] * price < state.upper_bound else None


def _undercounted(course: Course, placed: Score) -> set[int]:
    """The ids of the unwatched items of which the placement has more copies than were counted."""
    missed = set()
    for shared in course.unwatched:
        counted = (first := next(iter(shared.takes)), placed.sites[first]) in shared.item.uses
        if Weights(0, [shared.item]).held(placed) > counted * shared.item.size:
            missed.add(id(shared.item))
    return missed
