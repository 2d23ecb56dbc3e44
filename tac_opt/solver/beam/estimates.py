"""Lower bounds on what the remaining steps will add, with the limits priced in.

A vector of *multipliers* turns the quantities into one number, whose least value over the remaining
ops is found from the last step backwards. A table that would be too large is split, which keeps the
bound valid. Several vectors are carried at once, and the best bound counts.

Multipliers let a device take part of a large buffer. So an estimate may also know what is left of a
memory, in *capacity buckets* of a coarse unit, and take only buffers that fit whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from types import MappingProxyType

import numpy as np

from tac_opt.base import Array
from tac_opt.solver.beam.rows import Rows
from tac_opt.solver.beam.steps import Factor, StepTables

_MOST_CELLS = 1500  # of one table, for each vector and each capacity bucket
_MOST_CELLS_IN_ALL = 24_000_000  # of an estimate with capacity buckets
_MOST_BUCKETS, _LEAST_BUCKETS = 1024, 8  # of one memory
# Below their best values, the multipliers only make up for what rounding to units overlooks.
_SHARES = (0, 0.7, 0.95)
_SLIGHT_LOSS = 0.06  # of a memory


class Estimates:
    """Bounds the rest from any step, by tables of [vector, capacity bucket, *values].

    At most one table in force depends on the bucket.
    """

    def __init__(
        self,
        tables: StepTables,
        multipliers: Sequence[Array],
        units: Mapping[int, int] = MappingProxyType({}),
    ) -> None:
        """`units` is by quantity."""
        self._tables, self.multipliers, self._units = tables, np.array(multipliers), units
        self._bucket_counts = tuple(
            int(tables.quantities.limits[q] // unit) + 1 for q, unit in units.items()
        )
        count = len(tables.steps)
        self._pending = [
            [self._priced(factor) for factor in tables.amounts[step]] for step in range(count)
        ]
        self._holding: dict[int, list[Factor]] = defaultdict(list)  # by step, once it is done
        self.last_reads: dict[int, int] = {}  # by op
        self.cells = 0
        constants = np.zeros((count + 1, len(multipliers)))
        taken = {step: used for step in range(count) if units and (used := self._taken(step))}
        carrier = Factor((), np.zeros((len(multipliers), math.prod(self._bucket_counts))))
        if taken:
            self._pending[max(taken)].append(carrier)
        for step in reversed(range(count)):
            groups = self._split(self._pending[step])
            carrying = [any(factor is carrier for factor in group) for group in groups]
            joined = [
                self._joined(group, taken.pop(step, None) if carries else None)
                for group, carries in zip(groups, carrying, strict=True)
            ]
            for (ops, table), carries in zip(self._agreeing(joined, step), carrying, strict=True):
                self.cells += table[0, 0].size
                if ops and tables.chooses_at[ops[-1]] == step:
                    ops, table = ops[:-1], _least(table)
                if not (ops or carries):
                    constants[step] += table[:, 0]
                    continue
                made, due = Factor(ops, table), tables.chooses_at[ops[-1]] if ops else -1
                if carries:
                    carrier, due = made, max(due, next(reversed(taken), -1))
                if due >= 0:
                    self._pending[due].append(made)
                for waiting in range(max(due, 0), step):
                    self._holding[waiting].append(made)
                self.last_reads |= {op: step - 1 for op in ops if op not in self.last_reads}
            if units:
                self._pending[step].clear()
        self.constants = np.cumsum(constants[::-1], axis=0)[::-1]  # by step: from it on

    def _priced(self, factor: Factor) -> Factor:
        table = self.multipliers @ factor.table.reshape(-1, self.multipliers.shape[1]).T
        return Factor(factor.ops, table.reshape(len(table), 1, *factor.table.shape[:-1]))

    def _taken(self, step: int) -> list[Factor]:
        """The units of each memory that the step's choices use up, as [memory, 1, *values]."""
        taken = []
        for ops, table in self._tables.amounts[step]:
            units = table[..., [*self._units]] // [*self._units.values()]
            # Few ops should join the table with capacity buckets, which is by far the largest.
            varies = [bool(np.ptp(units, axis=axis).any()) for axis in range(len(ops))]
            units = units[tuple(slice(None) if is_free else 0 for is_free in varies)]
            if units.any():
                taken.append(Factor((*compress(ops, varies),), np.moveaxis(units, -1, 0)[:, None]))
        return taken

    def _split(self, factors: list[Factor]) -> list[list[Factor]]:
        groups: list[tuple[set[int], list[Factor]]] = []
        for factor in sorted(factors, key=lambda factor: -factor.table.size):
            for ops, group in groups:
                cells = math.prod(len(self._tables.sites[op]) for op in ops.union(factor.ops))
                if cells <= _MOST_CELLS or ops.issuperset(factor.ops):
                    ops.update(factor.ops)
                    group.append(factor)
                    break
            else:
                groups.append((set(factor.ops), [factor]))
        return [group for _, group in groups]

    def _agreeing(self, parts: list[Factor], step: int) -> list[Factor]:
        """Shifts costs between the parts of a split table, until all favour the same values."""
        chooses_at = self._tables.chooses_at
        if len(parts) < 2 or any(not ops or chooses_at[ops[-1]] != step for ops, _ in parts):
            return parts
        leasts = [t.min(axis=tuple(range(2, t.ndim - 1)))[:, -1] for _, t in parts]
        leasts = [np.where(np.isfinite(least), least, 0) for least in leasts]
        shifts = (sum(leasts) / len(parts) - least for least in leasts)
        return [
            Factor(ops, table + shift.reshape(len(shift), *[1] * len(ops), -1))
            for (ops, table), shift in zip(parts, shifts, strict=True)
        ]

    def _joined(self, factors: list[Factor], taken: list[Factor] | None) -> Factor:
        every = {op for factor in factors + (taken or []) for op in factor.ops}
        ops = sorted(every, key=self._tables.chooses_at.__getitem__)
        sizes = {op: len(self._tables.sites[op]) for op in ops}

        def total(some: list[Factor]) -> Array:
            spread = (
                table.reshape(*table.shape[:2], *(sizes[op] if op in scope else 1 for op in ops))
                for scope, table in reversed(some)
            )
            return sum(spread, np.zeros(()))

        table = total(factors)
        if taken:
            # With that many units gone, the rest has less capacity, or there is no way at all.
            counts = self._bucket_counts
            buckets = np.indices(counts).reshape(len(counts), -1, *[1] * len(ops))
            left = buckets - total(taken).astype(np.int64)
            sources = np.ravel_multi_index(tuple(np.maximum(left, 0)), counts)
            overfull = np.where((left < 0).any(axis=0), np.inf, 0)
            table = np.take_along_axis(table, sources[None], 1) + overfull
        return Factor(tuple(ops), np.broadcast_to(table, (*table.shape[:2], *sizes.values())))

    def rest(self, step: int, rows: Rows) -> Array:
        """[vector, row]: the least that the steps after that one add."""
        rest = self.constants[step + 1][:, None]
        for ops, table in self._holding.get(step, ()):
            cells = rows.cells(ops, table.shape[2:])
            if table.shape[1] > 1:
                limits, bucket = self._tables.quantities.limits, np.zeros(1, np.int64)
                for quantity, size in zip(self._units, self._bucket_counts, strict=True):
                    left = np.maximum(limits[quantity] - rows.amounts[quantity], 0)
                    bucket = bucket * size + (left / self._units[quantity]).astype(np.int64)
                cells = cells + bucket * table[0, 0].size
            rest = rest + table.reshape(len(table), -1).take(cells, 1)
        return np.asarray(rest)

    def responses(self) -> Array:
        """[vector, quantity]: for the placement that each of them favours."""
        tables, vectors = self._tables, np.arange(len(self.multipliers))
        values: dict[int, Array] = {}
        amounts = np.zeros((len(vectors), len(tables.quantities)))
        for step, (op, chooses, _) in enumerate(tables.steps):
            if chooses and len(tables.sites[op]) > 1:
                costs = np.zeros((len(vectors), len(tables.sites[op])))
                for ops, table in (factor for factor in self._pending[step] if op in factor.ops):
                    costs += table[(vectors, 0, *(values[other] for other in ops[:-1]))]
                values[op] = costs.argmin(axis=1)
            for ops, table in tables.amounts[step]:
                amounts += table[tuple(values[other] for other in ops)]
        return amounts


