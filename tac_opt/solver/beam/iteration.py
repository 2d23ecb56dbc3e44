"""One iteration of the beam search: it extends every partial placement that might still win."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.solver.beam.calls import Calls, Layouts, OrderedCalls
from tac_opt.solver.beam.estimates import Estimates
from tac_opt.solver.beam.quantities import TOTAL
from tac_opt.solver.beam.rows import Rows
from tac_opt.solver.beam.steps import Read, Shared, StepTables

_EXACT = 1 - 1e-13  # bounds are not whole numbers, so they leave room for rounding
_BEST_KEPT = 6


class Bounds:
    """The least objective that a row can still reach.

    Periods below `floor` count as that, which lets many more rows beat each other.
    """

    def __init__(self, tables: StepTables, estimates: list[Estimates], floor: float = 0) -> None:
        self._tables, self._estimates, self._floor = tables, estimates, floor
        self._quantities, self._loads = tables.quantities, tables.quantities.loads
        self._limits = np.nan_to_num(tables.quantities.limits, posinf=0)
        self._of_period = tables.quantities.period_price is not None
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
        for pool in self._quantities.pools:
            if closed is not None and pool.device is not None:
                rows.amounts[pool.quantity, closed[pool.device]] = self._limits[pool.quantity]
        amounts, owed = calls.less_prepaid(rows), np.zeros((len(loads), 1))
        if closed is not None and loads:
            for op, table in self._tables.owed[step].items():  # it still sends what it has made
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
            priority = period + 0.01 * priced[0]
            bounds = period = np.maximum(period, self._floor)
        elif loads:
            priority, period = priced[self._of_total].max(axis=0), self._limits[loads[0]]
            bounds = np.where(priced[~self._of_total].max(axis=0) <= 0, priority, np.inf)
        else:
            bounds = priority = priced.max(axis=0)
        if closed is not None and loads:
            rows.amounts[loads] = np.maximum(rows.amounts[loads], (period - owed) * closed)
        return bounds, priority


@dataclass(frozen=True)
class Result:
    """What an iteration found, and how good the rows that it dropped may have been."""

    best: list[tuple[float, Array]]  # each placement's objective and sites, the best first
    beyond_width: float  # a bound on what the rows that did not fit the beam could have reached
    beyond_ceiling: float  # the same for those that could not stay under the ceiling
    effort: int  # rows, summed over the steps


class Iteration:
    """Looks for placements whose objective is at most `ceiling`, with `width` rows at a time."""

    def __init__(
        self,
        tables: StepTables,
        layouts: dict[int, Layouts],
        bounds: Bounds,
        ceiling: float,
        width: int,
    ) -> None:
        self._tables, self._layouts, self._bounds = tables, layouts, bounds
        self._ceiling, self._width = ceiling, width
        self._beyond_width, self._beyond_ceiling, self._effort = math.inf, math.inf, 0
        quantities = self._quantities = tables.quantities
        self._rows, self._limits = Rows(len(quantities)), np.array(quantities.limits)[:, None]
        self._streamed = quantities.of_streamed_bytes()
        self._left = {item: sum(1 << op for op in item.takes) for item in tables.shared}
        self._spent, self._forgotten = defaultdict(list), defaultdict(list)
        for op, step in tables.last_uses.items():
            self._spent[step].append(op)
            self._forgotten[max(step, bounds.last_read(op))].append(op)

    def run(self, clock: Clock) -> Result | None:
        """None if the time runs out."""
        tables, rows = self._tables, self._rows
        history: list[tuple[Array, Array]] = []
        for subgraph, steps in tables.order.items():
            is_last = len(history) + len(steps) == len(tables.steps)
            layouts, alike = self._layouts.get(subgraph), tables.problem.interchangeable * is_last
            calls = (
                OrderedCalls(tables, subgraph, layouts)
                if layouts
                else Calls(tables, subgraph, alike)
            )
            for step, (op, _, _) in enumerate(steps, len(history)):
                if clock.expired:
                    return None
                self._advance(step, calls)
                closed = calls.close_past(rows)
                self._select(step, calls, closed if is_last else None)
                if not len(rows):
                    return Result([], self._beyond_width, self._beyond_ceiling, self._effort)
                history.append((rows.origins, rows[op].astype(np.int8)))
                rows.origins = np.arange(len(rows), dtype=np.int32)
                for spent in self._forgotten.get(step, ()):
                    rows.drop(spent)
            calls.finish(rows)
            counts = self._quantities.counts
            ended = [counts[key] for key in counts if key[0] == subgraph]
            rows.amounts[ended] = self._limits[ended]
        return Result(self._best(history), self._beyond_width, self._beyond_ceiling, self._effort)

    def _advance(self, step: int, calls: Calls) -> None:
        tables, rows = self._tables, self._rows
        op, chooses, settles = tables.steps[step]
        if chooses and (count := len(tables.sites[op])) > 1:
            parents, values = np.divmod(np.arange(len(rows) * count), count)
            rows.take(parents)
            rows[op] = values
        if settles:
            calls.settle(rows, op)
        for ops, table in tables.factors.get(step, ()):
            rows.add(table.reshape(-1, table.shape[-1]), rows.cells(ops, table.shape))
        for read in tables.reads.get(step, ()):
            self._pay_for(read)
        for item in tables.users.get(op, ()) if settles else ():
            self._use(item, op, calls)
        if caches := [*self._quantities.caches.values()]:
            beyond = np.maximum(rows.amounts[caches] - self._limits[caches], 0)
            rows.amounts += self._streamed.T @ beyond
            rows.amounts[caches] -= beyond
        harmless = tables.harmless[step]
        for quantity in np.flatnonzero(harmless > 0).tolist():
            rows.amounts[quantity] = np.maximum(rows.amounts[quantity], harmless[quantity])
        for spent in self._spent.get(step, ()):
            rows.make_incidental(spent)
        self._effort += len(rows)

    def _pay_for(self, read: Read) -> None:
        rows, name = self._rows, ("paid", read.tensor)
        made, paid = rows[read.producer], rows[name]
        new = read.due.take(made * read.due.shape[1] + rows[read.reader]) & ~paid
        for charge in range(int(np.bitwise_or.reduce(new)).bit_length()):
            if len(paying := np.flatnonzero(new & 1 << charge)):
                prices = read.prices[:, charge]
                for quantity in np.flatnonzero(prices.any(axis=0)).tolist():
                    rows.amounts[quantity, paying] += prices[:, quantity].take(made[paying])
        rows[name] = paid | new
        if read.is_last:
            rows.drop(name)

    def _use(self, item: Shared, op: int, calls: Calls) -> None:
        rows = self._rows
        self._left[item] &= ~(1 << op)
        if item.pool.device is None:
            is_new = item.takes[op][rows[op]] & (rows[item] == 0)
            rows[item] = rows[item] | is_new
        else:
            is_new = calls.needs_copy(rows, item, op, self._left[item])
        rows.amounts[item.pool.quantity] += is_new * item.item.size
        if not self._left[item]:
            rows.drop(item)

    def _select(self, step: int, calls: Calls, closed: Array | None) -> None:
        """Drops the rows that break a limit, cannot win, are beaten, or do not fit the beam."""
        rows = self._rows
        is_within = (rows.amounts <= self._limits).all(axis=0)
        bounds, priority = self._bounds.of(step, rows, calls, closed)
        is_hopeful = bounds <= self._ceiling
        hopeless = bounds[is_within & ~is_hopeful]
        self._beyond_ceiling = hopeless.min(initial=self._beyond_ceiling)
        kept = np.flatnonzero(is_within & is_hopeful)
        if len(kept) > 1:
            kept = rows.undominated(kept, self._bounds.so_far(rows), calls.without_past(rows))
        if len(kept) > self._width:
            kept = kept[np.argpartition(priority[kept], self._width)]
            self._beyond_width = min(self._beyond_width, bounds[kept[self._width :]].min())
        rows.take(kept[: self._width])

    def _best(self, history: list[tuple[Array, Array]]) -> list[tuple[float, Array]]:
        tables, values = self._tables, self._bounds.so_far(self._rows)
        best = rows = np.argsort(values, kind="stable")[:_BEST_KEPT]
        sites = np.zeros((len(best), tables.problem.op_count), np.int64)
        for step, (origins, chosen) in zip(tables.steps[::-1], history[::-1], strict=True):
            if step.chooses:
                sites[:, step.op] = tables.sites[step.op][chosen[rows]]
            rows = origins[rows]
        return list(zip(values[best].tolist(), sites, strict=True))
