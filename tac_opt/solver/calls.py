"""What both ways to order launches in CP-SAT share: which ops each call has, and caps on that."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Array
from tac_opt.encode import Encoding, Expression, encode_term, sum_of
from tac_opt.placement import CPU, Boundaries, Lane, PartitionSize, Problem, Schedule
from tac_opt.placement.schedule import schedule
from tac_opt.placement.terms import launch_costs, partition_caps
from tac_opt.solver.presolve.paths import longest_paths, too_far_apart


class Calls:
    """The launches of one subgraph, in their order."""

    def __init__(self, encoding: Encoding, lanes: list[list[Lane]]) -> None:
        """`lanes` are those that each launch may be of."""
        self._encoding, self._lanes = encoding, lanes
        self._inside: list[dict[int, cp_model.IntVar]] = [{} for _ in lanes]  # by launch and op

    def _cap_sizes(self) -> None:
        """11. What a launch's ops add up to, with the largest of their floors, must fit."""
        encoding, model = self._encoding, self._encoding.model
        for cap in encoding.problem.find(PartitionSize):
            for k in (k for k, lanes in enumerate(self._lanes) if cap.device in dict(lanes)):
                taken = dict(self._taken(cap.device, k))
                hinted = (
                    cap.floors[use] for use, is_on in taken.items() if encoding.is_hinted(is_on)
                )
                floor = encoding.variable("floor", max(hinted, default=0), cap.most)
                for use in (use for use in taken if cap.floors[use]):
                    model.add(floor >= int(cap.floors[use])).only_enforce_if(taken[use])
                sizes = (int(cap.sizes[use]) * is_taken for use, is_taken in taken.items())
                model.add(sum_of([*sizes, floor]) <= cap.most)

    def _taken(self, device: int, k: int) -> Iterator[tuple[tuple[int, int], cp_model.IntVar]]:
        """An op and a site of the device, with whether the op is there and in that launch."""
        encoding = self._encoding
        for op, is_in in self._inside[k].items():
            sites = [s for s in encoding.takes[op] if encoding.problem.site_devices[s] == device]
            for site in sites:
                is_taken = is_in
                if len(sites) > 1 or len(self._lanes[k]) > 1:
                    hinted = encoding.is_hinted(is_in) and encoding.hint.sites[op] == site
                    is_taken = encoding.variable(f"op{op}_in{k}_at{site}", hinted)
                    encoding.model.add(is_taken >= is_in + encoding.takes[op][site] - 1)
                yield (op, site), is_taken

    def members(self, solver: cp_model.CpSolver) -> list[list[int]]:
        """The ops of each launch in the solver's solution, for those that have any."""
        found = (
            [op for op, is_in in members.items() if solver.value(is_in)] for members in self._inside
        )
        return list(filter(None, found))

    def exclude(self, ops: list[int], sites: Array) -> None:
        """Rules out a launch of just these ops, while they and their neighbours stay put."""
        encoding, term, near = self._encoding, Boundaries.of(self._encoding.problem), set(ops)
        if encoding.problem.changed[ops, sites[ops]].any():  # conversions depend on neighbours
            ends = np.vstack([term.reads, [*enumerate(term.producers.tolist())]])
            touching = np.isin(ends[:, 0], ends[np.isin(ends[:, 1], ops), 0])
            near |= set(ends[touching, 1].tolist()) - {encoding.problem.op_count}
        moved = sum_of(1 - encoding.takes[op][int(sites[op])] for op in sorted(near))
        for inside in (members for members in self._inside if members.keys() >= set(ops)):
            changes = (1 - is_in if op in ops else is_in for op, is_in in inside.items())
            encoding.model.add(sum_of([moved, *changes]) >= 1)


def schedules_of(problem: Problem, sites: Array, launches: list[list[int]]) -> list[Schedule]:
    """Orders in which ops share a call only if they share one of the launches."""
    numbers = {op: k for k, ops in enumerate(launches, 1) for op in ops}
    groups = {op: group + len(launches) for op, group in problem.groups.items() if group} | numbers
    stored_groups = {number: problem.groups.get(op, 0) for op, number in groups.items()}
    devices, prices = problem.site_devices[sites].tolist(), launch_costs(problem).tolist()
    found = [
        schedule(ops, devices, problem.predecessors, prices, partition_caps(problem), groups)
        for ops in problem.subgraphs
    ]
    return [
        replace(
            order,
            lanes=[Lane(device, stored_groups.get(group, 0)) for device, group in order.lanes],
        )
        for order in found
    ]


def fits(problem: Problem, sites: Array, ops: list[int]) -> bool:
    """The model knows only a lower bound for a cap that has a `measure`."""
    device = problem.site_devices[sites[ops[0]]]
    return all(cap.fits(sites, ops) for cap in problem.find(PartitionSize) if cap.device == device)


@encode_term.register
def _count_partitions_by_size(term: PartitionSize, encoding: Encoding) -> None:
    """11. Bounds the count of partitions from below, for a device where that count matters."""
    problem, model = encoding.problem, encoding.model
    if term.device == CPU or encoding.in_clauses or not encoding.counts_partitions(term.device):
        return
    usable = problem.usable & (problem.site_devices == term.device)
    sizes, floors = (
        np.where(usable, table, term.most + 1).min(axis=1) for table in (term.sizes, term.floors)
    )
    for subgraph, path in enumerate(longest_paths(problem)):
        ops = problem.subgraphs[subgraph]
        uses = [(op, site) for op in ops for site in encoding.takes[op] if usable[op, site]]
        size: Expression = sum_of(int(term.sizes[op, s]) * encoding.takes[op][s] for op, s in uses)
        count = encoding.partitions(subgraph, term.device)
        if term.most * len(ops) < 2**61:
            model.add(term.most * count >= size)
        for first, last in too_far_apart(problem, path, sizes, floors, term.most):
            lane = Lane(term.device, problem.groups.get(last, 0))
            if problem.groups.get(first, 0) == lane.group:
                levels = encoding.lane_levels[subgraph, lane]
                both = (
                    encoding.on_device(first, term.device)
                    + encoding.on_device(last, term.device)
                    - 1
                )
                model.add(levels[last] >= levels[first] + both)
