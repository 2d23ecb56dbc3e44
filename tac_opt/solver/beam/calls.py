"""Follows which call each op falls into, for the launches and for each call's copies of weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import reduce
from itertools import pairwise
from operator import or_

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import CPU, Lane, Problem
from tac_opt.placement.schedule import direct_predecessors
from tac_opt.placement.scoring import search_picks_order
from tac_opt.placement.terms import partition_caps
from tac_opt.solver.beam.rows import Rows
from tac_opt.solver.beam.steps import Shared, StepTables

_MOST_LAYOUTS = 1200
_MOST_LAUNCHES = 24
Layout = tuple[Lane, ...]
_MOST_READY = 6  # kinds of op that could run next; with more, the earliest stage is not sought
# What is known of a call, or of a copy of a buffer, along the longest path.
_NONE, _OFF_THE_PATH, _CURRENT, _PAST = range(4)
_ON_PATH_PAYS, _OFF_PATH_PAYS = np.array([1, 0, 0, 1]), np.array([1, 0, 0, 0])


def list_layouts(problem: Problem, ops: range, alike: list[list[int]]) -> list[Layout] | None:
    """The orders of launches, or None if too many. `alike` devices first appear in order."""
    caps, lanes = partition_caps(problem), problem.lanes(ops)
    if not all(lane.device in caps for lane in lanes):
        return None
    follows = {later: earlier for devices in alike for earlier, later in pairwise(devices)}
    layouts: list[Layout] = [()]
    for layout in layouts:
        used = [lane.device for lane in layout]
        for lane in lanes if len(layout) < len(ops) else ():
            is_due = lane.device not in follows or follows[lane.device] in used
            if is_due and used.count(lane.device) < caps[lane.device]:
                layouts.append((*layout, lane))
        if len(layouts) > _MOST_LAYOUTS or len(layout) > _MOST_LAUNCHES:
            return None
    return layouts


class Layouts:
    """Every order of launches within the caps, as tables. Stages count as in a `Schedule`.

    Lane 0 is the CPU's, and lane 1 stands for any that no layout has.
    """

    def __init__(self, problem: Problem, layouts: list[Layout], launches: Array) -> None:
        """`launches` is [device, quantity]."""
        numbers = {layout: number for number, layout in enumerate(layouts)}
        lanes = sorted({lane for layout in layouts for lane in layout})
        self._lanes = {None: 0} | {lane: number for number, lane in enumerate(lanes, 2)}
        self.stage_count = 2 * len(layouts[-1]) + 1
        shape, stages = (len(layouts), self.stage_count), np.arange(self.stage_count)
        self.last_stages = np.array([2 * len(layout) - 1 for layout in layouts])
        # By layout and stage: the first stage from there on for each lane, or -1.
        self.stages = np.full((*shape, len(lanes) + 2), -1)
        self.stages[:, :, 0] = stages + (stages & 1)
        self.amounts_after: Array = np.zeros((*shape, launches.shape[1]))
        # The layout that has the same future, if no op can come before that stage.
        self.sorted_before = np.zeros(shape, np.int64)
        self.rest_from = np.zeros(shape, np.int64)  # the same for equal launches from that stage on
        rests: dict[Layout, int] = {}
        self.closed: Array = np.zeros((*shape, problem.device_count), bool)
        longer: dict[tuple[int, int], list[int]] = {}
        caps = partition_caps(problem)
        for number, layout in enumerate(layouts):
            devices = [lane.device for lane in layout]
            full = [device for device, most in caps.items() if devices.count(device) == most]
            self.closed[number][:, full] = True
            for position, lane in reversed(list(enumerate(layout))):
                self.stages[number, : 2 * position + 2, self._lanes[lane]] = 2 * position + 1
                self.amounts_after[number, : 2 * position + 1] += launches[lane.device]
                self.closed[number, : 2 * position + 2, lane.device] = False
            for past in range(len(layout) + 1):
                same = numbers[(*sorted(layout[:past]), *layout[past:])]
                self.sorted_before[number, 2 * past :] = same
                self.rest_from[number, 2 * past :] = rests.setdefault(layout[past:], len(rests))
                if past < len(layout) and layout[-1] not in layout[past:-1]:
                    key = numbers[layout[:past]], self._lanes[layout[-1]]
                    longer.setdefault(key, []).append(number)
        # From here on, these have a layout and a stage as one index, on their last axis.
        self.amounts = self.amounts_after[:, 0].T.copy()
        self.amounts_after = self.amounts_after.reshape(-1, launches.shape[1]).T.copy()
        self.closed = self.closed.reshape(-1, problem.device_count).T.copy()
        # By layout and lane, a range of `_longer`: those that go on to one more launch of the lane.
        self._starts, self._counts, self._direct = np.zeros(
            (3, len(layouts), len(lanes) + 2), np.int64
        )
        flat: list[int] = []
        for key, extensions in longer.items():
            self._starts[key], self._counts[key] = len(flat), len(extensions)
            self._direct[key] = len(layouts[extensions[0]]) == len(layouts[key[0]]) + 1
            flat += extensions
        self._longer = np.array([*flat, 0])

    def number(self, lane: Lane | None) -> int:
        return self._lanes.get(lane, 1)

    def extended(
        self, layouts: Array, lanes: Array, needed: Array, may_skip: bool
    ) -> tuple[Array, Array]:
        """Rows, each once for each way to add a launch of its lane if that is `needed`, and their
        layouts. Unless it `may_skip`, no other launch is added before that one."""
        counts = np.where(needed, (self._counts if may_skip else self._direct)[layouts, lanes], 1)
        rows = np.repeat(np.arange(len(counts)), counts)
        choices = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        longer = self._longer[self._starts[layouts, lanes][rows] + choices]
        return rows, np.where(needed[rows], longer, layouts[rows])


class Calls:
    """For one subgraph, along its longest path. That gives lower bounds, which are exact unless
    ops off the path need further calls."""

    def __init__(self, tables: StepTables, subgraph: int, alike: list[list[int]]) -> None:
        """`alike` are devices that are to be used in order."""
        self._tables, self._problem, self._alike = tables, tables.problem, alike
        self._launches = tables.quantities.of_launches(subgraph)
        self._path = tables.paths[subgraph]
        self._before = dict(zip(self._path, [self._path[0], *self._path], strict=False))
        launched = np.flatnonzero(self._launches.any(axis=1)).tolist()
        self._followed = sorted(set(launched).union(*alike))
        self._open: dict[Shared, None] = {}

    def settle(self, rows: Rows, op: int) -> None:
        devices = self._problem.site_devices[self._tables.sites[op]]
        for earlier, later in (pair for twins in self._alike for pair in pairwise(twins)):
            is_in_order = (devices[rows[op]] != later) | (rows["call", earlier] != _NONE)
            rows.take(np.flatnonzero(is_in_order))
        row_devices, groups = devices[rows[op]], self._problem.groups
        if op in self._before:
            is_cut = groups.get(op, 0) != groups.get(self._before[op], 0)
            ending = [(("call", device), device) for device in self._followed]
            for name, device in [*ending, *((item, item.pool.device) for item in self._open)]:
                ends = (rows[name] == _CURRENT) & (is_cut | (row_devices != device))
                rows[name] = np.where(ends, _PAST, rows[name])
        for device in self._followed:
            pays = self._pays(rows, ("call", device), op, row_devices == device)
            rows.amounts += self._launches[device, :, None] * pays

    def needs_copy(self, rows: Rows, item: Shared, op: int, left: int) -> Array:
        """`left` has a bit for each of its users that is still to come."""
        pays = self._pays(rows, item, op, item.takes[op][rows[op]])
        self._open[item] = None
        if not left:
            del self._open[item]
        return pays

    def _pays(self, rows: Rows, name: Hashable, op: int, uses: Array) -> Array:
        known, is_on_path = rows[name], op in self._before
        pays = (_ON_PATH_PAYS if is_on_path else _OFF_PATH_PAYS)[known] * uses
        rows[name] = np.where(uses, _CURRENT, known) if is_on_path else known + pays
        return np.asarray(pays)

    def less_prepaid(self, rows: Rows) -> Array:
        """The amounts without launches that the path may still enter, which estimates count."""
        amounts = rows.amounts.copy()
        for device in self._followed:
            amounts -= self._launches[device, :, None] * (rows["call", device] == _OFF_THE_PATH)
        return amounts

    def close_past(self, rows: Rows) -> Array | None:
        """Forgets what no op to come can tell apart. Returns, by [device, row], whether the
        device can take no further op of the subgraph."""
        return None

    def without_past(self, rows: Rows) -> dict[Hashable, Array]:
        """Columns as they would be if the launches that no op can join had never been."""
        return {}

    def finish(self, rows: Rows) -> None:
        for device in self._followed:
            rows.drop(("call", device))


class OrderedCalls(Calls):
    """Exact, for a subgraph in which every accelerator has a cap. A row holds its order of
    launches, and each op takes the first that it can, as in a schedule."""

    def __init__(self, tables: StepTables, subgraph: int, layouts: Layouts) -> None:
        super().__init__(tables, subgraph, [])
        self._layouts, problem = layouts, tables.problem
        ops, steps = problem.subgraphs[subgraph], tables.order[subgraph]
        self._early = {step.op for step in steps if not step.settles}
        self._predecessors = direct_predecessors(problem.predecessors)
        self._successors: dict[int, list[int]] = {op: [] for op in ops}
        self._descendants: dict[int, int] = {}  # by op, a bit for it and for each that follows it
        for op in reversed(ops):
            following = (self._descendants[later] for later in self._successors[op])
            self._descendants[op] = reduce(or_, following, 1 << op)
            for earlier in self._predecessors[op]:
                self._successors[earlier].append(op)
        self._unsettled = sum(1 << op for op in ops)
        self._waiting = {op: len(self._predecessors[op]) for op in ops}
        self._readers = Counter(
            e for op in ops if op not in self._early for e in self._predecessors[op]
        )
        self._ready = Counter(self._sources(op) for op in ops if not self._waiting[op])
        self._staged: dict[Hashable, None] = {}  # the columns that hold stages
        self._settled: int | None = None
        self._earliest: Array | None = None  # by row, the first stage that an op can still take
        self._held: dict[Shared, None] = {}
        # The count of past launches must then be a quantity, and their order must not matter.
        is_counted = any(number == subgraph for number, _ in tables.quantities.counts)
        self._may_forget = is_counted and not problem.interchangeable
        self._counts_once = search_picks_order(problem)  # then an op need not take the first launch

    def _sources(self, op: int) -> tuple[Hashable, ...]:
        """The columns whose largest is the earliest stage that the op can take."""
        if op in self._early:
            return (("floor", op),)
        return tuple(("stage", earlier) for earlier in self._predecessors[op])

    def _floor(self, rows: Rows, sources: tuple[Hashable, ...]) -> Array:
        return reduce(np.maximum, (rows[name] for name in sources or [None]))

    def settle(self, rows: Rows, op: int) -> None:
        layouts, problem, self._settled = self._layouts, self._problem, op
        devices, group = problem.site_devices[self._tables.sites[op]], problem.groups.get(op, 0)
        by_value = [layouts.number(Lane(d, group) if d != CPU else None) for d in devices.tolist()]
        lanes, layout = np.array(by_value)[rows[op]], rows["layout"]
        cells = layout * layouts.stage_count + self._floor(rows, self._sources(op))
        stages = layouts.stages.take(cells * layouts.stages.shape[2] + lanes)
        # A launch of another lane can come first only if some op is left to fill it.
        may_skip = bool(self._unsettled & ~self._descendants[op])
        if (stages < 0).any():
            sources, longer = layouts.extended(layout, lanes, stages < 0, may_skip)
            added = layouts.amounts.take(longer, 1) - layouts.amounts.take(layout[sources], 1)
            stages = np.where(stages[sources] < 0, layouts.last_stages[longer], stages[sources])
            rows.take(sources)
            rows.amounts += added
            rows["layout"] = longer
        self._write(rows, ("stage", op), stages)
        for later in self._early.intersection(self._successors[op]):
            self._write(rows, ("floor", later), np.maximum(rows["floor", later], stages))
        if op in self._before:
            rows["path"] = stages if op != self._path[-1] else 0 * stages + layouts.stage_count - 1
            rows.make_incidental("path")

    def _write(self, rows: Rows, name: Hashable, stages: Array) -> None:
        rows[name], self._staged[name] = stages, None

    def needs_copy(self, rows: Rows, item: Shared, op: int, left: int) -> Array:
        """The item's column has a bit for each launch that holds a copy."""
        takes, held = item.takes[op][rows[op]], rows[item]
        if self._counts_once:
            rows[item] = held | takes
            return np.asarray(takes & (held == 0))
        new = (1 << rows["stage", op] // 2) * takes & ~held
        held = held | new
        for earlier in [op, *(() if op in self._early else self._predecessors[op])]:
            if not left & ~self._descendants[earlier]:
                held &= -1 << rows["stage", earlier] // 2  # no user will come back to the others
        rows[item], self._held[item] = held, None
        if not left:
            del self._held[item]
        return np.asarray(new != 0)

    def close_past(self, rows: Rows) -> Array | None:
        if (op := self._settled) is not None:
            for name in self._pass(op):
                rows.drop(name)
                self._staged.pop(name, None)
            self._settled = None
        self._earliest = None
        if () in self._ready or not 0 < len(self._ready) <= _MOST_READY:
            return None
        floors = (self._floor(rows, sources) for sources in self._ready)
        earliest = self._earliest = reduce(np.minimum, floors)
        for name in self._staged:
            rows[name] = np.maximum(rows[name], earliest)
        cells = rows["layout"] * self._layouts.stage_count + earliest
        rows["layout"] = self._layouts.sorted_before.take(cells)
        return np.asarray(self._layouts.closed.take(cells, 1))

    def without_past(self, rows: Rows) -> dict[Hashable, Array]:
        if self._earliest is None or not self._may_forget:
            return {}
        past = self._earliest // 2
        columns: dict[Hashable, Array] = {name: rows[name] - 2 * past for name in self._staged}
        columns |= {item: rows[item] >> past for item in self._held}
        cells = rows["layout"] * self._layouts.stage_count + self._earliest
        return columns | {"layout": self._layouts.rest_from.take(cells)}

    def _pass(self, op: int) -> Iterator[Hashable]:
        """Marks an op as done, and gives the columns that are then spent."""
        self._unsettled &= ~(1 << op)
        self._ready -= Counter([self._sources(op)])
        for later in self._successors[op]:
            self._waiting[later] -= 1
            if not self._waiting[later]:
                self._ready[self._sources(later)] += 1
        yield "floor", op
        self._readers.subtract(self._predecessors[op] if op not in self._early else ())
        yield from (
            ("stage", done) for done in (op, *self._predecessors[op]) if not self._readers[done]
        )

    def less_prepaid(self, rows: Rows) -> Array:
        cells = rows["layout"] * self._layouts.stage_count + rows["path"]
        return np.asarray(rows.amounts - self._layouts.amounts_after.take(cells, 1))

    def finish(self, rows: Rows) -> None:
        rows.drop("layout")
        rows.drop("path")
