"""Forms of stateful ops that LiteRT runs in the file's order, even under XNNPACK.

LiteRT sees side effects only in control flow and in ops that have a handle, so it lets a delegate
move any other call. XNNPACK takes two handles of one variable for two variables.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tac_opt.graph.state import Resource, is_stateful, is_unseeded, made_by, stateful_subgraphs
from tac_opt.model import Model, Op, Subgraph, Tensor

KEPT_IN_ORDER = frozenset({"IF", "WHILE", "CALL_ONCE"})


def unordered_calls(model: Model) -> list[Op]:
    """The calls that touch state without LiteRT knowing."""
    calls = [
        op for _, op in model.all_ops() if op.type not in KEPT_IN_ORDER and op.called_subgraphs
    ]
    if not calls:
        return []
    stateful = stateful_subgraphs(model, lambda op: is_stateful(op) and not is_unseeded(op))
    return [
        op
        for op in calls
        if stateful.intersection(op.called_subgraphs)
        and all(tensor.dtype != "resource" for tensor in op.tensors)
    ]


def ordered_forms(model: Model) -> dict[Op, Op]:
    """Composites among the `unordered_calls` as IFs, and ops on a variable's first handle."""
    forms = {
        op: replace(ordered_call(body, op.inputs, op.outputs), index=op.index)
        for op in unordered_calls(model)
        if op.type == "STABLEHLO_COMPOSITE"
        for body in op.called_subgraphs
    }
    for graph in model.subgraphs:
        firsts: dict[Resource, Tensor] = {}
        repeated: dict[Tensor, Tensor] = {}
        for op in graph.ops:
            if op.type == "VAR_HANDLE":
                for handle in op.outputs:
                    if (first := firsts.setdefault(made_by(op, handle), handle)) is not handle:
                        repeated[handle] = first
            elif repeated and not repeated.keys().isdisjoint(op.operands):
                forms[op] = op.with_tensors(repeated)
    return forms


def in_file_order(model: Model) -> Model:
    """With its `ordered_forms`; the same object if it needs none."""
    if not (forms := ordered_forms(model)):
        return model
    graphs = [replace(g, ops=[forms.get(op, op) for op in g.ops]) for g in model.subgraphs]
    return replace(model, subgraphs=graphs)


def hidden_from_xnnpack(maker: Op, graphs: list[Subgraph]) -> list[Op]:
    """A VAR_HANDLE whose handle passes through a subgraph, which is added to `graphs`.

    XNNPACK never resizes a variable, but it leaves alone one whose handle comes from a call.
    """
    made, passed = replace(maker.outputs[0]), replace(maker.outputs[0])
    graphs.append(Subgraph("same_handle", [], [passed], [passed]))
    return [replace(maker, outputs=(made,)), ordered_call(len(graphs) - 1, [made], maker.outputs)]


def ordered_call(subgraph: int, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Op:
    """An IF whose branches are the same."""
    branches = {"then_subgraph_index": subgraph, "else_subgraph_index": subgraph}
    return Op("IF", (Tensor.constant("true", np.ones(1, bool)), *inputs), tuple(outputs), branches)
