"""Lower bounds and placements from the relaxation."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from tac_opt.placement import Boundaries, Launches, OpCosts, Problem, launch_costs
from tac_opt.solver.presolve.elimination import UNSOLVED
from tac_opt.solver.presolve.relaxation import Relaxed, solve_relaxed
from tac_opt.solver.state import SearchState

_MAX_SPLIT_DEVICES = 2


def solve_relaxation(state: SearchState) -> None:
    """Gives a bound and a placement, or settles the narrow components of a wide graph."""
    problem = state.problem
    relaxed = solve_relaxed(problem, state.clock)
    if (relaxed.sites != UNSOLVED).all():
        state.raise_bound(_value(state, relaxed), "presolve")
    elif not problem.without(OpCosts, Boundaries).terms:
        # With nothing to couple them, the solved components are final.
        sites = relaxed.sites[:, None]
        state.keep_only((sites == UNSOLVED) | (sites == np.arange(len(problem.site_devices))))


def bound_by_devices_used(state: SearchState) -> None:
    """Ops off the longest path launch for free in the relaxation. Splitting by the set of
    accelerators in use repairs much of that, since each one in the set pays for a launch."""
    problem = state.problem
    paying = np.flatnonzero(launch_costs(problem)).tolist()
    if state.bounded_by is None or not 0 < len(paying) <= _MAX_SPLIT_DEVICES:
        return  # with no bound yet, the graph is too wide for the relaxation
    bounds: dict[frozenset[int], float] = {}
    for used in _subsets(paying):
        is_kept = ~np.isin(problem.site_devices, list(set(paying) - used))
        only = replace(problem, allowed=problem.allowed & is_kept)
        bounds[used] = state.lower_bound if only.usable.any(axis=1).all() else math.inf
        for once in _subsets(sorted(used)):
            if bounds[used] < state.upper_bound and (once or len(used) < len(paying)):
                bounds[used] = max(bounds[used], _bound(state, only, list(once)))
    state.raise_bound(min(bounds.values()), "presolve")
    hopeful = {d for used, bound in bounds.items() if bound <= state.upper_bound for d in used}
    state.keep_only(~np.isin(problem.site_devices, list(set(paying) - hopeful)))


def _bound(state: SearchState, problem: Problem, once: list[int]) -> float:
    """The relaxation in which some devices pay for one launch, rather than along the path."""
    prices = launch_costs(problem)
    fixed = float(prices[once].sum())
    prices[once] = 0
    relaxed = solve_relaxed(problem.without(Launches).adding(Launches(prices)), state.clock)
    return 0 if (relaxed.sites == UNSOLVED).any() else _value(state, relaxed) + fixed


def _value(state: SearchState, relaxed: Relaxed) -> float:
    """The relaxed optimum's cost. Its placement may also be the best so far."""
    found, problem = state.consider(relaxed.sites), state.problem
    return found.parts["ops"] + sum(Boundaries.of(problem).cost(found).values()) + relaxed.launches


def _subsets(items: list[int]) -> Iterator[frozenset[int]]:
    return (frozenset(some) for size in range(len(items) + 1) for some in combinations(items, size))
