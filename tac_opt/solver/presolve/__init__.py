"""Exact reductions that run before any search, and often leave nothing to do."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tac_opt.placement import (
    BUILT_IN_TERMS,
    Boundaries,
    LatencyCap,
    Launches,
    OpCosts,
    Period,
    Term,
    WeightMemory,
)
from tac_opt.solver.presolve.dominance import drop_dominated
from tac_opt.solver.presolve.min_cut import fix_regions
from tac_opt.solver.presolve.relaxation import bound_by_devices_used, solve_relaxation
from tac_opt.solver.state import SearchState


class Reduction(NamedTuple):
    """It runs only if it `handles` the exact type of every term, so it can overlook none."""

    run: Callable[[SearchState], None]
    handles: set[type[Term]]


def drop_too_large(state: SearchState) -> None:
    """Drops the candidates whose own weights overfill a memory, unless that leaves an op nowhere
    to go: then the search shows which limits clash."""
    fits = np.ones_like(state.problem.allowed)
    for memory in state.problem.find(WeightMemory):
        for use in memory.too_large():
            fits[use] = False
    if not fits.all() and (fits & state.problem.usable).any(axis=1).all():
        state.keep_only(fits)


_RELAXED = BUILT_IN_TERMS - {Period, LatencyCap}
REDUCTIONS = [
    Reduction(drop_too_large, BUILT_IN_TERMS),
    Reduction(drop_dominated, {OpCosts, Boundaries, Launches}),
    Reduction(fix_regions, {OpCosts, Boundaries}),
    Reduction(solve_relaxation, _RELAXED),
    Reduction(bound_by_devices_used, _RELAXED),
]


def run_presolve(state: SearchState) -> None:
    """Runs each reduction that knows all the problem's terms, until the optimum is proved."""
    present = {type(term) for term in state.problem.terms}
    for reduction in REDUCTIONS:
        if present <= reduction.handles and state.is_open:
            reduction.run(state)
