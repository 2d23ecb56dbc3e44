"""Forms of a model in which the CPU computes as a right GPU would."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import Buffer, Model, Op, Tensor
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.rewrites.weights import WeightsToFloat


def as_on_gpu(model: Model, on_gpu: Collection[Op], float16: bool) -> Model:
    """A GPU unpacks quantized weights, where a CPU rounds the op's input to 8 bits instead.

    With `float16`, whatever those ops read and write is rounded to it. A real GPU also rounds
    inside an op, so this finds what overflows or vanishes in a tensor, but not in a running sum.
    """
    widening, halves, graphs = WeightsToFloat(), _Halves(), []
    for graph in model.subgraphs:
        placed, ops = [op for op in graph.ops if not op.is_weight_op], []
        for op in placed:
            is_hybrid = op in on_gpu and op.type in widening.op_types and not widening.mismatch(op)
            (new,) = widening.build(op) if is_hybrid else [op]
            ops += halves.around(new) if float16 and op in on_gpu else [new]
        is_same = ops == placed
        graphs.append(graph if is_same else replace(graph, ops=with_weight_ops(ops, graph.outputs)))
    return model if graphs == model.subgraphs else replace(model, subgraphs=graphs)


class _Halves:
    def __init__(self) -> None:
        self._rounded: dict[Tensor, Tensor] = {}

    def around(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        for tensor in (t for t in op.operands if _is_float(t) and t not in self._rounded):
            if tensor.is_constant:
                self._rounded[tensor] = _rounded_constant(tensor)
            else:
                self._rounded[tensor] = like(tensor, "rounded")
                ops += _rounding(tensor, self._rounded[tensor])
        exact = {tensor: like(tensor, "exact") for tensor in op.outputs if _is_float(tensor)}
        ops.append(op.with_tensors({t: self._rounded.get(t, t) for t in op.operands} | exact))
        self._rounded |= {tensor: tensor for tensor in exact}
        return ops + [cast for tensor, made in exact.items() for cast in _rounding(made, tensor)]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype == "float32" and not tensor.is_variable


def _rounding(source: Tensor, result: Tensor) -> list[Op]:
    half = replace(like(source, "half"), dtype="float16")
    return [Op("CAST", (source,), (half,)), Op("CAST", (half,), (result,))]


def _rounded_constant(tensor: Tensor) -> Tensor:
    def load() -> memoryview:
        with np.errstate(over="ignore"):
            return memoryview(tensor.values().astype(np.float16).astype(np.float32).tobytes())

    return (
        replace(tensor, data=Buffer(tensor.nbytes, load), index=-1)
        if tensor.is_readable
        else tensor
    )
