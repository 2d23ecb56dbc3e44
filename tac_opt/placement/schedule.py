"""Orders the ops of a placed subgraph into the cheapest sequence of accelerator launches.

A launch runs every op of its device that is or becomes ready, and the CPU does the same between
launches: waiting never helps. So an order is just a sequence of devices.
"""

import heapq
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

CPU = 0
# The best sequence for several accelerators is NP-hard. After this many op visits, plus a few
# passes over the graph, the search finishes its most promising sequence instead.
SEARCH_EFFORT = 400_000
_LOOKBACK = 512  # ops, when looking for implied edges


@dataclass(frozen=True)
class Schedule:
    """An order for one subgraph. CPU stretches and partitions alternate, and are its stages."""

    launches: list[int]  # the device of each partition, in order
    stages: list[int]  # by op: 2k + 1 inside launch k; 2k on the CPU just before launch k


def schedule(
    ops: range,
    op_devices: Sequence[int],
    predecessors: Sequence[Sequence[int]],
    launch_costs: Sequence[float],
    caps: Mapping[int, int],
) -> Schedule:
    """The cheapest order within the caps, or without them if none meets them."""
    own = op_devices[ops.start : ops.stop]
    accelerators = sorted(set(own) - {CPU})
    if not accelerators:
        return Schedule([], [0] * len(ops))
    before = predecessors[ops.start : ops.stop]
    if ops.start:
        before = [[op - ops.start for op in earlier] for earlier in before]
    if len(accelerators) == 1:
        launches = accelerators * len(ops)
    else:
        search = _OrderSearch(own, before, {d: launch_costs[d] for d in accelerators})
        launches = search.best({d: caps[d] for d in accelerators if d in caps}) or search.best({})
    stages = _earliest_stages(own, before, launches)
    return Schedule(launches[: (max(stages) + 1) // 2], stages)


def _earliest_stages(
    op_devices: Sequence[int], predecessors: Sequence[Sequence[int]], launches: list[int]
) -> list[int]:
    openings: dict[int, list[int]] = {}
    for position, device in enumerate(launches):
        openings.setdefault(device, []).append(2 * position + 1)
    stages: list[int] = []
    for device, earlier in zip(op_devices, predecessors, strict=True):
        stage = 0
        for op in earlier:
            if stages[op] > stage:
                stage = stages[op]
        if device == CPU:
            stages.append(stage + (stage & 1))
        else:
            stages.append(openings[device][bisect_left(openings[device], stage)])
    return stages


@dataclass(slots=True)
class _State:
    ready: list[int]
    waiting: dict[int, int]  # ops with some predecessors done, and how many are left
    done: int
    counts: dict[int, int]
    parent: "_State | None" = None
    device: int = CPU


class _OrderSearch:
    """A* over sequences of launches, for the least launch cost and then the fewest launches."""

    def __init__(
        self,
        op_devices: Sequence[int],
        predecessors: Sequence[Sequence[int]],
        launch_costs: dict[int, float],
    ) -> None:
        self.op_devices = op_devices
        self.launch_costs = launch_costs
        self.degrees = [len(earlier) for earlier in predecessors]
        self.successors: list[list[int]] = [[] for _ in op_devices]
        for op, earlier in enumerate(predecessors):
            for other in earlier:
                self.successors[other].append(op)
        self.heights = {device: self._heights(device) for device in launch_costs}
        self.effort = 0

    def best(self, caps: dict[int, int]) -> list[int]:
        """The sequence, or nothing if none meets the caps."""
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
            key = (frozenset(state.ready), *(state.counts[device] for device in caps))
            if key in seen:
                continue
            seen.add(key)
            if self.effort < 0:
                queue.clear()
            for device in sorted({self.op_devices[op] for op in state.ready}):
                child = self._launch(state, device)
                least = {
                    number: child.counts[number] + max(map(h.__getitem__, child.ready), default=0)
                    for number, h in self.heights.items()
                }
                if all(least[number] <= cap for number, cap in caps.items()):
                    cost = sum(self.launch_costs[d] * n for d, n in least.items())
                    rank = (cost, sum(least.values()), -child.done, next(ticket))
                    heapq.heappush(queue, (*rank, child))
        return []

    def _heights(self, device: int) -> list[int]:
        """For each op, the most launches of `device` that any path from it needs."""
        op_devices, heights = self.op_devices, [0] * len(self.degrees)
        for op in reversed(range(len(heights))):
            height = is_on = op_devices[op] == device
            for later in self.successors[op]:
                needed = heights[later] + (is_on and op_devices[later] != device)
                if needed > height:
                    height = needed  # type: ignore[assignment]
            heights[op] = height
        return heights

    def _launch(self, state: _State, device: int) -> _State:
        counts = {**state.counts, device: state.counts[device] + 1}
        child = _State(state.ready, dict(state.waiting), state.done, counts, state, device)
        self._run(child, device)
        self._run(child, CPU)
        self.effort -= child.done - state.done + len(child.waiting) + len(child.ready)
        return child

    def _run(self, state: _State, device: int) -> None:
        pending, state.ready, waiting = list(state.ready), [], state.waiting
        for op in pending:
            if self.op_devices[op] != device:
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
            launches.append(state.device)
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
