"""Rewrites of convolutions and matrix products."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.model import FLOAT, INT8, OPEN, UINT8, Buffer, Op, Tensor
from tac_opt.transforms.axes import resized, row_count
from tac_opt.transforms.precision.widen import bias_quantization
from tac_opt.transforms.rewrite import (
    Rewrite,
    ending_in,
    integers,
    like,
    reshape_op,
    reshaped,
    unreshapable,
)
from tac_opt.transforms.rewrites.arithmetic import VALID_PADDING
from tac_opt.transforms.rewrites.broadcasting import MAX_BROADCAST_BYTES
from tac_opt.transforms.versions import make, remake
from tac_opt.transforms.windows import cut, window_op


def _zero_bias(data: Tensor, weights: Tensor) -> Tensor:
    name, channels = f"{weights.name}/zero_bias", weights.shape[0]
    if data.quantization is None or weights.quantization is None:
        return Tensor.constant(name, np.zeros(channels, np.float32))
    quantization = bias_quantization(data.quantization, weights.quantization)
    return Tensor.constant(name, np.zeros(channels, np.int32), quantization)


def _unflattenable(op: Op) -> str | None:
    data, weights = op.operands[0], op.input(1)
    if weights is None or len(weights.shape) != 2 or not weights.elements:
        return "its weights are not a matrix"
    if len(op.outputs) > 1:
        return "it also writes a workspace"
    if data.elements % weights.shape[1]:
        return "its input does not divide into rows of the weights' depth"
    return unreshapable(data, op.outputs[0])


class EnsureBiasForConv2d(Rewrite):
    """A float CONV_2D without a bias -> the same with a bias of zeros."""

    op_types = ("CONV_2D",)

    def mismatch(self, op: Op) -> str | None:
        if op.input(2) is not None:
            return "it has a bias"
        weights = op.input(1)
        if op.inference_type != FLOAT or weights is None or len(weights.shape) != 4:
            return "it is not a float convolution"
        return None if weights.shape[0] < 2**24 else "its bias would be too large"

    def build(self, op: Op) -> list[Op]:
        data, weights = op.operands
        return [replace(op, inputs=(data, weights, _zero_bias(data, weights)), index=-1)]


class FlattenBias(Rewrite):
    """A convolution or FULLY_CONNECTED whose bias has axes of size 1 -> the same with a vector."""

    op_types = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")

    def mismatch(self, op: Op) -> str | None:
        bias, channels = op.input(2), op.outputs[0].sizes[-1:]
        if bias is None or len(bias.shape) == 1 or (bias.elements,) != channels:
            return "it has no bias, or none with one value for each channel and other axes"
        return unreshapable(bias)

    def build(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        bias = reshaped(op.operands[2], lambda shape: (math.prod(shape),), ops)
        return [*ops, replace(op, inputs=(*op.inputs[:2], bias), index=-1)]


class RepeatChannels(Rewrite):
    """A DEPTHWISE_CONV_2D with a depth_multiplier -> one without, on a GATHER of the channels."""

    op_types = ("DEPTHWISE_CONV_2D",)

    def mismatch(self, op: Op) -> str | None:
        data, output = op.operands[0], op.outputs[0]
        if len(data.shape) != 4 or len(output.shape) != 4 or OPEN in data.sizes[3:]:
            return "its shapes are not recorded"
        is_multiplied = 0 < data.shape[3] < output.shape[3] and not output.shape[3] % data.shape[3]
        return unreshapable(data, output) if is_multiplied else "it does not multiply its channels"

    def build(self, op: Op) -> list[Op]:
        data, channels = op.operands[0], op.outputs[0].shape[3]
        repeated = like(data, f"for_{op.name}", lambda shape: (*shape[:3], channels))
        picks = integers(
            repeated, "picks", [n * data.shape[3] // channels for n in range(channels)]
        )
        convolution = remake(op, (repeated, *op.inputs[1:]), op.outputs, depth_multiplier=1)
        return [make("GATHER", (data, picks), repeated, axis=3), convolution]


class PlainPointwiseConv(Rewrite):
    """A 1x1 CONV_2D with strides or groups -> one without, on a slice and with zeros among its
    weights."""

    op_types = ("CONV_2D",)

    def mismatch(self, op: Op) -> str | None:
        data, weights, output = op.operands[0], op.input(1), op.outputs[0]
        if weights is None or {len(tensor.shape) for tensor in (data, weights, output)} != {4}:
            return "its shapes are not recorded"
        if weights.shape[1:3] != (1, 1) or OPEN in data.sizes[1:] or not weights.elements:
            return "its window is not 1x1, or its sizes are not fixed"
        groups, rest = divmod(data.shape[3], weights.shape[3])
        if groups == 1:
            return (
                "it has neither strides nor groups"
                if data.shape[1:3] == output.shape[1:3]
                else None
            )
        if rest or not groups or weights.shape[0] % groups or not weights.is_readable:
            return "its groups are uneven, or its weights are not a constant"
        is_symmetric = not (weights.quantization and weights.quantization.zero_points.any())
        is_small = weights.dtype != "int4" and groups * weights.nbytes <= MAX_BROADCAST_BYTES
        return None if is_symmetric and is_small else "its weights cannot take the zeros"

    def build(self, op: Op) -> list[Op]:
        (data, weights), ops = op.operands[:2], list[Op]()
        if data.shape[1:3] != op.outputs[0].shape[1:3]:
            strides = {1: op.options.get("stride_h") or 1, 2: op.options.get("stride_w") or 1}
            window = {axis: range(0, data.shape[axis], step) for axis, step in strides.items()}
            ops.append(
                window_op(data, window, like(data, f"for_{op.name}", partial(cut, window=window)))
            )
            data = ops[-1].outputs[0]
        if weights.shape[3] != data.shape[3]:
            weights = _ungrouped(weights, data.shape[3])
        return [
            *ops,
            remake(op, (data, weights, *op.inputs[2:]), op.outputs, stride_h=1, stride_w=1),
        ]


def _ungrouped(weights: Tensor, channels: int) -> Tensor:
    """With each group's weights as a block on the diagonal."""
    groups = channels // weights.shape[3]

    def load() -> memoryview:
        blocks = weights.values().reshape(groups, -1, 1, weights.shape[3])
        diagonal = np.eye(groups, dtype=bool).reshape(groups, 1, groups, 1)
        return memoryview(np.where(diagonal, blocks, 0).tobytes())

    dense = like(weights, "ungrouped", lambda shape: (*shape[:3], channels))
    return replace(dense, data=Buffer(dense.nbytes, load))


