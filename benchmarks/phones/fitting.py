"""Fits one device's prices to whole-network times: the most probable values, given the priors."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from benchmarks.phones.priors import Prior

Prices = dict[str, float]
_COSTS = ("op_overhead", "launch_cost", "transfer", "download")  # the others are rates or speed-ups
_NOISE = 0.12  # of a time's logarithm
_DEGREES = 3  # of Student's t: some published networks differ from their rebuilds
_SPEED_SPREAD = 2.0


class Observation(NamedTuple):
    """A time, and what the run asked of each price."""

    us: float
    demand: Counter[tuple[str, str]]  # by key, and by the key of its type's speed-up or ""
    fixed: float  # microseconds that no fitted price of this device explains


def predict(prices: Prices, observation: Observation) -> float:
    total = observation.fixed
    for (key, speedup), amount in observation.demand.items():
        if key in prices:
            rate = 1 / prices[key] if key in _COSTS else prices[key]
            total += amount / rate / prices.get(speedup, 1)
    return total


def fit(priors: dict[str, Prior], observations: list[Observation]) -> Prices:
    def tied(prices: Prices) -> Prices:
        # Where both run on the same kernels, a gap would be noise that a rewrite could exploit.
        return {"matmul": prices["convolution"]} | prices

    def ratios(prices: Prices) -> list[float]:
        return [predict(tied(prices), each) / each.us for each in observations]

    return tied(most_probable(priors, ratios))


def most_probable(priors: dict[str, Prior], ratios: Callable[[Prices], list[float]]) -> Prices:
    """`ratios` are of each predicted time to its measurement. To three digits, as in profiles."""
    spreads = np.array([_SPEED_SPREAD, *(prior.spread for prior in priors.values())])

    def prices(logs: np.ndarray) -> Prices:
        speed, *shifts = logs * spreads
        return {
            key: prior.value * np.exp(shift + speed * prior.follows_speed)
            for (key, prior), shift in zip(priors.items(), shifts, strict=True)
        }

    def surprise(logs: np.ndarray) -> float:
        errors = np.log(ratios(prices(logs))) / _NOISE
        return (_DEGREES + 1) / 2 * np.log1p(errors**2 / _DEGREES).sum() + logs @ logs / 2

    # Heavy tails make local minima, so it starts from the speed that fits the median.
    start = np.zeros(len(spreads))
    start[0] = np.median(np.log(ratios(prices(start))))
    best = minimize(surprise, start / spreads, method="BFGS")
    return {key: float(f"{value:.3g}") for key, value in prices(best.x).items()}
