"""Ties the rows of builtin kernels to their ops, and checks them against the model."""

from tac_opt.base import shorten
from tac_opt.measure.importer.nodes import COMPOSITE, Node
from tac_opt.measure.importer.profile_rows import OtherModelError, Row
from tac_opt.model import Model, Op, Tensor

_ALTERED = str.maketrans(',;"', "   ")


class RepeatedRowError(Exception):
    """Two rows time the same op."""


def bare(names: str) -> str:
    """Names without what the formats alter: a CSV has tabs in place of their commas."""
    return "".join(names.translate(_ALTERED).split()).casefold()


def has_type(row: Row, op: Op) -> bool:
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
            raise OtherModelError(
                f"{row.describe()} is {shorten(row.name)!r}, where the model has {actual}"
            )
        if (first := tied.setdefault(found[0], row)) is not row:
            raise RepeatedRowError(f"{first.place} and {row.place} time the same op")
    return {row: node for node, row in tied.items()}


def check_partitions(model: Model, rows: list[Row]) -> None:
    """A partition's row names its outputs."""
    names = {bare(tensor.name) for graph in model.subgraphs for tensor in graph.tensors}
    names = names - {""} | {"unknown", "builtin", "delegate"}
    lengths = {len(name) for name in names}
    for row in rows:
        label = bare(row.outputs) if row.is_partition and row.name.startswith("[") else ""
        if label and not any(label[:length] in names for length in lengths):
            raise OtherModelError(f"it has no tensor {shorten(row.outputs)!r} ({row.place})")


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

    own, borrowed = [tensor.name for tensor in op.outputs], list(map(printed, op.outputs))
    labels = {bare("".join(own)), bare("".join(name or "Unknown" for name in borrowed))}
    return labels, all(borrowed)
