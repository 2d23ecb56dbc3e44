"""Orders the ops of a placed subgraph into the cheapest sequence of accelerator launches.

A launch runs every op of its device that is or becomes ready, and the CPU does the same between
launches: waiting never helps. So an order is just a sequence of devices. Where some ops may not
share a call, it is a sequence of *lanes*: a device, and one group of ops that may.
"""

import heapq
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

CPU = 0
# The best sequence for several accelerators is NP-hard. After this many op visits, plus a few
# passes over the graph, the search finishes its most promising sequence instead.
SEARCH_EFFORT = 400_000
_LOOKBACK = 512  # ops, when looking for implied edges


class Lane(NamedTuple):
    """A device, with one group of ops that may share its calls."""

    device: int
    group: int = 0


@dataclass(frozen=True)
class Schedule:
    """An order for one subgraph. CPU stretches and partitions alternate, and are its stages.

    A stretch that had to be cut is several partitions of the CPU.
    """

    lanes: list[Lane]  # of each partition, in order
    stages: list[int]  # by op: 2k + 1 inside launch k; 2k on the CPU just before launch k

    @property
    def launches(self) -> list[int]:
        """The device of each partition that is not the CPU's."""
        return [lane.device for lane in self.lanes if lane.device != CPU]

    def members(self, first_op: int) -> list[list[int]]:
        """The ops of each stage."""
        members: list[list[int]] = [[] for _ in range(2 * len(self.lanes) + 1)]
        for op, stage in enumerate(self.stages, first_op):
            members[stage].append(op)
        return members