class CropTransposeConv(Rewrite):
    """A TRANSPOSE_CONV with SAME padding -> a SLICE of one with VALID padding."""

    op_types = ("TRANSPOSE_CONV",)

    def mismatch(self, op: Op) -> str | None:
        tensors = op.input(1), op.input(2), op.outputs[0]
        if not all(t and len(t.shape) == 4 and OPEN not in t.sizes for t in tensors):
            return "its sizes are not fixed"
        if op.options.get("padding") or op.integers(0) != [*op.outputs[0].shape]:
            return "its padding is VALID, or its shape is not constant"
        spare = np.subtract(_uncropped(op), op.outputs[0].shape)
        return None if spare.min() >= 0 and spare.any() else "it crops nothing"

    def build(self, op: Op) -> list[Op]:
        output, shape = op.outputs[0], _uncropped(op)
        whole = like(output, "uncropped", lambda _: shape)
        inputs = (integers(whole, "shape", shape), *op.inputs[1:])
        starts = {axis: (shape[axis] - output.shape[axis]) // 2 for axis in (1, 2)}
        window = {axis: range(start, start + output.shape[axis]) for axis, start in starts.items()}
        return [
            remake(op, inputs, [whole], padding=VALID_PADDING),
            window_op(whole, window, output),
        ]


def _uncropped(op: Op) -> tuple[int, ...]:
    weights, data = op.operands[1].shape, op.operands[2].shape
    strides = {1: op.options.get("stride_h", 1), 2: op.options.get("stride_w", 1)}
    sizes = {axis: (data[axis] - 1) * stride + weights[axis] for axis, stride in strides.items()}
    return resized(op.outputs[0].shape, sizes)


class FullyConnectedToConv(Rewrite):
    """FULLY_CONNECTED(x, w) -> RESHAPE(CONV_2D(RESHAPE(x), w)), with a 1x1 window."""

    op_types = ("FULLY_CONNECTED",)

    def mismatch(self, op: Op) -> str | None:
        if reason := _unflattenable(op):
            return reason
        data, weights = op.operands[:2]
        if op.inference_type not in (FLOAT, INT8, UINT8) or op.options.get("weights_format"):
            return "its weights are hybrid, 16-bit or shuffled"
        if {weights.dtype, op.outputs[0].dtype} != {data.dtype} or weights.sparse:
            return "its types differ, or its weights are sparse"
        if not weights.is_constant or weights.external or weights.shape[0] >= 2**24:
            return "its weights are not a constant in the file"
        if (bias := op.input(2)) is not None and bias.shape != weights.shape[:1]:
            return "its bias is not a vector"
        return None

    def build(self, op: Op) -> list[Op]:
        (data, weights), output = op.operands[:2], op.outputs[0]
        channels, depth = weights.shape
        ops: list[Op] = []
        image = reshaped(data, lambda shape: (1, 1, row_count(shape, depth), depth), ops)
        window = reshaped(weights, lambda _: (channels, 1, 1, depth), ops)
        result = like(
            output, "as_image", lambda shape: (1, 1, row_count(shape, channels), channels)
        )
        activation = op.activation
        inputs = (image, window, op.input(2) or _zero_bias(data, weights))
        options = {"stride_h": 1, "stride_w": 1, "fused_activation_function": activation}
        return [*ops, make("CONV_2D", inputs, result, **options), reshape_op(result, output)]


class FullyConnectedToMatmul(Rewrite):
    """A float FULLY_CONNECTED(x, w, b) -> ADD(BATCH_MATMUL(x, w), b), between RESHAPEs."""

    op_types = ("FULLY_CONNECTED",)

    def mismatch(self, op: Op) -> str | None:
        if any(tensor.dtype != "float32" or tensor.sparse for tensor in op.tensors):
            return "it is not a dense float32 op"
        bias = op.input(2)
        if len(bias.shape) != 1 if bias else op.activation:
            return "it has no vector for a bias, which could carry its activation"
        return _unflattenable(op)

    def build(self, op: Op) -> list[Op]:
        (data, weights), output, ops = op.operands[:2], op.outputs[0], list[Op]()
        channels, depth = weights.shape
        rows = reshaped(data, lambda shape: (row_count(shape, depth), depth), ops)
        result = like(output, "rows", lambda shape: (row_count(shape, channels), channels))
        ops.append(make("BATCH_MATMUL", (rows, weights), result, adj_y=True))
        if bias := op.input(2):
            fused = op.activation
            biased = like(result, "biased")
            ops.append(make("ADD", (result, bias), biased, fused_activation_function=fused))
        return ending_in(ops, output)


class KeepRows(Rewrite):
    """FULLY_CONNECTED(x) -> the same with keep_num_dims on x as [1, rows, depth], and a RESHAPE."""

    op_types = ("FULLY_CONNECTED",)

    def mismatch(self, op: Op) -> str | None:
        is_kept = op.options.get("keep_num_dims") and len(op.operands[0].shape) > 1
        return "it keeps its input's axes" if is_kept else _unflattenable(op)

    def build(self, op: Op) -> list[Op]:
        (data, weights), output, ops = op.operands[:2], op.outputs[0], list[Op]()
        channels, depth = weights.shape
        rows = reshaped(data, lambda shape: (1, row_count(shape, depth), depth), ops)
        result = like(output, "rows", lambda shape: (1, row_count(shape, channels), channels))
        product = remake(op, (rows, weights, op.input(2)), [result], keep_num_dims=True)
        return ending_in([*ops, product], output)


class RowsAsBatch(Rewrite):
    """FULLY_CONNECTED(x) -> the same on x as [rows, depth], between RESHAPEs."""

    op_types = ("FULLY_CONNECTED",)

    def mismatch(self, op: Op) -> str | None:
        return "its input is a matrix" if len(op.operands[0].shape) == 2 else _unflattenable(op)

    def build(self, op: Op) -> list[Op]:
        (data, weights), output, ops = op.operands[:2], op.outputs[0], list[Op]()
        channels, depth = weights.shape
        rows = reshaped(data, lambda shape: (row_count(shape, depth), depth), ops)
        result = like(output, "rows", lambda shape: (row_count(shape, channels), channels))
        product = remake(op, (rows, weights, op.input(2)), [result], keep_num_dims=False)
        return ending_in([*ops, product], output)


class FlattenFullyConnected(Rewrite):
    """FULLY_CONNECTED with keep_num_dims -> RESHAPE(FULLY_CONNECTED(x)) without it."""

    op_types = ("FULLY_CONNECTED",)

    def mismatch(self, op: Op) -> str | None:
        return _unflattenable(op) if op.options.get("keep_num_dims") else "its output is flat"

    def build(self, op: Op) -> list[Op]:
        output, channels = op.outputs[0], op.operands[1].shape[0]
        flat = like(output, "flat", lambda shape: (row_count(shape, channels), channels))
        inputs = (*op.inputs[:2], op.input(2))
        product = make(op.type, inputs, flat, **{**op.options, "keep_num_dims": False})
        return [product, reshape_op(flat, output)]
