"""Checks for the Ethos-U55."""

import math
from itertools import combinations

from tac_opt.graph.op_types import VALID_PADDING
from tac_opt.hardwares.conditions.operands import input_shape, result_shape, working_axes
from tac_opt.hardwares.conditions.registry import check
from tac_opt.model import Op


@check("a stride above 3 goes with dilation", "use strides of at most 3, or no dilation")
def ethos_strides(op: Op) -> bool:
    return max(op.strides) <= 3 or op.dilations == (1, 1)


@check("it strides along an axis other than height and width", "transpose that axis first")
def ethos_slice_strides(op: Op) -> bool:
    strides = op.integers(3)
    return all(stride == 1 for stride in strides[:-3] + strides[-1:])


@check(
    "its window is above 256 high, 65,536 in all, or 8 by 8 for a padded average",
    "pool in two steps, or use VALID padding",
)
def ethos_window(op: Op) -> bool:
    height, width = op.pool_window
    if op.type == "AVERAGE_POOL_2D" and op.options.get("padding") != VALID_PADDING:
        unpadded = op.strides == (height, width) == input_shape(op)[1:3]
        return unpadded or max(height, width) <= 8
    return height <= 256 and height * width <= 2**16


@check(
    "it scales by other than 2, 4 or 8 on both axes, or 2 for bilinear with half_pixel_centers",
    "resize in steps of 2",
)
def ethos_resize(op: Op) -> bool:
    before, after = input_shape(op)[1:3], result_shape(op)[1:3]
    if before in ((1, 1), after):
        return True
    corner = bool(op.options.get("align_corners"))
    factors = {
        (new - corner) / (old - corner) if old > corner else 0
        for old, new in zip(before, after, strict=False)
        if (old, new) != (1, 1)
    }
    only_double = op.type == "RESIZE_BILINEAR" and op.options.get("half_pixel_centers")
    return len(factors) == 1 and factors <= ({2} if only_double else {2, 4, 8})


@check(
    "it averages a batch, too many elements, or over channels while no other axis is 1",
    "average in several steps, over height and width",
)
def ethos_mean(op: Op) -> bool:
    shape = input_shape(op)
    axes, rank = working_axes(op)
    sizes = [size for axis, size in enumerate(shape) if axis in axes]
    if math.prod(shape[-4:-3]) > 1 or (rank >= 3 and rank - 1 in axes and 1 not in shape[-3:]):
        return False
    limit = {"int16": 2**16, "uint8": 2**23}.get(op.operands[0].dtype, 2**24) if sizes else 1
    return max(sizes, default=1) <= 4096 and math.prod(sizes) <= limit


@check("it has over 65,536 rows", "split the op along its outer axes")
def ethos_softmax(op: Op) -> bool:
    return math.prod(input_shape(op)[-3:-1]) <= 2**16


@check(
    "it cannot apply this permutation to a tensor of this size and type",
    "transpose a smaller tensor of 8 or 16 bits",
)
def ethos_transpose(op: Op) -> bool:
    shape, order = input_shape(op), op.integers(1)
    if not order or order == sorted(order) or len(order) != len(shape):
        return True
    if op.operands[0].dtype == "int32":
        padded = [*range(4 - len(order)), *(axis + 4 - len(order) for axis in order)]
        swaps_image = padded == [0, 2, 1, 3] and math.prod(shape[:-3]) == 1
        return len(order) <= 4 and (swaps_image or padded == [0, 1, 3, 2])
    if math.prod(shape[:-3]) == 1:
        return max(shape) <= 2**16
    return all(math.prod(sizes) <= 2**16 for sizes in combinations(shape, len(shape) - 2))


@check(
    "its strides are not 1 or 2 on both axes, or its output is cropped",
    "upsample in steps of 2, to exactly twice the size",
)
def ethos_transpose_conv(op: Op) -> bool:
    image, window, result = input_shape(op, 2)[1:3], input_shape(op, 1)[1:3], result_shape(op)[1:3]
    valid = op.options.get("padding") == VALID_PADDING
    for size, width, stride, new in zip(image, window, op.strides, result, strict=False):
        if stride > 2 or (stride < max(op.strides) and (size, width) != (1, 1)):
            return False
        if new != size * stride + valid * max(width - stride, 0):
            return False
    return True


@check("it multiplies two computed tensors only in int8", "quantize the op to int8")
def ethos_runtime_weights(op: Op) -> bool:
    data, weights = op.input(0), op.input(1)
    return not data or not weights or weights.is_constant or data.dtype == "int8"
