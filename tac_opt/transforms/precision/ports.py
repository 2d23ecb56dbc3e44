"""A model whose float inputs and outputs have become quantized ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tac_opt.model import Model, Op, Quantization, Signature, Subgraph, Tensor
from tac_opt.transforms.precision.widen import conversion

_REAL = "_real"  # ends the name of the float tensor behind a port


class Encoding(NamedTuple):
    dtype: str
    quantization: Quantization


def with_integer_ports(
    model: Model,
    entry: Signature,
    inputs: Mapping[str, Encoding],
    outputs: Mapping[str, Encoding],
) -> Model:
    """Those of the entry's ports, by name, get a conversion each, which a plan places like any op.

    Ports keep their names. New ops and tensors are numbered after the stored ones, so that pins
    and cost files still fit.
    """
    graph = model.subgraphs[entry.subgraph]
    wanted = [
        {side[name]: encoding for name, encoding in encodings.items()}
        for side, encodings in ((entry.inputs, inputs), (entry.outputs, outputs))
    ]
    inner = {t: replace(t, name=t.name + _REAL) for side in wanted for t in side}
    indices = count(len(graph.tensors))
    fed, read = (
        {
            inner[t]: replace(t, dtype=dtype, quantization=steps, index=next(indices))
            for t, (dtype, steps) in side.items()
        }
        for side in wanted
    )
    model = model.with_tensors(inner)
    graph = model.subgraphs[entry.subgraph]  # a copy
    first = [conversion(port, real) for real, port in fed.items()]
    last = [conversion(real, port) for real, port in read.items()]
    for index, op in enumerate(first + last, len(graph.ops)):
        op.index = index
    graph.ops = first + graph.ops + last
    graph.inputs = [fed.get(tensor, tensor) for tensor in graph.inputs]
    graph.outputs = [read.get(tensor, tensor) for tensor in graph.outputs]
    graph.tensors += [*fed.values(), *read.values()]
    for signature in (s for s in model.signatures if s.subgraph == entry.subgraph):
        signature.inputs = {name: fed.get(t, t) for name, t in signature.inputs.items()}
        signature.outputs = {name: read.get(t, t) for name, t in signature.outputs.items()}
    return model


def behind_ports(graph: Subgraph) -> dict[Tensor, Tensor]:
    """For each port that `with_integer_ports` has added, the float tensor behind it."""
    ops = (op for op in graph.ops if op.type in ("QUANTIZE", "DEQUANTIZE") and len(op.tensors) == 2)
    pairs = (op.tensors[:: 1 if op.type == "DEQUANTIZE" else -1] for op in ops)
    return {port: real for port, real in pairs if real.name == port.name + _REAL}


def without_idle_conversions(groups: Sequence[list[Op]], graph: Subgraph) -> list[list[Op]]:
    """Lets integer ops read and write a port itself where their tensor has its very steps. No
    group is left empty."""
    new, idle = dict[Tensor, Tensor](), set[Op]()
    busy = (ops for ops in groups if any(op.type != "QUANTIZE" for op in ops))
    for op in (op for ops in busy for op in ops if op.type == "QUANTIZE"):
        source, result = op.operands[0], op.outputs[0]
        copy, port = (result, source) if source in graph.inputs else (source, result)
        is_port = port in graph.inputs or port in graph.outputs
        if is_port and copy.index < 0 and copy.encoding == port.encoding and copy not in new:
            new[copy] = port
            idle.add(op)

    def rewired(op: Op) -> Op:
        return op if new.keys().isdisjoint(op.tensors) else op.with_tensors(new)

    return [[rewired(op) for op in ops if op not in idle] for ops in groups]
