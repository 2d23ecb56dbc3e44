"""What the marks of a deployed file are called, and how to see through its calls."""

from dataclasses import replace

from tac_opt.model import COMPOSITE, Model, Op, Subgraph

CPU_CALL = "odml.cpu_call"
UNDELEGATED = "VALIDATION:"  # LiteRT gives no delegate a subgraph whose name starts so
SHIELD_NAME = f"{UNDELEGATED}tac-opt"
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
