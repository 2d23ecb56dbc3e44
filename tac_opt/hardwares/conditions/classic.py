"""Checks for the classic GPU delegate, read from its source.

It holds every computed tensor as an image whose batch is the first axis, whatever the rank.
"""

import math

from tac_opt.graph import annotations
from tac_opt.graph.lanes import LANES
from tac_opt.graph.op_signature import single_float
from tac_opt.hardwares.conditions.operands import (
    activations,
    as_image,
    input_shape,
    result_shape,
    working_axes,
)
from tac_opt.hardwares.conditions.registry import check, fault, miscomputation
from tac_opt.model import Op, Shape
from tac_opt.transforms.axes import padded, to_full_rank

_BASIC_KERNEL = 1  # of an LSTM
_PRINTED_DECIMALS = 6  # of a number in a kernel's text


def _computed_shapes(op: Op) -> list[Shape]:
    return [tensor.shape for tensor in op.operands if not tensor.is_constant]


def _is_aligned(shape: Shape, result: Shape) -> bool:
    """Whether, as images, the two have their axes where broadcasting puts them."""
    return as_image(shape) == as_image(padded(shape, len(result)))


@check(
    "it takes booleans only from one op to one CAST or select, and such a CAST only for one reader",
    "compare again for each reader, or compute with zeros and ones",
)
def classic_lone_reader(op: Op) -> bool:
    if op.type == "CAST" and not any(tensor.dtype == "bool" for tensor in op.operands):
        return True
    return all(annotations.READ_ALONE in tensor.annotations for tensor in op.outputs)


@check("its basic cell clips, or its gates are no multiple of 4", "use the full kernel")
def classic_basic_cell(op: Op) -> bool:
    if op.options.get("kernel_type") != _BASIC_KERNEL:
        return True
    clips = op.options.get("cell_clip") or op.options.get("proj_clip")
    return not clips and all(size % LANES == 0 for t in op.outputs[3:] for size in t.shape[-1:])


@check(
    "a computed branch has rank 2, or the condition is along the first axis",
    "use SELECT_V2 at rank 4",
)
def classic_select(op: Op) -> bool:
    if any(len(branch.shape) == 2 and not branch.is_constant for branch in op.operands[1:]):
        return False
    sizes = zip(input_shape(op)[::-1], result_shape(op)[::-1], strict=False)
    return all(size in (1, whole) for size, whole in sizes)


@fault("its OpenCL backend would fail to start, for lack of a kernel", "use other ops")
def classic_opencl_kernel(op: Op) -> bool:
    return False


@fault(
    "it reads integer weights through a DEQUANTIZE only for a convolution, and up to version 3",
    "store the weights in float16, or let the op itself read the integers",
)
def classic_unpacked_weights(op: Op) -> bool:
    """That DEQUANTIZE is an op to it, and needs rank 4. The weights then count as computed."""
    unpacking = [t.weight_op for t in op.operands if t.weight_op and t.packed.is_quantized]
    if not unpacking:
        return True
    channels = {input_shape(op)[-1:], input_shape(op, 1)[-1:]}
    is_plain = op.type in ("CONV_2D", "DEPTHWISE_CONV_2D") and len(channels) == 1
    return is_plain and all(u.version <= 3 and u.outputs == op.inputs[1:2] for u in unpacking)


@miscomputation(
    "take the first axis of an operand of lower rank for a batch",
    "RESHAPE both inputs to the same rank",
)
def classic_aligned_operands(op: Op) -> bool:
    return all(_is_aligned(shape, result_shape(op)) for shape in _computed_shapes(op))


@miscomputation(
    "misread a constant that varies along the first axis",
    "RESHAPE both operands to put an axis of 1 in front",
)
def classic_constant_layout(op: Op) -> bool:
    rank = len(result_shape(op))
    return all(math.prod(padded(t.shape, rank)[:1]) == 1 for t in op.operands if t.is_constant)


@miscomputation("not broadcast the first input of an ADD", "put the larger input first, or TILE it")
def classic_whole_summand(op: Op) -> bool:
    images = [*map(as_image, _computed_shapes(op))]
    if len(images) == 2:  # it swaps them by height and width, and forgets the batch
        first, second = images
        if first[1] <= second[1] and first[2] <= second[2] and first[-1] == second[-1]:
            images.reverse()
    return all(image == as_image(result_shape(op)) for image in images[:1])


@miscomputation(
    "take rows for batches, or not broadcast a batch", "give both inputs the result's batch axes"
)
def classic_matmul_batches(op: Op) -> bool:
    right, result = op.input(1), result_shape(op)
    if right is None or right.is_constant:
        return True
    if min(len(input_shape(op)), len(right.shape)) < 3:
        return False
    is_alike = as_image(input_shape(op))[:2] == as_image(result)[:2]
    return is_alike and math.prod(right.shape[:-2]) == math.prod(result[:-2])


@miscomputation(
    "misread a depth_multiplier over several channels, or with computed weights",
    "repeat the channels first",
)
def classic_multiplier(op: Op) -> bool:
    channels, is_stored = input_shape(op)[-1:], all(t.is_constant for t in op.operands[1:2])
    return channels == result_shape(op)[-1:] or (is_stored and channels == (1,))


@miscomputation("not merge its input's axes into rows", "set keep_num_dims, and RESHAPE the result")
def classic_kept_rows(op: Op) -> bool:
    is_stored = all(tensor.is_constant for tensor in op.operands[1:2])
    return not is_stored or as_image(input_shape(op))[:-1] == as_image(result_shape(op))[:-1]


