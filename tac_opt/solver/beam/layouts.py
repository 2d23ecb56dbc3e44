"""Every order of launches within the caps, as tables. Stages are numbered as in a `Schedule`."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import Lane, Problem
from tac_opt.placement.terms import partition_caps

_MOST_LAYOUTS = 1200
_MOST_LAUNCHES = 24
Layout = tuple[Lane, ...]


def list_layouts(problem: Problem, ops: range, alike: list[list[int]]) -> list[Layout] | None:
    """None if they are too many. Devices that are `alike` first appear in their order."""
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
    """Lane 0 is the CPU's, and lane 1 stands for any that no layout has."""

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
            self.closed[number][:, [d for d, most in caps.items() if devices.count(d) == most]] = (
                True
            )
            for position, lane in reversed(list(enumerate(layout))):
                self.stages[number, : 2 * position + 2, self._lanes[lane]] = 2 * position + 1
                self.amounts_after[number, : 2 * position + 1] += launches[lane.device]
                self.closed[number, : 2 * position + 2, lane.device] = False
            for past in range(len(layout) + 1):
                same = numbers[(*sorted(layout[:past]), *layout[past:])]
                self.sorted_before[number, 2 * past :] = same
                self.rest_from[number, 2 * past :] = rests.setdefault(layout[past:], len(rests))
                if past < len(layout) and layout[-1] not in layout[past:-1]:
                    longer.setdefault((numbers[layout[:past]], self._lanes[layout[-1]]), []).append(
                        number
                    )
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
