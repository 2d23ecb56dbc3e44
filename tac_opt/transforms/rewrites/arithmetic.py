"""Rewrites of elementwise ops and means."""

from dataclasses import replace

import numpy as np

from tac_opt.graph.annotations import LEAST_FLOAT, MASKED
from tac_opt.graph.op_signature import single_float
from tac_opt.model import OPEN, Buffer, Op, Tensor
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.rewrite import (
    Rewrite,
    ending_in,
    integers,
    like,
    reshape_op,
    unreshapable,
)
from tac_opt.transforms.versions import make

VALID_PADDING = 1
_MOST_FACTORS = 32
_MIRRORED = {
    "GREATER": "LESS",
    "GREATER_EQUAL": "LESS_EQUAL",
    "LESS": "GREATER",
    "LESS_EQUAL": "GREATER_EQUAL",
}


def _number(beside: Tensor, role: str, value: float) -> Tensor:
    values = np.full((1,) * bool(beside.shape), value, beside.dtype)
    return Tensor.constant(f"{beside.name}/{role}", values)


class _FloatRewrite(Rewrite):
    def mismatch(self, op: Op) -> str | None:
        return "it is not a float32 op" if any(t.dtype != "float32" for t in op.tensors) else None


class _NumberRewrite(Rewrite):
    def mismatch(self, op: Op) -> str | None:
        is_plain = {tensor.dtype for tensor in op.tensors} in ({"float32"}, {"int32"})
        return None if is_plain else "it is not a float32 or int32 op"


class SquaredDifference(_NumberRewrite):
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
            minus_one = _number(y, "minus_one", -1)
            ops.append(make("MUL", (y, minus_one), negated, fused_activation_function=0))
        activation = op.activation
        ops.append(make("ADD", (x, negated), op.outputs[0], fused_activation_function=activation))
        return ops


class ConstantToRight(Rewrite):
    """An int32 comparison with a constant on the left -> its mirror image; c - x -> NEG(x) + c."""

    op_types = (*_MIRRORED, "SUB")

    def mismatch(self, op: Op) -> str | None:
        if [(t.dtype, t.is_constant) for t in op.operands] != [("int32", True), ("int32", False)]:
            return "it is not an int32 op with a constant on the left"
        return None

    def build(self, op: Op) -> list[Op]:
        (constant, x), output = op.operands, op.outputs[0]
        if op.type != "SUB":
            return [make(_MIRRORED[op.type], (x, constant), output)]
        negated, fused = like(x, f"for_{op.name}"), op.activation
        total = make("ADD", (negated, constant), output, fused_activation_function=fused)
        return [make("NEG", [x], negated), total]


class SquareToMul(_FloatRewrite):
    """SQUARE(x) -> MUL(x, x)."""

    op_types = ("SQUARE",)

    def build(self, op: Op) -> list[Op]:
        return [make("MUL", op.inputs * 2, op.outputs[0], fused_activation_function=0)]


class PowToMul(_NumberRewrite):
    """POW(x, n) for a whole n -> MULs, by repeated squaring, and a DIV if n is negative."""

    op_types = ("POW",)

    def mismatch(self, op: Op) -> str | None:
        exponent = _exponent(op)
        if not exponent or exponent % 1 or abs(exponent) > _MOST_FACTORS:
            return "its exponent is not one small whole number other than 0"
        is_alike = op.operands[0].sizes == op.outputs[0].sizes
        return super().mismatch(op) if is_alike else "it broadcasts its base"

    def build(self, op: Op) -> list[Op]:
        base, output, exponent = op.operands[0], op.outputs[0], int(_exponent(op) or 0)
        power, ops = base, list[Op]()
        for bit in bin(abs(exponent))[3:]:
            for factor in [power, base][: 1 + int(bit)]:
                ops.append(make("MUL", (power, factor), like(output, f"power{len(ops)}")))
                power = ops[-1].outputs[0]
        if exponent < 0 or not ops:
            kind = "DIV" if exponent < 0 else "MUL"
            ops.append(make(kind, (_number(output, "one", 1), power), like(output, "whole")))
        return ending_in(ops, output)


def _exponent(op: Op) -> float | None:
    """If it is one constant. The kernel for integers takes none below 0."""
    whole = op.integers(1)
    return max(whole[0], 0) if len(whole) == 1 else single_float(op.input(1))


class UnrollPrelu(_FloatRewrite):
    """PRELU(x, alpha) -> RELU(x) + alpha * MINIMUM(x, 0)."""

    op_types = ("PRELU",)

    def mismatch(self, op: Op) -> str | None:
        return super().mismatch(op) if len(op.operands) == 2 else "it has no slope"

    def build(self, op: Op) -> list[Op]:
        (x, alpha), output = op.operands, op.outputs[0]
        above = make("RELU", [x], like(x, f"above_{op.name}"))
        below = make("MINIMUM", (x, _number(x, "zero", 0)), like(x, f"below_{op.name}"))
        scaled = make("MUL", (*below.outputs, alpha), like(output, "scaled"))
        return [above, below, scaled, make("ADD", (*scaled.outputs, *above.outputs), output)]


class Relu0To1ToClamp(_FloatRewrite):
    """RELU_0_TO_1(x) -> MINIMUM(RELU(x), 1)."""

    op_types = ("RELU_0_TO_1",)

    def build(self, op: Op) -> list[Op]:
        positive = like(op.outputs[0], "positive")
        capped = make("MINIMUM", (positive, _number(positive, "one", 1)), op.outputs[0])
        return [make("RELU", op.inputs, positive), capped]


