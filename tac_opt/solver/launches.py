"""The CP-SAT steps that lay launches out in one order, and that cap the size of each."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Array
from tac_opt.encode import Encoding, Expression, encode_term, is_value, sum_of
from tac_opt.placement import CPU, Boundaries, Lane, PartitionSize, Problem, Schedule, Score
from tac_opt.placement.schedule import schedule
from tac_opt.placement.terms import launch_costs, partition_caps
from tac_opt.solver.presolve.paths import longest_paths

_WINDOW = 400  # ops; those that lie between two on a path are sought no further back


class Layout:
    """8. Lays out launches of one lane each, and puts every op of those lanes into one."""

    def __init__(self, encoding: Encoding, subgraph: int, most: int) -> None:
        self._encoding, self._subgraph, model = encoding, subgraph, encoding.model
        lanes, hint = encoding.counted_lanes(subgraph), encoding.hint.schedules[subgraph]
        hinted = [(2 * k + 1, lane) for k, lane in enumerate(hint.lanes) if lane in lanes]
        hinted += [(-1, Lane(-1))] * (most - len(hinted))  # the stage and the lane of each launch
        self._hinted_stages = [stage for stage, _ in hinted[:most]]
        self.lanes = [
            {own: encoding.variable(f"launch{subgraph}_{k}", own == lane) for own in lanes}
            for k, (_, lane) in enumerate(hinted[:most])
        ]
        for earlier, later in pairwise([1, *(sum_of(own.values()) for own in self.lanes)]):
            model.add(earlier >= later)
        for lane in lanes:
            count = sum_of(launch[lane] for launch in self.lanes)
            model.add(encoding.partitions_of(subgraph, lane) >= count)
        self.inside: dict[int, list[Expression]] = {}  # by op and launch
        self._place_ops(lanes)
        for cap in encoding.problem.find(PartitionSize):
            if any(lane.device == cap.device for lane in lanes):
                self._cap_sizes(cap)

    def _place_ops(self, lanes: list[Lane]) -> None:
        """By launch, whether an op is in it or after it. That holds for its successors too."""
        encoding, model, problem = self._encoding, self._encoding.model, self._encoding.problem
        start, stages = problem.subgraphs[self._subgraph].start, self._hint.stages
        reached: dict[int, list[cp_model.IntVar]] = {}
        passed: dict[int, list[Expression]] = {}
        for op, is_on in encoding.on(self._subgraph, lanes).items():
            hinted = [(0 < own <= stages[op - start], own) for own in self._hinted_stages]
            reached[op] = [encoding.variable(f"op{op}_reaches", has) for has, _ in hinted]
            passed[op] = [*reached[op]]
            if not is_value(is_on, 0):
                self.inside[op] = [
                    encoding.variable(f"op{op}_in", own == stages[op - start]) for _, own in hinted
                ]
                passed[op] = [a - b for a, b in zip(reached[op], self.inside[op], strict=True)]
                model.add(sum_of(self.inside[op]) == is_on)
                self._match_lanes(op, lanes)
            following: list[Expression] = [*reached[op][1:], 0]
            for has_passed, reaches_next in zip(passed[op], following, strict=False):
                model.add(has_passed >= reaches_next)
            for earlier in (other for other in encoding.predecessors[op] if other in reached):
                for k in range(len(self.lanes)):
                    model.add_implication(reached[earlier][k], reached[op][k])
                    model.add(passed[op][k] >= passed[earlier][k])

    def _match_lanes(self, op: int, lanes: list[Lane]) -> None:
        encoding = self._encoding
        for lane in (lane for lane in lanes if lane.group == encoding.problem.groups.get(op, 0)):
            if not is_value(on := encoding.at(op, encoding.sites_of([lane.device])), 0):
                for is_in, launch in zip(self.inside[op], self.lanes, strict=True):
                    encoding.model.add(launch[lane] >= is_in + on - 1)

    def _cap_sizes(self, cap: PartitionSize) -> None:
        """11. What a launch's ops add up to, with the largest of their floors, must fit."""
        encoding, model = self._encoding, self._encoding.model
        for k in range(len(self.lanes)):
            taken = list(self._taken(cap.device, k))
            sizes = [int(cap.sizes[op, site]) * is_in for op, site, is_in, _ in taken]
            floors = [int(cap.floors[op, site]) for op, site, _, hinted in taken if hinted]
            floor = encoding.variable("floor", max(floors, default=0), cap.most)
            for op, site, is_in, _ in (own for own in taken if cap.floors[own[:2]]):
                model.add(floor >= int(cap.floors[op, site]) * is_in)
            model.add(sum_of([*sizes, floor]) <= cap.most)

    def _taken(self, device: int, k: int) -> Iterator[tuple[int, int, Expression, bool]]:
        """An op, a site, whether the op is there in launch k, and that under the hint."""
        encoding, problem = self._encoding, self._encoding.problem
        start, is_alone = problem.subgraphs[self._subgraph].start, len(self.lanes[k]) == 1
        for op, inside in self.inside.items():
            sites = [site for site in encoding.takes[op] if problem.site_devices[site] == device]
            is_hinted = self._hint.stages[op - start] == self._hinted_stages[k]
            for site in sites:
                hinted, is_in = is_hinted and encoding.hint.sites[op] == site, inside[k]
                if len(sites) > 1 or not is_alone:
                    is_in = encoding.variable(f"op{op}_in{k}_at{site}", hinted)
                    encoding.model.add(is_in >= inside[k] + encoding.takes[op][site] - 1)
                yield op, site, is_in, hinted

    @property
    def _hint(self) -> Schedule:
        return self._encoding.hint.schedules[self._subgraph]

    def members(self, solver: cp_model.CpSolver) -> list[list[int]]:
        """The ops of each launch, in the solver's solution."""
        launches = range(len(self.lanes))
        return [[op for op, own in self.inside.items() if solver.value(own[k])] for k in launches]

    def exclude(self, ops: list[int], sites: Array) -> None:
        """Rules out a launch of just these ops, while they and their neighbours stay put."""
        encoding, term = self._encoding, Boundaries.of(self._encoding.problem)
        near = set(ops)
        if encoding.problem.changed[ops, sites[ops]].any():  # conversions depend on neighbours
            ends = np.vstack([term.reads, [*enumerate(term.producers.tolist())]])
            touching = np.isin(ends[:, 0], ends[np.isin(ends[:, 1], ops), 0])
            near = set(ends[touching, 1].tolist()) - {encoding.problem.op_count} | near
        moved = sum_of(1 - encoding.takes[op][int(sites[op])] for op in sorted(near))
        for k in range(len(self.lanes)):
            changes = (1 - own[k] if op in ops else own[k] for op, own in self.inside.items())
            encoding.model.add(sum_of([moved, *changes]) >= 1)


