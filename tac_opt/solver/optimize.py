"""The way into the solver: scales the prices, searches, and scores what was found."""

import math
from collections.abc import Iterable
from functools import partial

from tac_opt.base import Clock, TimeLimitError, amount
from tac_opt.placement import (
    Problem,
    Score,
    score,
)
from tac_opt.placement.scoring import search_picks_order
from tac_opt.solver.portfolio import search
from tac_opt.solver.scaling import Scaled, scale
from tac_opt.solver.state import SearchState, Solution, UnsoundBoundError
from tac_opt.solver.throughput import least_period


def optimize(
    problem: Problem,
    known: Iterable[Score],
    clock: Clock,
    presolve: bool,
    cutoff: float = math.inf,
    effort: float = math.inf,
) -> Solution:
    """Finds the cheapest placement, from the best of `known`, which are scores under `problem`.

    It stops without a proof once its bound is above the `cutoff`, or CP-SAT has spent its `effort`.
    """
    if not problem.usable.any(axis=1).all():
        return Solution(None, math.inf, "presolve")
    if problem.throughput is not None:
        return least_period(
            problem, known, partial(optimize, clock=clock, presolve=presolve), cutoff
        )
    best = min((s for s in known if s.feasible), key=lambda s: s.total, default=None)
    while True:
        ceiling = best.total if best else math.inf
        scaled = scale(problem, ceiling)
        report = partial(_report, clock, scaled, ceiling)
        state = SearchState(scaled.problem, clock, report, scaled.above(cutoff))
        if best is not None:
            state.consider(best.sites, best.schedules)
        try:
            search(state, presolve, effort)
        except KeyboardInterrupt:
            clock.interrupt()
        found, keeps_order = state.best, scaled.exact or search_picks_order(problem)
        if found is not None:
            found = score(problem, found.sites, found.schedules if keeps_order else None)
        if state.proved and (scaled.exact or found is None):
            return Solution(found, found.total if found else math.inf, state.bounded_by)
        if found is not None and found.total < ceiling:
            best = found
            if state.proved:
                continue  # the lower ceiling may leave room for exact prices
        return _unproved(best, scaled.bound(state.lower_bound))


def reoptimize(
    problem: Problem, placed: Score, clock: Clock, presolve: bool
) -> tuple[Score, Score]:
    """A feasible placement's score, and the optimum. Raises TimeLimitError if that is unproved."""
    start = score(problem, placed.sites, placed.schedules if search_picks_order(problem) else None)
    solution = optimize(problem, [start], clock, presolve)
    if not solution.proved_by or solution.best is None:
        raise TimeLimitError
    return start, solution.best


def _unproved(best: Score | None, bound: float) -> Solution:
    if best is not None and math.isclose(bound, best.total, rel_tol=1e-14):
        bound = best.total  # the same number, added up in another order
    if best is not None and bound > best.total:
        raise UnsoundBoundError(bound, best.total)
    return Solution(best, bound, None)


def _report(clock: Clock, scaled: Scaled, ceiling: float, bound: float) -> None:
    best = f", best so far {amount(ceiling)}" if ceiling < math.inf else ""
    clock.report(f"Searching: at least {amount(scaled.bound(bound))}{best}")
