"""Turns prices into whole numbers that cannot overflow, without losing the proof."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tac_opt.problem import Array, Problem

EXACT_TOTAL = 2.0**53  # doubles count exactly up to here
COEFFICIENT_SUM = 2.0**61  # CP-SAT refuses an objective that could overflow
COARSEST_DECIMALS, FINEST_DECIMALS = -12, 24


def round_price(price: float) -> float:
    """Every price is rounded once: to 0.001, or to three significant digits below 0.1."""
    return round(price, 3) if price >= 0.1 else float(f"{price:.3g}")


def round_prices(prices: Array) -> Array:
    distinct, positions = np.unique(prices, return_inverse=True)
    return np.array(list(map(round_price, distinct.tolist())))[positions].reshape(prices.shape)


@dataclass(frozen=True)
class Scaled:
    problem: Problem
    resolution: float  # the price of one step
    steps: int  # whole numbers in one step; the remainder counts changed ops, to break ties
    offset: float  # what every placement pays
    exact: bool  # if not, prices were rounded down, and an optimum is only a lower bound

    def bound(self, value: float) -> float:
        if math.isinf(value):
            return value
        return self.offset + max(value, 0) // self.steps * self.resolution


def scale(problem: Problem, ceiling: float) -> Scaled:
    """`ceiling` is the total of some feasible placement, or infinity."""
    usable = problem.usable
    least = np.where(usable, problem.costs, np.inf).min(axis=1)
    offset = math.fsum(least.tolist())
    costs = np.where(usable, problem.costs, least[:, None])
    launches = np.array([device.launch_cost for device in problem.devices])
    # A price above what a known placement pays is never paid, so its size does not matter.
    prohibitive = 2 * (ceiling - offset) + 1e-9 * ceiling + 1e-30

    def capped(values: Array, base: Array | float = 0.0) -> Array:
        return np.asarray(np.minimum(values - base, prohibitive))

    everything = (
        capped(costs, least[:, None]).sum()
        + capped(problem.prices).sum(axis=(1, 2))[problem.tariffs].sum()
        + capped(launches).sum() * problem.op_count
    )
    largest = min(everything, prohibitive)
    room = min(EXACT_TOTAL / (largest + 1e-30), COEFFICIENT_SUM / (everything + 1e-30))

    payable = [
        costs[costs - least[:, None] < prohibitive],
        problem.prices[problem.prices < prohibitive],
        launches[launches < prohibitive],
    ]
    needed = _decimals(np.unique(np.concatenate(payable)))
    decimals = min(needed, math.floor(math.log10(room)))
    exact = decimals == needed
    factor = 10.0**decimals
    changed = problem.changed & usable
    steps = int(changed.any(axis=1).sum()) + 1
    if (largest * factor + 2) * steps > EXACT_TOTAL or factor * steps > room:
        steps, changed = 1, np.zeros_like(changed)

    def whole(values: Array, base: Array | float = 0.0) -> Array:
        lowered = (values - base) * factor
        rounded = np.rint(values * factor) - np.rint(base * factor) if exact else np.floor(lowered)
        # A prohibitive price had no say in the resolution, and must not round down to nothing.
        too_much = np.ceil(prohibitive * factor) + 1
        return np.asarray(np.where(values - base < prohibitive, rounded, too_much) * steps)

    devices = zip(problem.devices, whole(launches).tolist(), strict=True)
    scaled = replace(
        problem,
        devices=tuple(replace(device, launch_cost=cost) for device, cost in devices),
        costs=np.where(usable, whole(costs, least[:, None]) + changed, np.inf),
        prices=whole(problem.prices),
    )
    return Scaled(scaled, 1 / factor, steps, offset, exact)


def _decimals(prices: Array) -> int:
    """The fewest decimal places that write every price exactly; negative if all end in zeros."""
    for decimals in range(COARSEST_DECIMALS, FINEST_DECIMALS):
        shifted = prices * 10.0**decimals
        prices = prices[np.abs(shifted - np.rint(shifted)) > 4e-16 * shifted]
        if not len(prices):
            return decimals
    return FINEST_DECIMALS
