"""Rewrites of how an op's weights are stored: as floats, or in pieces that fit a GPU's buffers."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.base import MIB
from tac_opt.graph.annotations import TIED
from tac_opt.graph.lanes import LANES
from tac_opt.graph.op_types import PRODUCTS, RELU6
from tac_opt.model import OPEN, Buffer, Op, Quantization, Tensor
from tac_opt.transforms.axes import resized
from tac_opt.transforms.lazy_weights import dequantized
from tac_opt.transforms.precision.widen import EIGHT_BIT, FloatCopies, can_be_float
from tac_opt.transforms.reshapes import unreshapable
from tac_opt.transforms.rewrite import Formula, Rewrite, ending_in, like
from tac_opt.transforms.versions import make, remake

# Vulkan and WebGPU promise 128 MiB, and a kernel pads its weights to whole blocks of channels.
MAX_BUFFER_BYTES = 120 * MIB


def quantized_source(tensor: Tensor) -> Tensor | None:
    """The stored integers of a constant, which may be behind a DEQUANTIZE."""
    source = tensor.packed
    return source if source.is_constant and source.is_quantized else None


class WeightsToFloat(Rewrite):
    """A float op with quantized weights -> the same with those weights in float32.

    On a CPU, the stored op also rounds its input to 8 bits, and this one does not.
    """

    op_types = (*sorted(PRODUCTS), "EMBEDDING_LOOKUP", "GATHER", "ADD", "MUL")
    retypes = True

    def __init__(self) -> None:
        self._floats = FloatCopies()

    def mismatch(self, op: Op) -> str | None:
        sources = [*filter(None, map(quantized_source, op.operands))]
        if not sources or op.outputs[0].dtype != "float32":
            return "it is not a float op with quantized weights"
        if any(tensor.is_quantized and not tensor.is_constant for tensor in op.operands):
            return "a computed input is quantized"
        if op.type != "FULLY_CONNECTED" and any(source.companions for source in sources):
            return "its weights are quantized block by block, and may stay that small"
        if not all(map(can_be_float, sources)) or op.options.get("weights_format"):
            return "its weights are sparse, shuffled or oddly quantized"
        if op.type == "FULLY_CONNECTED" and op.activation > RELU6:
            return "only the hybrid kernel has its activation"
        return None

    def build(self, op: Op) -> list[Op]:
        sources = [tensor and quantized_source(tensor) for tensor in op.inputs]
        inputs = [self._unpacked(s) if s else t for s, t in zip(sources, op.inputs, strict=True)]
        dropped = ("asymmetric_quantize_inputs", "quantized_bias_type")
        options = {name: value for name, value in op.options.items() if name not in dropped}
        return [remake(replace(op, options=options), inputs, op.outputs)]

    def _unpacked(self, weights: Tensor) -> Tensor:
        return self._floats(weights)


class WeightsToFloat16(WeightsToFloat):
    """Like WeightsToFloat, at half the size: each weight is rounded to float16."""

    lossy = True

    def __init__(self) -> None:
        super().__init__()
        self._halves: dict[Hashable, Buffer] = {}

    def _unpacked(self, weights: Tensor) -> Tensor:
        wide, most = self._floats(weights), np.finfo(np.float16).max
        data = Buffer.lazy(wide.nbytes // 2, lambda: wide.values().clip(-most, most).astype("f2"))
        data = self._halves.setdefault(wide.data, data)
        halves = Tensor(f"{weights.name}_float16", "float16", weights.shape, data=data)
        unpacked = replace(wide, data=None)
        unpacked.weight_op = make("DEQUANTIZE", [halves], unpacked)
        return unpacked


class DequantizeWeights(WeightsToFloat):
    """Like WeightsToFloat, but the file keeps the 8-bit weights, behind a DEQUANTIZE."""

    op_types = tuple(sorted(PRODUCTS))

    def mismatch(self, op: Op) -> str | None:
        stored = [tensor for tensor in op.operands if tensor.is_quantized]
        if not stored or any(t.dtype not in EIGHT_BIT or t.companions for t in stored):
            return "it reads no 8-bit weights"
        return super().mismatch(op)

    def _unpacked(self, weights: Tensor) -> Tensor:
        return dequantized(f"{weights.name}/dequantized", weights)


class SplitWeights(Rewrite):
    """A lookup or product with huge weights -> a CONCATENATION of several, by runs of channels.

    A table that is also a product's weights is cut by rows as those are, and so stored once.
    """

    op_types = ("EMBEDDING_LOOKUP", "FULLY_CONNECTED", "GATHER")

    def __init__(self) -> None:
        self._pieces: dict[Hashable, Buffer] = {}

    def mismatch(self, op: Op) -> str | None:
        (weights, axis), bias = _weights_of(op), op.input(2)
        if len(weights.shape) != 2 or (width := _width(weights, axis)) >= weights.shape[axis]:
            return "its weights are no matrix, or fit one buffer"
        if not all(t.is_readable and t.dtype != "int4" for t in (weights, bias) if t is not None):
            return "its weights are not plain constants"
        is_odd = op.type == "GATHER" and (op.options.get("axis") or op.options.get("batch_dims"))
        is_plain = not is_odd and len(op.outputs) == 1 and not op.options.get("weights_format")
        if not is_plain or op.outputs[0].sizes[-1:] != (weights.shape[axis],):
            return "its result's last axis is not along the weights"
        return None if width else "even four channels are too large"

    def build(self, op: Op) -> list[Op]:
        (weights, axis), bias, output = _weights_of(op), op.input(2), op.outputs[0]
        if axis and _is_tied(op, weights):
            return self._by_rows(op, weights)
        last, ops = len(output.shape) - 1, []
        for run in _runs(weights, axis):
            cuts = {weights: self._cut(weights, axis, run)}
            cuts |= {bias: self._cut(bias, len(bias.shape) - 1, run)} if bias else {}
            part = like(output, f"from{run.start}", partial(resized, sizes={last: len(run)}))
            ops.append(remake(op, op.with_tensors(cuts).inputs, [part]))
        return [*ops, make("CONCATENATION", [part.outputs[0] for part in ops], output, axis=last)]

    def _by_rows(self, op: Op, table: Tensor) -> list[Op]:
        """Each piece is read at the nearest row that it has, and a select picks the right one."""
        (indices,) = (tensor for tensor in op.operands if tensor is not table)
        f, picked = Formula(output := op.outputs[0]), None
        column = f.reshape(indices, (1, 1, indices.elements, 1))

        def filled(value: int) -> Tensor:
            """Not a single value, which a GPU passes to its kernel as a float."""
            return f.constant(np.full(column.shape, value), "int32")

        for run in _runs(table, 0):
            shifted = f("SUB", column, filled(run.start))
            nearest = f("MINIMUM", f("MAXIMUM", shifted, filled(0)), filled(len(run) - 1))
            new = {table: self._cut(table, 0, run), indices: f.reshape(nearest, indices.shape)}
            lookup = remake(op, op.with_tensors(new).inputs, [f.tensor("float32", output.shape)])
            rows = f.reshape(f.add(lookup), (*column.shape[:-1], output.shape[-1]))
            if picked is not None:
                rows = f("SELECT_V2", f("GREATER_EQUAL", shifted, filled(0)), rows, picked)
            picked = rows
        assert picked is not None
        return ending_in(f.ops, output)

    def _cut(self, tensor: Tensor, axis: int, run: range) -> Tensor:
        part, key = _cut(tensor, axis, run), (tensor.data, tensor.dtype, tensor.shape, axis, run)
        assert part.data is not None
        return replace(part, data=self._pieces.setdefault(key, part.data))


def _weights_of(op: Op) -> tuple[Tensor, int]:
    """With the axis of their channels."""
    weights = op.input(0 if op.type == "GATHER" else 1) or op.operands[0]
    return weights, int(op.type != "FULLY_CONNECTED")


def _is_tied(lookup: Op, table: Tensor) -> bool:
    """Whether it is tied, and plain enough to be read by rows."""
    indices, output = lookup.operands[lookup.type == "GATHER"], lookup.outputs[0]
    is_plain = (indices.dtype, output.dtype) == ("int32", "float32") and indices.elements > 1
    is_fixed = not (indices.is_constant or OPEN in indices.sizes or unreshapable(indices, output))
    return TIED in table.annotations and is_plain and is_fixed and _width(table, 0) > 0


def _runs(weights: Tensor, axis: int) -> list[range]:
    size, width = weights.shape[axis], _width(weights, axis)
    return [range(start, min(start + width, size)) for start in range(0, size, width)]


def _width(weights: Tensor, axis: int) -> int:
    """The most channels that fit."""
    channel_bytes = math.ceil(weights.shape[1 - axis] / LANES) * LANES * weights.nbytes
    return MAX_BUFFER_BYTES * weights.elements // max(channel_bytes, 1) // LANES * LANES


def _cut(tensor: Tensor, axis: int, run: range) -> Tensor:
    part = like(tensor, f"from{run.start}", lambda shape: resized(shape, {axis: len(run)}))
    index = (*[slice(None)] * axis, slice(run.start, run.stop))
    part.data = Buffer.lazy(part.nbytes, lambda: tensor.values()[index])
    steps = tensor.quantization
    if steps is None or len(steps.scales) == 1 or (steps.axis != axis and len(tensor.shape) > 1):
        return part
    zero_points = steps.zero_points[index[-1]] if len(steps.zero_points) > 1 else steps.zero_points
    return replace(part, quantization=Quantization.of(steps.scales[index[-1]], zero_points, axis))
