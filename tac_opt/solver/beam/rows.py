"""The partial placements in the beam. In every array, they lie along the last axis."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from tac_opt.base import Array

_MIXER = 0x9E3779B97F4A7C15 >> 1


class Rows:
    """A row has its amounts of the quantities, and named columns with all that the future depends
    on. A column that was never written is zero."""

    def __init__(self, quantities: int) -> None:
        self.amounts = np.zeros((quantities, 1))
        self.origins = np.zeros(1, np.int32)  # each row's number at the end of the last step
        self._columns: dict[Hashable, Array] = {}
        self._incidental: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, name: Hashable) -> Array:
        return self._columns[name] if name in self._columns else np.zeros(len(self), np.int64)

    def __setitem__(self, name: Hashable, values: Array) -> None:
        self._columns[name] = values

    def drop(self, name: Hashable) -> None:
        self._columns.pop(name, None)
        self._incidental.discard(name)

    def make_incidental(self, name: Hashable) -> None:
        """Only estimates read it from now on, so rows that differ in it have the same future."""
        self._incidental.add(name)

    def take(self, rows: Array) -> None:
        self.amounts, self.origins = self.amounts.take(rows, 1), self.origins.take(rows)
        self._columns = {name: values.take(rows) for name, values in self._columns.items()}

    def cells(self, ops: tuple[int, ...], shape: tuple[int, ...]) -> Array:
        """The ops' values as one index into a table of that shape."""
        cells = self[ops[0] if ops else None]
        for op, size in zip(ops[1:], shape[1:], strict=False):
            cells = cells * size + self[op]
        return cells

    def add(self, table: Array, cells: Array) -> None:
        """`table` is [cell, quantity]."""
        for quantity in np.flatnonzero(table.any(axis=0)).tolist():
            self.amounts[quantity] += table[:, quantity].take(cells)

    def undominated(
        self, rows: Array, objective: Array, seen_as: Mapping[Hashable, Array]
    ) -> Array:
        """Leaves out most of those that another with the same future beats in every quantity.

        Some columns are compared as they are `seen_as`.
        """
        columns = {**self._columns, **seen_as}
        keys = [
            values.take(rows) for name, values in columns.items() if name not in self._incidental
        ]
        amounts = self.amounts.take(rows, 1)
        spreads = amounts.max(axis=1) - (least := amounts.min(axis=1))
        amounts, least, spreads = amounts[spreads > 0], least[spreads > 0], spreads[spreads > 0]
        scaled = (amounts - least[:, None]) / spreads[:, None]
        overall = scaled.sum(axis=0) / (len(scaled) or 1)
        hashes = np.zeros(len(rows), np.int64)
        for key in keys:
            hashes = (hashes + key) * _MIXER
        # One sort: by the hash's upper half, and then by the objective.
        ranks = objective.take(rows)
        ranks = (ranks - ranks.min()) / (np.ptp(ranks) or 1) * 2.0**36 + overall * 255
        kept = np.argsort(hashes >> 37 << 37 | np.minimum(ranks.astype(np.int64), 2**37 - 1))
        differs = np.zeros(len(rows) - 1, bool)
        for key in (key.take(kept) for key in keys):
            differs |= key[1:] != key[:-1]
        if differs.all():
            return rows
        groups, amounts = np.append(0, differs.cumsum()), amounts.take(kept, 1)
        # A row meets the best before it in each quantity, and then the one just before it.
        for measure in (*scaled, *[overall] * (len(scaled) > 2), None):
            leaders = np.arange(len(kept) - 1)
            if measure is not None:
                levels = measure.take(kept[:-1]) - 2.0 * groups[:-1]
                leaders = np.maximum.accumulate(leaders * (levels == np.minimum.accumulate(levels)))
            is_beaten = groups[1:] == groups.take(leaders)
            is_beaten &= (amounts.take(leaders, 1) <= amounts[:, 1:]).all(axis=0)
            if is_beaten.any():
                left = np.flatnonzero(np.append(True, ~is_beaten))
                kept, groups, amounts = kept.take(left), groups.take(left), amounts.take(left, 1)
        return np.asarray(rows.take(kept))
