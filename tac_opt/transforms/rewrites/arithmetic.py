"""Rewrites of elementwise ops and means."""

from dataclasses import replace

import numpy as np

from tac_opt.model import OPEN, Buffer, Op, Tensor
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.rewrite import Rewrite, like, reshape_op, unreshapable
from tac_opt.transforms.versions import make

VALID_PADDING = 1


class _FloatRewrite(Rewrite):
    def mismatch(self, op: Op) -> str | None:
        return "it is not a float32 op" if any(t.dtype != "float32" for t in op.tensors) else None


class SquaredDifference(_FloatRewrite):
    """SQUARED_DIFFERENCE(x, y) -> MUL(d, d), where d = SUB(x, y)."""

    op_types = ("SQUARED_DIFFERENCE",)

    def build(self, op: Op) -> list[Op]:
        gap = like(op.outputs[0], "difference")
        return [
            make("SUB", op.inputs, gap, fused_activation_function=0),
            make("MUL", (gap, gap), op.outputs[0], fused_activation_function=0),
        ]


class SubToAdd(_FloatRewrite):
    """SUB(x, y) -> ADD(x, MUL(y, -1)), with the activation on the ADD. A constant y is negated."""

    op_types = ("SUB",)

    def build(self, op: Op) -> list[Op]:
        x, y = op.operands
        negated, ops = like(y, "negated"), []
        if y.is_readable:
            negated.data = Buffer(y.nbytes, lambda: memoryview((-y.values()).tobytes()))
        else:
            factor = np.full((1,) * bool(y.shape), -1, np.float32)
            minus_one = Tensor.constant(f"{op.name}/minus_one", factor)
            ops.append(make("MUL", (y, minus_one), negated, fused_activation_function=0))
        activation = op.options.get("fused_activation_function", 0)
        ops.append(make("ADD", (x, negated), op.outputs[0], fused_activation_function=activation))
        return ops


class SquareToMul(_FloatRewrite):
    """SQUARE(x) -> MUL(x, x)."""

    op_types = ("SQUARE",)

    def build(self, op: Op) -> list[Op]:
        return [make("MUL", op.inputs * 2, op.outputs[0], fused_activation_function=0)]


class ReduceMeanToAvgPool(Rewrite):
    """MEAN over an image's height and width -> AVERAGE_POOL_2D, and RESHAPE without keep_dims."""

    op_types = ("MEAN",)

    def mismatch(self, op: Op) -> str | None:
        data, output = op.operands[0], op.outputs[0]
        axes = {axis % 4 for axis in op.integers(1)}
        if len(data.sizes) != 4 or axes != {1, 2} or OPEN in data.sizes[1:3]:
            return "it is not over the fixed height and width of a rank-4 tensor"
        if data.dtype != "float32" and not is_eight_bit(data):
            return "it is neither float32 nor 8-bit"
        if data.quantization is not None and not data.quantization.matches(output.quantization):
            return "its input and output are quantized differently"
        return unreshapable(data, output)

    def build(self, op: Op) -> list[Op]:
        data, output = op.operands[0], op.outputs[0]
        keeps_dims = len(output.shape) == 4
        pooled = output if keeps_dims else like(data, "pooled", lambda s: (s[0], 1, 1, s[3]))
        window = {"filter_height": data.shape[1], "filter_width": data.shape[2]}
        steps = {"padding": VALID_PADDING, "stride_h": 1, "stride_w": 1}
        pool = make("AVERAGE_POOL_2D", (data,), pooled, **steps, **window)
        return [pool] if keeps_dims else [pool, reshape_op(pooled, output)]


class InsertRequantForReduceMean(Rewrite):
    """A quantized MEAN -> QUANTIZE(MEAN(x)), with the MEAN at its input's coarser scale."""

    op_types = ("MEAN",)
    lossy = True

    def mismatch(self, op: Op) -> str | None:
        data, output = op.operands[0], op.outputs[0]
        if not (is_eight_bit(data) and is_eight_bit(output)):
            return "it is not an 8-bit op"
        if data.quantization is not None and data.quantization.matches(output.quantization):
            return "its input and output already share a scale"
        return None

    def build(self, op: Op) -> list[Op]:
        mean = like(op.outputs[0], "at_input_scale")
        mean.quantization = op.operands[0].quantization
        return [replace(op, outputs=(mean,), index=-1), make("QUANTIZE", (mean,), op.outputs[0])]
