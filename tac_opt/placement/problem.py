"""The placement problem as plain data: where each op may run, and a list of terms.

A *site* is a device together with the dtype in which an op runs there. A placement gives each op
a site. A *term* is one part of the objective, or one limit.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.schedule import CPU, Lane, Schedule, depths

Part: TypeAlias = Literal["ops", "transfers", "conversions", "launches"]  # as plans report costs
SomeTerm = TypeVar("SomeTerm")


@dataclass(frozen=True, eq=False)
class Placement:
    """Each op's site, and an order in which to launch them."""

    sites: Array
    schedules: list[Schedule]  # by subgraph

    def calls(self, device: int) -> Iterator[list[int]]:
        """The ops of each partition of a device, or of each stretch of the CPU."""
        first_op = 0
        for schedule in self.schedules:
            for stage, ops in enumerate(schedule.members(first_op)):
                if ops and device == (schedule.lanes[stage // 2].device if stage % 2 else CPU):
                    yield ops
            first_op += len(schedule.stages)


@dataclass(frozen=True, eq=False)
class CostTerm(ABC):
    """A part of the objective: a sum of `prices`, each paid a whole number of times.

    Prices are never negative, and lie in no other field: the solver scales them to integers.
    """

    prices: Array

    @abstractmethod
    def cost(self, placement: Placement) -> dict[Part, float]: ...

    def most_payments(self, problem: Problem) -> Array | int:
        """How often any placement can pay each price. Scaling leaves room for that."""
        return problem.op_count

    def loads(self, placement: Placement, site_devices: Array) -> Array:
        """By device, the time for which the term keeps it busy."""
        raise NotImplementedError(f"{type(self).__name__} has no share in a device's load")


@dataclass(frozen=True, eq=False)
class Limit(ABC):
    """A hard constraint on a placement as a whole."""

    name: str  # completes "the placement breaks ..."
    device: int | None  # the one that it binds, if any

    @abstractmethod
    def holds(self, placement: Placement) -> bool: ...

    def ruled_out(self) -> Array | None:
        """[op, site]: the candidates that break it whatever the other ops do, if it knows any."""
        return None


Term: TypeAlias = CostTerm | Limit


class OpCosts(CostTerm):
    """What the ops cost. `prices` is [op, site], and infinite where the op cannot run."""

    def paid(self, sites: Array) -> Array:
        """By op."""
        return np.asarray(self.prices[np.arange(len(sites)), sites])

    def cost(self, placement: Placement) -> dict[Part, float]:
        return {"ops": exact_sum(self.paid(placement.sites))}

    def loads(self, placement: Placement, site_devices: Array) -> Array:
        paid, devices = self.paid(placement.sites), site_devices[placement.sites]
        return np.array([exact_sum(paid[devices == n]) for n in range(site_devices.max() + 1)])


@dataclass(frozen=True)
class Throughput:
    """The objective of a stream: the least period, and then the least total."""

    max_latency: float | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """Ops and devices are numbers. The CPU is device 0, and ops come after their predecessors."""

    site_devices: Array  # each site's device
    allowed: Array  # [op, site]; false where a filter or a pin forbids
    changed: Array  # [op, site]; true where the op loses its stored type or form, to break ties
    subgraphs: list[range]
    predecessors: list[list[int]]
    terms: tuple[Term, ...]  # one of them is the `OpCosts`
    # By op, and 0 if absent. Ops of different groups never share an accelerator's call.
    groups: dict[int, int] = field(default_factory=dict)
    cpus: int = 1  # the first devices. To the optimizer, all but the first are like accelerators
    identical: tuple[tuple[int, ...], ...] = ()  # devices that every term treats alike
    throughput: Throughput | None = None

    @property
    def op_count(self) -> int:
        return len(self.allowed)

    @property
    def device_count(self) -> int:
        return int(self.site_devices.max()) + 1

    @property
    def op_costs(self) -> OpCosts:
        (only,) = self.find(OpCosts)
        return only

    @property
    def costs(self) -> list[CostTerm]:
        return [term for term in self.terms if isinstance(term, CostTerm)]

    @property
    def limits(self) -> list[Limit]:
        return [term for term in self.terms if isinstance(term, Limit)]

    @cached_property
    def usable(self) -> Array:
        """[op, site]: the candidates that a feasible placement may take."""
        usable = self.allowed & np.isfinite(self.op_costs.prices)
        for limit in self.limits:
            if (ruled_out := limit.ruled_out()) is not None:
                usable &= ~ruled_out
        return np.asarray(usable)

    @property
    def accelerated(self) -> Array:
        """By site."""
        return self.site_devices >= self.cpus

    @property
    def interchangeable(self) -> list[list[int]]:
        """Identical devices that no pin tells apart either. Any two of a list can swap places."""
        alike: dict[tuple[int, bytes], list[int]] = {}
        for kind, devices in enumerate(self.identical):
            for device in devices:
                usable = self.usable[:, self.site_devices == device]
                alike.setdefault((kind, usable.tobytes()), []).append(device)
        return [devices for devices in alike.values() if len(devices) > 1]

    @property
    def host_sites(self) -> Array:
        """By op: the CPU, or for an op that the CPU cannot run, the first site that can."""
        return np.asarray(np.isfinite(self.op_costs.prices).argmax(axis=1))

    def lanes(self, ops: range) -> list[Lane]:
        """Those that some of the ops can take, but for the CPU's."""
        uses = np.argwhere(self.usable[ops.start : ops.stop] & (self.site_devices != CPU)).tolist()
        devices = self.site_devices.tolist()
        return sorted({Lane(devices[site], self.groups.get(ops[n], 0)) for n, site in uses})

    def longest_paths(self) -> list[list[int]]:
        """One for each subgraph. Any order must launch a device each time that a path enters it."""
        lengths, paths = depths(self.predecessors), []
        for ops in self.subgraphs:
            path = [max(ops, key=lengths.__getitem__)] if ops else []
            while path and (earlier := self.predecessors[path[-1]]):
                path.append(max(earlier, key=lengths.__getitem__))
            paths.append(path[::-1])
        return paths

    def find(self, kind: type[SomeTerm]) -> list[SomeTerm]:
        return [term for term in self.terms if isinstance(term, kind)]

    def adding(self, *terms: Term) -> Problem:
        return replace(self, terms=(*self.terms, *terms))

    def without(self, *kinds: type) -> Problem:
        return replace(self, terms=tuple(t for t in self.terms if not isinstance(t, kinds)))

    def repriced(self, prices: dict[CostTerm, Array]) -> Problem:
        """The same problem, with other prices for some of its terms."""
        new: dict[Term, Term] = {
            term: replace(term, prices=table) for term, table in prices.items()
        }
        return replace(self, terms=tuple(new.get(term, term) for term in self.terms))


def exact_sum(values: Array) -> float:
    """Rounded once, so that equal placements cost the same in any order of ops."""
    return math.fsum(values[values != 0].tolist())


def round_price(price: float) -> float:
    """Every price is rounded once: to 0.001, or to three significant digits below 0.1."""
    return round(price, 3) if price >= 0.1 else float(f"{price:.3g}")


def in_order_of_use(problem: Problem, placed: Placement) -> Placement:
    """The same placement, in which interchangeable devices are numbered by their first ops."""
    firsts: dict[int, int] = {}
    for op, device in enumerate(problem.site_devices[placed.sites].tolist()):
        firsts.setdefault(device, op)
    new_devices, new_sites = np.arange(problem.device_count), np.arange(len(problem.site_devices))
    for devices in problem.interchangeable:
        by_use = sorted(devices, key=lambda device: firsts.get(device, problem.op_count))
        for old, new in zip(by_use, devices, strict=True):
            new_devices[old] = new
            new_sites[problem.site_devices == old] = np.flatnonzero(problem.site_devices == new)
    schedules = [
        replace(
            order, lanes=[Lane(int(new_devices[device]), group) for device, group in order.lanes]
        )
        for order in placed.schedules
    ]
    return Placement(new_sites[placed.sites], schedules)