class UnrollAddN(_NumberRewrite):
    """ADD_N(a, b, c) -> ADD(ADD(a, b), c)."""

    op_types = ("ADD_N",)

    def mismatch(self, op: Op) -> str | None:
        return super().mismatch(op) if len(op.operands) > 1 else "it has one input"

    def build(self, op: Op) -> list[Op]:
        (total, *terms), ops = op.operands, list[Op]()
        for number, term in enumerate(terms):
            ops.append(make("ADD", (total, term), like(op.outputs[0], f"sum{number}")))
            total = ops[-1].outputs[0]
        return ending_in(ops, op.outputs[0])


class ArgMinToArgMax(Rewrite):
    """ARG_MIN(x) -> ARG_MAX(NEG(x))."""

    op_types = ("ARG_MIN",)

    def mismatch(self, op: Op) -> str | None:
        return None if op.operands[0].dtype == "float32" else "it is not a float32 op"

    def build(self, op: Op) -> list[Op]:
        negated = like(op.operands[0], "negated")
        largest = make("ARG_MAX", (negated, *op.inputs[1:]), op.outputs[0], **op.options)
        return [make("NEG", op.inputs[:1], negated), largest]


class _RowRewrite(_FloatRewrite):
    def mismatch(self, op: Op) -> str | None:
        if op.activation or not op.operands[0].shape:
            return "it has a fused activation, or no axis"
        return super().mismatch(op) or unreshapable(*op.tensors)


class UnrollLogSoftmax(_RowRewrite):
    """LOG_SOFTMAX(x) -> y - LOG(SUM(EXP(y))), where y = x - REDUCE_MAX(x)."""

    op_types = ("LOG_SOFTMAX",)

    def build(self, op: Op) -> list[Op]:
        peak, shifted, grown, total = _exponentials(op)
        log = make("LOG", total.outputs, like(total.outputs[0], "log"))
        result = make("SUB", (*shifted.outputs, *log.outputs), op.outputs[0])
        return [peak, shifted, grown, total, log, result]


class UnrollSoftmax(_RowRewrite):
    """SOFTMAX(x) -> y / SUM(y), where y = EXP(x - REDUCE_MAX(x)).

    A kernel that finds the maximum as it goes makes NaN of a mask's minus infinities.
    """

    op_types = ("SOFTMAX",)

    def mismatch(self, op: Op) -> str | None:
        return "its beta is not 1" if op.options.get("beta") != 1 else super().mismatch(op)

    def build(self, op: Op) -> list[Op]:
        *ops, grown, total = _exponentials(op)
        return [*ops, grown, total, make("DIV", (*grown.outputs, *total.outputs), op.outputs[0])]


class ClampSoftmax(_FloatRewrite):
    """SOFTMAX(x), where a mask may put minus infinity -> SOFTMAX(MAXIMUM(x, the least float))."""

    op_types = ("SOFTMAX",)

    def mismatch(self, op: Op) -> str | None:
        return (
            super().mismatch(op) if MASKED in op.operands[0].annotations else "no mask leads to it"
        )

    def build(self, op: Op) -> list[Op]:
        finite = like(op.operands[0], f"for_{op.name}")
        least = _number(finite, "least", LEAST_FLOAT)
        clamp = make("MAXIMUM", (op.operands[0], least), finite)
        return [clamp, replace(op, inputs=(finite,), index=-1)]


class ScaleSoftmax(_FloatRewrite):
    """SOFTMAX(x) with a beta -> SOFTMAX(MUL(x, beta)) without."""

    op_types = ("SOFTMAX",)

    def mismatch(self, op: Op) -> str | None:
        beta = op.options.get("beta", 1)
        return super().mismatch(op) if 0 < beta < 1 else "its beta is not between 0 and 1"

    def build(self, op: Op) -> list[Op]:
        data = op.operands[0]
        scaled = replace(like(data, f"for_{op.name}"), annotations=data.annotations & {MASKED})
        product = make("MUL", (data, _number(scaled, "beta", op.options["beta"])), scaled)
        return [product, make("SOFTMAX", [scaled], op.outputs[0], beta=1.0)]


class UnrollL2Normalization(_RowRewrite):
    """L2_NORMALIZATION(x) -> x / MAXIMUM(SQRT(SUM(SQUARE(x))), 1e-6), as its kernel does."""

    op_types = ("L2_NORMALIZATION",)

    def build(self, op: Op) -> list[Op]:
        squares = make("SQUARE", op.inputs, like(op.outputs[0], "squares"))
        total = _over_rows("SUM", squares.outputs[0])
        norm = like(total.outputs[0], "norm")
        floored = make("MAXIMUM", (norm, _number(norm, "least", 1e-6)), like(norm, "floored"))
        result = make("DIV", (op.operands[0], *floored.outputs), op.outputs[0])
        return [squares, total, make("SQRT", total.outputs, norm), floored, result]


def _exponentials(op: Op) -> list[Op]:
    """Each row's maximum, the row less that, its exponentials, and their sum."""
    peak = _over_rows("REDUCE_MAX", op.operands[0])
    shifted = make("SUB", (op.operands[0], *peak.outputs), like(op.outputs[0], "shifted"))
    grown = make("EXP", shifted.outputs, like(op.outputs[0], "exp"))
    return [peak, shifted, grown, _over_rows("SUM", grown.outputs[0])]


def _over_rows(op_type: str, data: Tensor) -> Op:
    result = like(data, op_type.lower(), lambda shape: (*shape[:-1], 1))
    axes = integers(result, "axes", [len(data.shape) - 1])
    return make(op_type, (data, axes), result, keep_dims=True)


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
