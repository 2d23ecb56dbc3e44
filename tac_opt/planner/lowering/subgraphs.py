"""Puts lowered ops back into their subgraph."""

from dataclasses import replace

from tac_opt.model import Op, Subgraph, Tensor
from tac_opt.tflite.writer import number_tensors


def with_ops(graph: Subgraph, ops: list[Op]) -> Subgraph:
    """`ops` include weight ops. The same object if they are its own."""
    if ops == graph.ops:
        return graph
    changed = replace(graph, ops=ops, tensors=[])
    used = number_tensors(changed)
    # Tensors keep their indices, which are the plan's value ids; replaced weights lose their data.
    changed.tensors = [t if t in used else Tensor("", "float32", (0,)) for t in graph.tensors]
    return changed
