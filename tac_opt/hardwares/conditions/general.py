"""Checks that several devices share."""

import math

from tac_opt.graph.extraction import densified
from tac_opt.hardwares.conditions.operands import (
    activations,
    input_shape,
    result_shape,
    working_axes,
)
from tac_opt.hardwares.conditions.registry import check
from tac_opt.model import OPEN, Op

# Types and quantization


@check("a tensor of 8 or 16 bits has no scale", "quantize the whole model, with calibration")
def quantized_tensors(op: Op) -> bool:
    narrow = [t.quantization for t in activations(op) if t.dtype in ("int8", "uint8", "int16")]
    return all(each is not None and each.scales[0] > 0 for each in narrow)


@check("its inputs and output differ in scale or zero point", "requantize the inputs first")
def same_quantization(op: Op) -> bool:
    known = [tensor.quantization for tensor in op.tensors if tensor.quantization is not None]
    return all(known[0].matches(other) for other in known[1:])


@check("a tensor is quantized channel by channel", "quantize it with a single scale")
def per_tensor_quantization(op: Op) -> bool:
    return all(tensor.scale_count <= 1 for tensor in op.tensors)


@check("its weights are quantized block by block", "quantize the weights channel by channel")
def no_blockwise_quantization(op: Op) -> bool:
    return not any(t.is_quantized and t.quantization is None for t in op.operands)


@check("its int8 input has a zero point other than 0", "quantize it symmetrically, or to uint8")
def symmetric_int8(op: Op) -> bool:
    signed = [tensor.quantization for tensor in op.operands if tensor.dtype == "int8"]
    return not any(each is not None and each.zero_points.any() for each in signed)


@check("its weights are stored sparse", "export the model with dense weights")
def dense_weights(op: Op) -> bool:
    return not any(map(densified, op.operands))


@check("a tensor is a variable", "pass the state in and out of the model instead")
def no_variables(op: Op) -> bool:
    return not any(tensor.is_variable for tensor in op.tensors)


@check("all its inputs are constants", "fold the op before exporting")
def some_computed_input(op: Op) -> bool:
    return op.type == "DEQUANTIZE" or not all(tensor.is_constant for tensor in op.operands)


# Shapes


@check("a computed tensor is a scalar", "give the tensor the shape [1]")
def no_computed_scalars(op: Op) -> bool:
    return all(tensor.shape for tensor in activations(op))


@check("a size other than the first is left open", "fix the sizes with --input-shape")
def fixed_inner_sizes(op: Op) -> bool:
    return all(OPEN not in tensor.recorded_signature[1:] for tensor in activations(op))


@check("its stored input shape does not fit its weights", "give real sizes with --input-shape")
def input_fits_weights(op: Op) -> bool:
    return math.prod(input_shape(op, 0)) % (math.prod(input_shape(op, 1)[-1:]) or 1) == 0


@check("it cannot broadcast a computed scalar", "RESHAPE the scalar to [1]")
def no_scalar_broadcast(op: Op) -> bool:
    return len({bool(tensor.shape) for tensor in op.operands if not tensor.is_constant}) <= 1


@check("it cannot broadcast a batch of matrices", "TILE both inputs to the same batch")
def equal_matmul_batches(op: Op) -> bool:
    right = op.input(1)
    if right is None or (right.is_constant and len(right.shape) == 2):
        return True
    return math.prod(input_shape(op)[:-2]) == math.prod(right.shape[:-2])


@check("a tensor is empty", "remove the ops that handle tensors with an axis of 0")
def no_empty_tensors(op: Op) -> bool:
    return all(0 not in tensor.shape for tensor in activations(op))


@check("it cannot broadcast between these ranks", "reshape both inputs to the same rank")
def limited_broadcast(op: Op) -> bool:
    short, long = sorted((input_shape(op, 0), input_shape(op, 1)), key=len)
    if len(short) == len(long) or len(short) <= 1:
        return True
    if len(long) != 4:
        return False
    return short == (long[0], long[3]) or (long[0] == 1 and (len(short) == 3 or short == (1, 1)))


@check("it cannot broadcast these inputs", "broadcast each input to the output's shape first")
def no_broadcast(op: Op) -> bool:
    return all(tensor.shape == result_shape(op) for tensor in op.operands)


@check("a branch is neither a scalar nor of the output's shape", "broadcast the branch first")
def whole_or_scalar_branches(op: Op) -> bool:
    return all(t.shape in ((), (1,), result_shape(op)) for t in op.operands[1:])


@check("its output holds more than one vector", "run the op on one row at a time")
def single_vector(op: Op) -> bool:
    return math.prod(result_shape(op)[:-1]) == 1


@check("its indices hold more than one row for each batch", "flatten the indices first")
def single_row_indices(op: Op) -> bool:
    shape = input_shape(op)
    return math.prod(shape[len(shape) == 4 : -1]) == 1


@check("it removes an axis other than the leading ones", "use RESHAPE instead")
def leading_squeeze(op: Op) -> bool:
    before, after = input_shape(op), result_shape(op)
    return before[len(before) - len(after) :] == after


@check("its slope varies along more than the channels", "share alpha over height and width")
def channel_alpha(op: Op) -> bool:
    return math.prod(input_shape(op, 1)[:-1]) == 1


@check("its slope has neither one value for each channel nor the input's shape", "TILE alpha")
def channel_or_whole_alpha(op: Op) -> bool:
    data, alpha = input_shape(op, 0), input_shape(op, 1)
    return alpha[-1:] == data[-1:] and (math.prod(alpha[:-1]) == 1 or alpha[-3:] == data[-3:])


# Axes


@check("it works along the batch axis", "move that axis inwards with RESHAPE or TRANSPOSE")
def not_along_batch(op: Op) -> bool:
    axes, rank = working_axes(op)
    return rank < 2 or 0 not in axes


@check("it works along an axis other than height and width", "reshape so that it uses only those")
def along_height_or_width(op: Op) -> bool:
    axes, rank = working_axes(op)
    return axes <= {rank - 3, rank - 2}


@check("it works along an axis other than the last", "transpose that axis to the end")
def along_last_axis(op: Op) -> bool:
    axes, rank = working_axes(op)
    return axes <= {rank - 1}


@check("its axis is not -1", "use the axis -1, and TRANSPOSE the result")
def last_axis_option(op: Op) -> bool:
    return bool(op.options.get("axis") == -1)


# Options


@check("its dilation differs between height and width", "use one dilation for both")
def equal_dilation(op: Op) -> bool:
    return len(set(op.dilations)) == 1


@check("align_corners and half_pixel_centers are both set", "clear one of them")
def one_sampling_mode(op: Op) -> bool:
    return not (op.options.get("align_corners") and op.options.get("half_pixel_centers"))


@check("its quantized window covers over 256 elements", "pool in two steps, or use MEAN")
def small_quantized_window(op: Op) -> bool:
    return math.prod(op.pool_window) <= 256 or not any(t.is_quantized for t in op.operands)


@check("it enlarges an axis more than 15 times", "resize in smaller steps, or TILE a single pixel")
def moderate_enlargement(op: Op) -> bool:
    sizes = zip(input_shape(op)[1:3], result_shape(op)[1:3], strict=False)
    return all(new <= 15 * old for old, new in sizes)
