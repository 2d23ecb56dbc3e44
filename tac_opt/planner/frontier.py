"""The cheapest placement that can be found for a bound on predicted noise.

With a price on noise in place of the bound, the presolve finds an optimum at once, and each price
gives a corner of the convex hull of cost against noise. CP-SAT then searches briefly between the
two corners around the bound.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Clock
from tac_opt.placement import Problem, Score, score
from tac_opt.planner.noise import Noise
from tac_opt.solver.optimize import optimize

_MOST_PRICES = 10  # for one bound
_CLOSE = 0.005  # as a share of the total: what is not worth a further search
_SMALL = 64  # ops; in a larger graph, CP-SAT moves only those on which the corners differ
_EFFORT = 0.3  # in CP-SAT's deterministic seconds


class _Point(NamedTuple):
    noise: float
    placed: Score


class Frontier:
    """Keeps the placements that it has found, for the next bound."""

    def __init__(
        self, problem: Problem, noise: Noise, known: list[Score], presolve: bool, clock: Clock
    ) -> None:
        """`known` are feasible, and include the optimum with no bound."""
        self._problem, self._noise, self._presolve, self._clock = problem, noise, presolve, clock
        self._points = [_Point(noise.of(placed.sites), placed) for placed in known]

    def cheapest(self, most: float) -> Score | None:
        """None if it finds none that quiet."""
        is_stream = self._problem.throughput is not None  # a period is no sum, so no price works
        for _ in range(0 if is_stream else _MOST_PRICES):
            self._clock.check()
            if not self._add_corner(most):
                break
        quiet, noisy = self._around(most)
        if quiet and (noisy is None or _are_close(quiet, noisy)):
            return quiet.placed
        bounded = self._noise.bounded(self._problem, most)
        if quiet and noisy and bounded.op_count > _SMALL and not is_stream:
            is_open = quiet.placed.sites != noisy.placed.sites
            as_they_are = np.eye(len(bounded.site_devices), dtype=bool)[quiet.placed.sites]
            bounded = replace(bounded, allowed=bounded.allowed & (as_they_are | is_open[:, None]))
        if found := self._solve(bounded, [quiet] if quiet else []):
            self._points.append(found._replace(noise=min(found.noise, most)))  # but for rounding
        best, _ = self._around(most)
        return best.placed if best else None

    def _around(self, most: float) -> tuple[_Point | None, _Point | None]:
        """The cheapest point within the bound, and the quietest of those that cost less."""
        within = (point for point in self._points if point.noise <= most)
        quiet = min(within, key=lambda point: (point.placed.rank, point.noise), default=None)
        cheaper = (p for p in self._points if not quiet or p.placed.rank < quiet.placed.rank)
        return quiet, min(cheaper, key=lambda point: point.noise, default=None)

    def _add_corner(self, most: float) -> bool:
        """At the price at which the two around the bound tie. False if there is none between."""
        quiet, noisy = self._around(most)
        if quiet is None or noisy is None or _are_close(quiet, noisy):
            return False
        saving = quiet.placed.total - noisy.placed.total
        # A far noisier point would suggest a price at which almost as much noise still pays.
        price = saving / (min(noisy.noise, 10 * most) - quiet.noise)
        priced = self._noise.priced(self._problem, price, 2 * quiet.placed.total)
        if (found := self._solve(priced, [quiet])) is None:
            return False
        self._points.append(found)
        now = self._around(most)
        return now[0] is not quiet or now[1] is not noisy

    def _solve(self, problem: Problem, known: list[_Point]) -> _Point | None:
        starts = [score(problem, point.placed.sites, point.placed.schedules) for point in known]
        best = optimize(problem, starts, self._clock, self._presolve, effort=_EFFORT).best
        if best is None:
            return None
        return _Point(self._noise.of(best.sites), score(self._problem, best.sites, best.schedules))


def _are_close(quiet: _Point, noisy: _Point) -> bool:
    return quiet.placed.objective <= noisy.placed.objective * (1 + _CLOSE)
