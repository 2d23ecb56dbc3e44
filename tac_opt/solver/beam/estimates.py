"""Lower bounds on what the rest of a sweep will add, with the limits priced in.

A vector of *multipliers* turns the quantities into one number, whose least value over the remaining
ops is found from the last step backwards. A table that would be too large is split (mini-buckets),
which keeps the bound valid. Several vectors are carried at once, and the best bound counts.

Multipliers let a device take part of a large buffer. So an estimate may also know the room that is
left in a memory, in coarse `units`, and take only buffers that fit whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from types import MappingProxyType

import numpy as np

from tac_opt.base import Array
from tac_opt.solver.beam.course import Course, Factor
from tac_opt.solver.beam.rows import Rows

_MOST_CELLS = 1500  # of one table, for each vector and each amount of room


class Estimates:
    """The tables here are [vector, room, *values]. At most one in force depends on the room."""

    def __init__(
        self,
        course: Course,
        multipliers: Sequence[Array],
        units: Mapping[int, int] = MappingProxyType({}),
    ) -> None:
        """`units` is by quantity."""
        self._course, self.multipliers, self._units = course, np.array(multipliers), units
        self._rooms = tuple(
            int(course.quantities.limits[q] // unit) + 1 for q, unit in units.items()
        )
        count = len(course.steps)
        self._buckets = [
            [self._priced(factor) for factor in course.amounts[step]] for step in range(count)
        ]
        self._holding: dict[int, list[Factor]] = defaultdict(list)  # by step, once it is done
        self.last_reads: dict[int, int] = {}  # by op
        self.cells = 0
        constants = np.zeros((count + 1, len(multipliers)))
        taken = {step: used for step in range(count) if units and (used := self._taken(step))}
        carrier = Factor((), np.zeros((len(multipliers), math.prod(self._rooms))))
        if taken:
            self._buckets[max(taken)].append(carrier)
        for step in reversed(range(count)):
            groups = self._split(self._buckets[step])
            carrying = [any(factor is carrier for factor in group) for group in groups]
            joined = [
                self._joined(group, taken.pop(step, None) if carries else None)
                for group, carries in zip(groups, carrying, strict=True)
            ]
            for (ops, table), carries in zip(self._agreeing(joined, step), carrying, strict=True):
                self.cells += table[0, 0].size
                if ops and course.chooses_at[ops[-1]] == step:
                    ops, table = ops[:-1], _least(table)
                if not (ops or carries):
                    constants[step] += table[:, 0]
                    continue
                made, due = Factor(ops, table), course.chooses_at[ops[-1]] if ops else -1
                if carries:
                    carrier, due = made, max(due, next(reversed(taken), -1))
                if due >= 0:
                    self._buckets[due].append(made)
                for waiting in range(max(due, 0), step):
                    self._holding[waiting].append(made)
                self.last_reads |= {op: step - 1 for op in ops if op not in self.last_reads}
            if units:
                self._buckets[step].clear()
        self.constants = np.cumsum(constants[::-1], axis=0)[::-1]  # by step: from it on

    def _priced(self, factor: Factor) -> Factor:
        table = self.multipliers @ factor.table.reshape(-1, self.multipliers.shape[1]).T
        return Factor(factor.ops, table.reshape(len(table), 1, *factor.table.shape[:-1]))

    def _taken(self, step: int) -> list[Factor]:
        """The units of each memory that the step's choices use up, as [memory, 1, *values]."""
        taken = []
        for ops, table in self._course.amounts[step]:
            units = table[..., [*self._units]] // [*self._units.values()]
            # Few ops should join the table that knows the room, which is by far the largest.
            varies = [bool(np.ptp(units, axis=axis).any()) for axis in range(len(ops))]
            units = units[tuple(slice(None) if is_free else 0 for is_free in varies)]
            if units.any():
                taken.append(Factor((*compress(ops, varies),), np.moveaxis(units, -1, 0)[:, None]))
        return taken

    def _split(self, factors: list[Factor]) -> list[list[Factor]]:
        groups: list[tuple[set[int], list[Factor]]] = []
        for factor in sorted(factors, key=lambda factor: -factor.table.size):
            for ops, group in groups:
                cells = math.prod(len(self._course.sites[op]) for op in ops.union(factor.ops))
                if cells <= _MOST_CELLS or ops.issuperset(factor.ops):
                    ops.update(factor.ops)
                    group.append(factor)
                    break
            else:
                groups.append((set(factor.ops), [factor]))
        return [group for _, group in groups]

    def _agreeing(self, parts: list[Factor], step: int) -> list[Factor]:
        """Shifts costs between the parts of a split table, until all favour the same values."""
        if len(parts) < 2 or any(
            not ops or self._course.chooses_at[ops[-1]] != step for ops, _ in parts
        ):
            return parts
        leasts = [t.min(axis=tuple(range(2, t.ndim - 1)))[:, -1] for _, t in parts]
        leasts = [np.where(np.isfinite(least), least, 0) for least in leasts]
        shifts = (sum(leasts) / len(parts) - least for least in leasts)
        return [
            Factor(ops, table + shift.reshape(len(shift), *[1] * len(ops), -1))
            for (ops, table), shift in zip(parts, shifts, strict=True)
        ]

    def _joined(self, factors: list[Factor], taken: list[Factor] | None) -> Factor:
        course, every = (
            self._course,
            (op for factor in factors + (taken or []) for op in factor.ops),
        )
        ops = sorted(set(every), key=course.chooses_at.__getitem__)
        shape = [len(course.sites[op]) for op in ops]

        def total(some: list[Factor]) -> Array:
            spread = (
                t.reshape(
                    *t.shape[:2],
                    *(n if op in scope else 1 for op, n in zip(ops, shape, strict=True)),
                )
                for scope, t in reversed(some)
            )
            return sum(spread, np.zeros(()))

        table = total(factors)
        if taken:
            # With that many units gone, the rest has less room, or there is no way at all.
            rooms = np.indices(self._rooms).reshape(len(self._rooms), -1, *[1] * len(ops))
            left = rooms - total(taken).astype(np.int64)
            sources = np.ravel_multi_index(tuple(np.maximum(left, 0)), self._rooms)
            table = np.take_along_axis(table, sources[None], 1) + np.where(
                (left < 0).any(axis=0), np.inf, 0
            )
        return Factor(tuple(ops), np.broadcast_to(table, (*table.shape[:2], *shape)))

    def rest(self, step: int, rows: Rows) -> Array:
        """[vector, row]: the least that the steps after that one add."""
        rest = self.constants[step + 1][:, None]
        for ops, table in self._holding.get(step, ()):
            cells = rows.cells(ops, table.shape[2:])
            if table.shape[1] > 1:
                limits, room = self._course.quantities.limits, np.zeros(1, np.int64)
                for (quantity, unit), size in zip(self._units.items(), self._rooms, strict=True):
                    left = np.maximum(limits[quantity] - rows.amounts[quantity], 0) / unit
                    room = room * size + left.astype(np.int64)
                cells = cells + room * table[0, 0].size
            rest = rest + table.reshape(len(table), -1).take(cells, 1)
        return np.asarray(rest)

    def responses(self) -> Array:
        """[vector, quantity]: for the placement that each of them favours."""
        course, vectors = self._course, np.arange(len(self.multipliers))
        values: dict[int, Array] = {}
        amounts = np.zeros((len(vectors), len(course.quantities)))
        for step, (op, chooses, _) in enumerate(course.steps):
            if chooses and len(course.sites[op]) > 1:
                costs = np.zeros((len(vectors), len(course.sites[op])))
                for ops, table in (factor for factor in self._buckets[step] if op in factor.ops):
                    costs += table[(vectors, 0, *(values[other] for other in ops[:-1]))]
                values[op] = costs.argmin(axis=1)
            for ops, table in course.amounts[step]:
                amounts += table[tuple(values[other] for other in ops)]
        return amounts


def _least(table: Array) -> Array:
    """Over the last axis, which is too short for numpy's `min` to be quick."""
    least = np.minimum(table[..., 0], table[..., 1])
    for value in range(2, table.shape[-1]):
        np.minimum(least, table[..., value], out=least)
    return np.asarray(least)
