"""Turns prices into whole numbers that cannot overflow, without losing the proof."""

import math
from dataclasses import dataclass

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import Limit, Problem

EXACT_TOTAL = 2.0**53  # doubles count exactly up to here
COEFFICIENT_SUM = 2.0**61  # CP-SAT refuses an objective that could overflow
COARSEST_DECIMALS, FINEST_DECIMALS = -12, 24


@dataclass(frozen=True)
class Scaled:
    """A problem in whole numbers, and the way back to the prices that it came from."""

    problem: Problem
    resolution: float  # the price of one step
    steps: int  # whole numbers in one step; the remainder counts changed ops, to break ties
    offset: float  # what every placement pays
    exact: bool  # if not, prices were rounded down, and an optimum is only a lower bound

    def above(self, total: float) -> float:
        """The least value that stands for more than that total."""
        if math.isinf(total):
            return total
        return (
            round(max(total - self.offset, -self.resolution) / self.resolution) + 1
        ) * self.steps

    def bound(self, value: float) -> float:
        if math.isinf(value):
            return value
        return self.offset + max(value, 0) // self.steps * self.resolution


def scale(problem: Problem, ceiling: float) -> Scaled:
    """Makes the prices whole. `ceiling` is the total of a feasible placement, or infinity."""
    usable, ops = problem.usable, problem.op_costs
    others = [term for term in problem.costs if term is not ops]
    if any((term.prices < 0).any() for term in others):
        raise ValueError("a term has a negative price, which no bound allows for")
    least = np.where(usable, ops.prices, np.inf).min(axis=1)
    offset = math.fsum(least.tolist())
    costs = np.where(usable, ops.prices, least[:, None])
    # A price above what a known placement pays is never paid, so its size does not matter.
    prohibitive = 2 * (ceiling - offset) + 1e-9 * ceiling + 1e-30

    def capped(values: Array, base: Array | float = 0.0) -> Array:
        return np.asarray(np.minimum(values - base, prohibitive))

    everything = capped(costs, least[:, None]).sum()
    everything += sum((capped(t.prices) * t.most_payments(problem)).sum() for t in others)
    largest = min(everything, prohibitive)
    largest_factor = min(EXACT_TOTAL / (largest + 1e-30), COEFFICIENT_SUM / (everything + 1e-30))

    payable = [costs[costs - least[:, None] < prohibitive]]
    payable += [term.prices[term.prices < prohibitive] for term in others]
    needed = _decimals(np.unique(np.concatenate(payable)))
    decimals = min(needed, math.floor(math.log10(largest_factor)))
    exact = decimals == needed
    factor = 10.0**decimals
    changed = problem.changed & usable
    steps = int(changed.any(axis=1).sum()) + 1
    if (largest * factor + 2) * steps > EXACT_TOTAL or factor * steps > largest_factor:
        steps, changed = 1, np.zeros_like(changed)

    def whole(values: Array, base: Array | float = 0.0) -> Array:
        lowered = (values - base) * factor
        rounded = np.rint(values * factor) - np.rint(base * factor) if exact else np.floor(lowered)
        # A prohibitive price had no say in the resolution, and must not round down to nothing.
        too_much = np.ceil(prohibitive * factor) + 1
        return np.asarray(np.where(values - base < prohibitive, rounded, too_much) * steps)

    prices = {term: whole(term.prices) for term in others}
    prices[ops] = np.where(usable, whole(costs, least[:, None]) + changed, np.inf)
    return Scaled(problem.repriced(prices), 1 / factor, steps, offset, exact)


@dataclass(frozen=True)
class Steps:
    """A problem's costs in whole steps, with nothing taken off, as loads need them."""

    ledger: Problem
    resolution: float
    longest: int  # above every total
    exact: bool  # if not, prices were rounded down


def in_whole_steps(problem: Problem) -> Steps:
    """Makes a stream's ledger, at the finest resolution that cannot overflow."""
    usable, ops = problem.usable, problem.op_costs
    prices = {term: term.prices for term in problem.costs}
    prices[ops] = np.where(usable, ops.prices, 0)
    most = [table if t is ops else table * t.most_payments(problem) for t, table in prices.items()]
    # Along the last axis of a table lie sites, of which an op takes one.
    everything = sum((table.max(axis=-1) if table.ndim > 1 else table).sum() for table in most)
    needed = _decimals(np.unique(np.concatenate([table.ravel() for table in prices.values()])))
    decimals = min(needed, math.floor(math.log10(EXACT_TOTAL / 4 / (everything + 1e-30))))
    factor, to_whole = 10.0**decimals, np.rint if decimals == needed else np.floor
    whole = {term: to_whole(table * factor) for term, table in prices.items()}
    whole[ops] = np.where(np.isfinite(ops.prices), whole[ops], np.inf)
    ledger = problem.without(Limit).repriced(whole)
    return Steps(ledger, 1 / factor, math.ceil(everything * factor) + 1, decimals == needed)


def _decimals(prices: Array) -> int:
    """The fewest decimal places that write every price exactly; negative if all end in zeros."""
    for decimals in range(COARSEST_DECIMALS, FINEST_DECIMALS):
        shifted = prices * 10.0**decimals
        prices = prices[np.abs(shifted - np.rint(shifted)) > 4e-16 * shifted]
        if not len(prices):
            return decimals
    return FINEST_DECIMALS
