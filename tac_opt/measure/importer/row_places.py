"""Finds where a profile's rows belong: the op of each builtin kernel's row, and the subgraph of
each row in LiteRT's own summary, which prints them all in one table."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

from tac_opt.base import shorten
from tac_opt.measure.importer.kernels import recipe_of
from tac_opt.measure.importer.nodes import Node, nodes_of
from tac_opt.measure.importer.profile_rows import ProfileError, Row, other_model
from tac_opt.model import COMPOSITE, Model, Op, Tensor

_ALTERED = str.maketrans(',;"', "   ")
_ONE_RUN = "import one run at a time"
_MAX_CHOICES = 32
_CLOCK_MS = 0.0015  # two roundings to whole microseconds


def bare(names: str) -> str:
    """Names without what the formats alter: a CSV has tabs in place of their commas."""
    return "".join(names.translate(_ALTERED).split()).casefold()


def has_type(row: Row, op: Op) -> bool:
    """Whether the row names the op's type."""
    return row.op_type in (op.type.casefold(), op.kind.casefold().partition("/")[0])


def tie_builtins(
    model: Model, subgraph: int, nodes: list[Node], rows: list[Row]
) -> dict[Row, Node]:
    """A row carries its op's index, or in old versions only its outputs' names."""
    numbered = {node.number: node for node in nodes}
    labelled: dict[str, list[Node]] = {}
    if any(row.is_builtin and row.number is None for row in rows):
        for node in nodes:
            for label in _labels(model, subgraph, node.op)[0]:
                labelled.setdefault(label, []).append(node)
    ops = model.subgraphs[subgraph].ops
    has_composites = any(op.type == COMPOSITE for op in ops)
    tied: dict[Node, Row] = {}
    for row in rows:
        if row.number is None:
            found = labelled.get(bare(row.outputs), [])
        else:
            found = [numbered[row.number]] if row.number in numbered else []
        if row.is_kernel:
            if not (found and _is_flex(row, found[0].op)):
                continue
        elif not row.is_builtin or len(found) > 1:
            continue
        elif not (found and _agrees(model, subgraph, row, found[0])):
            if has_composites and (row.number is None or row.number >= len(ops)):
                continue  # the numbers of inlined ops vary with what a delegate took whole
            actual = found[0].op.describe(subgraph) if found else "no such op"
            raise other_model(
                f"{row.describe()} is {shorten(row.name)!r}, where the model has {actual}"
            )
        if (first := tied.setdefault(found[0], row)) is not row:
            raise ProfileError(f"{first.place} and {row.place} time the same op; {_ONE_RUN}")
    return {row: node for node, row in tied.items()}


def check_partitions(model: Model, rows: list[Row]) -> None:
    """A partition's row names its outputs."""
    names = {bare(tensor.name) for graph in model.subgraphs for tensor in graph.tensors}
    names = names - {""} | {"unknown", "builtin", "delegate"}
    lengths = {len(name) for name in names}
    for row in rows:
        label = bare(row.outputs) if row.is_partition and row.name.startswith("[") else ""
        if label and not any(label[:length] in names for length in lengths):
            raise other_model(f"it has no tensor {shorten(row.outputs)!r} ({row.place})")


def _is_flex(row: Row, op: Op) -> bool:
    """The Flex delegate, alone, numbers its kernels as the model does."""
    tags = (text[9:].partition(":")[0].casefold() for text in (row.name, row.type))
    return op.custom_code.startswith("Flex") and op.custom_code[4:].casefold() in tags


def _agrees(model: Model, subgraph: int, row: Row, node: Node) -> bool:
    label = bare(row.outputs)
    labels, is_complete = _labels(model, subgraph, node.op)
    is_unnamed = label == "builtin" or len(node.path) > 1 or not is_complete
    return has_type(row, node.op) and (is_unnamed or label in labels)


def _labels(model: Model, subgraph: int, op: Op) -> tuple[set[str], bool]:
    """What the op's row may be called, and whether the file holds all that it takes to know.

    In any subgraph, the profiler prints the first subgraph's tensors of the same indices.
    """
    first = model.subgraphs[0].tensors

    def printed(tensor: Tensor) -> str:
        if not subgraph:
            return tensor.name
        return first[tensor.index].name if 0 <= tensor.index < len(first) else ""

    names, borrowed = [tensor.name for tensor in op.outputs], list(map(printed, op.outputs))
    labels = {bare("".join(names)), bare("".join(name or "Unknown" for name in borrowed))}
    return labels, all(borrowed)


def readings(model: Model, rows: list[Row]) -> Iterator[list[Row]]:
    """The rows with their subgraphs. LiteRT's own summary names none, so it has a reading for each
    signature and each choice of branches that may have run."""
    if any(row.subgraph or row.outputs.casefold() not in ("builtin", "delegate") for row in rows):
        yield rows
        return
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
        if row.is_kernel and last and last.is_kernel and last.engine is row.engine:
            step = number - (last.number or 0)
            return step == 1 or (step > 1 and self._could_make(row))
        if row.is_kernel:
            return (number == 0 or bool(self._kernels)) and self._could_make(row)
        if row.span and row.span[0] > self._end + _CLOCK_MS:
            return False
        if row.is_partition:
            return bool(self._rowless) and number >= self._count
        return number in self._rowless and has_type(row, self._rowless[number].op)

    def _could_make(self, row: Row) -> bool:
        """Whether more of its ops could make such a kernel than have done so."""
        if (row.type, row.name) in self._kernels:
            return False
        kind, engine, able = row.kinds[0], row.engine, 0
        for node in self._rowless.values():
            recipe = recipe_of(node, engine)
            able += any(kind in kinds for kinds in (recipe.before, recipe.after, *recipe.steps))
            able += kind in recipe.spare and not self._kernels
            if able > self._made[kind]:
                return True
        return False

    def add(self, row: Row) -> Op | None:
        """Returns the row's op, if it names one."""
        self._last = row
        if row.is_kernel:
            self._kernels.add((row.type, row.name))
            self._made[row.kinds[0]] += 1
            return None
        node = self._rowless.pop(row.number or 0, None)
        return node.op if node else None
