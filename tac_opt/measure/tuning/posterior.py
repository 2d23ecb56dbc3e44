"""How far each price is off, given the times of whole files.

A few times cannot tell dozens of prices apart, so the logarithms of the factors have a normal
prior under which related prices move together. The fit is the likeliest set of factors, and the
curvature there says which are still in doubt.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.measure.tuning.prices import OPS, OVERHEADS, Factors, Price

# Standard deviations of logarithms, by what a group of prices has in common.
_MACHINE, _DEVICE_OPS, _DEVICE_OVERHEADS, _FAMILY, _OVERHEAD = 0.7, 1.0, 0.4, 0.5, 0.7
_MODEL_ERROR = 0.03  # no sum of prices predicts a time more closely than this
_STEPS, _DAMPING = 80, 0.4
_DRAWS = 2000
_LEAST_US = 1e-3


class Observation(NamedTuple):
    """A measured time, and the parts of its prediction by price."""

    parts: Mapping[Price, float]
    us: float
    error: float  # the standard error of its logarithm


class Posterior:
    """The distribution of the factors on the `prices`, given what was `seen`."""

    def __init__(self, prices: Sequence[Price], seen: Sequence[Observation], seed: int) -> None:
        self._prices, self._random = prices, np.random.default_rng([seed, len(seen)])
        self._mean, covariance = np.zeros(len(prices)), _prior(prices)
        if seen := [o for o in seen if o.parts]:
            covariance = self._fit(covariance, seen)
        self._root = np.linalg.cholesky(covariance + 1e-9 * np.eye(len(prices)))
        self._draws = np.exp(self._logarithms(_DRAWS, 1))

    @property
    def factors(self) -> Factors:
        """The likeliest."""
        return self._named(self._mean)

    def draw(self, boldness: float) -> Factors:
        """Factors that might be the true ones, at `boldness` times the usual distance."""
        return self._named(self._logarithms(1, boldness)[0])

    def predict(self, parts: Mapping[Price, float]) -> float:
        return float(self._row(parts) @ np.exp(self._mean))

    def expected_gain(
        self, parts: Mapping[Price, float], best: Mapping[Price, float], edge: float
    ) -> float:
        """The share of the best time that a trial would save, counting nothing if it loses.
        `edge` is the best file's measured time over its predicted one."""
        to_beat = np.maximum(self._draws @ self._row(best) * edge, _LEAST_US)
        return float(np.maximum(1 - self._draws @ self._row(parts) / to_beat, 0).mean())

    def _fit(self, prior: Array, seen: Sequence[Observation]) -> Array:
        """Gauss-Newton steps. Returns the covariance."""
        parts = np.array([self._row(o.parts) for o in seen])
        times = np.log([max(o.us, _LEAST_US) for o in seen])
        noise = np.diag([o.error**2 + _MODEL_ERROR**2 for o in seen])
        for _ in range(_STEPS):
            scaled = parts * np.exp(self._mean)
            totals = scaled.sum(axis=1)
            slopes = scaled / totals[:, None]
            gain = np.linalg.solve(slopes @ prior @ slopes.T + noise, slopes @ prior).T
            aim = gain @ (times - np.log(totals) + slopes @ self._mean)
            self._mean += np.clip(_DAMPING * (aim - self._mean), -1, 1)
        return np.asarray(prior - gain @ slopes @ prior)

    def _logarithms(self, count: int, boldness: float) -> Array:
        normal = self._random.standard_normal((count, len(self._prices)))
        return np.asarray(self._mean + boldness * normal @ self._root.T)

    def _row(self, parts: Mapping[Price, float]) -> Array:
        return np.array([parts.get(price, 0.0) for price in self._prices])

    def _named(self, logarithms: Array) -> Factors:
        return dict(zip(self._prices, np.exp(logarithms).tolist(), strict=True))


def _prior(prices: Sequence[Price]) -> Array:
    def covariance(one: Price, other: Price) -> float:
        is_overhead, shared = one.kind in OVERHEADS, _MACHINE**2
        if one.device == other.device and is_overhead == (other.kind in OVERHEADS):
            shared += (_DEVICE_OVERHEADS if is_overhead else _DEVICE_OPS) ** 2
        if one == other and one.kind != OPS:
            shared += (_OVERHEAD if is_overhead else _FAMILY) ** 2
        return shared

    return np.array([[covariance(one, other) for other in prices] for one in prices])
