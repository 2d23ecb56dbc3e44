"""Cuts a subgraph into runs of consecutive ops, each small enough to be loaded on its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tac_opt.base import MIB
from tac_opt.graph.extraction import handle_makers, interfaces, with_weight_ops
from tac_opt.graph.state import is_stateful, with_callees
from tac_opt.model import Model, Op, Subgraph, Tensor

SLICE_BYTES = 64 * MIB


@dataclass(frozen=True)
class Slice:
    graph: Subgraph
    has_state: bool  # in all of its ops, or else in none
    spent: list[Tensor] = field(default_factory=list)  # the values that no later slice reads


def packed_bytes(op: Op) -> int:
    """What a kernel may keep besides the file's own bytes."""
    kept = op.outputs if op.is_weight_op else [t for t in op.operands if t.is_constant]
    return sum(tensor.nbytes for tensor in kept)


def cut(
    model: Model, index: int, wanted: Sequence[Tensor], stateful: set[int]
) -> list[Slice] | None:
    """None if something that cannot leave an interpreter would have to.

    `stateful` are the model's subgraphs that touch state.
    """
    graph = replace(model.subgraphs[index], outputs=list(wanted))
    runs, makers = list(_runs(model, graph, stateful)), handle_makers(graph.ops)
    groups = [ops for _, ops in runs]
    holders = Counter(t for ops in groups for t in {t for op in ops for t in op.operands})
    if any(t.is_variable and (count > 1 or t in wanted) for t, count in holders.items()):
        return None
    slices = []
    for (has_state, ops), (read, written) in zip(runs, interfaces(graph, groups), strict=True):
        inputs, outputs = ([t for t in side if t not in makers] for side in (read, written))
        if any(tensor.dtype in ("resource", "variant") for tensor in inputs):
            return None
        if has_state or outputs:
            body = with_weight_ops([*(makers[t] for t in read if t in makers), *ops])
            slices.append(Slice(Subgraph("", body, inputs, outputs), has_state))
    made = {tensor for own in slices for tensor in own.graph.outputs}.union(graph.inputs)
    if constants := [tensor for tensor in wanted if tensor not in made]:
        slices.append(Slice(Subgraph("", [], [], constants), has_state=False))
    last = {tensor: own for own in slices for tensor in (*own.graph.outputs, *own.graph.inputs)}
    for tensor, own in last.items():
        own.spent.append(tensor)
    return slices


def _runs(model: Model, graph: Subgraph, stateful: set[int]) -> Iterator[tuple[bool, list[Op]]]:
    """Consecutive ops that all touch state, or that touch none and fit in a slice."""
    run: list[Op] = []
    size, run_has_state = 0, False
    ports = {*graph.inputs, *graph.outputs}
    for op in (op for op in graph.ops if not op.is_weight_op):
        has_state = is_stateful(op) or not stateful.isdisjoint(op.called_subgraphs)
        weights = sum(map(packed_bytes, with_callees(model, with_weight_ops([op]))))
        own = 2 * (weights + sum(tensor.nbytes for tensor in op.tensors if tensor in ports))
        if run and (has_state != run_has_state or (size + own > SLICE_BYTES and not has_state)):
            yield run_has_state, run
            run, size = [], 0
        run.append(op)
        size, run_has_state = size + own, has_state
    if run:
        yield run_has_state, run
