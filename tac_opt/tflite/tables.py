"""Reads one field of many flatbuffer tables at once, checking every offset.

The generated bindings trust the file and cost a Python call for each field of each table, which
is too slow for a hundred thousand ops.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tac_opt.base import Array

# Vectors may be shared, so their total can exceed the file; a real model stays far below this.
MAX_VECTOR_ENTRIES = 20_000_000
MAX_TEXT_BYTES = 1 << 29


class MalformedError(Exception):
    """The bytes are not a valid model. The reader adds the file's name."""


class Tables:
    """Tables of one kind. Methods take a field's slot in the schema and return a column."""

    def __init__(self, data: memoryview, positions: Array, kind: str) -> None:
        self.data = data
        self.positions = positions
        self.kind = kind
        self._vtables = positions - self._load("<i4", positions)
        self._vtable_sizes = self._load("<u2", self._vtables)

    @classmethod
    def root(cls, data: memoryview, kind: str) -> Tables:
        return cls(data, np.array([int.from_bytes(data[:4], "little")]), kind)

    def __len__(self) -> int:
        return len(self.positions)

    def has(self, slot: int) -> Array:
        return np.asarray(self._fields(slot) != 0)

    def scalars(self, slot: int, dtype: str, default: int = 0) -> Array:
        fields = self._fields(slot)
        values = np.full(len(self), default, np.int64)
        values[fields != 0] = self._load(dtype, fields[fields != 0])
        return values

    def pointers(self, slot: int) -> Array:
        """Where each table's offset field points; 0 where it is absent."""
        fields = self._fields(slot)
        return np.where(fields != 0, fields + self._load("<u4", fields), 0)

    def children(self, slot: int, kind: str) -> tuple[Array, Tables]:
        """The rows that have a nested table, and those tables."""
        pointers = self.pointers(slot)
        rows = np.flatnonzero(pointers)
        return rows, Tables(self.data, pointers[rows], kind)

    def spans(self, slot: int, item_size: int) -> tuple[Array, Array]:
        """The first byte and the length of each table's vector."""
        pointers = self.pointers(slot)
        lengths = np.where(pointers != 0, self._load("<u4", pointers), 0)
        self._check(pointers + 4 + lengths * item_size <= len(self.data))
        return pointers + 4, lengths

    def int_tuples(self, slot: int) -> list[tuple[int, ...]]:
        positions, bounds = self._entries(slot, MAX_VECTOR_ENTRIES, "entries")
        values = self._load("<i4", positions).tolist()
        return [tuple(values[start:end]) for start, end in pairwise(bounds)]

    def strings(self, slot: int) -> list[str]:
        starts, lengths = self.spans(slot, 1)
        if lengths.sum() > MAX_TEXT_BYTES:
            raise MalformedError(f"its {self.kind} names exceed {MAX_TEXT_BYTES:,} bytes")
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return [str(self.data[start:end], "utf-8", "replace") for start, end in spans]

    def table_vectors(self, slot: int, kind: str, limit: int) -> tuple[Tables, list[slice]]:
        """The tables of all rows' vectors together, and each row's share of them."""
        positions, bounds = self._entries(slot, limit, f"{kind}s")
        tables = Tables(self.data, positions + self._load("<u4", positions), kind)
        return tables, [slice(start, end) for start, end in pairwise(bounds)]

    def contents(self) -> list[bytes]:
        """Each table's layout and inline bytes. Tables of scalars are equal if these are."""
        ends = self.positions + self._load("<u2", self._vtables + 2)
        if (ends - self.positions + self._vtable_sizes).sum() > MAX_TEXT_BYTES:
            raise MalformedError(f"its {self.kind} tables exceed {MAX_TEXT_BYTES:,} bytes")
        columns = (self._vtables, self._vtables + self._vtable_sizes, self.positions + 4, ends)
        data = self.data
        return [
            bytes(data[layout:layout_end]) + data[start:end]
            for layout, layout_end, start, end in zip(*(c.tolist() for c in columns), strict=True)
        ]

    def _entries(self, slot: int, limit: int, noun: str) -> tuple[Array, list[int]]:
        starts, lengths = self.spans(slot, 4)
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        if bounds[-1] > limit:
            raise MalformedError(f"it has {bounds[-1]:,} {noun}; the limit is {limit:,}")
        positions = np.repeat(starts - 4 * bounds[:-1], lengths) + 4 * np.arange(bounds[-1])
        return positions, bounds.tolist()

    def _fields(self, slot: int) -> Array:
        entry = 4 + 2 * slot
        listed = self._vtable_sizes > entry
        offsets = self._load("<u2", np.where(listed, self._vtables + entry, 0))
        return np.where(listed & (offsets != 0), self.positions + offsets, 0)

    def _load(self, dtype: str, positions: Array) -> Array:
        count = len(self.data) - np.dtype(dtype).itemsize + 1
        self._check((positions >= 0) & (positions < count))
        at_every_byte: Array = np.ndarray((count,), dtype, self.data, strides=(1,))
        return np.asarray(at_every_byte[positions], np.int64)

    def _check(self, inside: Array) -> None:
        if not inside.all():
            raise MalformedError(
                f"its {self.kind} data points outside the file's {len(self.data):,} bytes"
            )
