"""Finds the multipliers that give the highest bound, by cutting planes on the Lagrangian dual."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from ortools.linear_solver import pywraplp

from tac_opt.base import Array, Clock
from tac_opt.solver.beam.estimates import Estimates
from tac_opt.solver.beam.quantities import TOTAL, Quantities
from tac_opt.solver.beam.steps import StepTables

_LARGEST = 100  # a whole limit is worth at most so many times the objective
_CLOSE = 1e-4
_MOST_STALLS = 3
_SHARES = (1, 0.5, 0.1, 0.01, 0.001)  # of the way from the best vector to the proposed one
_NEIGHBOURS = 9
_MOST_VECTORS = 10
# By vector, the least that any placement adds up to, and the quantities of such a one.
Relaxation: TypeAlias = Callable[[Array], tuple[Array, Array]]


class Multipliers:
    """They bound the total, or with `of_period` the period. Then the loads' add up to one."""

    def __init__(self, quantities: Quantities, of_period: bool) -> None:
        self._quantities, self._of_period = quantities, of_period
        self._objective = quantities.loads if of_period else [TOTAL]
        self._limits = np.nan_to_num(quantities.limits, posinf=0)
        self._limits[self._objective] = 0
        self._priced = [q for q in range(1, len(quantities)) if q not in self._objective]
        self._streamed = quantities.of_streamed_bytes()
        self._random = np.random.default_rng(0)
        self._cuts = np.zeros((0, len(quantities)))  # what known placements take beyond the limits
        self.best = self._valid(np.isin(np.arange(len(quantities)), self._objective) * 1.0)
        self.bound, self._is_close, self._stalls = -np.inf, False, 0

    def improve(self, relaxation: Relaxation, rounds: int, clock: Clock) -> None:
        for _ in range(rounds):
            if self._is_close or self._stalls == _MOST_STALLS or clock.expired:
                return
            tried = [self.best]
            if len(self._cuts):
                proposed, hoped = self._proposal()
                self._is_close = hoped - self.bound <= _CLOSE * abs(hoped)
                tried = [share * proposed + (1 - share) * self.best for share in _SHARES]
                tried += self._around(tried[1], _NEIGHBOURS, 0.7)
            least, responses = relaxation(np.array(tried))
            bounds = least - np.array(tried) @ self._limits
            self._cuts = np.vstack([self._cuts, responses - self._limits])
            is_stalled = bounds.max() - self.bound <= _CLOSE * abs(bounds.max())
            self._stalls = self._stalls + 1 if is_stalled else 0
            if bounds.max() > self.bound:
                self.best, self.bound = tried[bounds.argmax()], bounds.max()

    def vectors(self) -> list[Array]:
        """The best, and some for a row that has spent more of a limit than planned, or less."""
        vectors = [self.best]
        varied = [q for q in range(1, len(self.best)) if self.best[q]]
        for factor in (1000 if self._of_period else 4, 0, 1.3, 0.75):
            for quantity in varied:
                vectors.append(self.best.copy())
                vectors[-1][quantity] *= factor
        vectors = [self._valid(vector) for vector in vectors if vector[self._objective].any()]
        return vectors[:_MOST_VECTORS]

    def _around(self, vector: Array, count: int, spread: float) -> list[Array]:
        factors = np.exp(self._random.normal(0, spread, (count, len(vector))))
        return [self._valid(vector * factor) for factor in factors]

    def _valid(self, vector: Array) -> Array:
        """A byte of a cache is worth no more than streaming it costs."""
        vector = np.maximum(vector, 0) / np.maximum(vector[self._objective], 0).sum()
        caches = [*self._quantities.caches.values()]
        vector[caches] = np.minimum(vector[caches], self._streamed @ vector)
        return np.asarray(vector)

    def _proposal(self) -> tuple[Array, float]:
        """The best vector if no other placements existed, and the bound that it would give."""
        used = [*self._objective, *self._priced]
        scales = np.maximum(np.abs(self._cuts).max(axis=0), 1)
        scales[self._objective] = unit = scales[self._objective].max()
        solver = pywraplp.Solver.CreateSolver("GLOP")
        bound = solver.NumVar(-solver.infinity(), solver.infinity(), "")
        shares = {quantity: solver.NumVar(0, _LARGEST, "") for quantity in used}

        def weighted(coefficients: Array) -> object:
            return solver.Sum([float(coefficients[q]) * share for q, share in shares.items()])

        solver.Add(solver.Sum([shares[quantity] for quantity in self._objective]) == 1)
        for cut in np.unique(self._cuts, axis=0):
            solver.Add(bound <= weighted(cut / scales))
        for cache, prices in zip(self._quantities.caches.values(), self._streamed, strict=True):
            solver.Add(shares[cache] <= weighted(prices / scales * scales[cache]))
        solver.Maximize(bound)
        if solver.Solve() != solver.OPTIMAL:
            return self.best, self.bound
        vector = np.zeros(len(scales))
        vector[used] = [share.solution_value() for share in shares.values()]
        return self._valid(vector * unit / scales), bound.solution_value() * unit


def of_graph(tables: StepTables) -> Relaxation:
    """The relaxation that counts ops, tensors and launches."""

    def respond(vectors: Array) -> tuple[Array, Array]:
        estimates = Estimates(tables, [*vectors])
        return estimates.constants[0], estimates.responses()

    return respond


def of_ops(quantities: Quantities) -> Relaxation:
    """For a period, the ops alone tell nearly as much as the whole graph, and far sooner."""
    amounts, usable = quantities.of_ops(), quantities.problem.usable[..., None]

    def respond(vectors: Array) -> tuple[Array, Array]:
        priced = np.where(usable, amounts @ vectors.T, np.inf)
        responses = np.take_along_axis(amounts, priced.argmin(axis=1)[..., None], 1).sum(axis=0)
        return priced.min(axis=1).sum(axis=0), responses

    return respond
