"""One pass over the ops, which extends every partial placement that might still win."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.solver.beam.bounds import Bounds
from tac_opt.solver.beam.calls import Calls, OrderedCalls
from tac_opt.solver.beam.course import Course, Read, Shared
from tac_opt.solver.beam.layouts import Layouts
from tac_opt.solver.beam.rows import Rows

_FINALISTS = 6


@dataclass(frozen=True)
class Result:
    finalists: list[tuple[float, Array]]  # each placement's objective and sites, the best first
    crowded_out: float  # a bound on what the rows that had no room could have reached
    beyond: float  # the same for those that could not stay under the ceiling
    effort: int  # rows, summed over the steps


class Walk:
    """Looks for placements whose objective is at most `ceiling`, with `width` rows at a time."""

    def __init__(
        self,
        course: Course,
        layouts: dict[int, Layouts],
        bounds: Bounds,
        ceiling: float,
        width: int,
    ) -> None:
        self._course, self._layouts, self._bounds = course, layouts, bounds
        self._ceiling, self._width = ceiling, width
        self._crowded_out, self._beyond, self._effort = math.inf, math.inf, 0
        quantities = self._quantities = course.quantities
        self._rows, self._limits = Rows(len(quantities)), np.array(quantities.limits)[:, None]
        self._streamed = quantities.of_streamed_bytes()
        self._left = {item: sum(1 << op for op in item.takes) for item in course.shared}
        self._spent, self._forgotten = defaultdict(list), defaultdict(list)
        for op, step in course.last_uses.items():
            self._spent[step].append(op)
            self._forgotten[max(step, bounds.last_read(op))].append(op)

    def run(self, clock: Clock) -> Result | None:
        """None if the time runs out."""
        course, rows = self._course, self._rows
        history: list[tuple[Array, Array]] = []
        for subgraph, steps in course.order.items():
            is_last = len(history) + len(steps) == len(course.steps)
            layouts, alike = self._layouts.get(subgraph), course.problem.interchangeable * is_last
            calls = (
                OrderedCalls(course, subgraph, layouts)
                if layouts
                else Calls(course, subgraph, alike)
            )
            for step, (op, _, _) in enumerate(steps, len(history)):
                if clock.expired:
                    return None
                self._advance(step, calls)
                closed = calls.close_past(rows)
                self._select(step, calls, closed if is_last else None)
                if not len(rows):
                    return Result([], self._crowded_out, self._beyond, self._effort)
                history.append((rows.origins, rows[op].astype(np.int8)))
                rows.origins = np.arange(len(rows), dtype=np.int32)
                for spent in self._forgotten.get(step, ()):
                    rows.drop(spent)
            calls.finish(rows)
            ended = [
                quantity
                for (number, _), quantity in self._quantities.counts.items()
                if number == subgraph
            ]
            rows.amounts[ended] = self._limits[ended]
        return Result(self._finalists(history), self._crowded_out, self._beyond, self._effort)

    def _advance(self, step: int, calls: Calls) -> None:
        course, rows = self._course, self._rows
        op, chooses, settles = course.steps[step]
        if chooses and (count := len(course.sites[op])) > 1:
            parents, values = np.divmod(np.arange(len(rows) * count), count)
            rows.take(parents)
            rows[op] = values
        if settles:
            calls.settle(rows, op)
        for ops, table in course.factors.get(step, ()):
            rows.add(table.reshape(-1, table.shape[-1]), rows.cells(ops, table.shape))
        for read in course.reads.get(step, ()):
            self._pay_for(read)
        for item in course.users.get(op, ()) if settles else ():
            self._use(item, op, calls)
        if caches := [*self._quantities.caches.values()]:
            beyond = np.maximum(rows.amounts[caches] - self._limits[caches], 0)
            rows.amounts += self._streamed.T @ beyond
            rows.amounts[caches] -= beyond
        for quantity in np.flatnonzero(course.harmless[step] > 0).tolist():
            rows.amounts[quantity] = np.maximum(
                rows.amounts[quantity], course.harmless[step, quantity]
            )
        for spent in self._spent.get(step, ()):
            rows.make_incidental(spent)
        self._effort += len(rows)

    def _pay_for(self, read: Read) -> None:
        rows, name = self._rows, ("paid", read.tensor)
        made, paid = rows[read.producer], rows[name]
        new = read.due.take(made * read.due.shape[1] + rows[read.reader]) & ~paid
        for charge in range(int(np.bitwise_or.reduce(new)).bit_length()):
            if len(paying := np.flatnonzero(new & 1 << charge)):
                for quantity in np.flatnonzero(read.prices[:, charge].any(axis=0)).tolist():
                    rows.amounts[quantity, paying] += read.prices[:, charge, quantity].take(
                        made[paying]
                    )
        rows[name] = paid | new
        if read.is_last:
            rows.drop(name)

    def _use(self, item: Shared, op: int, calls: Calls) -> None:
        rows = self._rows
        self._left[item] &= ~(1 << op)
        if item.stock.device is None:
            is_new = item.takes[op][rows[op]] & (rows[item] == 0)
            rows[item] = rows[item] | is_new
        else:
            is_new = calls.needs_copy(rows, item, op, self._left[item])
        rows.amounts[item.stock.quantity] += is_new * item.item.size
        if not self._left[item]:
            rows.drop(item)

    def _select(self, step: int, calls: Calls, closed: Array | None) -> None:
        """Drops the rows that break a limit, cannot win, are beaten, or have no room."""
        rows = self._rows
        is_within = (rows.amounts <= self._limits).all(axis=0)
        bounds, promise = self._bounds.of(step, rows, calls, closed)
        is_hopeful = bounds <= self._ceiling
        self._beyond = np.where(is_within & ~is_hopeful, bounds, np.inf).min(initial=self._beyond)
        kept = np.flatnonzero(is_within & is_hopeful)
        if len(kept) > 1:
            kept = rows.undominated(kept, self._bounds.so_far(rows), calls.without_past(rows))
        if len(kept) > self._width:
            kept = kept[np.argpartition(promise[kept], self._width)]
            self._crowded_out = min(self._crowded_out, bounds[kept[self._width :]].min())
        rows.take(kept[: self._width])

    def _finalists(self, history: list[tuple[Array, Array]]) -> list[tuple[float, Array]]:
        course, values = self._course, self._bounds.so_far(self._rows)
        best = rows = np.argsort(values, kind="stable")[:_FINALISTS]
        sites = np.zeros((len(best), course.problem.op_count), np.int64)
        for (op, chooses, _), (origins, chosen) in zip(
            course.steps[::-1], history[::-1], strict=True
        ):
            if chooses:
                sites[:, op] = course.sites[op][chosen[rows]]
            rows = origins[rows]
        return list(zip(values[best].tolist(), sites, strict=True))
