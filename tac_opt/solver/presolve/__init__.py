"""Exact reductions that run before CP-SAT, and often leave it nothing to do."""

from collections.abc import Callable
from typing import NamedTuple

from tac_opt.placement import (
    Boundaries,
    Budget,
    LatencyCap,
    Launches,
    OpCosts,
    PartitionCap,
    PartitionSize,
    Period,
    PeriodCap,
    Streaming,
    Term,
    Together,
    WeightMemory,
)
from tac_opt.solver.presolve.bounds import bound_by_devices_used, solve_relaxation
from tac_opt.solver.presolve.dominance import drop_dominated, drop_too_large
from tac_opt.solver.presolve.min_cut import fix_regions
from tac_opt.solver.state import SearchState


class Reduction(NamedTuple):
    """It runs only if it `handles` the exact type of every term, so it can overlook none."""

    run: Callable[[SearchState], None]
    handles: set[type[Term]]


_USUAL: set[type[Term]] = {OpCosts, Boundaries, Launches, PartitionCap, Budget}
_RELAXED: set[type[Term]] = {*_USUAL, WeightMemory, Streaming, PartitionSize, PeriodCap, Together}
REDUCTIONS = [
    Reduction(drop_too_large, {*_RELAXED, Period, LatencyCap}),
    Reduction(drop_dominated, _USUAL),
    Reduction(fix_regions, {OpCosts, Boundaries}),
    Reduction(solve_relaxation, _RELAXED),
    Reduction(bound_by_devices_used, _RELAXED),
]


def run_presolve(state: SearchState) -> None:
    present = {type(term) for term in state.problem.terms}
    for reduction in REDUCTIONS:
        if present <= reduction.handles and state.is_open:
            reduction.run(state)