def schedule(
    ops: range,
    op_devices: Sequence[int],
    predecessors: Sequence[Sequence[int]],
    launch_costs: Sequence[float],
    caps: Mapping[int, int],
    groups: Mapping[int, int],
) -> Schedule:
    """The cheapest order within the caps, or without them if none meets them."""
    # Lanes go by number here. That of group 0 is the device's own.
    width, op_lanes = len(launch_costs), list(op_devices[ops.start : ops.stop])
    for op in (op for op in (ops if groups else ()) if op_devices[op] != CPU):
        op_lanes[op - ops.start] += width * groups.get(op, 0)
    devices = {lane: lane % width for lane in sorted(set(op_lanes) - {CPU})}
    if not devices:
        return Schedule([], [0] * len(ops))
    before = predecessors[ops.start : ops.stop]
    if ops.start:
        before = [[op - ops.start for op in earlier] for earlier in before]
    if len(devices) == 1:
        launches = [*devices] * len(ops)
    else:
        search = _OrderSearch(
            op_lanes, before, {lane: launch_costs[d] for lane, d in devices.items()}
        )
        lanes = {d: tuple(lane for lane in devices if devices[lane] == d) for d in caps}
        launches = search.best({lanes[d]: caps[d] for d in caps if lanes[d]}) or search.best({})
    stages = _earliest_stages(op_lanes, before, launches)
    used = launches[: (max(stages) + 1) // 2]
    return Schedule([Lane(lane % width, lane // width) for lane in used], stages)


def _earliest_stages(
    op_lanes: Sequence[int], predecessors: Sequence[Sequence[int]], launches: list[int]
) -> list[int]:
    openings: dict[int, list[int]] = {}
    for position, lane in enumerate(launches):
        openings.setdefault(lane, []).append(2 * position + 1)
    stages: list[int] = []
    for lane, earlier in zip(op_lanes, predecessors, strict=True):
        stage = 0
        for op in earlier:
            if stages[op] > stage:
                stage = stages[op]
        if lane == CPU:
            stages.append(stage + (stage & 1))
        else:
            stages.append(openings[lane][bisect_left(openings[lane], stage)])
    return stages


@dataclass(slots=True)
class _State:
    ready: list[int]
    waiting: dict[int, int]  # ops with some predecessors done, and how many are left
    done: int
    counts: dict[int, int]
    parent: "_State | None" = None
    lane: int = CPU


class _OrderSearch:
    """A* over sequences of launches, for the least launch cost and then the fewest launches."""

    def __init__(
        self,
        op_lanes: Sequence[int],
        predecessors: Sequence[Sequence[int]],
        launch_costs: dict[int, float],
    ) -> None:
        self.op_lanes = op_lanes
        self.launch_costs = launch_costs
        self.degrees = [len(earlier) for earlier in predecessors]
        self.successors: list[list[int]] = [[] for _ in op_lanes]
        for op, earlier in enumerate(predecessors):
            for other in earlier:
                self.successors[other].append(op)
        self.heights = {lane: self._heights(lane) for lane in launch_costs}
        self.effort = 0

    def best(self, caps: dict[tuple[int, ...], int]) -> list[int]:
        """The sequence, or nothing if none meets the caps, each of which some lanes share."""
        self.effort = SEARCH_EFFORT + 8 * len(self.degrees)
        sources = [op for op, degree in enumerate(self.degrees) if not degree]
        start = _State(sources, {}, 0, dict.fromkeys(self.launch_costs, 0))
        self._run(start, CPU)
        ticket = count()
        queue = [(0.0, 0, 0, next(ticket), start)]
        seen = set()
        while queue:
            state = heapq.heappop(queue)[-1]
            if not state.ready:
                return self._sequence(state)
            key = (frozenset(state.ready), *(sum(state.counts[n] for n in lanes) for lanes in caps))
            if key in seen:
                continue
            seen.add(key)
            if self.effort < 0:
                queue.clear()
            for lane in sorted({self.op_lanes[op] for op in state.ready}):
                child = self._launch(state, lane)
                least = {
                    number: child.counts[number] + max(map(h.__getitem__, child.ready), default=0)
                    for number, h in self.heights.items()
                }
                if all(sum(least[n] for n in lanes) <= cap for lanes, cap in caps.items()):
                    cost = sum(self.launch_costs[d] * n for d, n in least.items())
                    rank = (cost, sum(least.values()), -child.done, next(ticket))
                    heapq.heappush(queue, (*rank, child))
        return []

    def _heights(self, lane: int) -> list[int]:
        """For each op, the most launches of `lane` that any path from it needs."""
        op_lanes, heights = self.op_lanes, [0] * len(self.degrees)
        for op in reversed(range(len(heights))):
            height = is_on = op_lanes[op] == lane
            for later in self.successors[op]:
                needed = heights[later] + (is_on and op_lanes[later] != lane)
                if needed > height:
                    height = needed  # type: ignore[assignment]
            heights[op] = height
        return heights

    def _launch(self, state: _State, lane: int) -> _State:
        counts = {**state.counts, lane: state.counts[lane] + 1}
        child = _State(state.ready, dict(state.waiting), state.done, counts, state, lane)
        self._run(child, lane)
        self._run(child, CPU)
        self.effort -= child.done - state.done + len(child.waiting) + len(child.ready)
        return child

    def _run(self, state: _State, lane: int) -> None:
        pending, state.ready, waiting = list(state.ready), [], state.waiting
        for op in pending:
            if self.op_lanes[op] != lane:
                state.ready.append(op)
                continue
            state.done += 1
            for later in self.successors[op]:
                if left := waiting.pop(later, self.degrees[later]) - 1:
                    waiting[later] = left
                else:
                    pending.append(later)

    @staticmethod
    def _sequence(state: _State) -> list[int]:
        launches = []
        while state.parent is not None:
            launches.append(state.lane)
            state = state.parent
        return launches[::-1]


def direct_predecessors(predecessors: list[list[int]]) -> list[list[int]]:
    """Leaves out edges that a longer path implies: a transitive reduction, within a window."""
    ancestors: list[int] = []  # by op: bit k is set if the op k places before it precedes it
    direct: list[list[int]] = []
    window = (1 << _LOOKBACK) - 1
    for op, earlier in enumerate(predecessors):
        reached, kept = 0, []
        for other in reversed(earlier):
            if not reached >> (op - other) & 1:
                kept.append(other)
                reached |= ((ancestors[other] | 1) << min(op - other, _LOOKBACK)) & window
        ancestors.append(reached)
        direct.append(kept)
    return direct


def depths(predecessors: list[list[int]]) -> list[int]:
    """By op, the number of ops on the longest path that ends in it."""
    lengths: list[int] = []
    for earlier in predecessors:
        lengths.append(1 + max([lengths[op] for op in earlier], default=0))
    return lengths
