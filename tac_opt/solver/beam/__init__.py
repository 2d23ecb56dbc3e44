"""A beam search for problems with limits, on which the LP relaxation says little.

An *iteration* goes through the ops once, and holds every partial placement that no other beats and
that an estimate does not rule out. If they all fit the beam, its best is optimal. If not, it still
gives a good placement and a bound, and the next iteration is wider.
"""

import math
import sys
from functools import cached_property

from tac_opt.base import Clock
from tac_opt.placement import Boundaries, Problem, Score, Weights
from tac_opt.solver.beam.calls import Layouts, list_layouts
from tac_opt.solver.beam.estimates import Estimates, with_capacity_buckets
from tac_opt.solver.beam.iteration import Bounds, Iteration, Result
from tac_opt.solver.beam.multipliers import Multipliers, of_graph, of_ops
from tac_opt.solver.beam.quantities import Quantities
from tac_opt.solver.beam.steps import StepTables, frontier_size, step_order
from tac_opt.solver.state import SearchState

_FIRST_WIDTH, _GROWTH = 200, 5
_SECOND_REACH = 0.3  # of the gap
_FIRST_ROUNDS, _ROUNDS = 4, 12  # of the search for multipliers
_MOST_ROWS = 40_000_000  # that one iteration keeps, over all its steps
_MOST_ROWS_AT_ONCE = 700_000
_WIDEST_GRAPH = 20  # ops that wait for a neighbour
_ROUNDING = 1e-9
_STEP_EFFORT = 1000  # what a step costs besides its rows
_MOST_QUANTITIES, _MOST_CHARGES = 48, 62


class BeamSearch:
    """Ever wider iterations. Their *effort* is the rows that they make, on any machine."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._order = problem, step_order(problem)
        self._quantities = quantities = Quantities.of(problem, [*self._order])
        self._unit = quantities.period_price or 1.0
        self._of_period = Multipliers(quantities, of_period=True) if quantities.loads else None
        self._of_total = (
            None if quantities.period_price else Multipliers(quantities, of_period=False)
        )
        self._watched: set[int] = set()
        self._estimates: list[Estimates] = []
        self._width, self._effort, self._next_effort = _FIRST_WIDTH, 0, 0
        self._aim = math.inf  # the next iteration looks no higher, which makes it quicker
        frontiers = [frontier_size(steps, problem.predecessors) for steps in self._order.values()]
        self.is_spent = (
            max(frontiers, default=math.inf) > _WIDEST_GRAPH
            or len(quantities) > _MOST_QUANTITIES
            or len(Boundaries.of(problem).charges) > _MOST_CHARGES
        )

    @cached_property
    def _tables(self) -> StepTables:
        return StepTables(self._problem, self._order, self._quantities, self._watched)

    @cached_property
    def _layouts(self) -> dict[int, Layouts]:
        problem, layouts = self._problem, {}
        for subgraph in self._order:
            alike = problem.interchangeable if subgraph == [*self._order][-1] else []
            if listed := list_layouts(problem, problem.subgraphs[subgraph], alike):
                layouts[subgraph] = Layouts(problem, listed, self._quantities.of_launches(subgraph))
        return layouts

    def bound_the_period(self, state: SearchState) -> None:
        """Raises the bound from the ops alone, which also works on a graph that is too wide."""
        if self._of_period is not None and self._order:
            self._of_period.improve(of_ops(self._quantities), _ROUNDS, state.clock)
            if self._of_total is None:
                self._raise_bound(state, self._of_period.bound * (1 - _ROUNDING) - 1)

    def run(self, state: SearchState, effort: float, clock: Clock) -> None:
        """Starts iterations, while all so far should stay within that effort."""
        while state.is_open and not self.is_spent and self._effort + self._next_effort < effort:
            if (result := self._iterate(state, clock)) is None:
                return
            least = min(result.beyond_width, result.beyond_ceiling)
            misjudged = self._consider(state, result)
            self._raise_bound(state, min([least, *(value for value, _ in result.best)]))
            if misjudged and (missed := self._overlooked(misjudged)):
                self._watched |= missed
                del self._tables  # the estimates still hold
                self._aim = result.best[0][0] * self._unit  # a like placement often fits
            elif math.isinf(result.beyond_width):
                self.is_spent = bool(result.best) or self._aim >= state.upper_bound
                self._aim = math.inf
            else:
                self._widen()

    def _widen(self) -> None:
        self._aim = math.inf
        if self._width == _FIRST_WIDTH:
            self._estimates = []
        self._width *= _GROWTH
        self._next_effort *= _GROWTH // 2 + 1  # it is seldom full at every step
        self.is_spent = (
            self._width * len(self._tables.steps) > _MOST_ROWS
            or self._width * len(self._problem.site_devices) > _MOST_ROWS_AT_ONCE
        )

    def _estimate(self, state: SearchState, clock: Clock) -> None:
        tables, of_total, is_first = self._tables, self._of_total, self._width == _FIRST_WIDTH
        if of_total is not None:
            of_total.improve(of_graph(tables), _FIRST_ROUNDS if is_first else _ROUNDS, clock)
            self._raise_bound(state, of_total.bound * (1 - _ROUNDING) - 1)
        families = filter(None, [of_total, self._of_period])
        self._estimates = [Estimates(tables, [v for family in families for v in family.vectors()])]
        if not is_first:  # the first iteration's best is often far off
            self._aim = (1 - _SECOND_REACH) * state.lower_bound + _SECOND_REACH * state.upper_bound
        if of_total is not None and not is_first:
            self._estimates += with_capacity_buckets(tables, self._estimates[0], of_total.best)

    def _iterate(self, state: SearchState, clock: Clock) -> Result | None:
        if not self._estimates:
            self._estimate(state, clock)
        tables, highest = self._tables, min(self._aim, state.upper_bound - self._unit)
        floor = state.lower_bound / self._unit if self._of_total is None else 0
        ceiling = min(highest / self._unit, sys.float_info.max)
        bounds = Bounds(tables, self._estimates, floor)
        result = Iteration(tables, self._layouts, bounds, ceiling, self._width).run(clock)
        self._next_effort = result.effort if result else 0
        self._effort += _STEP_EFFORT * len(tables.steps) + (result.effort if result else 0)
        return result

    def _raise_bound(self, state: SearchState, least: float) -> None:
        least = math.ceil(least) * self._unit if math.isfinite(least) else least
        state.raise_bound(min(least, state.upper_bound), "presolve")
        state.on_bound(state.lower_bound)

    def _consider(self, state: SearchState, result: Result) -> Score | None:
        """Returns the true score of the iteration's best, if it thought too well of that."""
        values = [value * self._unit for value, _ in result.best]
        pairs = zip(values, result.best, strict=True)
        found = [state.consider(sites) for value, (_, sites) in pairs if value < state.upper_bound]
        return found[0] if found and values[0] < state.upper_bound else None

    def _overlooked(self, placed: Score) -> set[int]:
        """The ids of the unwatched items of each memory in which some copy was missed."""
        full = {violation.device for violation in placed.violations}.union(self._quantities.caches)
        unwatched, pools = self._tables.unwatched, set()
        for shared in (shared for shared in unwatched if shared.pool.device in full):
            first = next(iter(shared.takes))
            is_counted = (first, placed.sites[first]) in shared.item.uses
            if Weights(0, [shared.item]).held(placed) > is_counted * shared.item.size:
                pools.add(shared.pool.quantity)
        return {id(shared.item) for shared in unwatched if shared.pool.quantity in pools}
