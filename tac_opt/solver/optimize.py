"""The way into the solver: scales the prices, searches, and scores what was found."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.base import Array, Clock, TimeLimitError, amount
from tac_opt.placement import (
    Boundaries,
    CostTerm,
    LatencyCap,
    OpCosts,
    Period,
    PeriodCap,
    Problem,
    Score,
    score,
)
from tac_opt.placement.periods import loads
from tac_opt.placement.scoring import MAX_LATENCY, search_picks_order
from tac_opt.solver.portfolio import search
from tac_opt.solver.scaling import Scaled, Steps, in_whole_steps, scale
from tac_opt.solver.state import SearchState, Solution, UnsoundBoundError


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


def least_period(
    problem: Problem, known: Iterable[Score], minimize: Callable[..., Solution], cutoff: float
) -> Solution:
    """Solves a stream by two calls of `minimize`, and bounds its period. A proof needs both."""
    assert problem.throughput is not None
    plain, max_latency = replace(problem, throughput=None), problem.throughput.max_latency
    starts = [placed for placed in known if placed.feasible]
    if not starts:
        quickest = minimize(plain, [])
        too_slow = max_latency is not None and quickest.lower_bound > max_latency * (1 + 1e-14)
        if too_slow or quickest.lower_bound == math.inf:
            return Solution(None, math.inf, quickest.proved_by or "presolve")
        starts = [quickest.best] if quickest.best else []

    steps = in_whole_steps(plain)
    periodic = period_problem(problem, steps)
    first = minimize(periodic, _rescored(periodic, starts), cutoff=cutoff)
    if first.best is None:
        return first

    period = int(loads(steps.ledger, first.best).max())
    capped = plain.adding(PeriodCap("the least period", None, steps.ledger, period))
    second = Solution(None, 0, None)
    if first.lower_bound <= cutoff * (1 + 1e-14):
        second = minimize(capped, _rescored(capped, [first.best, *starts]))
    found = _rescored(problem, [placed for placed in (second.best, first.best, *starts) if placed])
    best = min(
        (placed for placed in found if placed.feasible),
        key=lambda placed: placed.rank,
        default=None,
    )
    if best is None or not (first.proved_by and steps.exact):
        return Solution(best, min(first.lower_bound, best.objective if best else math.inf), None)
    provers = first.proved_by, second.proved_by
    prover = second.proved_by and ("cp-sat" if "cp-sat" in provers else "presolve")
    return Solution(best, best.objective, prover)


def period_problem(problem: Problem, steps: Steps) -> Problem:
    """A problem whose total is the period. Ops and boundaries must have prices, so those are 0."""
    ops, boundaries = problem.op_costs, Boundaries.of(problem)
    free: Array = np.where(np.isfinite(ops.prices), 0.0, np.inf)
    terms = OpCosts(free), replace(boundaries, prices=np.zeros_like(boundaries.prices))
    period = Period(np.array([steps.resolution]), steps.ledger, steps.longest)
    periodic = problem.without(CostTerm).adding(*terms, period)
    if problem.throughput and (most := problem.throughput.max_latency) is not None:
        most = min(math.floor(most / steps.resolution * (1 + 1e-14)), steps.longest)
        periodic = periodic.adding(LatencyCap(MAX_LATENCY, None, steps.ledger, most))
    return replace(periodic, changed=np.zeros_like(problem.changed), throughput=None)


def _rescored(problem: Problem, placements: list[Score]) -> list[Score]:
    return [score(problem, placed.sites, placed.schedules) for placed in placements]
