"""One pass over the ops, which extends every partial placement that might still win."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.solver.sweep.calls import Calls, OrderedCalls
from tac_opt.solver.sweep.course import Course, Factor, Shared
from tac_opt.solver.sweep.estimates import Estimates
from tac_opt.solver.sweep.layouts import Layouts
from tac_opt.solver.sweep.quantities import TOTAL
from tac_opt.solver.sweep.rows import Rows

_ROUNDING = 1e-12  # relative; bounds are lowered by that much, since they are not whole numbers
_FINALISTS = 6


@dataclass(frozen=True)
class Result:
    finalists: list[tuple[float, Array]]  # each placement's objective and sites, the best first
    left_out: float  # a bound on what the rows that had no room could have reached
    effort: int  # rows, summed over the steps


class Walk:
    """Looks for placements whose objective is at most `ceiling`, with `width` rows at a time."""

    def __init__(
        self, course: Course, layouts: dict[int, Layouts], estimates: Estimates, ceiling: float, width: int
    ) -> None:
        self._course, self._layouts, self._estimates = course, layouts, estimates
        self._ceiling, self._width, self._left_out = ceiling, width, math.inf
        quantities = self._quantities = course.quantities
        self._rows, self._limits = Rows(len(quantities)), np.array(quantities.limits)
        self._streamed, self._of_period = quantities.of_streamed_bytes(), quantities.period_price is not None
        self._holding: list[tuple[int, Factor]] = []  # estimates, each with the step that ends it
        self._owed: dict[int, Array] = {}
        self._users: dict[int, list[Shared]] = defaultdict(list)  # by op
        self._left = {item: sum(1 << op for op in item.takes) for item in course.shared}
        for item in course.shared:
            for op in item.takes:
                self._users[op].append(item)
        self._spent, self._forgotten = self._last_uses()
        self._harmless = self._harmless_amounts()

    def run(self, clock: Clock) -> Result | None:
        """None if the time runs out."""
        course, rows, step = self._course, self._rows, 0
        history: list[tuple[Array, Array]] = []
        for subgraph, steps in course.order.items():
            is_last = step + len(steps) == len(course.steps)
            layouts, alike = self._layouts.get(subgraph), course.problem.interchangeable * is_last
            calls = OrderedCalls(course, subgraph, layouts) if layouts else Calls(course, subgraph, alike)
            for op, _, _ in steps:
                if clock.expired:
                    return None
                self._advance(step, calls)
                closed = calls.closed(rows)
                self._select(step, calls, closed if is_last else None)
                history.append((rows.origins, rows[op].astype(np.int8)))
                rows.origins = np.arange(len(rows), dtype=np.int32)
                for spent in self._forgotten.get(step, ()):
                    rows.drop(spent)
                if not len(rows):
                    return Result([], self._left_out, sum(len(own) for own, _ in history))
                step += 1
            calls.finish(rows)
            for (own, _), quantity in self._quantities.counts.items():
                if own == subgraph:
                    rows.amounts[:, quantity] = self._limits[quantity]
        return Result(self._finalists(history), self._left_out, sum(len(own) for own, _ in history))

    def _advance(self, step: int, calls: Calls) -> None:
        course, rows = self._course, self._rows
        op, chooses, settles = course.steps[step]
        if chooses and (count := len(course.sites[op])) > 1:
            rows.take(np.repeat(np.arange(len(rows)), count))
            rows[op] = np.arange(len(rows)) % count
        if settles:
            calls.settle(rows, op)
        for ops, table in course.factors.get(step, ()):
            rows.amounts += table[tuple(rows[own] for own in ops)]
        for read in course.reads.get(step, ()):
            name, made = ("paid", read.tensor), rows[read.producer]
            new = read.due[made, rows[read.reader]] & ~rows[name]
            paying = np.flatnonzero(new)
            charges = new[paying, None, None] >> np.arange(read.prices.shape[1]) & 1
            rows.amounts[paying] += (charges @ read.prices[made[paying]])[:, 0]
            rows[name] = rows[name] | new
            if read.is_last:
                rows.drop(name)
        for item in self._users.get(op, ()) if settles else ():
            self._use(item, op, calls)
        if caches := [*self._quantities.caches.values()]:
            beyond = np.maximum(rows.amounts[:, caches] - self._limits[caches], 0)
            rows.amounts += beyond @ self._streamed
            rows.amounts[:, caches] -= beyond
        np.maximum(rows.amounts, self._harmless[step], out=rows.amounts)
        for producer, change in course.owed.get(step, ()):
            self._owed[producer] = self._owed.get(producer, 0) + change
            if not self._owed[producer].any():
                del self._owed[producer]
        for spent in self._spent.get(step, ()):
            rows.make_incidental(spent)

    def _use(self, item: Shared, op: int, calls: Calls) -> None:
        rows = self._rows
        self._left[item] &= ~(1 << op)
        if item.stock.device is None:
            is_new = item.takes[op][rows[op]] & (rows[item] == 0)
            rows[item] = rows[item] | is_new
        else:
            is_new = calls.needs_copy(rows, item, op, self._left[item])
        rows.amounts[:, item.stock.quantity] += is_new * item.item.size
        if not self._left[item]:
            rows.drop(item)

    def _select(self, step: int, calls: Calls, closed: Array | None) -> None:
        """Drops the rows that break a limit, cannot win, are beaten, or have no room."""
        rows = self._rows
        self._holding = [own for own in self._holding if own[0] > step]
        self._holding += self._estimates.starting.get(step, ())
        if not len(rows):
            return
        is_within = (rows.amounts <= self._limits).all(axis=1)
        bounds, promise = self._bounds(step, calls, closed if closed is not None and closed.any() else None)
        kept = np.flatnonzero(is_within & (bounds <= self._ceiling))
        if len(kept) > 1:
            ranks = rows.amounts[:, self._quantities.loads].max(axis=1) if self._of_period else rows.amounts[:, TOTAL]
            kept = rows.undominated(kept, ranks + 1e-9 * rows.amounts.sum(axis=1))
        if len(kept) > self._width:
            order = np.argpartition(promise[kept], self._width)
            self._left_out = min(self._left_out, bounds[kept[order[self._width :]]].min())
            kept = kept[order[: self._width]]
        rows.take(kept)

    def _bounds(self, step: int, calls: Calls, closed: Array | None) -> tuple[Array, Array]:
        """By row: on the objective of any completion, and that with ties broken, to rank by."""
        rows, quantities, vectors = self._rows, self._quantities, self._estimates.multipliers
        loads, limits = quantities.loads, np.nan_to_num(self._limits, posinf=0)
        rest = self._estimates.constants[step + 1] * (1 - _ROUNDING)
        for _, (ops, table) in self._holding:
            rest = rest + table[tuple(rows[op] for op in ops)] * (1 - _ROUNDING)
        for stock in quantities.stocks if closed is not None else ():
            if stock.device is not None and closed is not None:
                held = rows.amounts[:, stock.quantity]
                held[closed[:, stock.device]] = limits[stock.quantity]
        beyond = (rows.amounts - calls.prepaid(rows)) * (1 - _ROUNDING) - limits
        if not loads:
            bounds = (beyond @ vectors.T + rest).max(axis=1)
            return bounds, bounds

        # A closed device has no use for its spare time, but to send what it has made.
        owed = sum((table[rows[op]] for op, table in self._owed.items()), np.zeros(len(loads))) if closed is not None else 0
        is_open = np.ones((1, len(loads)), bool) if closed is None else ~closed
        beyond[:, loads] = np.where(is_open, beyond[:, loads], -owed)
        priced, of_total = beyond @ vectors.T + rest, vectors[:, TOTAL] > 0
        largest = rows.amounts[:, loads].max(axis=1)
        if self._of_period:
            shares = is_open @ vectors[:, loads].T
            periods = priced / np.where(shares > 1e-6, shares, np.inf)
            period = bounds = np.maximum(np.ceil(periods.max(axis=1)), largest)
            promise = bounds + 0.01 * periods[:, 0]
        else:
            period = self._limits[loads[0]] + 0 * largest
            promise = priced[:, of_total].max(axis=1)
            bounds = np.where((priced[:, ~of_total] <= 0).all(axis=1), promise, np.inf)
        if closed is not None:
            rows.amounts[:, loads] = np.maximum(rows.amounts[:, loads], (period[:, None] - owed) * closed)
        return bounds, promise

    def _finalists(self, history: list[tuple[Array, Array]]) -> list[tuple[float, Array]]:
        course, amounts = self._course, self._rows.amounts
        values = amounts[:, self._quantities.loads].max(axis=1) if self._of_period else amounts[:, TOTAL]
        best = rows = np.argsort(values, kind="stable")[:_FINALISTS]
        sites = np.zeros((len(best), course.problem.op_count), np.int64)
        for (op, chooses, _), (origins, chosen) in zip(course.steps[::-1], history[::-1], strict=True):
            if chooses:
                sites[:, op] = course.sites[op][chosen[rows]]
            rows = origins[rows]
        return list(zip(values[best].tolist(), sites, strict=True))

    def _last_uses(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """By step, the ops whose values add to no amount after it, and those that nothing reads."""
        course, lasts = self._course, dict[int, int]()
        for step, (op, _, _) in enumerate(course.steps):
            lasts[op] = step
            lasts |= {own: step for factor in course.factors.get(step, ()) for own in factor.ops}
            lasts |= {own: step for read in course.reads.get(step, ()) for own in read[1:3]}
            lasts |= {producer: step for producer, _ in course.owed.get(step, ())}
        spent, forgotten = defaultdict(list), defaultdict(list)
        for op, step in lasts.items():
            spent[step].append(op)
        for end, factor in (own for tables in self._estimates.starting.values() for own in tables):
            lasts |= {op: max(lasts[op], end - 1) for op in factor.ops}
        for op, step in lasts.items():
            forgotten[step].append(op)
        return spent, forgotten

    def _harmless_amounts(self) -> Array:
        """[step, quantity]: so little that the rest cannot break the limit. Less is no better."""
        course, quantities = self._course, self._quantities
        most = np.zeros((len(course.steps) + 1, len(quantities)))
        for step, (op, _, settles) in enumerate(course.steps):
            for _, table in course.factors.get(step, ()):
                most[step] += table.reshape(-1, len(quantities)).max(axis=0)
            for item in self._users.get(op, ()) if settles else ():
                most[step, item.stock.quantity] += item.item.size
        counted = [stock.quantity for stock in quantities.stocks] + [own[0] for own in quantities.sizes]
        harmless = np.zeros((len(course.steps), len(quantities)))
        harmless[:, counted] = (self._limits - most[::-1].cumsum(axis=0)[-2::-1])[:, counted]
        return harmless
