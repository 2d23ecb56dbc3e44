"""The CP-SAT steps that put launches in one order, and cap the size of each.

In a `Layout` the solver chooses each launch's lane. A stream has `Stages`, whose lanes are fixed.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Array
from tac_opt.encode import Encoding, Expression, encode_term, is_value, sum_of
from tac_opt.placement import CPU, Boundaries, Lane, PartitionSize, Problem, Schedule
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.schedule import schedule
from tac_opt.placement.terms import launch_costs, partition_caps

_MOST_SLOTS = 31
_WINDOW = 400  # ops; those that lie between two on a path are sought no further back
_HOST = Lane(CPU)


class LaunchOrder:
    """What both ways to order the launches of a subgraph share: which ops each has, and caps."""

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
    """Whether a launch meets its caps. For one with a `measure`, the model has only a bound."""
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
    for subgraph, path in enumerate(problem.longest_paths()):
        ops = problem.subgraphs[subgraph]
        uses = [(op, site) for op in ops for site in encoding.takes[op] if usable[op, site]]
        size: Expression = sum_of(int(term.sizes[op, s]) * encoding.takes[op][s] for op, s in uses)
        count = encoding.partitions(subgraph, term.device)
        if term.most * len(ops) < 2**61:
            model.add(term.most * count >= size)
        for first, last in _too_far_apart(problem, path, sizes, floors, term.most):
            lane = Lane(term.device, problem.groups.get(last, 0))
            if problem.groups.get(first, 0) == lane.group:
                levels = encoding.lane_levels[subgraph, lane]
                both = (
                    encoding.on_device(first, term.device)
                    + encoding.on_device(last, term.device)
                    - 1
                )
                model.add(levels[last] >= levels[first] + both)


class Layout(LaunchOrder):
    """8. Lays out launches of one lane each, and puts every op of those lanes into one."""

    def __init__(self, encoding: Encoding, subgraph: int, most: int) -> None:
        lanes, hint = encoding.counted_lanes(subgraph), encoding.hint.schedules[subgraph]
        super().__init__(encoding, [lanes] * most)
        hinted = [(2 * k + 1, lane) for k, lane in enumerate(hint.lanes) if lane in lanes][:most]
        hinted += [(-1, Lane(-1))] * (most - len(hinted))  # the stage and the lane of each launch
        self._launches = [
            {option: encoding.variable(f"launch{subgraph}_{k}", option == lane) for option in lanes}
            for k, (_, lane) in enumerate(hinted)
        ]
        for earlier, later in pairwise(
            [1, *(sum_of(launch.values()) for launch in self._launches)]
        ):
            encoding.model.add(earlier >= later)
        for lane in lanes:
            count = sum_of(launch[lane] for launch in self._launches)
            encoding.model.add(encoding.partitions_of(subgraph, lane) >= count)
        self._place_ops(subgraph, lanes, [stage for stage, _ in hinted])
        self._cap_sizes()

    def _place_ops(self, subgraph: int, lanes: list[Lane], hinted_stages: list[int]) -> None:
        """By launch, whether an op has reached it, and has passed it. So have its successors."""
        encoding, model = self._encoding, self._encoding.model
        start = encoding.problem.subgraphs[subgraph].start
        reached: dict[int, list[cp_model.IntVar]] = {}
        passed: dict[int, list[Expression]] = {}
        for op, is_on in encoding.on(subgraph, lanes).items():
            stage = encoding.hint.schedules[subgraph].stages[op - start]
            reached[op] = [
                encoding.variable(f"op{op}_reaches", 0 < launch_stage <= stage)
                for launch_stage in hinted_stages
            ]
            passed[op] = [*reached[op]]
            if not is_value(is_on, 0):
                inside = [
                    encoding.variable(f"op{op}_in", launch_stage == stage)
                    for launch_stage in hinted_stages
                ]
                passed[op] = [has - is_in for has, is_in in zip(reached[op], inside, strict=True)]
                model.add(sum_of(inside) == is_on)
                self._match_lanes(op, inside, lanes)
            following: list[Expression] = [*reached[op][1:], 0]
            for has_passed, reaches_next in zip(passed[op], following, strict=False):
                model.add(has_passed >= reaches_next)
            for earlier in (other for other in encoding.predecessors[op] if other in reached):
                for k in range(len(hinted_stages)):
                    model.add_implication(reached[earlier][k], reached[op][k])
                    model.add(passed[op][k] >= passed[earlier][k])

    def _match_lanes(self, op: int, inside: list[cp_model.IntVar], lanes: list[Lane]) -> None:
        encoding = self._encoding
        for members, is_in in zip(self._inside, inside, strict=True):
            members[op] = is_in
        for lane in (lane for lane in lanes if lane.group == encoding.problem.groups.get(op, 0)):
            if not is_value(on := encoding.on_device(op, lane.device), 0):
                for is_in, launch in zip(inside, self._launches, strict=True):
                    encoding.model.add(launch[lane] >= is_in + on - 1)


def slots_for(problem: Problem) -> dict[int, list[Lane]]:
    """By subgraph, a sequence that has every order of its launches as a subsequence.

    Empty if that is too long, or for no stream. In the largest subgraph, identical devices come in
    their order.
    """
    if ledger_of(problem) is None:
        return {}
    caps, slots = partition_caps(problem), dict[int, list[Lane]]()
    largest = max(problem.subgraphs, key=len)
    for subgraph, ops in ((n, ops) for n, ops in enumerate(problem.subgraphs) if ops):
        lanes = problem.lanes(ops)
        if not all(lane.device in caps for lane in lanes):
            return {}
        chains = {lane: [lane] * min(caps[lane.device], len(ops)) for lane in lanes}
        for alike in problem.interchangeable if ops is largest else ():
            twins = [lane for lane in lanes if lane.device in alike]
            if len(twins) == len(alike) and caps[alike[0]] == 1:
                chains[twins[0]] = [chains.pop(lane)[0] for lane in twins]
        slots[subgraph] = []
        for chain in sorted(chains.values(), key=len, reverse=True):
            slots[subgraph] = chain + [lane for slot in slots[subgraph] for lane in (slot, *chain)]
            if len(slots[subgraph]) > _MOST_SLOTS:
                return {}
    return slots


class Stages(LaunchOrder):
    """16. An op is in one stage, and in none before those of its predecessors."""

    def __init__(self, encoding: Encoding, subgraph: int, slots: list[Lane]) -> None:
        super().__init__(encoding, [[slot] for slot in slots])
        model, problem, ops = encoding.model, encoding.problem, encoding.problem.subgraphs[subgraph]
        has_host = problem.usable[ops.start : ops.stop, problem.site_devices == CPU].any()
        stages = [_HOST, *(lane for slot in slots for lane in (slot, _HOST))] if has_host else slots
        launches = [stage for stage, lane in enumerate(stages) if lane != _HOST]
        reached: dict[int, list[cp_model.IntVar]] = {}
        for op in ops:
            inside = self._one_stage(op, stages)
            reached[op] = self._reached(inside, len(stages))
            for earlier in encoding.predecessors[op]:
                for earlier_has, has_reached in zip(reached[earlier], reached[op], strict=True):
                    encoding.add_clause([has_reached], [earlier_has])
            for members, stage in zip(self._inside, launches, strict=True):
                members |= {op: inside[stage]} if stage in inside else {}
        used = [model.new_bool_var(f"slot{subgraph}_{k}") for k in range(len(slots))]
        for is_used, members in zip(used, self._inside, strict=True):
            for is_in in members.values():
                encoding.add_clause([is_used], [is_in])
        for lane in dict.fromkeys(slots):
            count = sum_of(used[k] for k, slot in enumerate(slots) if slot == lane)
            model.add(encoding.partitions_of(subgraph, lane) >= count)
        self._cap_sizes()

    def _one_stage(self, op: int, stages: list[Lane]) -> dict[int, cp_model.IntVar]:
        """By stage that it can take, whether it does."""
        encoding, inside = self._encoding, {}
        for device in range(encoding.problem.device_count):
            lane = Lane(device, encoding.problem.groups.get(op, 0) * (device != CPU))
            is_on = encoding.on_device(op, device)
            open_stages = [k for k, stage in enumerate(stages) if stage == lane]
            if len(open_stages) == 1 and isinstance(is_on, cp_model.IntVar):
                inside[open_stages[0]] = is_on
            elif not is_value(is_on, 0):
                inside |= {stage: encoding.model.new_bool_var("") for stage in open_stages}
                encoding.add_one_if([inside[stage] for stage in open_stages], is_on)
        return inside

    def _reached(self, inside: dict[int, cp_model.IntVar], count: int) -> list[cp_model.IntVar]:
        """For each stage but the first, whether the op is in that one or a later one."""
        encoding = self._encoding
        reached = [encoding.model.new_bool_var("") for _ in range(count - 1)]
        for earlier, later in pairwise(reached):
            encoding.add_clause([earlier], [later])
        for stage in range(count):
            this, following = reached[max(stage - 1, 0) : stage], reached[stage : stage + 1]
            is_in = [inside[stage]] if stage in inside else []
            encoding.add_clause([*is_in, *following], this)
            if is_in and this:
                encoding.add_clause(this, is_in)
            if is_in and following:
                encoding.add_clause([], [*is_in, *following])
        return reached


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
