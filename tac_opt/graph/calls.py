"""The calls that a deployed file hides ops in, and how to see through them."""

from dataclasses import replace

from tac_opt.model import Model, Op

CPU_CALL = "odml.cpu_call"
UNDELEGATED = "VALIDATION:"  # LiteRT gives no delegate a subgraph whose name starts so
SHIELD_NAME = f"{UNDELEGATED}tac-opt"


def without_hiding_calls(model: Model) -> Model:
    """With their bodies in their place; the same object if it has none."""
    bodies = {n for n, g in enumerate(model.subgraphs) if g.name in (CPU_CALL, SHIELD_NAME)}

    def inlined(op: Op) -> list[Op]:
        if len(called := set(op.called_subgraphs)) != 1 or not called <= bodies:
            return [op]
        body = model.subgraphs[called.pop()]
        inner, outer = [*body.inputs, *body.outputs], op.tensors[op.type == "IF" :]
        if len(inner) != len(outer):
            return [op]
        ports = dict(zip(inner, outer, strict=True))
        return [new for own in body.ops for new in inlined(own.with_tensors(ports))]

    graphs = [replace(g, ops=[new for op in g.ops for new in inlined(op)]) for g in model.subgraphs]
    return replace(model, subgraphs=graphs) if bodies else model
