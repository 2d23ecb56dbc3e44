"""Rewrites of elementwise ops and means."""
# ruff: noqa: N802

from dataclasses import replace

import numpy as np

from tac_opt.graph.annotations import DEEP, GUARDED, LEAST_FLOAT, MASKED, POSITIVE
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import VALID_PADDING
from tac_opt.model import OPEN, Buffer, Op, Quantization, Tensor
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.reshapes import unreshapable, unreshapable_ends
from tac_opt.transforms.rewrite import Built, emit, ending_in, integers, like, reshape_op, rewrite
from tac_opt.transforms.versions import make

_MOST_FACTORS = 32
_MIRRORED = {"GREATER": "LESS", "GREATER_EQUAL": "LESS_EQUAL"}
_MIRRORED |= {right: left for left, right in _MIRRORED.items()}


def _number(beside: Tensor, role: str, value: float) -> Tensor:
    values = np.full((1,) * bool(beside.shape), value, beside.dtype)
    return Tensor.constant(f"{beside.name}/{role}", values)


def _not_float(op: Op) -> str | None:
    return "it is not a float32 op" if any(t.dtype != "float32" for t in op.tensors) else None


def _not_plain(op: Op) -> str | None:
    is_plain = {tensor.dtype for tensor in op.tensors} in ({"float32"}, {"int32"})
    return None if is_plain else "it is not a float32 or int32 op"


@rewrite("SQUARED_DIFFERENCE", unless=_not_plain)
def SquaredDifference(op: Op) -> Built:
    """SQUARED_DIFFERENCE(x, y) -> MUL(d, d), where d = SUB(x, y)."""
    gap = like(op.outputs[0], "difference")
    subtraction = make("SUB", op.inputs, gap, fused_activation_function=0)
    return [subtraction, make("MUL", (gap, gap), op.outputs[0], fused_activation_function=0)]


@rewrite("SUB", unless=_not_float)
def SubToAdd(op: Op) -> Built:
    """SUB(x, y) -> ADD(x, MUL(y, -1)), with the activation on the ADD. A constant y is negated."""
    x, y = op.operands
    negated, ops = like(y, "negated"), []
    if y.is_readable:
        negated.data = Buffer.lazy(y.nbytes, lambda: -y.values())
    else:
        minus_one = _number(y, "minus_one", -1)
        ops.append(make("MUL", (y, minus_one), negated, fused_activation_function=0))
    return [*ops, make("ADD", (x, negated), op.outputs[0], fused_activation_function=op.activation)]


@rewrite("ADD")
def AddToSub(op: Op) -> Built:
    """An 8-bit ADD(x, c) of a constant -> SUB(x, -c)."""
    if len(op.operands) != 2 or not all(is_eight_bit(t) and t.scale_count == 1 for t in op.tensors):
        return "it is not an 8-bit op with one scale for each tensor"
    x, constant = sorted(op.operands, key=lambda tensor: tensor.is_constant)
    if not constant.is_readable or (scaling := constant.quantization) is None:
        return "it adds no constant"
    # Mirroring the zero point with the values keeps the least one in range.
    limits, negated = np.iinfo(constant.dtype), like(constant, "negated")
    zero_points = limits.min + limits.max - scaling.zero_points
    negated.quantization = Quantization.of(scaling.scales, zero_points)
    negated.data = Buffer.lazy(constant.nbytes, lambda: ~constant.values())
    return [make("SUB", (x, negated), op.outputs[0], fused_activation_function=op.activation)]


@rewrite(*_MIRRORED, "SUB")
def ConstantToRight(op: Op) -> Built:
    """An int32 comparison with a constant on the left -> its mirror image; c - x -> NEG(x) + c."""
    if [(t.dtype, t.is_constant) for t in op.operands] != [("int32", True), ("int32", False)]:
        return "it is not an int32 op with a constant on the left"
    (constant, x), output = op.operands, op.outputs[0]
    if op.type != "SUB":
        return [make(_MIRRORED[op.type], (x, constant), output)]
    negated = like(x, f"for_{op.name}")
    total = make("ADD", (negated, constant), output, fused_activation_function=op.activation)
    return [make("NEG", [x], negated), total]


@rewrite("SQUARE", unless=_not_float)
def SquareToMul(op: Op) -> Built:
    """SQUARE(x) -> MUL(x, x)."""
    return [make("MUL", op.inputs * 2, op.outputs[0], fused_activation_function=0)]


