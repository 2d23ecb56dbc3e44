"""Ops that LiteRT's GPU accelerator takes, and then computes other numbers for than the CPU."""

import math

from tac_opt.graph.marks import PADDED, REJOINED, VALUE_PADDED, WIDENED
from tac_opt.hardwares.conditions.operands import (
    VALID,
    ends_in_width,
    input_shape,
    option_pair,
    result_shape,
    working_axes,
)
from tac_opt.hardwares.conditions.registry import check
from tac_opt.model import Op

LANES = 4  # it stores a last axis in groups of this many values
# Ops whose two operands cannot change places.
_ONE_SIDED = frozenset(
    "DIV FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL RIGHT_SHIFT SUB".split()
)


@check(
    "it would misread a constant of this shape, and give wrong results",
    "RESHAPE both operands to rank 4, and give the computed one the whole batch",
    is_fault=True,
)
def gpu_constant_layout(op: Op) -> bool:
    """It takes a tensor's first axis for a batch, but a float constant's only at rank 4."""
    if sorted(tensor.is_constant for tensor in op.operands) != [False, True]:
        return True
    computed, stored = sorted(op.operands, key=lambda tensor: tensor.is_constant)
    own, constant = computed.shape, stored.shape
    batch, constant_batch = math.prod(own[:1]), math.prod(constant[:1])
    if not stored.dtype.startswith("float"):
        is_swapped = op.operands[0] is stored and stored.elements > 1
        if (
            is_swapped
            and op.type in _ONE_SIDED
            and computed.elements == math.prod(result_shape(op))
        ):
            return False
        return len(own) == len(constant) or math.prod(min(own, constant, key=len)[:1]) == 1
    if len(constant) == len(own):
        return constant_batch == 1 or (len(own) == 4 and batch == constant_batch)
    return len(constant) < len(own) or batch == constant_batch == 1


@check(
    "it would merge the padding before it into itself, and give wrong results",
    "put another op between the two",
    is_fault=True,
)
def gpu_padded_input(op: Op) -> bool:
    """A merged padding is zeros to a convolution or an ADD, and left out of an average."""
    merged = PADDED if op.type == "AVERAGE_POOL_2D" else {VALUE_PADDED}
    return not any(tensor.marks & merged for tensor in op.operands)


@check(
    "it would mix up pieces that meet again in one op, and give wrong results",
    "take each piece with a SLICE",
    is_fault=True,
)
def gpu_rejoined_pieces(op: Op) -> bool:
    return not any(REJOINED in tensor.marks for tensor in op.outputs)


@check(
    "it would misread 8-bit inputs of unequal rank, and give wrong results",
    "RESHAPE both inputs to the same rank",
    is_fault=True,
)
def gpu_widened_ranks(op: Op) -> bool:
    widened = (t for t in op.operands if WIDENED in t.marks and not t.is_constant)
    return len({len(tensor.shape) for tensor in widened}) < 2


@check(
    "it would pad integers, or a batch, and give wrong results",
    "pad floats at rank 4, and not along the first axis; or concatenate",
    is_fault=True,
)
def gpu_padding(op: Op) -> bool:
    axes, rank = working_axes(op)
    is_real = all(t.dtype.startswith("float") or t.is_quantized for t in op.outputs)
    return is_real and 0 not in axes and (rank != 3 or input_shape(op)[0] == 1)


@check(
    "it would read past a last axis that is no multiple of 4, and give wrong results",
    "pad that axis, or add one behind it",
    is_fault=True,
)
def gpu_whole_lanes(op: Op) -> bool:
    axes, rank = working_axes(op)
    is_along_lanes = op.type == "TOPK_V2" or (rank > 1 and rank - 1 in axes)
    size = math.prod(input_shape(op)[-1:])
    return not is_along_lanes or size % LANES == 0 or (op.type == "REVERSE_V2" and size < LANES)


@check(
    "it would take the axis that it works along for a batch, and give wrong results",
    "RESHAPE the input to put an axis of 1 in front",
    is_fault=True,
)
def gpu_first_axis(op: Op) -> bool:
    return len(input_shape(op)) > 1 if op.type == "SOFTMAX" else 0 not in working_axes(op)[0]


@check(
    "it would not flatten its input to the weights' width, and give wrong results",
    "RESHAPE the input to [rows, width]",
    is_fault=True,
)
def gpu_rows(op: Op) -> bool:
    return ends_in_width(op)


@check(
    "it would misread a condition of lower rank, and give wrong results",
    "RESHAPE the condition to the output's rank",
    is_fault=True,
)
def gpu_condition(op: Op) -> bool:
    shape = input_shape(op)
    return len(shape) == len(result_shape(op)) or math.prod(shape[:1]) == 1


@check(
    "it would misread a depth_multiplier with a 1x1 window, and give wrong results",
    "repeat the channels first, or use a grouped CONV_2D",
    is_fault=True,
)
def gpu_pointwise_multiplier(op: Op) -> bool:
    weights, channels = input_shape(op, 1), input_shape(op)[-1:]
    return weights[1:3] != (1, 1) or channels in ((1,), weights[-1:])


@check(
    "it would pad for the input's size instead of the output's, and give wrong results",
    "use VALID padding, and SLICE the result",
    is_fault=True,
)
def gpu_transposed_padding(op: Op) -> bool:
    sizes = input_shape(op, 1)[1:3], input_shape(op, 2)[1:3], result_shape(op)[1:3]
    return op.options.get("padding") == VALID or all(
        len({max(0, window - 1 - (size - 1) % (stride or 1)) // 2 for size in ends}) == 1
        for stride, window, *ends in zip(option_pair(op, "stride_{}"), *sizes, strict=False)
    )


@check(
    "with computed weights, it would drop the bias and give wrong results",
    "add the bias in an op of its own",
    is_fault=True,
)
def gpu_kept_bias(op: Op) -> bool:
    weights = op.input(1)
    return weights is None or weights.is_constant or op.input(2) is None
