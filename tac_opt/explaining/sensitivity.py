"""How far each kind of price can be wrong before another plan wins.

Every placement's total is a line in the factor on that price. The plan is optimal up to the nearest
crossing with any other line, which repeated solves at successive crossings find exactly.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tac_opt.errors import TimeLimitError
from tac_opt.explanation import Margin, Sensitivity
from tac_opt.formulation.case import Case
from tac_opt.planning.outcome import tidy
from tac_opt.problem import CPU, Array, Problem, Score, score
from tac_opt.solver.clock import Clock
from tac_opt.solver.optimize import optimize
from tac_opt.solver.scaling import round_prices

RANGE = 16.0  # prices are tried from 1/16 to 16 times the profile's
_MAX_CROSSINGS = 30


@dataclass(frozen=True)
class _Quantity:
    name: str
    key: str  # the profile key that scales it
    scaled: Callable[[Problem, float], Problem]
    share: Callable[[Problem, Score], float]  # the part of a total that scales


def _with_transfers(problem: Problem, factor: float) -> Problem:
    factors = np.array([1 if charge.is_conversion else factor for charge in problem.charges])
    return replace(problem, prices=round_prices(problem.prices * factors[:, None]))


def _with_launches(problem: Problem, factor: float) -> Problem:
    costs = round_prices(np.array([device.launch_cost for device in problem.devices]) * factor)
    devices = zip(problem.devices, costs.tolist(), strict=True)
    return replace(problem, devices=tuple(replace(d, launch_cost=cost) for d, cost in devices))


def _with_accelerator_ops(problem: Problem, factor: float) -> Problem:
    factors = np.where(problem.site_devices == CPU, 1, factor)
    return replace(problem, costs=round_prices(problem.costs * factors))


def _accelerator_ops(problem: Problem, placed: Score) -> float:
    costs: Array = problem.costs[np.arange(problem.op_count), placed.sites]
    return float(costs[problem.site_devices[placed.sites] != CPU].sum())


_QUANTITIES = (
    _Quantity("transfer cost", "transfer_scale", _with_transfers, lambda _, s: s.transfers),
    _Quantity("launch cost", "launch_cost", _with_launches, lambda _, s: s.launches),
    _Quantity("accelerator op time", "op_cost_scale", _with_accelerator_ops, _accelerator_ops),
)


def sensitivities(case: Case, placed: Score, clock: Clock) -> Iterator[Sensitivity]:
    for quantity in _QUANTITIES:
        if any(getattr(device.spec, quantity.key) for device in case.devices[1:]):
            clock.report(f"If the {quantity.name} is wrong")
            margins = (_margin(case, placed, quantity, end, clock) for end in (1 / RANGE, RANGE))
            yield Sensitivity(quantity.name, *margins)


def _margin(case: Case, placed: Score, quantity: _Quantity, end: float, clock: Clock) -> Margin:
    problem = case.problem

    def solve_at(factor: float) -> tuple[Score, Score]:
        """The plan and the optimum, under prices that are off by that factor."""
        scaled = quantity.scaled(problem, factor)
        kept = score(scaled, placed.sites)
        solution = optimize(scaled, [kept], clock)
        if not solution.proved or solution.best is None:
            raise TimeLimitError
        return kept, solution.best

    kept, best = solve_at(end)
    limit, probe = None, end
    for _ in range(_MAX_CROSSINGS):
        rival = score(problem, best.sites)
        slope = quantity.share(problem, placed) - quantity.share(problem, rival)
        if not slope or kept.total <= best.total:
            break
        crossing = 1 + (rival.total - placed.total) / slope
        if not 0 <= (crossing - 1) / ((limit or end) - 1 or 1) < 1 - 1e-6:
            break  # the rival leads only by the rounding of prices
        limit = crossing
        if limit == 1:
            break
        kept, best = solve_at(limit)
    if limit is not None:
        probe = float(f"{limit * 2 if end > 1 else limit / 2:.3g}")
        kept, best = solve_at(probe)
    loss = round(kept.total - best.total, 9)
    return Margin(limit, probe, tidy(best.total), loss, _flags(case, quantity, probe))


def _flags(case: Case, quantity: _Quantity, factor: float) -> list[str]:
    # A transfer has a leg on the CPU too, though built-in profiles price it at nothing.
    devices = case.devices if quantity.key == "transfer_scale" else case.devices[1:]
    values = {f"{d.name}.{quantity.key}": getattr(d.spec, quantity.key) * factor for d in devices}
    return [word for key, value in values.items() for word in ("--set", f"{key}={value:.12g}")]
