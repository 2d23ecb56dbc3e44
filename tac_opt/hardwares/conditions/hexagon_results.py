"""Checks for ops that Qualcomm's compiler builds, and that its emulation of the NPU gets wrong."""

import math
from dataclasses import replace

from tac_opt.graph.annotations import (
    COPIED,
    IN_RANGE,
    PADDED,
    REPADDED,
    SCALED,
    SHIFTED,
    ignores_scales,
    is_channel_constant,
)
from tac_opt.hardwares.conditions.operands import (
    activations,
    input_shape,
    result_shape,
    working_axes,
)
from tac_opt.hardwares.conditions.registry import miscomputation
from tac_opt.model import Op, Tensor
from tac_opt.transforms.rewrites.clamps import lone_bound
from tac_opt.transforms.rewrites.indexing import clamped_starts
from tac_opt.transforms.rewrites.weighted import FEW_CHANNELS
from tac_opt.transforms.windows import window_of

_LONGEST_WINDOW = 8
_TILE_ROWS = 8
_TILE_CHANNELS = 32
_SHORT_QUARTERS = (1, 2, 4, 8, 16)


def _cast_dtypes(op: Op) -> tuple[str, ...]:
    return tuple(tensor.dtype for tensor in op.tensors)


def _starts_at_zero(tensor: Tensor) -> bool:
    """Whether zero is the least value that an 8-bit tensor can hold."""
    least, scaling = {"int8": -128, "uint8": 0}.get(tensor.dtype), tensor.quantization
    return scaling is not None and bool((scaling.zero_points == least).all())


@miscomputation("make 1 of every byte above 0", "cast by way of int32")
def hexagon_cast_bytes(op: Op) -> bool:
    return _cast_dtypes(op) != ("uint8", "float32") or op.operands[0].is_quantized


@miscomputation("take negative numbers and fractions for false", "use NOT_EQUAL")
def hexagon_cast_truth(op: Op) -> bool:
    return _cast_dtypes(op) not in (("float32", "bool"), ("int32", "bool"))


@miscomputation("saturate integers that the CPU wraps around", "keep them in int32")
def hexagon_narrowing_cast(op: Op) -> bool:
    return _cast_dtypes(op) not in (("int32", "uint8"), ("uint32", "uint8"))


@miscomputation(
    "rescale quantized values that the CPU takes as they are stored", "DEQUANTIZE first"
)
def hexagon_stored_integers(op: Op) -> bool:
    """A CAST of uint8 is right."""
    is_signed = any(tensor.is_quantized and tensor.dtype != "uint8" for tensor in op.tensors)
    return not (is_signed if op.type == "CAST" else ignores_scales(op))


@miscomputation("misread up to 4 float channels at a stride of 2", "pad the channels to 8")
def hexagon_strided_channels(op: Op) -> bool:
    """With a long window, or a result of few rows. It merges a PAD before it into the op, so the
    kind of padding proves nothing."""
    weights, is_float = input_shape(op, 1), any(t.dtype.startswith("float") for t in op.outputs)
    if not is_float or op.strides != (2, 2) or len(weights) != 4 or weights[3] > FEW_CHANNELS:
        return True
    is_low = min(weights[1:3]) > 1 and math.prod(result_shape(op)[1:2]) <= _TILE_ROWS
    return not is_low and max(weights[1:3]) <= _LONGEST_WINDOW


@miscomputation(
    "drop a clamp of which only one bound lies inside the 8-bit range",
    "use RELU, MAXIMUM or MINIMUM",
)
def hexagon_lone_bound(op: Op) -> bool:
    return lone_bound(op) is None


@miscomputation("mix up the coordinates for many shapes", "use GATHER")
def hexagon_coordinates(op: Op) -> bool:
    """Constant rows of a float matrix are right."""
    data, rows = op.input(0), op.input(1)
    if data is None or rows is None:
        return False
    is_matrix = data.dtype == "float32" and len(data.shape) == 2
    return is_matrix and rows.is_constant and rows.shape[1:] == (1,)


