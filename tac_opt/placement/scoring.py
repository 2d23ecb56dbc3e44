"""The one scorer, behind every figure and every proof."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from tac_opt.base import Array
from tac_opt.placement.problem import CostTerm, Part, Placement, Problem
from tac_opt.placement.schedule import Schedule, schedule
from tac_opt.placement.terms import launch_costs, partition_caps


class Violation(NamedTuple):
    """A broken constraint, and the device that it binds, if any."""

    name: str
    device: int | None = None


@dataclass(frozen=True, eq=False)
class Score(Placement):
    """A placement, with what it costs and what it breaks."""

    parts: dict[Part, float]
    violations: list[Violation]

    @property
    def total(self) -> float:
        return math.fsum(self.parts.values())

    @property
    def feasible(self) -> bool:
        return not self.violations

    @property
    def partitions(self) -> Counter[int]:
        """By device, over all subgraphs."""
        return Counter(device for own in self.schedules for device in own.launches)


def score(problem: Problem, sites: Array, schedules: list[Schedule] | None = None) -> Score:
    """Asks every term about the sites, in their best order unless `schedules` gives one."""
    if schedules is None:
        op_devices = problem.site_devices[sites].tolist()
        prices, caps = launch_costs(problem).tolist(), partition_caps(problem)
        schedules = [
            schedule(ops, op_devices, problem.predecessors, prices, caps, problem.groups)
            for ops in problem.subgraphs
        ]
    placement = Placement(sites, schedules)
    costs = [term.cost(placement) for term in problem.terms if isinstance(term, CostTerm)]
    parts = dict.fromkeys(get_args(Part), 0.0)
    for part, value in (item for cost in costs for item in cost.items()):
        parts[part] += value

    violations = []
    if not np.isfinite(problem.op_costs.paid(sites)).all():
        violations.append(Violation("op support"))
    if not problem.allowed[np.arange(problem.op_count), sites].all():
        violations.append(Violation("a filter or pin"))
    violations += [Violation(t.name, t.device) for t in problem.limits if not t.holds(placement)]
    return Score(sites, schedules, parts, violations)
