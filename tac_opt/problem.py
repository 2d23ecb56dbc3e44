"""The placement problem as plain data, and the one scorer of placements.

A *site* is a device together with the number format in which an op runs there. A placement gives
each op a site. Nothing here knows of TFLite or of a solver.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tac_opt.schedule import CPU, Device, Schedule, schedule

Array: TypeAlias = NDArray[Any]

__all__ = ["CPU", "Budget", "Charge", "Device", "Problem", "Score", "score"]


@dataclass(frozen=True)
class Charge:
    """A transfer or a conversion. A tensor pays it once if any reader is at one of some sites."""

    is_conversion: bool
    reader_sites: int  # a bit for each site


@dataclass(frozen=True)
class Budget:
    """A limit on a sum. An item counts once if any of its (op, site) pairs is in the placement."""

    name: str
    limit: int
    items: list[tuple[int, list[tuple[int, int]]]]

    def used(self, sites: Array) -> int:
        return sum(size for size, uses in self.items if any(sites[op] == s for op, s in uses))


@dataclass(frozen=True)
class Problem:
    devices: tuple[Device, ...]  # the CPU comes first
    site_devices: Array  # each site's device
    costs: Array  # [op, site]; infinite where the op cannot run
    allowed: Array  # [op, site]; false where a filter or a pin forbids
    changed: Array  # [op, site]; true where the op loses its stored type or form
    subgraphs: list[range]
    predecessors: list[list[int]]  # ops come after their predecessors
    # Tensors. The op number `len(costs)` stands for the caller, who stays at `outside_site`.
    outside_site: int
    producers: Array  # by tensor
    reads: Array  # rows of (tensor, reader), sorted
    charges: tuple[Charge, ...]
    tariffs: Array  # each tensor's row of `prices`
    prices: Array  # [tariff, charge, producer's site]
    budgets: tuple[Budget, ...] = ()

    @property
    def op_count(self) -> int:
        return len(self.costs)

    @property
    def usable(self) -> Array:
        """[op, site]: the options that a feasible placement may take."""
        return np.asarray(self.allowed & np.isfinite(self.costs))

    @property
    def triggers(self) -> Array:
        """[charge, site]: whether a reader there makes the charge due."""
        masks = np.array([charge.reader_sites for charge in self.charges], np.int64)
        return np.asarray(masks[:, None] >> np.arange(len(self.site_devices)) & 1 == 1)

    def paid(self, sites: Array) -> Array:
        """[tensor, charge]: what each tensor pays under a placement."""
        sites = np.append(sites, self.outside_site).astype(np.int64)
        reader_sites = np.zeros(len(self.producers), np.int64)
        np.bitwise_or.at(reader_sites, self.reads[:, 0], 1 << sites[self.reads[:, 1]])
        triggers = np.array([charge.reader_sites for charge in self.charges], np.int64)
        due = (reader_sites[:, None] & triggers) != 0
        return np.where(due, self.prices[self.tariffs, :, sites[self.producers]], 0.0)


@dataclass(frozen=True)
class Score:
    sites: Array
    ops: float
    transfers: float
    conversions: float
    launches: float
    schedules: list[Schedule]  # by subgraph
    violations: list[str]

    @property
    def total(self) -> float:
        return math.fsum((self.ops, self.transfers, self.conversions, self.launches))

    @property
    def without_launches(self) -> float:
        return self.ops + self.transfers + self.conversions

    @property
    def feasible(self) -> bool:
        return not self.violations

    @property
    def partitions(self) -> Counter[int]:
        """By device, over all subgraphs."""
        return Counter(device for own in self.schedules for device in own.launches)


def score(problem: Problem, sites: Array, schedules: list[Schedule] | None = None) -> Score:
    """Prices a placement and checks every constraint on it. `schedules` may be known already."""
    chosen = (np.arange(problem.op_count), sites)
    paid = problem.paid(sites)
    is_conversion = np.array([charge.is_conversion for charge in problem.charges], bool)
    if schedules is None:
        op_devices = problem.site_devices[sites].tolist()
        schedules = [
            schedule(ops, op_devices, problem.predecessors, problem.devices)
            for ops in problem.subgraphs
        ]

    violations = []
    if not np.isfinite(problem.costs[chosen]).all():
        violations.append("op support")
    if not problem.allowed[chosen].all():
        violations.append("a filter or pin")
    for number, device in enumerate(problem.devices):
        cap = device.max_partitions
        if cap is not None and any(own.launches.count(number) > cap for own in schedules):
            violations.append(f"the {device.name} partition cap")
    violations += [budget.name for budget in problem.budgets if budget.used(sites) > budget.limit]

    return Score(
        sites,
        ops=_sum(problem.costs[chosen]),
        transfers=_sum(paid[:, ~is_conversion]),
        conversions=_sum(paid[:, is_conversion]),
        launches=math.fsum(problem.devices[d].launch_cost for s in schedules for d in s.launches),
        schedules=schedules,
        violations=violations,
    )


def _sum(values: Array) -> float:
    return math.fsum(values[values != 0].tolist())
