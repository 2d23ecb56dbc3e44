"""Finds each row's subgraph in LiteRT's own summary, which prints them all in one table."""

import math
from collections import Counter
from dataclasses import replace

from tac_opt.measure.builtin_rows import has_type
from tac_opt.measure.kernel_names import engine_of, kinds_of
from tac_opt.measure.kernel_recipes import recipe_of
from tac_opt.measure.nodes import COMPOSITE, Node, nodes_of
from tac_opt.measure.profile_rows import Row
from tac_opt.model import Model

_CLOCK_MS = 0.0015  # two roundings to whole microseconds


def is_flat(rows: list[Row]) -> bool:
    return all(r.subgraph == 0 and r.outputs.casefold() in ("builtin", "delegate") for r in rows)


def with_subgraphs(model: Model, rows: list[Row], entry: int) -> list[Row]:
    """The rows of a called subgraph follow its caller's, until one does not fit there."""
    stack, placed = [_Frame(model, entry, math.inf)], []
    entered = {entry}
    for row in rows:
        while len(stack) > 1 and not stack[-1].fits(row):
            if not (left := stack.pop()).numbers and not left.kernels:
                entered.discard(left.subgraph)  # a branch that was not taken this time
        frame = stack[-1]
        placed.append(replace(row, subgraph=frame.subgraph))
        if node := frame.add(row):
            end = row.span[1] if row.span else math.inf
            callees = [i for i in dict.fromkeys(node.op.called_subgraphs) if i not in entered]
            callees.sort(key=lambda i: i != node.op.options.get("cond_subgraph_index"))
            entered.update(callees)
            stack += [_Frame(model, index, end) for index in reversed(callees)]
    return placed


class _Frame:
    """A subgraph that is running."""

    def __init__(self, model: Model, subgraph: int, end: float) -> None:
        nodes = nodes_of(model, model.subgraphs[subgraph], lambda _: False)
        self.subgraph, self._end = subgraph, end
        self._nodes = {node.number: node for node in nodes if not node.op.is_weight_op}
        self._weights = {node.number: node for node in nodes if node.op.is_weight_op}
        self.numbers: set[int | None] = set()  # of the ops that have a row
        self.kernels: list[Row] = []
        self._made: Counter[str] = Counter()
        self._last: Row | None = None

    def fits(self, row: Row) -> bool:
        if row.is_kernel:
            return self._fits_kernel(row)
        if row.span and row.span[0] > self._end + _CLOCK_MS:
            return False
        if row.is_partition:
            return bool(self._nodes) and (row.number or 0) >= len(self._nodes)
        node = self._nodes.get(row.number or 0) or self._weights.get(row.number or 0)
        return node is not None and row.number not in self.numbers and has_type(row, node.op)

    def _fits_kernel(self, row: Row) -> bool:
        last, number = self._last, row.number or 0
        if last and last.is_kernel and engine_of(last) is engine_of(row):
            step = number - (last.number or 0)
            return step == 1 or (step > 1 and self._has_room(row))
        return (number == 0 or bool(self.kernels)) and self._has_room(row)

    def _has_room(self, row: Row) -> bool:
        """Whether more of its ops could be this kernel than have been."""
        if any((row.type, row.name) == (other.type, other.name) for other in self.kernels):
            return False
        kind, room = kinds_of(row)[0], 0
        for node in self._nodes.values():
            if node.number not in self.numbers:
                recipe = recipe_of(node, engine_of(row))
                room += any(kind in kinds for kinds in (recipe.before, recipe.after, *recipe.steps))
                room += kind in recipe.spare and not self.kernels
        return room > self._made[kind]

    def add(self, row: Row) -> Node | None:
        """Returns the row's op, if it calls subgraphs."""
        self._last = row
        if row.is_kernel:
            self.kernels.append(row)
            self._made[kinds_of(row)[0]] += 1
            return None
        self.numbers.add(row.number)
        node = self._nodes.get(row.number or 0)
        is_caller = node and node.op.called_subgraphs and node.op.type != COMPOSITE
        return node if is_caller else None
