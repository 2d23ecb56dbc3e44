"""Forms of a model in which the CPU is a fair reference: without what would make two right
interpreters disagree, and computing as a right GPU would."""

import math
import zlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.graph.state import StateMap, hidden_from_xnnpack, in_file_order, is_unseeded
from tac_opt.model import Buffer, Model, Op, Subgraph, Tensor
from tac_opt.runtime.execution import ModelFile
from tac_opt.tflite.schema import DTYPE_CODES
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.rewrites.weights import WeightsToFloat

_MOST_DRAWS = 1 << 22


def steady(file: ModelFile) -> ModelFile:
    """Made `repeatable`, with its ops held to the order of the file."""
    return file.with_model(repeatable(in_file_order(file.model)))


def repeatable(model: Model) -> Model:
    """With fixed random numbers, and variables that can resize. The same object if it is so."""
    # A seed would not do: a subgraph that two files hold would draw its first numbers twice.
    draws = {op: _fixed(op) for _, op in model.all_ops() if is_unseeded(op)}
    model = _with_replaced(model, model.subgraphs, draws)
    state, graphs = StateMap(model), list(model.subgraphs)
    handles = (op for op in state.ops if op.type == "VAR_HANDLE" and len(op.outputs) == 1)
    resized = (h for h in handles if any(map(state.may_resize, state.resources_of(h.outputs[0]))))
    hidden = {op: hidden_from_xnnpack(op, graphs) for op in resized}  # which adds to the graphs
    return _with_replaced(model, graphs, hidden)


def _with_replaced(model: Model, graphs: list[Subgraph], ops: dict[Op, list[Op]]) -> Model:
    if not ops:
        return model
    graphs = [replace(g, ops=[new for op in g.ops for new in ops.get(op, [op])]) for g in graphs]
    return replace(model, subgraphs=graphs)


def _fixed(op: Op) -> list[Op]:
    if len(op.outputs) != 1:
        return [op]
    if op.type == "MULTINOMIAL":
        return _likeliest(*op.tensors) if len(op.operands) == 2 else [op]
    random = np.random.default_rng(zlib.crc32(op.name.encode()))
    draw = random.random if op.type == "RANDOM_UNIFORM" else random.standard_normal
    sizes = op.integers(0)
    if sizes and 0 < (count := math.prod(sizes)) <= _MOST_DRAWS:
        draws = Tensor.constant("draws", draw(count, np.float32))
        return [Op("RESHAPE", (draws, *op.inputs), op.outputs)]
    one = Tensor.constant("draw", draw(1, np.float32).reshape(()))
    return [Op("FILL", (*op.inputs, one), op.outputs)]


def _likeliest(logits: Tensor, count: Tensor, samples: Tensor) -> list[Op]:
    one = Tensor.constant("one", np.array(1, np.int32))
    best = Tensor("best", samples.dtype, logits.shape[:1])
    column = Tensor("column", samples.dtype, (*best.shape, 1))
    repeats = Tensor("repeats", "int32", (2,))
    return [
        Op("ARG_MAX", (logits, one), (best,), {"output_type": DTYPE_CODES[samples.dtype]}),
        Op("EXPAND_DIMS", (best, one), (column,)),
        Op("PACK", (one, count), (repeats,), {"values_count": 2}),
        Op("TILE", (column, repeats), (samples,)),
    ]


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
    data = Buffer.lazy(tensor.nbytes, lambda: in_float16(tensor.values()))
    return replace(tensor, data=data, index=-1) if tensor.is_readable else tensor


def in_float16(values: Array) -> Array:
    """Rounded to float16, and still stored as float32."""
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)
