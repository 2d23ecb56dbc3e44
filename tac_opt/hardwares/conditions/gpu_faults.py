"""Checks for ops that LiteRT's GPU accelerator takes, and then fails on or gets wrong."""

import math
from collections.abc import Iterable

from tac_opt.graph import annotations
from tac_opt.graph.lanes import LANES
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import VALID_PADDING
from tac_opt.hardwares.conditions.operands import (
    as_image,
    ends_in_width,
    input_shape,
    result_shape,
    stored_dtype,
    working_axes,
)
from tac_opt.hardwares.conditions.registry import fault, miscomputation
from tac_opt.model import HYBRID, Op, Tensor
from tac_opt.transforms.rewrites.weights import MAX_BUFFER_BYTES

_EXACT_INTEGERS = 2**24  # in a float32
_PACKED = ("int8", "int4", "int2")  # weights that its dense layer reads as they are
# Ops whose two operands cannot change places.
_ONE_SIDED = frozenset(
    "DIV FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL RIGHT_SHIFT SUB".split()
)


def _has(tensors: Iterable[Tensor], *wanted: str) -> bool:
    """Whether any of the tensors has one of these annotations."""
    return any(not tensor.annotations.isdisjoint(wanted) for tensor in tensors)


@miscomputation(
    "misread a constant of this shape",
    "RESHAPE both operands to rank 4, and give the computed one the whole batch",
)
def gpu_constant_layout(op: Op) -> bool:
    """It takes a tensor's first axis for a batch, but a float constant's only at rank 4."""
    if sorted(tensor.is_constant for tensor in op.operands) != [False, True]:
        return True
    computed, stored = sorted(op.operands, key=lambda tensor: tensor.is_constant)
    shape, constant = computed.shape, stored.shape
    batch, constant_batch = math.prod(shape[:1]), math.prod(constant[:1])
    if not stored.dtype.startswith("float"):
        is_swapped = op.operands[0] is stored and stored.elements > 1
        is_whole = computed.elements == math.prod(result_shape(op))
        if is_swapped and is_whole and op.type in _ONE_SIDED:
            return False
        return len(shape) == len(constant) or math.prod(min(shape, constant, key=len)[:1]) == 1
    if len(constant) == len(shape):
        return constant_batch == 1 or (len(shape) == 4 and batch == constant_batch)
    return len(constant) < len(shape) or batch == constant_batch == 1


@miscomputation("merge the padding before it into itself", "put another op between the two")
def gpu_padded_input(op: Op) -> bool:
    """A merged padding is zeros to a convolution or an ADD, left out of a pool, and no output."""
    if op.type.endswith("POOL_2D"):
        return not _has(op.operands, *annotations.PADDED)
    return not _has(op.operands, annotations.VALUE_PADDED, annotations.EXPOSED)


@miscomputation("mix up pieces that meet again in one op", "take each piece with a SLICE")
def gpu_rejoined_pieces(op: Op) -> bool:
    return not _has(op.outputs, annotations.REJOINED)


@miscomputation("misread 8-bit inputs of unequal rank", "RESHAPE both inputs to the same rank")
def gpu_widened_ranks(op: Op) -> bool:
    widened = (t for t in op.operands if annotations.WIDENED in t.annotations and not t.is_constant)
    return len({len(tensor.shape) for tensor in widened}) < 2


@miscomputation(
    "pad integers, or a batch", "pad floats at rank 4, and not along the first axis; or concatenate"
)
def gpu_padding(op: Op) -> bool:
    axes, rank = working_axes(op)
    is_real = all(t.dtype.startswith("float") or t.is_quantized for t in op.outputs)
    return is_real and 0 not in axes and (rank != 3 or input_shape(op)[0] == 1)


@miscomputation(
    "read past a last axis that is no multiple of 4", "pad that axis, or add one behind it"
)
def gpu_whole_lanes(op: Op) -> bool:
    axes, rank = working_axes(op)
    is_along_lanes = op.type == "TOPK_V2" or (rank > 1 and rank - 1 in axes)
    size = math.prod(input_shape(op)[-1:])
    return not is_along_lanes or size % LANES == 0 or (op.type == "REVERSE_V2" and size < LANES)


@miscomputation(
    "take the axis that it works along for a batch",
    "RESHAPE the input to put an axis of 1 in front",
)
def gpu_first_axis(op: Op) -> bool:
    return len(input_shape(op)) > 1


@miscomputation("not flatten its input to the weights' width", "RESHAPE the input to [rows, width]")
def gpu_rows(op: Op) -> bool:
    return ends_in_width(op)


@miscomputation(
    "misread a condition of lower rank or batch", "broadcast the condition to the output's shape"
)
def gpu_condition(op: Op) -> bool:
    shape, result = input_shape(op), result_shape(op)
    is_aligned = len(shape) == len(result) or math.prod(shape[:1]) == 1
    return is_aligned and as_image(shape)[0] == as_image(result)[0]