@rewrite("POW", unless=_not_plain)
def PowToMul(op: Op) -> Built:
    """POW(x, n) for a whole n -> MULs, by repeated squaring, and a DIV if n is negative."""
    base, output, whole = op.operands[0], op.outputs[0], op.integers(1)
    # The kernel for integers takes no exponent below 0.
    exponent = max(whole[0], 0) if len(whole) == 1 else single_float(op.input(1))
    if not exponent or exponent % 1 or abs(exponent) > _MOST_FACTORS:
        return "its exponent is not one small whole number other than 0"
    if base.sizes != output.sizes:
        return "it broadcasts its base"
    power, ops = base, list[Op]()
    for bit in bin(abs(int(exponent)))[3:]:
        for factor in [power, base][: 1 + int(bit)]:
            power = emit(ops, make("MUL", (power, factor), like(output, f"power{len(ops)}")))
    if exponent < 0 or not ops:
        kind = "DIV" if exponent < 0 else "MUL"
        ops.append(make(kind, (_number(output, "one", 1), power), like(output, "whole")))
    return ending_in(ops, output)


@rewrite("PRELU", unless=_not_float)
def UnrollPrelu(op: Op) -> Built:
    """PRELU(x, alpha) -> RELU(x) + alpha * MINIMUM(x, 0)."""
    if len(op.operands) != 2:
        return "it has no slope"
    (x, alpha), output = op.operands, op.outputs[0]
    above = make("RELU", [x], like(x, f"above_{op.name}"))
    below = make("MINIMUM", (x, _number(x, "zero", 0)), like(x, f"below_{op.name}"))
    scaled = make("MUL", (*below.outputs, alpha), like(output, "scaled"))
    return [above, below, scaled, make("ADD", (*scaled.outputs, *above.outputs), output)]


@rewrite("RELU_0_TO_1", unless=_not_float)
def Relu0To1ToClamp(op: Op) -> Built:
    """RELU_0_TO_1(x) -> MINIMUM(RELU(x), 1)."""
    positive = like(op.outputs[0], "positive")
    capped = make("MINIMUM", (positive, _number(positive, "one", 1)), op.outputs[0])
    return [make("RELU", op.inputs, positive), capped]


@rewrite("ADD_N", unless=_not_plain)
def UnrollAddN(op: Op) -> Built:
    """ADD_N(a, b, c) -> ADD(ADD(a, b), c)."""
    (total, *terms), ops = op.operands, list[Op]()
    for number, term in enumerate(terms):
        total = emit(ops, make("ADD", (total, term), like(op.outputs[0], f"sum{number}")))
    return ending_in(ops, op.outputs[0]) if ops else "it has one input"


@rewrite("LOG", unless=_not_float)
def GuardLog(op: Op) -> Built:
    """LOG(x) -> LOG(x) / SIGN(x), which makes minus infinity of any negative value at zero."""
    x, output = op.operands[0], op.outputs[0]
    if GUARDED in output.annotations:
        return "its value at zero does not show"
    log = replace(like(output, "unguarded"), annotations=frozenset({GUARDED}))
    sign = like(output, "sign")
    return [make("LOG", [x], log), make("SIGN", [x], sign), make("DIV", (log, sign), output)]


@rewrite("ARG_MIN")
def ArgMinToArgMax(op: Op) -> Built:
    """ARG_MIN(x) -> ARG_MAX(NEG(x))."""
    if op.operands[0].dtype != "float32":
        return "it is not a float32 op"
    negated = like(op.operands[0], "negated")
    largest = make("ARG_MAX", (negated, *op.inputs[1:]), op.outputs[0], **op.options)
    return [make("NEG", op.inputs[:1], negated), largest]


def _not_plain_rows(op: Op) -> str | None:
    if op.activation or not op.operands[0].shape:
        return "it has a fused activation, or no axis"
    return _not_float(op) or unreshapable(*op.tensors)


@rewrite("LOG_SOFTMAX", unless=_not_plain_rows)
def UnrollLogSoftmax(op: Op) -> Built:
    """LOG_SOFTMAX(x) -> y - LOG(SUM(EXP(y))), where y = x - REDUCE_MAX(x)."""
    peak, shifted, grown, total = _exponentials(op)
    total.outputs[0].annotations = frozenset({POSITIVE})
    log = make("LOG", total.outputs, like(total.outputs[0], "log"))
    result = make("SUB", (*shifted.outputs, *log.outputs), op.outputs[0])
    return [peak, shifted, grown, total, log, result]


