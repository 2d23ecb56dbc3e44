"""The partial placements that a sweep holds, as arrays with a row for each."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tac_opt.base import Array

_MIXERS = np.random.default_rng(0).integers(1, 2**62, 4096)


class Rows:
    """A row has its amounts of the quantities, and named columns with all that the future depends
    on. A column that was never written is zero."""

    def __init__(self, quantities: int) -> None:
        self.amounts = np.zeros((1, quantities))
        self.origins = np.zeros(1, np.int32)  # each row's number at the end of the last step
        self._state = np.zeros((1, 0), np.int64)
        self._slots: dict[Hashable, int] = {}
        self._free: list[int] = []
        self._incidental: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, name: Hashable) -> Array:
        slot = self._slots.get(name)
        return np.zeros(len(self), np.int64) if slot is None else self._state[:, slot]

    def __setitem__(self, name: Hashable, values: Array) -> None:
        if name not in self._slots:
            if not self._free:
                self._free.append(self._state.shape[1])
                self._state = np.hstack([self._state, np.zeros((len(self), 1), np.int64)])
            self._slots[name] = self._free.pop()
        self._state[:, self._slots[name]] = values

    def __contains__(self, name: Hashable) -> bool:
        return name in self._slots

    def drop(self, name: Hashable) -> None:
        if (slot := self._slots.pop(name, None)) is not None:
            self._free.append(slot)
            self._incidental.discard(name)

    def make_incidental(self, name: Hashable) -> None:
        """Only estimates read it from now on, so rows that differ in it have the same future."""
        self._incidental.add(name)

    def take(self, rows: Array) -> None:
        self.amounts, self.origins = self.amounts.take(rows, 0), self.origins.take(rows)
        self._state = self._state.take(rows, 0)

    def undominated(self, rows: Array, ranks: Array) -> Array:
        """Leaves out most of those that another with the same future beats in every quantity.

        `ranks` is by row, and is no higher for a row than for one that it beats.
        """
        slots = [slot for name, slot in self._slots.items() if name not in self._incidental]
        keys = self._state.take(rows, 0).take(slots, 1)
        order = np.lexsort((ranks.take(rows), keys @ np.resize(_MIXERS, len(slots))))
        rows, keys = rows.take(order), keys.take(order, 0)
        groups = np.append(0, np.cumsum((keys[1:] != keys[:-1]).any(axis=1)))
        if groups[-1] + 1 == len(rows):
            return rows
        amounts = np.ascontiguousarray(self.amounts.take(rows, 0).T)
        spreads = np.ptp(amounts, axis=1)
        amounts = amounts[spreads > 0]
        scaled = (amounts - amounts.min(axis=1, keepdims=True)) / spreads[spreads > 0, None]
        # A row is compared with the one before it, and with the best before it in each quantity.
        for measure in (None, *scaled, scaled.sum(axis=0) / (len(scaled) or 1)):
            rivals = positions = np.arange(len(rows)) if measure is None else positions
            if measure is not None:
                levels = measure.take(kept) - 2.0 * groups
                is_best = levels < np.minimum.accumulate(np.append(np.inf, levels))[:-1]
                rivals = np.maximum.accumulate(positions * is_best)
            else:
                kept = positions
            rivals = rivals[:-1]
            is_beaten = groups[1:] == groups.take(rivals)
            is_beaten &= (amounts.take(rivals, 1) <= amounts[:, 1:]).all(axis=0)
            if is_beaten.any():
                left = np.flatnonzero(np.append(True, ~is_beaten))
                kept, groups, amounts = kept.take(left), groups.take(left), amounts.take(left, 1)
                positions = np.arange(len(left))
        return np.asarray(rows.take(kept))
