"""The checks that rules name, because they relate several operands or options to each other."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

from tac_opt.model import OPEN, Op, Tensor

_VALID = 1  # the schema's code for no padding
_REDUCTIONS = frozenset({"MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY"})


@dataclass(frozen=True)
class Refusal:
    """Why a device cannot run an op, and what the user could change."""

    reason: str
    hint: str = ""


Condition = Callable[[Op], Refusal | None]
CHECKS: dict[str, Condition] = {}


def _check(reason: str, hint: str) -> Callable[[Callable[[Op], bool]], None]:
    """Makes a test available to rules, under the test's own name."""
    refusal = Refusal(reason, hint)

    def register(passes: Callable[[Op], bool]) -> None:
        CHECKS[passes.__name__] = lambda op: None if passes(op) else refusal

    return register


def activations(op: Op) -> list[Tensor]:
    return [t for t in (*op.inputs, *op.outputs) if t is not None and not t.is_constant]


def _shape(op: Op, position: int = 0) -> tuple[int, ...]:
    tensor = op.input(position)
    return tensor.shape if tensor else ()


def _result_shape(op: Op) -> tuple[int, ...]:
    return op.outputs[0].shape if op.outputs else ()


def _pair(op: Op, pattern: str) -> tuple[int, int]:
    """A pair of options, for height and width."""
    return op.options.get(pattern.format("h"), 1), op.options.get(pattern.format("w"), 1)


def _window(op: Op) -> tuple[int, int]:
    return op.options.get("filter_height", 1), op.options.get("filter_width", 1)


