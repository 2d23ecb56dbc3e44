"""The one scorer, behind every figure and every proof."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.periods import ledger_of, loads
from tac_opt.placement.problem import Part, Placement, Problem
from tac_opt.placement.schedule import Schedule, schedule
from tac_opt.placement.sizes import PartitionSize, within_sizes
from tac_opt.placement.terms import launch_costs, partition_caps

MAX_LATENCY = "the limit on latency"


class Violation(NamedTuple):
    """A broken constraint, and the device that it binds, if any."""

    name: str
    device: int | None = None


@dataclass(frozen=True, eq=False)
class Score(Placement):
    """A placement, with what it costs and what it breaks."""

    parts: dict[Part, float]
    violations: list[Violation]
    loads: list[float] | None = None  # by device, if the objective is throughput

    @property
    def total(self) -> float:
        return math.fsum(self.parts.values())

    @property
    def objective(self) -> float:
        """The period if it has one, or else the total."""
        return self.total if self.loads is None else max(self.loads)

    @property
    def rank(self) -> tuple[float, float]:
        """Less is better. The rounding drops the noise of adding decimal prices in binary."""
        return float(f"{self.objective:.14g}"), float(f"{self.total:.14g}")

    @property
    def feasible(self) -> bool:
        return not self.violations

    @property
    def partitions(self) -> Counter[int]:
        """By device, over all subgraphs."""
        return Counter(device for order in self.schedules for device in order.launches)


def search_picks_order(problem: Problem) -> bool:
    """Whether a search may know a better order for some sites than the scorer would find."""
    return bool(problem.find(PartitionSize)) or ledger_of(problem) is not None


def score(
    problem: Problem, sites: Array, schedules: list[Schedule] | None = None, cuts: bool = True
) -> Score:
    """Asks every term about the sites, in their best order unless `schedules` gives one.

    It `cuts` a partition that is too large, which no stock runtime does.
    """
    if schedules is None:
        op_devices = problem.site_devices[sites].tolist()
        prices, caps = launch_costs(problem).tolist(), partition_caps(problem)
        schedules = [
            schedule(ops, op_devices, problem.predecessors, prices, caps, problem.groups)
            for ops in problem.subgraphs
        ]
    if cuts and (sizes := problem.find(PartitionSize)):
        pairs = zip(problem.subgraphs, schedules, strict=True)
        schedules = [within_sizes(ops, order, sites, sizes) for ops, order in pairs]
    placement = Placement(sites, schedules)
    costs = [term.cost(placement) for term in problem.costs]
    parts = dict.fromkeys(get_args(Part), 0.0)
    for part, value in (item for cost in costs for item in cost.items()):
        parts[part] += value

    violations = []
    if not np.isfinite(problem.op_costs.paid(sites)).all():
        violations.append(Violation("op support"))
    if not problem.allowed[np.arange(problem.op_count), sites].all():
        violations.append(Violation("a filter or pin"))
    violations += [Violation(t.name, t.device) for t in problem.limits if not t.holds(placement)]
    if problem.throughput is None:
        return Score(sites, schedules, parts, violations)
    most = problem.throughput.max_latency
    if most is not None and math.fsum(parts.values()) > most * (1 + 1e-14):
        violations.append(Violation(MAX_LATENCY))
    return Score(sites, schedules, parts, violations, loads(problem, placement).tolist())
