"""A model in which the CPU computes as a GPU would, in float32 or in float16."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from tac_opt.base import Array
from tac_opt.float16.constants import SMALL_BYTES
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.graph.op_types import MOVING
from tac_opt.model import Buffer, Model, Op, Tensor
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.rewrites.weights import WeightsToFloat
from tac_opt.transforms.versions import make

Spelling = Callable[[Op], list[Op]]


def as_on_gpu(
    model: Model, on_gpu: Collection[Op], float16: bool, inner: Mapping[Op, Spelling] = {}
) -> Model:
    """A GPU unpacks quantized weights, where a CPU rounds the op's input to 8 bits instead.

    With `float16`, whatever those ops read and write is rounded to it. Between the two, `inner`
    may spell an op otherwise.
    """
    widening, halves, graphs = WeightsToFloat(), _Halves(), []
    for graph in model.subgraphs:
        placed, ops = [op for op in graph.ops if not op.is_weight_op], list[Op]()
        for op in placed:
            is_hybrid = op in on_gpu and op.type in widening.op_types and not widening.mismatch(op)
            (new,) = widening.build(op) if is_hybrid else [op]
            spelled = inner.get(op, lambda same: [same])
            ops += halves.around(new, spelled) if float16 and op in on_gpu else spelled(new)
        is_same = ops == placed
        graphs.append(graph if is_same else replace(graph, ops=with_weight_ops(ops, graph.outputs)))
    return model if graphs == model.subgraphs else replace(model, subgraphs=graphs)


class _Halves:
    def __init__(self) -> None:
        self._rounded: dict[Tensor, Tensor] = {}

    def around(self, op: Op, spelled: Spelling) -> list[Op]:
        ops: list[Op] = []
        for tensor in (t for t in op.operands if _is_float(t) and t not in self._rounded):
            if tensor.is_constant:
                self._rounded[tensor] = _rounded_constant(tensor)
            else:
                self._rounded[tensor] = like(tensor, "rounded")
                ops += rounding(tensor, self._rounded[tensor])
        results = [tensor for tensor in op.outputs if _is_float(tensor)]
        exact = {} if op.type in MOVING else {tensor: like(tensor, "exact") for tensor in results}
        ops += spelled(op.with_tensors({t: self._rounded.get(t, t) for t in op.operands} | exact))
        self._rounded |= {tensor: tensor for tensor in results}
        return ops + [cast for tensor, made in exact.items() for cast in rounding(made, tensor)]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype == "float32" and not tensor.is_variable


def rounding(source: Tensor, result: Tensor) -> list[Op]:
    half = replace(like(source, "half"), dtype="float16")
    return [Op("CAST", (source,), (half,)), Op("CAST", (half,), (result,))]


def _rounded_constant(tensor: Tensor) -> Tensor:
    """A large one is stored in float16, which halves the time to write it."""
    if not tensor.is_readable or not tensor.elements:
        return tensor
    if tensor.nbytes <= SMALL_BYTES:  # some kernels need to see that it is a constant
        data = Buffer.lazy(tensor.nbytes, lambda: in_float16(tensor.values()))
        return replace(tensor, data=data, index=-1)
    data = Buffer.lazy(tensor.nbytes // 2, lambda: _halved(tensor.values()))
    rounded = replace(tensor, data=None, index=-1)
    halves = Tensor(f"{tensor.name}/half", "float16", tensor.shape, data=data)
    rounded.weight_op = make("DEQUANTIZE", [halves], rounded)
    return rounded


@np.errstate(over="ignore")
def _halved(values: Array) -> Array:
    return values.astype(np.float16)


def in_float16(values: Array) -> Array:
    """Rounded to float16, and still stored as float32."""
    return _halved(values).astype(np.float32)
