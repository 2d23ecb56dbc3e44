"""Lower bounds and placements from the relaxation."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from tac_opt.placement import Boundaries, Launches, OpCosts, Problem, Score, launch_costs
from tac_opt.placement.scoring import search_picks_order
from tac_opt.placement.terms import partition_caps
from tac_opt.solver.presolve.elimination import UNSOLVED
from tac_opt.solver.presolve.relaxation import Relaxed, solve_relaxed
from tac_opt.solver.state import SearchState

_MAX_SPLIT_DEVICES = 2


def solve_relaxation(state: SearchState) -> None:
    """Gives a bound and a placement, or settles the narrow components of a wide graph."""
    problem = state.problem
    relaxed = solve_relaxed(problem, state.clock)
    if (relaxed.sites != UNSOLVED).all():
        state.raise_bound(_tightened(state, problem, relaxed), "presolve")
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
    problem = problem.repriced(dict.fromkeys(problem.find(Launches), prices))
    relaxed = solve_relaxed(problem, state.clock)
    return 0 if (relaxed.sites == UNSOLVED).any() else _tightened(state, problem, relaxed, fixed)


def _tightened(state: SearchState, problem: Problem, relaxed: Relaxed, fixed: float = 0) -> float:
    """The relaxed optimum's cost, plus `fixed`. If that splits a device which may have only one
    partition, as the GPU of a deployed file, the relaxation is solved again without such splits."""
    found = state.consider(relaxed.sites)
    bound = _value(problem, found) + relaxed.launches + fixed
    single = [device for device, most in partition_caps(problem).items() if most == 1]
    is_split = any(order.launches.count(d) > 1 for order in found.schedules for d in single)
    # With more such devices the tables grow too large, and sweeps do better.
    if (
        len(single) == 1
        and is_split
        and bound < state.upper_bound
        and not search_picks_order(problem)
    ):
        relaxed = solve_relaxed(problem, state.clock, single[0])
        if (relaxed.sites != UNSOLVED).all():
            return _value(problem, state.consider(relaxed.sites)) + relaxed.launches + fixed
    return bound


def _value(problem: Problem, placed: Score) -> float:
    return placed.parts["ops"] + sum(Boundaries.of(problem).cost(placed).values())


def _subsets(items: list[int]) -> Iterator[frozenset[int]]:
    return (frozenset(some) for size in range(len(items) + 1) for some in combinations(items, size))