@miscomputation("keep the axes that it reduces", "set keep_dims, and RESHAPE the result")
def classic_kept_axes(op: Op) -> bool:
    axes, _ = working_axes(op)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(input_shape(op)))
    return as_image(kept) == as_image(result_shape(op))


@miscomputation("shift the batch of a padding at rank 3", "pad at rank 4")
def classic_padded_rows(op: Op) -> bool:
    return len(result_shape(op)) != 3 or result_shape(op)[0] == 1


@miscomputation("pad with another value", "concatenate instead")
def classic_padding_value(op: Op) -> bool:
    """It reads the value as a float, prints it, and copies a last group of channels whole."""
    if op.type == "MIRROR_PAD":
        return True
    before, after = [0, 0, *op.integers(1)][-2:]
    copies_spare = after and before % LANES == 0 and math.prod(input_shape(op)[-1:]) % LANES
    if op.type == "PAD" or (given := op.input(2)) is None:
        return not (copies_spare and annotations.SOILED in op.outputs[0].annotations)
    if (value := single_float(given)) is None or annotations.WIDENED in given.annotations:
        return False
    return not copies_spare and math.isclose(round(value, _PRINTED_DECIMALS), value, rel_tol=1e-6)


@miscomputation("misread a condition of this shape", "broadcast it to the output's shape")
def classic_condition(op: Op) -> bool:
    """It spreads one channel only over more than one group of them."""
    shape, result = input_shape(op), result_shape(op)
    if math.prod(shape) == 1:
        return True
    if op.type == "SELECT" and shape != result:
        return False
    channels = as_image(result)[-1]
    return _is_aligned(shape, result) and (as_image(shape)[-1] == channels or channels > LANES)


@miscomputation("take a constant branch's batch for its height", "give the branches rank 4")
def classic_batched_branch(op: Op) -> bool:
    return all(len(t.shape) != 3 or t.shape[0] == 1 for t in op.operands[1:] if t.is_constant)


@fault("on Adreno GPUs, it would make NaN of a mask below -1e8", "mask with a value such as -10000")
def classic_deep_mask(op: Op) -> bool:
    return not any(annotations.DEEP in tensor.annotations for tensor in op.operands)


# Its OpenGL backend


@check("it takes a split only where there is OpenCL", "take each piece with a SLICE")
def opengl_split(op: Op) -> bool:
    return False


@fault("its OpenGL backend would fail to start, for lack of a shader", "use other ops")
def opengl_shader(op: Op) -> bool:
    return False


@fault(
    "its OpenGL backend would fail on a tensor whose first size is not 1",
    "RESHAPE to put an axis of 1 in front",
)
def opengl_single_batch(op: Op) -> bool:
    return all(as_image(tensor.shape)[0] == 1 for tensor in activations(op))


@fault("its OpenGL backend would fail on groups of several channels", "convolve each group apart")
def opengl_groups(op: Op) -> bool:
    channels, read = input_shape(op)[-1:], input_shape(op, 1)[-1:]
    return read == channels or (read == (1,) and result_shape(op)[-1:] == channels)


@fault(
    "its OpenGL backend would fail on this broadcast, or misread it",
    "TILE the inputs to the output's shape",
)
def opengl_broadcast(op: Op) -> bool:
    whole, images = as_image(result_shape(op)), [*map(as_image, _computed_shapes(op))]
    vector = (1, 1, 1, whole[-1])
    is_commutative = op.type in ("ADD", "ADD_N", "MUL")
    if is_commutative and images[1:] == [whole] and images[0][-1] == whole[-1]:
        images.reverse()
    if images[:1] != [whole]:
        return False
    if len(images) > 1:
        return op.type == "MUL" or images[1] in (whole, vector)
    constants = {to_full_rank(tensor.shape) for tensor in op.operands if tensor.is_constant}
    readable = {(1, 1, 1, 1), vector, *[whole, (*whole[:-1], 1)] * (op.type == "MUL")}
    return op.type in ("ADD", "ADD_N") or constants <= readable


@fault("OpenGL leaves the power of a negative base undefined", "multiply instead")
def opengl_power(op: Op) -> bool:
    base, exponent = single_float(op.input(0)), single_float(op.input(1))
    return bool(exponent and exponent % 1) if base is None else base > 0


@miscomputation("make NaN of the LOG of zero", "add a small constant to its input")
def opengl_log(op: Op) -> bool:
    return all(annotations.POSITIVE in tensor.annotations for tensor in op.operands)


@fault(
    "its OpenGL backend would fail on a mean that is not over height and width",
    "RESHAPE the input to an image",
)
def opengl_mean(op: Op) -> bool:
    return working_axes(op) == ({1, 2}, 4)


@miscomputation("pad with zeros", "use PAD")
def opengl_zero_padding(op: Op) -> bool:
    is_pooled = any(annotations.POOLED in tensor.annotations for tensor in op.outputs)
    return op.input(2) is None or single_float(op.input(2)) == 0 or is_pooled


@fault("its OpenGL backend would fail to shrink an image", "use a pool or a strided slice")
def opengl_enlargement(op: Op) -> bool:
    sizes = zip(input_shape(op)[1:3], result_shape(op)[1:3], strict=False)
    return all(old <= new for old, new in sizes)
