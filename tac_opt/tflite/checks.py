"""What a well-formed file must also satisfy to be a graph that can run."""

from graphlib import CycleError, TopologicalSorter

from tac_opt.base import plural
from tac_opt.model import HOST_DTYPES, Model, Op, Subgraph
from tac_opt.tflite import schema
from tac_opt.tflite.tables import MAX_VECTOR_ENTRIES, MalformedError

MAX_NESTING = 64
_ANY = 1 << 31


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


def _counts(inputs: tuple[int, int], outputs: tuple[int, int] = (1, 1)) -> list[range]:
    """From the least and the most of each. Only inputs past the least count may be absent."""
    return [range(least, most + 1) for least, most in (inputs, outputs)]


# For the types that the tool takes apart. It only prices and copies others, so any operands do.
_COUNTS = {
    **dict.fromkeys("DEQUANTIZE QUANTIZE DENSIFY SQUARE SQUEEZE".split(), _counts((1, 1))),
    **dict.fromkeys("SUB SQUARED_DIFFERENCE MEAN EXPAND_DIMS TRANSPOSE".split(), _counts((2, 2))),
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D"], _counts((2, 3))),
    **dict.fromkeys(["CONCATENATION", "PACK"], _counts((1, _ANY))),
    "FULLY_CONNECTED": _counts((2, 3), (1, 2)),  # shuffled weights come with a workspace
    "BATCH_MATMUL": _counts((2, 2)),
    "TRANSPOSE_CONV": _counts((3, 4)),
    "SLICE": _counts((3, 3)),
    "STRIDED_SLICE": _counts((4, 4)),
    "SPLIT": _counts((2, 2), (1, _ANY)),
    "SPLIT_V": _counts((3, 3), (1, _ANY)),
    "UNPACK": _counts((1, 1), (0, _ANY)),
    "VAR_HANDLE": _counts((0, 0)),
    "READ_VARIABLE": _counts((1, 1)),
    "ASSIGN_VARIABLE": _counts((2, 2), (0, 0)),
}
_OPTION_TABLES = {
    name: schema.options_table(name)
    for name in "ADD SUB MUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV "
    "CONCATENATION PACK UNPACK STRIDED_SLICE VAR_HANDLE".split()
}


def operand_fault(op: Op) -> str | None:
    """What is wrong with the op, as the rest of a sentence about it."""
    if op.options_table and _OPTION_TABLES.get(op.type, op.options_table) != op.options_table:
        return f"has {op.options_table}, not {_OPTION_TABLES[op.type]}"
    if op.type not in _COUNTS:
        return None
    inputs, outputs = _COUNTS[op.type]
    if len(op.inputs) not in inputs:
        return f"has {plural(len(op.inputs), 'input')}, not {_spell(inputs)}"
    if len(op.outputs) not in outputs:
        return f"has {plural(len(op.outputs), 'output')}, not {_spell(outputs)}"
    required = op.inputs if inputs[-1] == _ANY else op.inputs[: inputs.start]
    return f"lacks its input {required.index(None)}" if None in required else None


def _spell(counts: range) -> str:
    return f"{counts.start} or more" if counts[-1] == _ANY else " or ".join(map(str, counts))