def schedules_of(problem: Problem, sites: Array, launches: list[list[int]]) -> list[Schedule]:
    """Orders in which ops share a call only if they share one of the launches."""
    numbers = {op: k for k, ops in enumerate(launches, 1) for op in ops}
    groups = {op: group + len(launches) for op, group in problem.groups.items() if group} | numbers
    own_groups = {number: problem.groups.get(op, 0) for op, number in groups.items()}
    devices, prices = problem.site_devices[sites].tolist(), launch_costs(problem).tolist()
    found = [
        schedule(ops, devices, problem.predecessors, prices, partition_caps(problem), groups)
        for ops in problem.subgraphs
    ]
    return [
        replace(own, lanes=[Lane(device, own_groups.get(group, 0)) for device, group in own.lanes])
        for own in found
    ]


def too_large(problem: Problem, placed: Score, launches: list[list[int]]) -> list[list[int]]:
    """Those that the model took to fit, though their `measure` says otherwise."""
    caps, devices = problem.find(PartitionSize), problem.site_devices[placed.sites]
    return [
        ops
        for ops in filter(None, launches)
        if not all(cap.fits(placed.sites, ops) for cap in caps if cap.device == devices[ops[0]])
    ]


@encode_term.register
def _count_partitions_by_size(term: PartitionSize, encoding: Encoding) -> None:
    """11. Bounds the count of partitions from below, for a device where that count matters."""
    problem, model = encoding.problem, encoding.model
    if term.device == CPU or not encoding.counts_partitions(term.device):
        return
    usable = problem.usable & (problem.site_devices == term.device)
    sizes, floors = (
        np.where(usable, own, term.most + 1).min(axis=1) for own in (term.sizes, term.floors)
    )
    for subgraph, (ops, path) in enumerate(
        zip(problem.subgraphs, longest_paths(problem), strict=True)
    ):
        uses = [(op, site) for op in ops for site in encoding.takes[op] if usable[op, site]]
        size = sum_of(int(term.sizes[op, site]) * encoding.takes[op][site] for op, site in uses)
        count = encoding.partitions(subgraph, term.device)
        if term.most * len(ops) < 2**61:
            model.add(term.most * count >= size)
        sites = encoding.sites_of([term.device])
        for first, last in _too_far_apart(problem, path, sizes, floors, term.most):
            lane = Lane(term.device, problem.groups.get(last, 0))
            if problem.groups.get(first, 0) == lane.group:
                levels = encoding.lane_levels[subgraph, lane]
                both = encoding.at(first, sites) + encoding.at(last, sites) - 1
                model.add(levels[last] >= levels[first] + both)


def _too_far_apart(
    problem: Problem, path: list[int], sizes: Array, floors: Array, most: int
) -> Iterator[tuple[int, int]]:
    """A partition with two ops has all that lie between them. For each op on the path, this gives
    the nearest one before it with which that would be too much."""
    on_path = {op: position for position, op in enumerate(path)}
    follows: dict[int, int] = {}  # by op, the last position on the path that is it or precedes it
    for op in range(path[0], path[-1] + 1) if path else ():
        before = (follows.get(earlier, -1) for earlier in problem.predecessors[op])
        follows[op] = on_path.get(op, max(before, default=-1))
    for last in path[1:]:
        ancestors = {last}
        for op in range(last, max(last - _WINDOW, path[0]) - 1, -1):
            if op in ancestors:
                ancestors.update(problem.predecessors[op])
        size = floor = 0
        between = sorted(
            (op for op in ancestors if follows.get(op, -1) >= 0), key=follows.__getitem__
        )
        for op in reversed(between):
            size, floor = size + int(sizes[op]), max(floor, int(floors[op]))
            if size + floor > most:
                if (first := path[follows[op]]) != last:
                    yield first, last
                break
