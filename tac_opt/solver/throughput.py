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
from tac_opt.solver.scaling import in_whole_steps
from tac_opt.solver.state import Solution

Minimize = Callable[[Problem, list[Score]], Solution]


def least_period(problem: Problem, known: Iterable[Score], minimize: Minimize) -> Solution:
    """Its bound is on the period. It is proved only if both searches are."""
    assert problem.throughput is not None
    plain, max_latency = replace(problem, throughput=None), problem.throughput.max_latency
    starts = [own for own in known if own.feasible]
    if not starts:
        quickest = minimize(plain, [])
        too_slow = max_latency is not None and quickest.lower_bound > max_latency * (1 + 1e-14)
        if too_slow or quickest.lower_bound == math.inf:
            return Solution(None, math.inf, quickest.proved_by or "presolve")
        starts = [quickest.best] if quickest.best else []

    steps = in_whole_steps(plain)
    periodic = _without_costs(plain).adding(
        Period(np.array([steps.resolution]), steps.ledger, steps.longest)
    )
    if max_latency is not None:
        most = min(math.floor(max_latency / steps.resolution * (1 + 1e-14)), steps.longest)
        periodic = periodic.adding(LatencyCap("the limit on latency", None, steps.ledger, most))
    first = minimize(periodic, _rescored(periodic, starts))
    if first.best is None:
        return first

    period = int(loads(steps.ledger, first.best).max())
    capped = plain.adding(PeriodCap("the least period", None, steps.ledger, period))
    second = minimize(capped, _rescored(capped, [first.best, *starts]))
    found = _rescored(problem, [own for own in (second.best, first.best, *starts) if own])
    best = min((own for own in found if own.feasible), key=lambda own: own.rank, default=None)
    if best is None or not (first.proved_by and steps.exact):
        return Solution(best, min(first.lower_bound, best.objective if best else math.inf), None)
    provers = first.proved_by, second.proved_by
    prover = second.proved_by and ("cp-sat" if "cp-sat" in provers else "presolve")
    return Solution(best, best.objective, prover)


def _without_costs(problem: Problem) -> Problem:
    """Every problem has prices for ops and boundaries, so those stay, at nothing."""
    ops, boundaries = problem.op_costs, Boundaries.of(problem)
    free: Array = np.where(np.isfinite(ops.prices), 0.0, np.inf)
    terms = OpCosts(free), replace(boundaries, prices=np.zeros_like(boundaries.prices))
    return replace(problem.without(CostTerm).adding(*terms), changed=np.zeros_like(problem.changed))


def _rescored(problem: Problem, placements: list[Score]) -> list[Score]:
    return [score(problem, own.sites, own.schedules) for own in placements]