def _axes(op: Op) -> tuple[set[int], int]:
    """The axes that the op works along, and the rank in which they count."""
    rank = len(_shape(op))
    if op.type in _REDUCTIONS or op.type in ("ARG_MAX", "ARG_MIN", "CUMSUM", "REVERSE_V2"):
        axes = op.integers(1)
    elif op.type in ("PAD", "PADV2", "MIRROR_PAD"):
        axes = [i // 2 for i, size in enumerate(op.integers(1)) if size]
    elif op.type == "SPLIT":
        axes, rank = op.integers(0), len(_shape(op, 1))
    elif op.type == "SPLIT_V":
        axes = op.integers(2)
    else:
        axes, rank = [op.options.get("axis", 0)], rank + (op.type == "PACK")
    return {axis + rank * (axis < 0) for axis in axes}, rank


# Types and quantization


@_check("a tensor of 8 or 16 bits has no scale", "quantize the whole model, with calibration")
def quantized_tensors(op: Op) -> bool:
    narrow = [t.quantization for t in activations(op) if t.dtype in ("int8", "uint8", "int16")]
    return all(each is not None and each.scales[0] > 0 for each in narrow)


@_check("its inputs and output differ in scale or zero point", "requantize the inputs first")
def same_quantization(op: Op) -> bool:
    known = [tensor.quantization for tensor in op.tensors if tensor.quantization is not None]
    return all(known[0].matches(other) for other in known[1:])


@_check("a tensor is quantized channel by channel", "quantize it with a single scale")
def per_tensor_quantization(op: Op) -> bool:
    return all(t.quantization is None or len(t.quantization.scales) == 1 for t in op.tensors)


@_check("its weights are quantized block by block", "quantize the weights channel by channel")
def no_blockwise_quantization(op: Op) -> bool:
    return not any(t.is_quantized and t.quantization is None for t in op.operands)


@_check("its int8 input has a zero point other than 0", "quantize it symmetrically, or to uint8")
def symmetric_int8(op: Op) -> bool:
    signed = [tensor.quantization for tensor in op.operands if tensor.dtype == "int8"]
    return not any(each is not None and each.zero_points.any() for each in signed)


@_check("its weights are stored sparse", "export the model with dense weights")
def dense_weights(op: Op) -> bool:
    for tensor in op.operands:
        while tensor.weight_op is not None and tensor.weight_op.type != "DENSIFY":
            tensor = tensor.weight_op.operands[0]
        if tensor.weight_op is not None:
            return False
    return True


# Shapes


@_check("a computed tensor is a scalar", "give the tensor the shape [1]")
def no_computed_scalars(op: Op) -> bool:
    return all(tensor.shape for tensor in activations(op))


@_check("a size other than the first is left open", "fix the sizes with --input-shape")
def fixed_inner_sizes(op: Op) -> bool:
    return all(OPEN not in tensor.shape_signature[1:] for tensor in activations(op))


@_check("its stored input shape does not fit its weights", "give real sizes with --input-shape")
def input_fits_weights(op: Op) -> bool:
    return math.prod(_shape(op, 0)) % (math.prod(_shape(op, 1)[-1:]) or 1) == 0


@_check("it cannot broadcast a computed scalar", "RESHAPE the scalar to [1]")
def no_scalar_broadcast(op: Op) -> bool:
    return len({bool(tensor.shape) for tensor in op.operands if not tensor.is_constant}) <= 1


@_check("it cannot broadcast a batch of matrices", "TILE both inputs to the same batch")
def equal_matmul_batches(op: Op) -> bool:
    right = op.input(1)
    if right is None or (right.is_constant and len(right.shape) == 2):
        return True
    return math.prod(_shape(op)[:-2]) == math.prod(right.shape[:-2])


@_check("a tensor is empty", "remove the ops that handle tensors with an axis of 0")
def no_empty_tensors(op: Op) -> bool:
    return all(0 not in tensor.shape for tensor in activations(op))


@_check("it cannot broadcast between these ranks", "reshape both inputs to the same rank")
def limited_broadcast(op: Op) -> bool:
    short, long = sorted((_shape(op, 0), _shape(op, 1)), key=len)
    if len(short) == len(long) or len(short) <= 1:
        return True
    if len(long) != 4:
        return False
    return short == (long[0], long[3]) or (long[0] == 1 and (len(short) == 3 or short == (1, 1)))


@_check("it cannot broadcast these inputs", "broadcast each input to the output's shape first")
def no_broadcast(op: Op) -> bool:
    return all(tensor.shape == _result_shape(op) for tensor in op.operands)


@_check("a branch is neither one value nor of the output's shape", "broadcast the branch first")
def whole_or_scalar_branches(op: Op) -> bool:
    return all(t.elements == 1 or t.shape == _result_shape(op) for t in op.operands[1:])


@_check("its output holds more than one vector", "run the op on one row at a time")
def single_vector(op: Op) -> bool:
    return math.prod(_result_shape(op)[:-1]) == 1


@_check("its indices hold more than one row for each batch", "flatten the indices first")
def single_row_indices(op: Op) -> bool:
    shape = _shape(op)
    return math.prod(shape[len(shape) == 4 : -1]) == 1


@_check("it removes an axis other than the leading ones", "use RESHAPE instead")
def leading_squeeze(op: Op) -> bool:
    before, after = _shape(op), _result_shape(op)
    return before[len(before) - len(after) :] == after


@_check("its slope varies along more than the channels", "share alpha over height and width")
def channel_alpha(op: Op) -> bool:
    return math.prod(_shape(op, 1)[:-1]) == 1


@_check("its slope has neither one value for each channel nor the input's shape", "TILE alpha")
def channel_or_whole_alpha(op: Op) -> bool:
    data, alpha = _shape(op, 0), _shape(op, 1)
    return alpha[-1:] == data[-1:] and (math.prod(alpha[:-1]) == 1 or alpha[-3:] == data[-3:])


# Axes


@_check("it works along the batch axis", "move that axis inwards with RESHAPE or TRANSPOSE")
def not_along_batch(op: Op) -> bool:
    axes, rank = _axes(op)
    return rank < 2 or 0 not in axes


@_check("it works along an axis other than height and width", "reshape so that it uses only those")
def along_height_or_width(op: Op) -> bool:
    axes, rank = _axes(op)
    return axes <= {rank - 3, rank - 2}


@_check("it works along an axis other than the last", "transpose that axis to the end")
def along_last_axis(op: Op) -> bool:
    axes, rank = _axes(op)
    return axes <= {rank - 1}


# Options


@_check("its dilation differs between height and width", "use one dilation for both")
def equal_dilation(op: Op) -> bool:
    return len(set(_pair(op, "dilation_{}_factor"))) == 1


@_check("align_corners and half_pixel_centers are both set", "clear one of them")
def one_sampling_mode(op: Op) -> bool:
    return not (op.options.get("align_corners") and op.options.get("half_pixel_centers"))


@_check("its quantized window covers over 256 elements", "pool in two steps, or use MEAN")
def small_quantized_window(op: Op) -> bool:
    return math.prod(_window(op)) <= 256 or not any(t.is_quantized for t in op.operands)


# The Edge TPU


@_check("it enlarges an axis more than 15 times", "resize in smaller steps, or TILE a single pixel")
def moderate_enlargement(op: Op) -> bool:
    sizes = zip(_shape(op)[1:3], _result_shape(op)[1:3], strict=False)
    return all(new <= 15 * old for old, new in sizes)


# LiteRT's GPU backends


@_check("its input's last size is not the weights' width", "RESHAPE the input to [rows, width]")
def gpu_input_width(op: Op) -> bool:
    shape = _shape(op)
    channels = shape[-1] if len(shape) > 1 else 1  # the delegate reads a vector as a batch
    return _shape(op, 1)[-1:] == (channels,)


@_check("its constant right side is not a matrix", "drop the constant's batch axes")
def gpu_matmul_constant(op: Op) -> bool:
    right = op.input(1)
    return right is None or not right.is_constant or len(right.shape) == 2


@_check("one tensor is both inputs", "simplify the op away")
def gpu_distinct_inputs(op: Op) -> bool:
    return len(set(op.operands)) == len(op.operands)


@_check("a constant input holds a batch", "give the constant a batch of 1, or feed it in")
def gpu_unbatched_constants(op: Op) -> bool:
    return all(math.prod(t.shape[:-3]) == 1 for t in op.operands if t.is_constant)


@_check("a constant input is not of rank 4", "RESHAPE the inputs to rank 4")
def gpu_rank_4_constants(op: Op) -> bool:
    return all(len(tensor.shape) == 4 for tensor in op.operands if tensor.is_constant)


@_check("it convolves in groups with computed weights", "make its weights a constant")
def gpu_groups(op: Op) -> bool:
    weights = op.input(1)
    return weights is None or weights.is_constant or weights.shape[-1:] == _shape(op)[-1:]


@_check(
    "its depth_multiplier or its bias does not fit its output's channels",
    "set depth_multiplier, and give the op a bias",
)
def gpu_depthwise(op: Op) -> bool:
    before, after = (math.prod(shape[-1:]) for shape in (_shape(op), _result_shape(op)))
    has_fitting_bias = len(op.inputs) < 3 or math.prod(_shape(op, 2)) == after
    return has_fitting_bias and before * op.options.get("depth_multiplier", 0) == after


@_check("it casts only between float32 and int32, or floats and bool", "cast by way of float32")
def gpu_cast(op: Op) -> bool:
    dtypes = {tensor.dtype for tensor in op.tensors}
    return dtypes <= {"float32", "int32"} or dtypes in ({"bool", "float32"}, {"bool", "float16"})


@_check("it cannot read a branch of this rank", "give the branches rank 4, or the shape [1]")
def gpu_branches(op: Op) -> bool:
    for position, branch in enumerate(op.operands[1:], 1):
        ranks = (1, 3, 4) if not branch.is_constant else (4,) if position == 1 else (3, 4)
        is_whole = branch.shape == _result_shape(op) and len(branch.shape) in ranks
        if not is_whole and branch.shape not in ((), (1,)):
            return False
    return True


@_check("its window names a range on the first of three axes", "RESHAPE to rank 4, or use SLICE")
def gpu_slice_first_axis(op: Op) -> bool:
    shape = _shape(op)
    if len(shape) != 3:
        return True
    is_open = shape[0] == 1 or bool(op.options.get("end_mask", 0) & 1)
    return is_open and shape[:1] == _result_shape(op)[:1]


@_check("its window passes the input's edge", "keep the window inside the input, or use SLICE")
def gpu_slice_window(op: Op) -> bool:
    axes = zip(_shape(op), _result_shape(op), *map(op.integers, (1, 2, 3)), strict=False)
    for axis, (size, count, begin, end, stride) in enumerate(axes):
        first = 0 if op.options.get("begin_mask", 0) >> axis & 1 else begin + size * (begin < 0)
        last = size if op.options.get("end_mask", 0) >> axis & 1 else end + size * (end < 0)
        if stride > 0 and (last - first + stride - 1) // stride != count:
            return False
    return True


# Ethos-U55


@_check("a stride above 3 goes with dilation", "use strides of at most 3, or no dilation")
def ethos_strides(op: Op) -> bool:
    return max(_pair(op, "stride_{}")) <= 3 or _pair(op, "dilation_{}_factor") == (1, 1)


@_check("it strides along an axis other than height and width", "transpose that axis first")
def ethos_slice_strides(op: Op) -> bool:
    strides = op.integers(3)
    return all(stride == 1 for stride in strides[:-3] + strides[-1:])


@_check(
    "its window is above 256 high, 65,536 in all, or 8 by 8 for a padded average",
    "pool in two steps, or use VALID padding",
)
def ethos_window(op: Op) -> bool:
    height, width = _window(op)
    if op.type == "AVERAGE_POOL_2D" and op.options.get("padding") != _VALID:
        unpadded = _pair(op, "stride_{}") == (height, width) == _shape(op)[1:3]
        return unpadded or max(height, width) <= 8
    return height <= 256 and height * width <= 2**16


@_check(
    "it scales by other than 2, 4 or 8 on both axes, or 2 for bilinear with half_pixel_centers",
    "resize in steps of 2",
)
def ethos_resize(op: Op) -> bool:
    before, after = _shape(op)[1:3], _result_shape(op)[1:3]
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


@_check(
    "it averages a batch, too many elements, or over channels while no other axis is 1",
    "average in several steps, over height and width",
)
def ethos_mean(op: Op) -> bool:
    shape = _shape(op)
    axes, rank = _axes(op)
    sizes = [size for axis, size in enumerate(shape) if axis in axes]
    if math.prod(shape[-4:-3]) > 1 or (rank >= 3 and rank - 1 in axes and 1 not in shape[-3:]):
        return False
    limit = {"int16": 2**16, "uint8": 2**23}.get(op.operands[0].dtype, 2**24) if sizes else 1
    return max(sizes, default=1) <= 4096 and math.prod(sizes) <= limit


@_check("it has over 65,536 rows", "split the op along its outer axes")
def ethos_softmax(op: Op) -> bool:
    return math.prod(_shape(op)[-3:-1]) <= 2**16


@_check(
    "it cannot apply this permutation to a tensor of this size and type",
    "transpose a smaller tensor of 8 or 16 bits",
)
def ethos_transpose(op: Op) -> bool:
    shape, order = _shape(op), op.integers(1)
    if not order or order == sorted(order) or len(order) != len(shape):
        return True
    if op.operands[0].dtype == "int32":
        padded = [*range(4 - len(order)), *(axis + 4 - len(order) for axis in order)]
        swaps_image = padded == [0, 2, 1, 3] and math.prod(shape[:-3]) == 1
        return len(order) <= 4 and (swaps_image or padded == [0, 1, 3, 2])
    if math.prod(shape[:-3]) == 1:
        return max(shape) <= 2**16
    return all(math.prod(sizes) <= 2**16 for sizes in combinations(shape, len(shape) - 2))


@_check(
    "its strides are not 1 or 2 on both axes, or its output is cropped",
    "upsample in steps of 2, to exactly twice the size",
)
def ethos_transpose_conv(op: Op) -> bool:
    image, window, result = _shape(op, 2)[1:3], _shape(op, 1)[1:3], _result_shape(op)[1:3]
    strides = _pair(op, "stride_{}")
    valid = op.options.get("padding") == _VALID
    for size, width, stride, new in zip(image, window, strides, result, strict=False):
        if stride > 2 or (stride < max(strides) and (size, width) != (1, 1)):
            return False
        if new != size * stride + valid * max(width - stride, 0):
            return False
    return True


@_check("it multiplies two computed tensors only in int8", "quantize the op to int8")
def ethos_runtime_weights(op: Op) -> bool:
    data, weights = op.input(0), op.input(1)
    return not data or not weights or weights.is_constant or data.dtype == "int8"
