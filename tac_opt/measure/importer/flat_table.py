"""Finds each row's subgraph in LiteRT's own summary, which prints them all in one table."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

from tac_opt.measure.importer.builtin_rows import has_type
from tac_opt.measure.importer.kernel_names import engine_of, kinds_of
from tac_opt.measure.importer.kernel_recipes import recipe_of
from tac_opt.measure.importer.nodes import COMPOSITE, nodes_of
from tac_opt.measure.importer.profile_rows import Row
from tac_opt.model import Model, Op

_MAX_CHOICES = 32
_CLOCK_MS = 0.0015  # two roundings to whole microseconds


def is_flat(rows: list[Row]) -> bool:
    return all(r.subgraph == 0 and r.outputs.casefold() in ("builtin", "delegate") for r in rows)


def readings(model: Model, rows: list[Row]) -> Iterator[list[Row]]:
    """The rows with subgraphs, for each signature and each choice of branches that may have run."""
    callers = [op for _, op in model.all_ops() if op.called_subgraphs and op.type != COMPOSITE]
    entries = dict.fromkeys(signature.subgraph for signature in model.entries())
    choices = (dict(zip(callers, one, strict=True)) for one in product(*map(_callees, callers)))
    for callees in islice(choices, _MAX_CHOICES):
        for entry in entries:
            yield _with_subgraphs(model, rows, entry, callees)


def _callees(op: Op) -> list[list[int]]:
    """Each sequence of subgraphs that the op may run."""
    if op.type in ("IF", "STABLEHLO_CASE"):
        return [[index] for index in op.called_subgraphs]
    if op.type == "CALL_ONCE":
        return [[], op.called_subgraphs]  # as a rule it ran in the warm-up
    condition = op.options.get("cond_subgraph_index")
    return [sorted(op.called_subgraphs, key=lambda index: index != condition)]


def _with_subgraphs(
    model: Model, rows: list[Row], entry: int, callees: dict[Op, list[int]]
) -> list[Row]:
    """The rows of a called subgraph follow its caller's, until one does not fit there."""
    stack, placed, entered = [_Frame(model, entry, math.inf)], [], {entry}
    for row in rows:
        while len(stack) > 1 and not stack[-1].fits(row):
            stack.pop()
        placed.append(replace(row, subgraph=stack[-1].subgraph))
        op = stack[-1].add(row)
        for index in reversed(callees.get(op, []) if op else []):
            if index not in entered:  # a second call adds to the first one's rows
                entered.add(index)
                stack.append(_Frame(model, index, row.span[1] if row.span else math.inf))
    return placed


class _Frame:
    """A subgraph that is running."""

    def __init__(self, model: Model, subgraph: int, end: float) -> None:
        self.subgraph, self._end = subgraph, end
        nodes = nodes_of(model, model.subgraphs[subgraph], lambda _: False)
        self._rowless = {node.number: node for node in nodes}
        self._count = len(nodes)
        self._kernels: set[tuple[str, str]] = set()
        self._made: Counter[str] = Counter()
        self._last: Row | None = None

    def fits(self, row: Row) -> bool:
        number, last = row.number or 0, self._last
        if row.is_kernel and last and last.is_kernel and engine_of(last) is engine_of(row):
            step = number - (last.number or 0)
            return step == 1 or (step > 1 and self._has_room(row))
        if row.is_kernel:
            return (number == 0 or bool(self._kernels)) and self._has_room(row)
        if row.span and row.span[0] > self._end + _CLOCK_MS:
            return False
        if row.is_partition:
            return bool(self._rowless) and number >= self._count
        return number in self._rowless and has_type(row, self._rowless[number].op)

    def _has_room(self, row: Row) -> bool:
        """Whether more of its ops could make such a kernel than have done so."""
        if (row.type, row.name) in self._kernels:
            return False
        kind, engine, room = kinds_of(row)[0], engine_of(row), 0
        for node in self._rowless.values():
            recipe = recipe_of(node, engine)
            room += any(kind in kinds for kinds in (recipe.before, recipe.after, *recipe.steps))
            room += kind in recipe.spare and not self._kernels
            if room > self._made[kind]:
                return True
        return False

    def add(self, row: Row) -> Op | None:
        """Returns the row's op, if it names one."""
        self._last = row
        if row.is_kernel:
            self._kernels.add((row.type, row.name))
            self._made[kinds_of(row)[0]] += 1
            return None
        node = self._rowless.pop(row.number or 0, None)
        return node.op if node else None
