"""The least period, and then the least total at that period: two searches for a least cost."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from tac_opt.base import Array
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
from tac_opt.placement.scoring import MAX_LATENCY
from tac_opt.solver.scaling import Steps, in_whole_steps
from tac_opt.solver.state import Solution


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
