"""What the beam search adds up: the total, the loads, and whatever else has a limit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import (
    Boundaries,
    Budget,
    LatencyCap,
    PartitionSize,
    Period,
    PeriodCap,
    Problem,
    Streaming,
    Together,
    WeightMemory,
    launch_costs,
)
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.terms import partition_caps
from tac_opt.placement.weights import Item

TOTAL = 0
_COUNTED_SUBGRAPHS = 2  # the largest; each takes a quantity for each cap


@dataclass(frozen=True)
class Pool:
    """Items that count towards one quantity: for each call of a device, or else only once."""

    quantity: int
    items: list[Item]
    device: int | None


@dataclass
class Quantities:
    """Numbers the amounts that a row adds up, which lie along the last axis of every table."""

    problem: Problem
    ledger: Problem | None
    limits: list[float] = field(default_factory=lambda: [math.inf])
    loads: list[int] = field(default_factory=list)  # by device; empty without a ledger
    latency: int | None = None  # the ledger's total
    apart: int | None = None  # counts the pairs of ops that should share a device, and do not
    pools: list[Pool] = field(default_factory=list)
    caches: dict[int, int] = field(default_factory=dict)  # by device: the bytes in its cache
    counts: dict[tuple[int, int], int] = field(default_factory=dict)  # by subgraph and device
    sizes: list[tuple[int, range, PartitionSize]] = field(default_factory=list)

    @classmethod
    def of(cls, problem: Problem, subgraphs: list[int]) -> Quantities:
        """For the subgraphs that have ops. Leaving a limit out only weakens the bound."""
        self = cls(problem, ledger := ledger_of(problem))
        if ledger is not None:
            period = min((cap.most for cap in problem.find(PeriodCap)), default=math.inf)
            self.loads = [self._add(period) for _ in range(problem.device_count)]
        for latency in problem.find(LatencyCap):
            self.latency = self._add(latency.most)
        if problem.find(Together):
            self.apart = self._add(0)
        for memory in problem.find(WeightMemory):
            self.pools.append(Pool(self._add(memory.most), memory.weights.items, memory.device))
        for cached in (ledger or problem).find(Streaming):
            device = cached.weights.device
            self.caches[device] = self._add(cached.cache)
            self.pools.append(Pool(self.caches[device], cached.weights.items, device))
        for budget in problem.find(Budget):
            items = [Item(size, uses) for size, uses in budget.items]
            self.pools.append(Pool(self._add(budget.most), items, None))
        caps = partition_caps(problem)
        by_size = sorted(subgraphs, key=lambda n: len(problem.subgraphs[n]))
        for subgraph in by_size[-_COUNTED_SUBGRAPHS:]:
            self.counts |= {(subgraph, device): self._add(most) for device, most in caps.items()}
            for size in (cap for cap in problem.find(PartitionSize) if cap.device in caps):
                quantity = self._add(size.most * caps[size.device])
                self.sizes.append((quantity, problem.subgraphs[subgraph], size))
        return self

    def _add(self, limit: float) -> int:
        self.limits.append(limit)
        return len(self.limits) - 1

    def __len__(self) -> int:
        return len(self.limits)

    @property
    def period_price(self) -> float | None:
        """None unless the period is the objective."""
        return next((float(term.prices[0]) for term in self.problem.find(Period)), None)

    @cached_property
    def rest_when_closed(self) -> Array:
        """By device, whether it pays only for tensors that its own ops make or read."""
        term, site_devices = Boundaries.of(self.ledger or self.problem), self.problem.site_devices
        payers = np.bitwise_or.reduce(term.payers * (term.prices > 0), axis=0)  # [charge, site]
        rests = np.arange(self.problem.device_count) != site_devices[term.caller_site]
        for device in range(len(rests)):
            others = site_devices != device
            among_others = payers[term.triggers[:, others].any(axis=1)][:, others]
            rests[device] &= not (among_others >> device & 1).any()
        return np.asarray(rests)

    def of_ops(self) -> Array:
        """[op, site, quantity]"""
        problem, ledger = self.problem, self.ledger or self.problem
        prices = [
            np.where(problem.usable, source.op_costs.prices, 0) for source in (problem, ledger)
        ]
        table = self._spread(prices[0], prices[1], 1 << problem.site_devices)
        for quantity, ops, size in self.sizes:
            sizes = size.sizes * problem.usable * (problem.site_devices == size.device)
            table[ops.start : ops.stop, :, quantity] = sizes[ops.start : ops.stop]
        return table

    def of_charges(self, row: int) -> Array:
        """[charge, the producer's site, quantity]"""
        term, in_ledger = Boundaries.of(self.problem), Boundaries.of(self.ledger or self.problem)
        return self._spread(term.prices[row], in_ledger.prices[row], term.payers[row])

    def of_launches(self, subgraph: int) -> Array:
        """[device, quantity]"""
        prices = launch_costs(self.problem, subgraph)
        in_ledger = launch_costs(self.ledger or self.problem, subgraph)
        table = self._spread(prices, in_ledger, 1 << np.arange(self.problem.device_count))
        for (number, device), quantity in self.counts.items():
            table[device, quantity] = number == subgraph
        return table

    def of_streamed_bytes(self) -> Array:
        """[cache, quantity]"""
        prices = np.zeros((2, self.problem.device_count))
        for row, problem in zip(prices, (self.problem, self.ledger or self.problem), strict=True):
            for term in problem.find(Streaming):
                row[term.weights.device] = term.prices[0]
        return self._spread(prices[0], prices[1], 1 << np.arange(len(prices[0])))[[*self.caches]]

    def _spread(self, prices: Array, in_ledger: Array, payers: Array) -> Array:
        table = np.zeros((*prices.shape, len(self)))
        table[..., TOTAL] = prices
        if self.latency is not None:
            table[..., self.latency] = in_ledger
        for device, quantity in enumerate(self.loads):
            table[..., quantity] = in_ledger * (payers >> device & 1)
        return table
