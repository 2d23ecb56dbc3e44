"""The weights that a device holds: a limit on them, and a price on those beyond its cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.problem import CostTerm, Limit, Part, Placement, Problem

Use: TypeAlias = tuple[int, int]  # an op, at a site


class Item(NamedTuple):
    """A buffer that any of some candidates needs. They are of one subgraph, and sorted."""

    size: int
    uses: list[Use]
    readers: tuple[Use, ...] = ()  # if there are any, one of these must be taken as well


@dataclass(frozen=True, eq=False)
class Weights:
    """Each partition is a file of its own, so it holds its own copy of a shared buffer."""

    device: int
    items: list[Item] = field(repr=False)

    @property
    def most(self) -> int:
        """What no placement can exceed."""
        return sum(item.size * len({op for op, _ in item.uses}) for item in self.items)

    def copies(self, placement: Placement) -> Iterator[tuple[int, int]]:
        """The first op to need each copy of a buffer, and its size."""
        sites = placement.sites.tolist()
        stages = [stage for order in placement.schedules for stage in order.stages]
        for size, uses, readers in self.items:
            if not readers or any(sites[op] == site for op, site in readers):
                firsts = {stages[op]: op for op, site in reversed(uses) if sites[op] == site}
                yield from ((op, size) for op in firsts.values())

    def held(self, placement: Placement) -> int:
        return sum(size for _, size in self.copies(placement))


@dataclass(frozen=True, eq=False)
class WeightMemory(Limit):
    """The copies of a device's weights must fit in `most` bytes."""

    weights: Weights
    most: int

    def holds(self, placement: Placement) -> bool:
        return self.weights.held(placement) <= self.most

    def too_large(self) -> list[Use]:
        """The candidates whose own weights do not fit."""
        needed = Counter[Use]()
        for item in (item for item in self.weights.items if not item.readers):
            needed.update(dict.fromkeys(item.uses, item.size))
        return [use for use, size in needed.items() if size > self.most]


@dataclass(frozen=True, eq=False)
class Streaming(CostTerm):
    """`prices` has one entry, which is paid for each byte that the cache has no room for."""

    weights: Weights
    cache: int

    def streamed(self, placement: Placement) -> int:
        return max(0, self.weights.held(placement) - self.cache)

    def cost(self, placement: Placement) -> dict[Part, float]:
        return {"transfers": float(self.prices[0]) * self.streamed(placement)}

    def loads(self, placement: Placement, site_devices: Array) -> Array:
        is_holder = np.arange(site_devices.max() + 1) == self.weights.device
        return np.asarray(is_holder * self.cost(placement)["transfers"])

    def most_payments(self, problem: Problem) -> int:
        return max(0, self.weights.most - self.cache)

    def shares(self, placement: Placement) -> Iterator[tuple[int, float]]:
        """Ops, and what they pay. The cache goes to the earliest ops."""
        total = 0
        for op, size in sorted(self.weights.copies(placement)):
            total += size
            yield op, float(self.prices[0]) * min(size, max(0, total - self.cache))


def weight_terms(problem: Problem) -> list[WeightMemory | Streaming]:
    """The terms that count a device's weights."""
    return [term for term in problem.terms if isinstance(term, WeightMemory | Streaming)]