@miscomputation(
    "misread a depth_multiplier with a 1x1 window or computed weights",
    "repeat the channels first, or use a grouped CONV_2D",
)
def gpu_pointwise_multiplier(op: Op) -> bool:
    weights, channels = input_shape(op, 1), input_shape(op)[-1:]
    is_stored = all(tensor.is_constant for tensor in op.operands[1:2])
    return channels == weights[-1:] or (is_stored and (weights[1:3] != (1, 1) or channels == (1,)))


@miscomputation(
    "pad for the input's size instead of the output's", "use VALID padding, and SLICE the result"
)
def gpu_transposed_padding(op: Op) -> bool:
    sizes = input_shape(op, 1)[1:3], input_shape(op, 2)[1:3], result_shape(op)[1:3]
    return op.options.get("padding") == VALID_PADDING or all(
        len({max(0, window - 1 - (size - 1) % (stride or 1)) // 2 for size in ends}) == 1
        for stride, window, *ends in zip(op.strides, *sizes, strict=False)
    )


@fault(
    "with computed weights, it would drop the bias and give wrong results",
    "add the bias in an op of its own",
)
def gpu_kept_bias(op: Op) -> bool:
    weights = op.input(1)
    return weights is None or weights.is_constant or op.input(2) is None


@fault(
    "with quantized weights, it would mix up the rows, and give wrong results",
    "set keep_num_dims, and RESHAPE the result",
)
def gpu_kept_rows(op: Op) -> bool:
    is_kept = as_image(input_shape(op))[:-1] == as_image(result_shape(op))[:-1]
    return is_kept or stored_dtype(op.input(1)) not in _PACKED


@fault(
    "with quantized weights at rank 3 and an ADD after it, it fails to compile on Mali GPUs",
    "RESHAPE the input to [rows, width]",
)
def gpu_hybrid_residual(op: Op) -> bool:
    """Reported as google-ai-edge/LiteRT#9277, where rank 2 compiles."""
    is_summed = _has(op.outputs, annotations.SUMMED)
    return not (is_summed and op.inference_type == HYBRID and len(input_shape(op)) == 3)


@fault(
    "it would give wrong results from a table with one scale for all rows",
    "quantize the table row by row",
)
def gpu_scaled_rows(op: Op) -> bool:
    table = op.input(1)
    scaling = table.quantization if table else None
    return scaling is None or (scaling.axis, len(scaling.scales)) == (0, *input_shape(op, 1)[:1])


@miscomputation("misread int4 rows that start within a byte", "give the table an even width")
def gpu_whole_bytes(op: Op) -> bool:
    return stored_dtype(op.input(1)) != "int4" or math.prod(input_shape(op, 1)[1:]) % 2 == 0


@fault(
    "with quantized 1x1 weights, it would ignore groups and strides, and give wrong results",
    "store the weights as floats",
)
def gpu_plain_pointwise(op: Op) -> bool:
    weights, data = input_shape(op, 1), input_shape(op)
    if weights[1:3] != (1, 1) or stored_dtype(op.input(1)) not in _PACKED:
        return True
    return weights[-1:] == data[-1:] and data[:-1] == result_shape(op)[:-1]


@fault(
    "its kernel would give wrong results for some shapes and values", "spell it out with other ops"
)
def gpu_unreliable_kernel(op: Op) -> bool:
    return False


@fault("it would crash on one tensor as two inputs", "copy the tensor")
def gpu_repeated_input(op: Op) -> bool:
    computed = [tensor for tensor in op.operands if not tensor.is_constant]
    return len(set(computed)) == len(computed)


@fault("it would fail to compile a join of one tensor", "remove the op")
def gpu_several_inputs(op: Op) -> bool:
    return len(op.operands) > 1


@miscomputation("drop the activation of an op on integers", "clamp with MAXIMUM and MINIMUM")
def gpu_integer_activation(op: Op) -> bool:
    is_real = all(tensor.dtype.startswith("float") for tensor in op.outputs)
    return is_real or not op.activation


@miscomputation("round a single integer above 2^24 to a float", "TILE the constant")
def gpu_large_integer(op: Op) -> bool:
    singles = (tensor.small_integers() or () for tensor in op.operands if tensor.elements == 1)
    return all(abs(value) <= _EXACT_INTEGERS for single in singles for value in single)


@miscomputation("keep bits that the narrow type lacks", "cast to float32 or int32")
def gpu_narrowing_cast(op: Op) -> bool:
    """It casts in registers of 32 bits. A float that does not fit an integer has no right value."""
    source, result = stored_dtype(op.input(0)), op.outputs[0].dtype if op.outputs else ""
    if result in ("float32", "int32", "bool", source):
        return True
    return source == "float32" and "int" in result


@miscomputation(
    "get a negative base wrong, or swap a constant one with the exponent",
    "multiply instead, or use a constant exponent that has a fraction",
)
def gpu_power(op: Op) -> bool:
    """A shader's power of a negative base is undefined, but it spells a cube out. It also takes
    some constant bases, such as 2, for the exponent."""
    base, exponent = single_float(op.input(0)), single_float(op.input(1))
    if base is not None:
        return base > 0 and (base == 1 or 2 * base % 1 > 0 or base > 8)
    return exponent is not None and (exponent == 3 or exponent % 1 > 0)


@miscomputation("fail to compile a long reduction over three axes", "leave out axes of size 1")
def gpu_reduced_axes(op: Op) -> bool:
    """Its work group is at most 64 deep. The height gets that side, or else the channels do."""
    shape = input_shape(op)
    axes = sorted({axis % len(shape) for axis in op.integers(1)}) if shape else []
    if len(axes) < 3:
        return True
    deep = 1 if len(shape) == 4 and axes[2] == 2 else axes[-1]
    depth = shape[deep] if deep == 1 else -(-shape[deep] // LANES)
    return depth < 128 or math.prod(shape[axis] for axis in axes[:3] if axis != deep) >= 4


@fault("it would fail to compile a padding that is not finite", "concatenate instead")
def gpu_finite_padding(op: Op) -> bool:
    """A pool's padding is merged into it, or else made finite with the separators."""
    is_pooled = _has(op.outputs, annotations.POOLED)
    return is_pooled or math.isfinite(single_float(op.input(2)) or 0)


@fault(
    "it would make NaN of a row that starts with minus infinities", "clamp the input with MAXIMUM"
)
def gpu_masked_softmax(op: Op) -> bool:
    return not _has(op.operands, annotations.MASKED)


@fault(
    "a tensor may pass the 128 MiB that every GPU allows a buffer, and would be cut off",
    "divide the op along its channels",
)
def gpu_buffer_size(op: Op) -> bool:
    return all(_held_bytes(op, tensor) <= MAX_BUFFER_BYTES for tensor in op.tensors)


def _held_bytes(op: Op, tensor: Tensor) -> int:
    """In float32, but for the weights that it keeps in 8 bits."""
    *outer, channels = as_image(tensor.shape)
    is_packed = op.type in ("EMBEDDING_LOOKUP", "FULLY_CONNECTED") and tensor.is_constant
    size = 1 if is_packed and stored_dtype(tensor) in _PACKED else 4
    return math.prod(outer) * math.ceil(channels / LANES) * LANES * size


@miscomputation("round equal 8-bit values apart", "compare floats or int32")
def gpu_widened_ties(op: Op) -> bool:
    return not _has(op.operands, annotations.WIDENED)


@fault("it would fail to compile this for a vector of uint8", "RESHAPE it to a row")
def gpu_unsigned_vector(op: Op) -> bool:
    return not _has((tensor for tensor in op.operands if len(tensor.shape) == 1), "uint8")


@fault(
    "it would fail to compile a slope for each pixel of a batch",
    "share alpha over height and width",
)
def gpu_batched_alpha(op: Op) -> bool:
    return math.prod(input_shape(op, 1)[:-1]) == 1 or as_image(input_shape(op))[0] == 1


@miscomputation(
    "rescale 8-bit values that the CPU takes as they are stored",
    "give the input and the result one scale, or DEQUANTIZE first",
)
def gpu_stored_integers(op: Op) -> bool:
    casts_quantized = op.type == "CAST" and any(tensor.is_quantized for tensor in op.tensors)
    return not (casts_quantized or _has(op.outputs, annotations.RESCALED))


@fault(
    "it would give -10000 for a window that holds only a mask or a padding",
    "mask with a value above -10000, and pad by less than the window",
)
def gpu_least_maximum(op: Op) -> bool:
    return not _has(op.outputs, annotations.SUNKEN)


@fault(
    "it multiplies infinities, of which it would make other values than the CPU",
    "mask or pad with a finite value",
)
def gpu_finite_product(op: Op) -> bool:
    return not _has(op.outputs, annotations.FLOODED)


@fault("it would crash on a constant of no elements", "remove that input")
def gpu_empty_constant(op: Op) -> bool:
    """A RESHAPE to a scalar has one too, which it never reads."""
    return op.type == "RESHAPE" or all(tensor.elements for tensor in op.operands)


@fault(
    "some drivers would give -88 for the LOG of zero, and not minus infinity",
    "add a small constant to its input",
)
def gpu_log_of_zero(op: Op) -> bool:
    return _has(op.operands, annotations.POSITIVE) or _has(op.outputs, annotations.GUARDED)


@miscomputation("ignore adj_x and adj_y beside a constant matrix", "transpose the operands instead")
def gpu_plain_constant_matrix(op: Op) -> bool:
    """Only LiteRT.js does."""
    right, is_turned = op.input(1), op.options.get("adj_x") or op.options.get("adj_y")
    return not (is_turned and right and right.is_constant and len(right.shape) == 2)


@miscomputation("misread groups whose channels are no multiples of 4", "use wider groups")
def gpu_aligned_groups(op: Op) -> bool:
    """Only LiteRT.js does."""
    data, weights = input_shape(op), op.input(1)
    if len(data) != 4 or weights is None or len(weights.shape) != 4:
        return True
    outputs, inputs = weights.shape[0], weights.shape[3]
    groups = data[3] // max(inputs, 1)
    return groups < 2 or not (inputs % LANES or outputs % (groups * LANES))