@rewrite("SOFTMAX", unless=_not_plain_rows)
def UnrollSoftmax(op: Op) -> Built:
    """SOFTMAX(x) -> y / SUM(y), where y = EXP(x - REDUCE_MAX(x)).

    A kernel that finds the maximum as it goes makes NaN of a mask's minus infinities.
    """
    if op.options.get("beta") != 1:
        return "its beta is not 1"
    *ops, grown, total = _exponentials(op)
    return [*ops, grown, total, make("DIV", (*grown.outputs, *total.outputs), op.outputs[0])]


@rewrite("SOFTMAX", unless=_not_float)
def ClampSoftmax(op: Op) -> Built:
    """SOFTMAX(x), where a mask may put minus infinity -> SOFTMAX(MAXIMUM(x, the least float))."""
    if MASKED not in op.operands[0].annotations:
        return "no mask leads to it"
    finite = replace(like(op.operands[0], f"for_{op.name}"), annotations=frozenset({DEEP}))
    clamp = make("MAXIMUM", (op.operands[0], _number(finite, "least", LEAST_FLOAT)), finite)
    return [clamp, replace(op, inputs=(finite,), index=-1)]


@rewrite("SOFTMAX", unless=_not_float)
def ScaleSoftmax(op: Op) -> Built:
    """SOFTMAX(x) with a beta -> SOFTMAX(MUL(x, beta)) without."""
    data, beta = op.operands[0], op.options.get("beta", 1)
    if not 0 < beta < 1:
        return "its beta is not between 0 and 1"
    scaled = replace(like(data, f"for_{op.name}"), annotations=data.annotations & {MASKED, DEEP})
    product = make("MUL", (data, _number(scaled, "beta", beta)), scaled)
    return [product, make("SOFTMAX", [scaled], op.outputs[0], beta=1.0)]


@rewrite("L2_NORMALIZATION", unless=_not_plain_rows)
def UnrollL2Normalization(op: Op) -> Built:
    """L2_NORMALIZATION(x) -> x / MAXIMUM(SQRT(SUM(SQUARE(x))), 1e-6), as its kernel does."""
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


@rewrite("MEAN", unless=unreshapable_ends)
def ReduceMeanToAvgPool(op: Op) -> Built:
    """MEAN over an image's height and width -> AVERAGE_POOL_2D, and RESHAPE without keep_dims."""
    data, output, axes = op.operands[0], op.outputs[0], {axis % 4 for axis in op.integers(1)}
    if len(data.sizes) != 4 or axes != {1, 2} or OPEN in data.sizes[1:3]:
        return "it is not over the fixed height and width of a rank-4 tensor"
    if data.dtype != "float32" and not is_eight_bit(data):
        return "it is neither float32 nor 8-bit"
    if data.quantization is not None and not data.quantization.matches(output.quantization):
        return "its input and output are quantized differently"
    keeps_dims = len(output.shape) == 4
    pooled = output if keeps_dims else like(data, "pooled", lambda s: (s[0], 1, 1, s[3]))
    window = {"filter_height": data.shape[1], "filter_width": data.shape[2]}
    steps = {"padding": VALID_PADDING, "stride_h": 1, "stride_w": 1}
    pool = make("AVERAGE_POOL_2D", (data,), pooled, **steps, **window)
    return [pool] if keeps_dims else [pool, reshape_op(pooled, output)]


@rewrite("MEAN", lossy=True)
def InsertRequantForReduceMean(op: Op) -> Built:
    """A quantized MEAN -> QUANTIZE(MEAN(x)), with the MEAN at its input's coarser scale."""
    data, output = op.operands[0], op.outputs[0]
    if not (is_eight_bit(data) and is_eight_bit(output)):
        return "it is not an 8-bit op"
    if data.quantization is not None and data.quantization.matches(output.quantization):
        return "its input and output already share a scale"
    mean = replace(like(output, "at_input_scale"), quantization=data.quantization)
    return [replace(op, outputs=(mean,), index=-1), make("QUANTIZE", (mean,), output)]
