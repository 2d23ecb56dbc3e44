"""What the tool's own tensors and calls are named in a file, and how to see through the calls."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tac_opt.model import COMPOSITE, Model, Op, Subgraph

CPU_CALL = "odml.cpu_call"
UNDELEGATED = "VALIDATION:"  # LiteRT gives no delegate a subgraph whose name starts so
SHIELD_NAME = f"{UNDELEGATED}tac-opt"
SHIELD_SLOWDOWN = 1.0  # assumed: without XNNPACK, an op takes twice as long
MARK_NAME = "mark/"  # how the names of the tensors that marks add begin


def without_cpu_calls(model: Model) -> Model:
    """The model with each CPU call's body in its place; the same object if it has none."""
    emptied: set[int] = set()

    def inlined(op: Op) -> list[Op]:
        if op.type != COMPOSITE or op.kind != CPU_CALL:
            return [op]
        body = model.subgraphs[op.called_subgraphs[0]]
        if len(ports := [*body.inputs, *body.outputs]) != len(op.tensors):
            return [op]
        emptied.update(op.called_subgraphs)
        return [part.with_tensors(dict(zip(ports, op.tensors, strict=True))) for part in body.ops]

    graphs = [replace(g, ops=[new for op in g.ops for new in inlined(op)]) for g in model.subgraphs]
    emptied.difference_update(n for g in graphs for op in g.ops for n in op.called_subgraphs)
    emptied.difference_update(signature.subgraph for signature in model.signatures)
    graphs = [Subgraph("", [], [], []) if n in emptied else g for n, g in enumerate(graphs)]
    return replace(model, subgraphs=graphs) if emptied else model


def name_uniquely(graph: Subgraph, ops: Iterable[Op]) -> None:
    """Numbers each added tensor of the ops whose name is taken. They are to replace the graph's."""
    ports = {*graph.inputs, *graph.outputs}
    tensors = dict.fromkeys(tensor for op in ops for tensor in op.tensors if tensor not in ports)
    taken = {tensor.name for tensor in (*ports, *tensors) if tensor in ports or tensor.index >= 0}
    counts: Counter[str] = Counter()
    for tensor in (tensor for tensor in tensors if tensor.index < 0):
        stem = tensor.name
        while tensor.name in taken:
            counts[stem] += 1
            tensor.name = f"{stem}#{counts[stem]}"
        taken.add(tensor.name)
