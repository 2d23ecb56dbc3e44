"""The terms of a stream, in which the devices work on different inputs at once.

A device's *load* is its share of the costs, and the *period* is the largest load. These terms take
their figures from a *ledger*: a problem that has only costs, all in whole steps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.problem import CostTerm, Limit, Part, Placement, Problem


def loads(problem: Problem, placement: Placement) -> Array:
    """By device, the time for which one input keeps it busy."""
    shares = (term.loads(placement, problem.site_devices) for term in problem.costs)
    return sum(shares, np.zeros(problem.device_count))


@dataclass(frozen=True, eq=False)
class Period(CostTerm):
    """The largest load, as a cost. `prices` has one entry, which is paid for each step of it."""

    ledger: Problem = field(repr=False)
    longest: int  # what no placement can exceed

    def cost(self, placement: Placement) -> dict[Part, float]:
        return {"ops": float(self.prices[0] * loads(self.ledger, placement).max())}

    def most_payments(self, problem: Problem) -> int:
        return self.longest


@dataclass(frozen=True, eq=False)
class PeriodCap(Limit):
    """No device's load may exceed `most`."""

    ledger: Problem = field(repr=False)
    most: int

    def holds(self, placement: Placement) -> bool:
        return bool(loads(self.ledger, placement).max() <= self.most)


@dataclass(frozen=True, eq=False)
class LatencyCap(Limit):
    """The ledger's total may not exceed `most`."""

    ledger: Problem = field(repr=False)
    most: int

    def holds(self, placement: Placement) -> bool:
        parts = (part for term in self.ledger.costs for part in term.cost(placement).values())
        return math.fsum(parts) <= self.most


@dataclass(frozen=True, eq=False)
class Together(Limit):
    """Some ops must all be on one device."""

    ops: list[int]
    site_devices: Array = field(repr=False)

    def holds(self, placement: Placement) -> bool:
        return len(set(self.site_devices[placement.sites[self.ops]].tolist())) == 1


def ledger_of(problem: Problem) -> Problem | None:
    """The ledger that the problem's terms share, or None if it is no stream."""
    having = (term for term in problem.terms if isinstance(term, Period | PeriodCap | LatencyCap))
    return next((term.ledger for term in having), None)