@miscomputation("misread the rows that it gathers", "put an axis of 1 before the last one")
def hexagon_gathered_rows(op: Op) -> bool:
    """Along the last axis but one, at computed indices, it reads only the first matrix of floats.
    It also shifts int8 values by 128 if they come from another device."""
    axes, rank = working_axes(op)
    if axes != {rank - 2} or rank < 2 or all(t.is_constant for t in op.operands[1:]):
        return True
    data = op.operands[0]
    if data.is_quantized:
        return data.is_constant or data.dtype != "int8"
    return math.prod(data.shape[:-2]) == 1


@miscomputation("mix up quantized values at a matrix of indices", "RESHAPE the indices to a vector")
def hexagon_gathered_order(op: Op) -> bool:
    is_quantized = any(tensor.is_quantized for tensor in op.outputs)
    return not is_quantized or len(input_shape(op, 1)) < 2 or working_axes(op)[0] == {0}


@miscomputation(
    "shift signed values of rank 5 that come from another device",
    "quantize to uint8, or use rank 4",
)
def hexagon_signed_reshape(op: Op) -> bool:
    """Where the input comes from is known only once the plan is made."""
    signed = (t for t in op.operands[:1] if t.is_quantized and t.dtype in ("int8", "int16"))
    return all(len(t.shape) < 5 or t.is_constant or COPIED in t.annotations for t in signed)


@miscomputation(
    "merge the ADD before it, and add that constant's first value everywhere",
    "give the factor one value for each channel",
)
def hexagon_shifted_factor(op: Op) -> bool:
    has_factor = any(tensor.is_constant and tensor.elements == 1 for tensor in op.operands)
    return not (has_factor and any(SHIFTED in tensor.annotations for tensor in op.operands))


@miscomputation("merge the MUL before it, and drop that op's clamp", "SUB the negated constant")
def hexagon_scaled_offset(op: Op) -> bool:
    """That clamp may be a RELU, whether it is fused or folded into the range."""
    is_scaled = any(SCALED in t.annotations and t.is_quantized for t in op.operands)
    return not (is_scaled and any(map(is_channel_constant, op.operands)))


@miscomputation("not clamp a start that is out of range", "clamp the starts first")
def hexagon_update_starts(op: Op) -> bool:
    is_known = all(t.is_constant or IN_RANGE in t.annotations for t in op.operands[2:])
    return is_known and clamped_starts(op) is None


@miscomputation("merge the padding before it into itself", "put another op between the two")
def hexagon_padded_pool(op: Op) -> bool:
    if any(REPADDED in t.annotations and not _starts_at_zero(t) for t in op.operands):
        return False
    if op.type == "MAX_POOL_2D" and not any(tensor.is_quantized for tensor in op.outputs):
        return True
    return all(tensor.annotations.isdisjoint(PADDED) for tensor in op.operands)


@miscomputation("leave gaps where it pads the channels and another axis", "pad one axis at a time")
def hexagon_padded_corners(op: Op) -> bool:
    axes, rank = working_axes(op)
    return rank != 4 or 3 not in axes or len(axes) == 1


@miscomputation("misread a depth_multiplier at a stride of 3", "repeat the channels first")
def hexagon_strided_multiplier(op: Op) -> bool:
    return op.strides != (3, 3) or input_shape(op)[-1:] in ((1,), result_shape(op)[-1:])


@miscomputation("misread over 32 float channels at strides above 2", "stride by 1, and slice")
def hexagon_depthwise_strides(op: Op) -> bool:
    is_float = any(tensor.dtype.startswith("float") for tensor in op.outputs)
    is_wide = math.prod(result_shape(op)[-1:]) > _TILE_CHANNELS
    return not (is_float and is_wide and min(op.strides) > 2)


@miscomputation(
    "misread the last row of the first quarter of the last axis", "reverse that axis first"
)
def hexagon_first_quarter(op: Op) -> bool:
    """Where that row is the only one beyond a multiple of 8."""
    *outer, size = input_shape(op, int(op.type == "SPLIT")) or (0,)
    rows, (quarter, rest) = math.prod(outer), divmod(size, 4)
    if rest or quarter not in _SHORT_QUARTERS or rows == 1 or rows % _TILE_ROWS != 1:
        return True
    if op.type.endswith("SLICE"):
        # The compiler takes open sizes as they are stored.
        closed = op.with_tensors({t: replace(t, shape_signature=()) for t in activations(op)})
        return window_of(closed) != {len(outer): range(quarter)}
    return working_axes(op)[0] != {len(outer)} or math.prod(result_shape(op)) != rows * quarter
