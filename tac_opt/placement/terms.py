"""The terms besides the ops' own costs. Each has its CP-SAT encoding in `encode.py`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.problem import CostTerm, Limit, Part, Placement, Problem, exact_sum
from tac_opt.placement.weights import Streaming


@dataclass(frozen=True)
class Charge:
    """A transfer or a conversion. A tensor pays it once if any reader is at one of some sites."""

    is_conversion: bool
    reader_sites: int  # a bit for each site


@dataclass(frozen=True, eq=False)
class Boundaries(CostTerm):
    """Transfers and conversions. `prices` is [row, charge, producer's site].

    One op number past the last stands for the model's caller, who stays at `caller_site`.
    """

    price_rows: Array  # by tensor
    charges: tuple[Charge, ...]
    producers: Array  # by tensor
    reads: Array  # rows of (tensor, reader), sorted
    caller_site: int
    payers: Array  # like `prices`: a bit for each device that is busy for that long

    @staticmethod
    def of(problem: Problem) -> Boundaries:
        (only,) = problem.find(Boundaries)
        return only

    @cached_property
    def reader_sites(self) -> Array:
        """By charge."""
        return np.array([charge.reader_sites for charge in self.charges], np.int64)

    @cached_property
    def is_conversion(self) -> Array:
        """By charge."""
        return np.array([charge.is_conversion for charge in self.charges], bool)

    @property
    def triggers(self) -> Array:
        """[charge, site]: whether a reader there makes the charge due."""
        return np.asarray(self.reader_sites[:, None] >> np.arange(self.prices.shape[2]) & 1 == 1)

    def paid(self, sites: Array) -> Array:
        """[tensor, charge]"""
        sites = np.append(sites, self.caller_site).astype(np.int64)
        read_at = np.zeros(len(self.producers), np.int64)
        np.bitwise_or.at(read_at, self.reads[:, 0], 1 << sites[self.reads[:, 1]])
        due = (read_at[:, None] & self.reader_sites) != 0
        return np.where(due, self.prices[self.price_rows, :, sites[self.producers]], 0.0)

    def cost(self, placement: Placement) -> dict[Part, float]:
        paid = self.paid(placement.sites)
        return {
            "transfers": exact_sum(paid[:, ~self.is_conversion]),
            "conversions": exact_sum(paid[:, self.is_conversion]),
        }

    def loads(self, placement: Placement, site_devices: Array) -> Array:
        made_at = np.append(placement.sites, self.caller_site).astype(np.int64)[self.producers]
        paid, payers = self.paid(placement.sites), self.payers[self.price_rows, :, made_at]
        devices = range(site_devices.max() + 1)
        return np.array([exact_sum(paid[payers >> device & 1 == 1]) for device in devices])

    def most_payments(self, problem: Problem) -> Array:
        return np.bincount(self.price_rows, minlength=len(self.prices))[:, None, None]

    def first_reads(self, sites: Array) -> Iterator[tuple[Charge, Array, Array]]:
        """For each charge: the rows of `reads` that are first to need it, and what they pay."""
        paid, (tensors, readers) = self.paid(sites), self.reads.T
        reader_sites = np.append(sites, self.caller_site).astype(np.int64)[readers]
        for column, (charge, triggers) in enumerate(zip(self.charges, self.triggers, strict=True)):
            needing = np.flatnonzero((paid[tensors, column] != 0) & triggers[reader_sites])
            due, first = np.unique(tensors[needing], return_index=True)
            yield charge, needing[first], paid[due, column]


@dataclass(frozen=True, eq=False)
class Launches(CostTerm):
    """`prices` is by device, and is paid for each of its partitions each time that one runs."""

    runs: Mapping[int, int] = field(default_factory=dict)  # by subgraph, and 1 if absent

    def cost(self, placement: Placement) -> dict[Part, float]:
        return {"launches": exact_sum(self.paid(placement))}

    def loads(self, placement: Placement, site_devices: Array) -> Array:
        return self.paid(placement)

    def paid(self, placement: Placement) -> Array:
        """By device."""
        counts = np.zeros(len(self.prices))
        for subgraph, schedule in enumerate(placement.schedules):
            for device in schedule.launches:
                counts[device] += self.runs.get(subgraph, 1)
        return np.asarray(self.prices * counts)

    def most_payments(self, problem: Problem) -> int:
        return sum(len(ops) * self.runs.get(n, 1) for n, ops in enumerate(problem.subgraphs))


@dataclass(frozen=True, eq=False)
class PartitionCap(Limit):
    """The most partitions that a device may have in each subgraph."""

    device: int
    most: int

    def holds(self, placement: Placement) -> bool:
        return all(order.launches.count(self.device) <= self.most for order in placement.schedules)


@dataclass(frozen=True, eq=False)
class Budget(Limit):
    """A limit on a sum. An item counts once if any of its (op, site) pairs is in the placement."""

    most: int
    items: list[tuple[int, list[tuple[int, int]]]]  # each with its size

    def used(self, sites: Array) -> int:
        return sum(size for size, uses in self.items if any(sites[op] == s for op, s in uses))

    def holds(self, placement: Placement) -> bool:
        return self.used(placement.sites) <= self.most


def launch_costs(problem: Problem, subgraph: int | None = None) -> Array:
    """By device: of one launch, or of a partition over all the runs of that subgraph."""
    terms = problem.find(Launches)
    prices = (t.prices * (1 if subgraph is None else t.runs.get(subgraph, 1)) for t in terms)
    return sum(prices, np.zeros(problem.device_count))


def launch_runs(problem: Problem) -> Array:
    """By op, how often a partition that holds it is launched."""
    runs = np.ones(problem.op_count)
    for subgraph, times in (item for t in problem.find(Launches) for item in t.runs.items()):
        runs[problem.subgraphs[subgraph].start : problem.subgraphs[subgraph].stop] = times
    return runs


def partition_caps(problem: Problem) -> dict[int, int]:
    """By device that has one, its tightest cap on partitions."""
    loosest_first = sorted(problem.find(PartitionCap), key=lambda cap: -cap.most)
    return {cap.device: cap.most for cap in loosest_first}


def boundary_costs_by_op(problem: Problem, placement: Placement) -> Array:
    """A charge goes to its first reader if that is on an accelerator, whose call spends the time.
    Otherwise it goes to the producer. Streamed weights go to the op that needs them."""
    term, caller, sites = Boundaries.of(problem), problem.op_count, placement.sites
    on_accelerator = np.append(problem.accelerated[sites], False)
    shares = np.zeros(caller + 1)
    for _, rows, prices in term.first_reads(sites):
        producers, readers = term.producers[term.reads[rows, 0]], term.reads[rows, 1]
        payers = np.where(on_accelerator[readers] | (producers == caller), readers, producers)
        np.add.at(shares, payers, prices)
    for streaming in problem.find(Streaming):
        for op, price in streaming.shares(placement):
            shares[op] += price
    return shares[:caller]
