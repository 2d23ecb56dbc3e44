"""How far each kind of price can be wrong before another plan wins.

Every placement's total is a line in the factor on that price. The plan is optimal up to the nearest
crossing with any other line, which repeated solves at successive crossings find exactly.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.formulation.instance import Instance
from tac_opt.placement import Boundaries, CostTerm, Launches, Problem, Score, round_price, score
from tac_opt.planner.document import tidy
from tac_opt.schemas.explanation import Margin, Sensitivity
from tac_opt.solver.optimize import reoptimize

RANGE = 16.0  # prices are tried from 1/16 to 16 times the profile's
_MAX_CROSSINGS = 30


class _Quantity(NamedTuple):
    """Some of the prices of one term."""

    name: str
    key: str  # the profile key that scales them
    term: CostTerm
    where: Array | bool

    def scaled(self, problem: Problem, factor: float) -> Problem:
        prices = self.term.prices * np.where(self.where, factor, 1)
        distinct, positions = np.unique(prices, return_inverse=True)
        rounded = np.array(list(map(round_price, distinct.tolist())))
        return problem.repriced({self.term: rounded[positions].reshape(prices.shape)})

    def share(self, placed: Score) -> float:
        """The part of a total that scales."""
        only = replace(self.term, prices=np.where(self.where, self.term.prices, 0))
        return sum(only.cost(placed).values())


def sensitivities(instance: Instance, placed: Score, clock: Clock) -> Iterator[Sensitivity]:
    """One for each kind of price that some accelerator has."""
    problem, boundaries = instance.problem, Boundaries.of(instance.problem)
    placed = score(problem, placed.sites, placed.schedules)  # without a deployed file's marks
    is_transfer, is_accelerated = ~boundaries.is_conversion[:, None], problem.accelerated
    quantities = [
        _Quantity("transfer cost", "transfer_scale", boundaries, is_transfer),
        *(_Quantity("launch cost", "launch_cost", term, True) for term in problem.find(Launches)),
        _Quantity("accelerator op time", "op_cost_scale", problem.op_costs, is_accelerated),
    ]
    for quantity in quantities:
        if any(getattr(device.spec, quantity.key) for device in instance.devices[1:]):
            clock.report(f"If the {quantity.name} is wrong")
            ends = (_margin(instance, placed, quantity, end, clock) for end in (1 / RANGE, RANGE))
            yield Sensitivity(quantity.name, *ends)


def _margin(
    instance: Instance, placed: Score, quantity: _Quantity, end: float, clock: Clock
) -> Margin:
    problem = instance.problem

    def solve_at(factor: float) -> tuple[Score, Score]:
        """The plan and the optimum, under prices that are off by that factor."""
        scaled = quantity.scaled(problem, factor)
        return reoptimize(scaled, placed, clock, instance.request.presolve)

    kept, best = solve_at(end)
    limit, probe = None, end
    for _ in range(_MAX_CROSSINGS):
        other = score(problem, best.sites)
        slope = quantity.share(placed) - quantity.share(other)
        if not slope or kept.total <= best.total:
            break
        crossing = 1 + (other.total - placed.total) / slope
        if not 0 <= (crossing - 1) / ((limit or end) - 1 or 1) < 1 - 1e-6:
            break  # the other plan leads only by the rounding of prices
        limit = crossing
        if limit == 1:
            break
        kept, best = solve_at(limit)
    if limit is not None:
        probe = float(f"{limit * 2 if end > 1 else limit / 2:.3g}")
        kept, best = solve_at(probe)
    loss = round(kept.total - best.total, 9)
    return Margin(limit, probe, tidy(best.total), loss, _flags(instance, quantity, probe))


def _flags(instance: Instance, quantity: _Quantity, factor: float) -> list[str]:
    # A transfer has a leg on the CPU too, though built-in profiles price it at nothing.
    accelerators = [device for device in instance.devices if not device.is_cpu]
    devices = instance.devices if quantity.key == "transfer_scale" else accelerators
    values = {f"{d.kind}.{quantity.key}": getattr(d.spec, quantity.key) * factor for d in devices}
    return [word for key, value in values.items() for word in ("--set", f"{key}={value:.12g}")]
