"""Reads a whole profile against a model: which ops ran, and on what."""

from dataclasses import dataclass, field

from tac_opt.base import first_few
from tac_opt.measure.importer.builtin_rows import RepeatedRowError, check_partitions, tie_builtins
from tac_opt.measure.importer.flat_table import is_flat, readings
from tac_opt.measure.importer.kernel_names import Engine, engine_of
from tac_opt.measure.importer.kernel_recipes import is_attention
from tac_opt.measure.importer.nodes import COMPOSITE, Node, nodes_of, placed_ops
from tac_opt.measure.importer.profile_rows import INTERNAL, OtherModelError, Row
from tac_opt.measure.importer.replay import Run, replay
from tac_opt.model import Model


@dataclass
class Trace(Run):
    """The runs of all the subgraphs that have rows."""

    nodes: list[Node] = field(default_factory=list)
    builtins: dict[Row, Node] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def engine_of(self, row: Row) -> Engine | None:
        """None stands for the interpreter's own kernels and steps."""
        is_own = row in self.builtins or "flex" in row.op_type
        return engine_of(row) if (row.is_kernel or row.is_partition) and not is_own else None


def trace_of(model: Model, rows: list[Row]) -> Trace:
    """If the rows name no subgraphs, the reading that ties the most of them counts."""
    traces, errors = [], []
    for reading in readings(model, rows) if is_flat(rows) else [rows]:
        try:
            traces.append(_trace(model, reading))
        except (OtherModelError, RepeatedRowError) as error:
            errors.append(error)
        if traces and not traces[-1].untied:
            break
    if not traces:
        raise errors[0]
    return min(traces, key=lambda trace: len(trace.untied))


def _trace(model: Model, rows: list[Row]) -> Trace:
    tables: dict[int, list[Row]] = {}
    for row in rows:
        if row.is_builtin or row.is_kernel or row.is_partition:
            if not INTERNAL <= row.subgraph < len(model.subgraphs):
                raise OtherModelError(f"{row.place} is in subgraph {row.subgraph}, which it lacks")
            tables.setdefault(row.subgraph, []).append(row)
    check_partitions(model, rows)
    internal = tables.pop(INTERNAL, [])
    owners = [index for index, own in tables.items() if any(row.is_partition for row in own)]
    if internal and len(owners) <= 1:  # otherwise the kernels of several subgraphs share rows
        tables.setdefault(owners[0] if owners else 0, []).extend(internal)

    trace = Trace(rows=rows)
    for index, own in tables.items():
        nodes = _nodes(model, index, own)
        builtins = tie_builtins(model, index, nodes, own)
        if all(row.number is not None for row in own):
            _check_whole(index, nodes, set(builtins.values()), rows)
        run = replay(nodes, own, builtins)
        trace.nodes += nodes
        trace.builtins |= builtins
        trace.calls |= run.calls
        trace.untied |= run.untied
        trace.engines |= run.engines
        trace.folded |= run.folded
    return trace


def _nodes(model: Model, subgraph: int, rows: list[Row]) -> list[Node]:
    """LiteRT inlines the composites that no delegate takes. Old versions call them."""
    is_called = any(row.op_type == COMPOSITE.casefold() for row in rows)
    has_xnnpack = any(row.is_kernel and engine_of(row) is Engine.XNNPACK for row in rows)
    graph = model.subgraphs[subgraph]
    return nodes_of(model, graph, lambda op: is_called or (has_xnnpack and is_attention(op)))


def _check_whole(subgraph: int, nodes: list[Node], timed: set[Node], rows: list[Row]) -> None:
    """An op without a row must be a delegate's, and a loop only a whole partition's."""
    rest = placed_ops(node for node in nodes if node not in timed and len(node.path) == 1)
    if rest and any(row.is_kernel for row in rows):
        rest = [op for op in rest if op.type in ("WHILE", "IF")]
    if rest and not any(row.is_partition for row in rows):
        raise OtherModelError(f"no row for {first_few([op.describe(subgraph) for op in rest])}")
