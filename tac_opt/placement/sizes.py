"""Caps on the size of one partition, and the cuts that bring a schedule within them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.problem import Limit, Placement
from tac_opt.placement.schedule import CPU, Lane, Schedule


@dataclass(frozen=True, eq=False)
class PartitionSize(Limit):
    """A partition takes the sum of its ops' `sizes` and the largest of their `floors`, both of
    which are [op, site]. If it can `measure` sites and ops, that figure counts, and is no less."""

    device: int
    most: int
    sizes: Array = field(repr=False)
    floors: Array = field(repr=False)
    measure: Callable[[Array, Sequence[int]], int] | None = None

    def ruled_out(self) -> Array:
        return np.asarray(self.sizes + self.floors > self.most)

    def fits(self, sites: Array, ops: Sequence[int]) -> bool:
        uses = ops, sites[ops]
        if self.sizes[uses].sum() + self.floors[uses].max() > self.most:
            return False
        return self.measure is None or self.measure(sites, ops) <= self.most

    def holds(self, placement: Placement) -> bool:
        return all(self.fits(placement.sites, ops) for ops in placement.calls(self.device))


def within_sizes(
    ops: range, schedule: Schedule, sites: Array, caps: Sequence[PartitionSize]
) -> Schedule:
    """Cuts each partition or CPU stretch that is too large into runs of its ops, if that helps."""
    lanes: list[Lane] = []
    stages = [0] * len(ops)
    for stage, members in enumerate(schedule.members(ops.start)):
        lane = schedule.lanes[stage // 2] if stage % 2 else Lane(CPU)
        binding = [cap for cap in caps if cap.device == lane.device]
        runs = _runs(members, sites, binding) if binding and members else [members]
        is_launched = stage % 2 or len(runs) > 1
        for run in runs:
            lanes += [lane] if is_launched else []
            for op in run:
                stages[op - ops.start] = 2 * len(lanes) - bool(is_launched)
    return Schedule(lanes, stages)


def _runs(ops: list[int], sites: Array, caps: Sequence[PartitionSize]) -> list[list[int]]:
    """Each is as long as it can be, unless that leaves a rest that cannot be cut."""
    hopeless: set[int] = set()

    def ends(start: int) -> Iterator[int]:
        def is_too_large(end: int) -> bool:
            return not all(cap.fits(sites, ops[start:end]) for cap in caps)

        # A longer run is seldom smaller, so the search only starts where a bisection ends.
        longest = start + bisect_left(range(start + 1, len(ops) + 1), True, key=is_too_large)
        nearby = range(min(longest + 2, len(ops)), start, -1)
        tried = chain([len(ops)], nearby)
        return (end for end in tried if end not in hopeless and not is_too_large(end))

    if all(cap.fits(sites, ops) for cap in caps):
        return [ops]
    cuts, choices = [0], [ends(0)]
    while cuts and cuts[-1] < len(ops):
        if (end := next(choices[-1], None)) is None:
            hopeless.add(cuts.pop())
            choices.pop()
        else:
            cuts.append(end)
            choices.append(ends(end))
    return [ops[start:end] for start, end in pairwise(cuts)] or [ops]
