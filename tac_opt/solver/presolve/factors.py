"""A sum of small tables over variables with few values each."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tac_opt.base import Array


class FactorGraph:
    """Every axis of every table has `width` entries, so that tables of one arity stack into one
    array. A value beyond a variable's size is ruled out by an infinite `unary` cost."""

    def __init__(self, sizes: Array, width: int) -> None:
        self.sizes, self.width = sizes, width
        self.unary = np.where(np.arange(width) < sizes[:, None], 0.0, np.inf)
        self._batches: dict[int, list[tuple[Array, Array]]] = defaultdict(list)

    def add_switches(self, count: int) -> Array:
        """New variables with two values."""
        added = np.where(np.arange(self.width) < 2, 0.0, np.inf)
        self.unary = np.vstack([self.unary, np.broadcast_to(added, (count, self.width))])
        self.sizes = np.append(self.sizes, np.full(count, 2))
        return np.arange(len(self.sizes) - count, len(self.sizes))

    def add(self, scopes: Array, tables: Array) -> None:
        """Adds factors of one arity: `scopes` is [factor, variable] and `tables` [factor, *values].
        Variables with only one value are filled in."""
        tables = tables.reshape(len(scopes), *[self.width] * scopes.shape[1])
        for position in range(scopes.shape[1]):
            if (is_fixed := self.sizes[scopes[:, position]] == 1).any():
                rest = np.delete(scopes[is_fixed], position, axis=1)
                self.add(rest, tables[is_fixed].take(0, axis=position + 1))
                scopes, tables = scopes[~is_fixed], tables[~is_fixed]
        if scopes.shape[1] == 1:
            np.add.at(self.unary, scopes[:, 0], tables)
        elif scopes.size:
            self._batches[scopes.shape[1]].append((scopes, tables.reshape(len(scopes), -1)))

    def take_factors(self) -> Iterator[tuple[Array, Array]]:
        """Removes and returns all factors, one batch for each arity, with flat tables."""
        batches, self._batches = self._batches, defaultdict(list)
        for _, parts in sorted(batches.items()):
            yield np.concatenate([s for s, _ in parts]), np.concatenate([t for _, t in parts])