def _least(table: Array) -> Array:
    """Over the last axis, which is too short for numpy's `min` to be quick."""
    least = np.minimum(table[..., 0], table[..., 1])
    for value in range(2, table.shape[-1]):
        np.minimum(least, table[..., value], out=least)
    return np.asarray(least)


def with_capacity_buckets(tables: StepTables, plain: Estimates, best: Array) -> list[Estimates]:
    """An estimate that knows what is left of the tightest memories, for the `best` multipliers.

    There is none if no memory binds, or the graph is too wide.
    """
    quantities, affordable = tables.quantities, _MOST_CELLS_IN_ALL / max(plain.cells, 1)
    hard = {pool.quantity for pool in quantities.pools}.difference(quantities.caches.values())
    worths = {quantity: best[quantity] * quantities.limits[quantity] for quantity in sorted(hard)}
    memories = sorted(filter(worths.get, worths), key=worths.__getitem__, reverse=True)[:2]
    units, loss = _units(tables, memories, affordable)
    if loss > _SLIGHT_LOSS:
        units, _ = _units(tables, memories, affordable / len(_SHARES))
    buckets = math.prod(quantities.limits[quantity] // unit + 1 for quantity, unit in units.items())
    shares = _SHARES[: max(1, int(affordable / buckets))]
    vectors = np.tile(best, (len(shares), 1))
    vectors[:, [*units]] *= np.array(shares)[:, None]
    return [Estimates(tables, [*vectors], units)] if units else []


def _units(tables: StepTables, memories: list[int], buckets: float) -> tuple[dict[int, int], float]:
    """By quantity, for so many buckets in all; and the largest share that rounding overlooks."""
    memories = memories[: int(math.log(max(buckets, 1), _LEAST_BUCKETS))]
    sizes = np.array(
        [t.reshape(-1, t.shape[-1]).max(axis=0) for factors in tables.amounts for _, t in factors]
    )
    units, loss = {}, 0.0
    for position, quantity in enumerate(reversed(memories)):
        limit, amounts = tables.quantities.limits[quantity], sizes[:, quantity].astype(np.int64)
        most = min(buckets ** (1 / (len(memories) - position)), _MOST_BUCKETS)
        finest = int(limit // int(most)) + 1
        # A unit that divides the large sizes may beat a finer one.
        large = np.unique(amounts[amounts >= finest])
        parts = (large // finest)[:, None] // np.array([1, 1.1, 1.25, 1.5, 2, 3, 4])
        dividing = large[:, None] // np.maximum(parts, 1)
        tried = np.unique(np.append(dividing, finest)).astype(np.int64)
        losses = (amounts[:, None] % tried).sum(axis=0)
        units[quantity] = int(tried[losses.argmin()])
        loss = max(loss, losses.min() / max(amounts.sum(), 1))
        buckets /= limit // units[quantity] + 1
    return units, loss
