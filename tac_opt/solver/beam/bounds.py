"""The least objective that a partial placement can still reach."""

from __future__ import annotations

import numpy as np

from tac_opt.base import Array
from tac_opt.solver.beam.calls import Calls
from tac_opt.solver.beam.course import Course
from tac_opt.solver.beam.estimates import Estimates
from tac_opt.solver.beam.quantities import TOTAL
from tac_opt.solver.beam.rows import Rows

_EXACT = 1 - 1e-13  # bounds are not whole numbers, so they leave room for rounding


class Bounds:
    """Periods below `floor` count as that, which lets many more rows beat each other."""

    def __init__(self, course: Course, estimates: list[Estimates], floor: float = 0) -> None:
        self._course, self._estimates, self._floor = course, estimates, floor
        self._quantities, self._loads = course.quantities, course.quantities.loads
        self._limits = np.nan_to_num(course.quantities.limits, posinf=0)
        self._of_period = course.quantities.period_price is not None
        self._vectors = np.vstack([estimate.multipliers for estimate in estimates])
        self._of_total = self._vectors[:, TOTAL] > 0
        self._allowed = self._vectors @ self._limits / _EXACT

    def last_read(self, op: int) -> int:
        return max(estimate.last_reads.get(op, 0) for estimate in self._estimates)

    def so_far(self, rows: Rows) -> Array:
        return np.asarray(
            rows.amounts[self._loads].max(axis=0) if self._of_period else rows.amounts[TOTAL]
        )

    def of(self, step: int, rows: Rows, calls: Calls, closed: Array | None) -> tuple[Array, Array]:
        """By row, its bound, and that with ties broken. A device that is `closed`, which is
        [device, row], has no use for its spare memory and time, so those are written off."""
        loads, vectors = self._loads, self._vectors
        closed = None if closed is None else closed & self._quantities.rest_when_closed[:, None]
        closed = closed if closed is not None and closed.any() else None
        for stock in self._quantities.stocks:
            if closed is not None and stock.device is not None:
                rows.amounts[stock.quantity, closed[stock.device]] = self._limits[stock.quantity]
        amounts, owed = calls.less_prepaid(rows), np.zeros((len(loads), 1))
        if closed is not None and loads:
            for op, table in self._course.owed[step].items():  # it still sends what it has made
                owed = owed + table.take(rows[op], 1)
            amounts[loads] = np.where(closed, self._limits[loads, None] - owed, amounts[loads])
        priced, first = vectors @ amounts, 0
        for estimate in self._estimates:
            priced[first : first + len(estimate.multipliers)] += estimate.rest(step, rows)
            first += len(estimate.multipliers)
        priced *= _EXACT
        priced -= self._allowed[:, None]
        if self._of_period:
            shares = 1.0 if closed is None else vectors[:, loads] @ ~closed
            priced /= np.where(shares > 1e-6, shares, np.inf)
            period = np.maximum(np.ceil(priced.max(axis=0)), self.so_far(rows))
            promise = period + 0.01 * priced[0]
            bounds = period = np.maximum(period, self._floor)
        elif loads:
            promise, period = priced[self._of_total].max(axis=0), self._limits[loads[0]]
            bounds = np.where(priced[~self._of_total].max(axis=0) <= 0, promise, np.inf)
        else:
            bounds = promise = priced.max(axis=0)
        if closed is not None and loads:
            rows.amounts[loads] = np.maximum(rows.amounts[loads], (period - owed) * closed)
        return bounds, promise
