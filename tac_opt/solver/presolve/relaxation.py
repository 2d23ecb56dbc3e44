"""Bounds and placements from the problem without its limits, which elimination can solve.

Launches are counted along one longest path of each subgraph. Any order must launch a device each
time a path enters it, so the optimum is a lower bound. It is exact if ops off that path add no
launch, as always when the graph has only one order.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.placement import Boundaries, Launches, OpCosts, Problem, Score, launch_costs
from tac_opt.placement.schedule import direct_predecessors
from tac_opt.placement.scoring import search_picks_order
from tac_opt.placement.terms import launch_runs, partition_caps
from tac_opt.solver.presolve.elimination import UNSOLVED, FactorGraph, minimize
from tac_opt.solver.state import SearchState

_MAX_SPLIT_DEVICES = 2
_TABLE_CELLS = 250  # a tensor with more readers than fit one such table gets switches instead


@dataclass(frozen=True)
class _Relaxed:
    sites: Array  # UNSOLVED where the graph was too wide
    launches: float  # along the longest paths


def solve_relaxation(state: SearchState) -> None:
    """Gives a bound and a placement, or settles the narrow components of a wide graph."""
    problem = state.problem
    relaxed = _solve_relaxed(problem, state.clock)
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
    relaxed = _solve_relaxed(problem, state.clock)
    return 0 if (relaxed.sites == UNSOLVED).any() else _tightened(state, problem, relaxed, fixed)


def _tightened(state: SearchState, problem: Problem, relaxed: _Relaxed, fixed: float = 0) -> float:
    """The relaxed optimum's cost, plus `fixed`. If that splits a device which may have only one
    partition, as the GPU of a deployed file, the relaxation is solved again without such splits."""
    found = state.consider(relaxed.sites)
    bound = _value(problem, found) + relaxed.launches + fixed
    single = [device for device, most in partition_caps(problem).items() if most == 1]
    is_split = any(order.launches.count(d) > 1 for order in found.schedules for d in single)
    # With more such devices the tables grow too large, and the beam search does better.
    if (
        len(single) == 1
        and is_split
        and bound < state.upper_bound
        and not search_picks_order(problem)
    ):
        relaxed = _solve_relaxed(problem, state.clock, single[0])
        if (relaxed.sites != UNSOLVED).all():
            return _value(problem, state.consider(relaxed.sites)) + relaxed.launches + fixed
    return bound


def _value(problem: Problem, placed: Score) -> float:
    return placed.parts["ops"] + sum(Boundaries.of(problem).cost(placed).values())


def _subsets(items: list[int]) -> Iterator[frozenset[int]]:
    return (frozenset(some) for size in range(len(items) + 1) for some in combinations(items, size))


def _solve_relaxed(problem: Problem, clock: Clock, convex: int | None = None) -> _Relaxed:
    """Exact for the relaxation, in every component that is narrow enough. No path may leave the
    `convex` device and return to it, just as none can where that has a single partition."""
    boundaries = Boundaries.of(problem)
    caller = np.arange(len(problem.site_devices)) == boundaries.caller_site
    usable = np.vstack([problem.usable, caller])
    sizes = usable.sum(axis=1)
    graph = FactorGraph(sizes, max(2, int(sizes.max())))
    # [op, value]: the site that each value of an op's variable stands for.
    sites = np.argsort(~usable, axis=1, kind="stable")[:, np.arange(graph.width) % usable.shape[1]]
    sites = np.where(np.arange(graph.width) < sizes[:, None], sites, sites[:, :1])

    graph.unary[:-1] += np.take_along_axis(problem.op_costs.prices, sites[:-1], axis=1)
    _add_boundaries(graph, boundaries, sites)
    if convex is not None:
        _forbid_returns(graph, problem, problem.site_devices[sites[:-1]] == convex)
    steps, entry_costs = _path_steps(problem), _entry_costs(problem)
    # No call goes on from the caller, who starts each path, or into another group.
    groups = np.append(np.zeros(problem.op_count, int), -1)
    groups[list(problem.groups)] = list(problem.groups.values())
    is_cut = groups[steps[:, 0]] != groups[steps[:, 1]]
    sources = np.where(is_cut[:, None], -1, sites[steps[:, 0]])
    runs = launch_runs(problem)[steps[:, 1]]
    entries = entry_costs[sources[:, :, None], sites[steps[:, 1]][:, None, :]]
    graph.add(steps, runs[:, None, None] * entries)

    values = minimize(graph, clock)[: problem.op_count]
    chosen = np.where(values == UNSOLVED, UNSOLVED, sites[np.arange(len(values)), values])
    ends = np.append(chosen, -1)[steps]
    return _Relaxed(chosen, float(runs @ entry_costs[np.where(is_cut, -1, ends[:, 0]), ends[:, 1]]))


def _add_boundaries(graph: FactorGraph, term: Boundaries, sites: Array) -> None:
    tensors, readers = term.reads.T
    bits = np.left_shift(1, sites)
    is_free = graph.sizes[readers] > 1
    fixed_bits = np.zeros(len(term.producers), np.int64)
    np.bitwise_or.at(fixed_bits, tensors[~is_free], bits[readers[~is_free], 0])
    tensors, readers = tensors[is_free], readers[is_free]
    counts = np.bincount(tensors, minlength=len(fixed_bits))
    triggers = term.reader_sites

    def prices_of(some: Array) -> Array:
        """[tensor, charge, the producer's value]"""
        by_site = term.prices[term.price_rows[some]]
        return np.take_along_axis(by_site, sites[term.producers[some]][:, None, :], axis=2)

    most = max(2, int(np.log(_TABLE_CELLS) / np.log(graph.width)) - 1)
    for count in range(most + 1):
        group = np.flatnonzero(counts == count)
        group_readers = readers[counts[tensors] == count].reshape(len(group), count)
        present = fixed_bits[group, None]
        for column in group_readers.T:
            joint = present[:, :, None] | bits[column][:, None, :]
            present = joint.reshape(len(group), present.shape[1] * graph.width)
        due = (present[:, :, None] & triggers) != 0
        graph.add(np.column_stack([group_readers, term.producers[group]]), due @ prices_of(group))

    # For a tensor with many readers, a switch for each charge says whether it is paid.
    busy, reads_busy = np.flatnonzero(counts > most), counts[tensors] > most
    positions = np.searchsorted(busy, tensors[reads_busy])
    readers, prices = readers[reads_busy], prices_of(busy)
    is_on = np.arange(graph.width) == 1
    for charge, trigger in enumerate(triggers):
        is_certain = (fixed_bits[busy] & trigger) != 0
        graph.add(term.producers[busy[is_certain], None], prices[is_certain, charge])
        needs = (bits[readers] & trigger) != 0
        matters = needs.any(axis=1) & (~is_certain & prices[:, charge].any(axis=1))[positions]
        undecided, owners = np.unique(positions[matters], return_inverse=True)
        switches = graph.add_switches(len(undecided))
        paying = np.column_stack([term.producers[busy[undecided]], switches])
        graph.add(paying, prices[undecided, charge][:, :, None] * is_on)
        needing = np.column_stack([readers[matters], switches[owners]])
        graph.add(needing, np.where(needs[matters][:, :, None] & ~is_on, np.inf, 0))


def _forbid_returns(graph: FactorGraph, problem: Problem, is_there: Array) -> None:
    """A switch for each op says that it comes after the device. `is_there` is [op, value]."""
    is_on, after = np.arange(graph.width) == 1, graph.add_switches(problem.op_count)
    direct = enumerate(direct_predecessors(problem.predecessors))
    edges = np.array([(first, op) for op, earlier in direct for first in earlier], np.int64)
    sources, targets = edges.reshape(-1, 2).T

    def forbid(variables: list[Array], cases: Array) -> None:
        graph.add(np.column_stack(variables), np.where(cases, np.inf, 0))

    forbid([np.arange(problem.op_count), after], is_there[:, :, None] & is_on)
    forbid([after[sources], after[targets]], np.tile(is_on[:, None] & ~is_on, (len(sources), 1, 1)))
    leaves = is_there[sources][:, :, None] & ~is_there[targets][:, None, :]
    forbid([sources, targets, after[targets]], leaves[..., None] & ~is_on)


def _entry_costs(problem: Problem) -> Array:
    """[previous site, site]; the last row is for an op that must start a call."""
    devices = problem.site_devices
    launches = launch_costs(problem)[devices]
    return np.where(np.append(devices, -1)[:, None] == devices, 0, launches)


def _path_steps(problem: Problem) -> Array:
    """Pairs of consecutive ops along a longest path of each subgraph, from the caller on."""
    paths = problem.longest_paths() if launch_costs(problem).any() else []
    steps = [step for path in paths for step in pairwise([problem.op_count, *path])]
    return np.array(steps, np.int64).reshape(-1, 2)
