"""What a well-formed file must also satisfy to be a graph that can run."""

from graphlib import CycleError, TopologicalSorter

from tac_opt.model import HOST_DTYPES, Model, Subgraph
from tac_opt.tflite.operands import operand_fault
from tac_opt.tflite.tables import MAX_VECTOR_ENTRIES, MalformedError

MAX_NESTING = 64


def check_model(model: Model) -> None:
    """Raises MalformedError unless the graph could run."""
    for index, graph in enumerate(model.subgraphs):
        _check_constants(graph)
        _check_order(graph, index)
        for op in graph.ops:
            if fault := operand_fault(op):
                raise MalformedError(f"{op.describe(index)} {fault}")
    _check_signatures(model)
    _check_calls(model)


def _check_constants(graph: Subgraph) -> None:
    for tensor in graph.tensors:
        data, is_packed = tensor.data, tensor.sparse or tensor.dtype in HOST_DTYPES
        if data and data.size < tensor.nbytes and not is_packed:
            raise MalformedError(
                f"tensor {tensor.index} is {tensor.describe()}, which takes {tensor.nbytes:,} "
                f"bytes, but its buffer has {data.size:,}"
            )
        if tensor.companions and any(other and other.companions for other in tensor.companions):
            raise MalformedError(f"the block scales of tensor {tensor.index} have block scales")


def _check_signatures(model: Model) -> None:
    """Mending may list every port of a subgraph in each of its signatures."""
    graphs = (model.subgraphs[signature.subgraph] for signature in model.signatures)
    if sum(len(graph.inputs) + len(graph.outputs) for graph in graphs) > MAX_VECTOR_ENTRIES:
        raise MalformedError(f"its signatures have over {MAX_VECTOR_ENTRIES:,} inputs and outputs")


def _check_order(graph: Subgraph, subgraph: int) -> None:
    producers = dict.fromkeys(graph.inputs, -1)
    for op in graph.ops:
        for tensor in op.outputs:
            if tensor in producers or tensor.data is not None or tensor.external:
                fault = "has two producers" if tensor in producers else "is a constant"
                raise MalformedError(
                    f"{op.describe(subgraph)} writes tensor {tensor.index}, which {fault}"
                )
            producers[tensor] = op.index
    for op in graph.ops:
        for operand in op.inputs:
            if operand is not None and producers.get(operand, -1) >= op.index:
                raise MalformedError(
                    f"{op.describe(subgraph)} reads tensor {operand.index} before it is written: "
                    "the ops form a cycle or are out of order"
                )


def _check_calls(model: Model) -> None:
    callees: dict[int, set[int]] = {index: set() for index in range(len(model.subgraphs))}
    for subgraph, op in model.all_ops():
        for callee in op.called_subgraphs:
            if callee not in callees:
                raise MalformedError(f"{op.describe(subgraph)} calls a missing subgraph, {callee}")
            callees[subgraph].add(callee)
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        raise MalformedError(f"subgraphs call each other in a cycle: {error.args[1]}") from None
    depth: dict[int, int] = {}
    for subgraph in order:
        depth[subgraph] = 1 + max((depth[callee] for callee in callees[subgraph]), default=0)
        if depth[subgraph] > MAX_NESTING:
            raise MalformedError(f"subgraphs are nested more than {MAX_NESTING} deep")
