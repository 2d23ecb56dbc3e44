"""Checks for TFLite Micro's kernels."""

from tac_opt.graph.op_types import CLAMPS
from tac_opt.hardwares.conditions.operands import input_shape
from tac_opt.hardwares.conditions.registry import check
from tac_opt.model import Op, Quantization
from tac_opt.transforms.precision.widen import WEIGHTED_OPS
from tac_opt.transforms.substitutes.types import is_packed, is_spelled_out

# By the type of the data: those of the weights, and of the bias.
_WEIGHTS = {
    "float32": (["float32"], ["float32"]),
    "int8": (["int8", "int4"], ["int32"]),
    "int16": (["int8"], ["int32", "int64"]),
}
_FIXED_SCALES = {
    **dict.fromkeys([("LOGISTIC", "int8"), ("SOFTMAX", "int8")], (1 / 256, -128)),
    **dict.fromkeys([("L2_NORMALIZATION", "int8"), ("TANH", "int8")], (1 / 128, 0)),
    **dict.fromkeys([("LOGISTIC", "int16"), ("TANH", "int16")], (2**-15, 0)),
    ("LOG_SOFTMAX", "int8"): (1 / 16, 127),
}
_REQUANTIZED = {
    "float32": ["int8", "int16"],
    "int8": ["int8", "uint8", "int16", "int32"],
    "uint8": ["int8"],
    "int16": ["int8", "int16", "int32"],
    "int32": ["int8", "int16"],
}


@check("its weights are stored in a form that it cannot unpack", "store plain, dense weights")
def micro_readable_weights(op: Op) -> bool:
    return not any(map(is_packed, op.operands))


@check("its inputs and output differ in type", "convert the inputs first")
def micro_one_type(op: Op) -> bool:
    values = (t for t in op.tensors if not (t.is_constant and t.dtype in ("int32", "int64")))
    return len({tensor.dtype for tensor in values}) <= 1


@check("an int16 tensor has a zero point other than 0", "quantize it symmetrically")
def micro_symmetric_int16(op: Op) -> bool:
    scaled = [tensor.quantization for tensor in op.tensors if tensor.dtype == "int16"]
    return not any(each is not None and each.zero_points.any() for each in scaled)


@check("it has no kernel for these weights", "quantize the whole model to int8, symmetrically")
def micro_weights(op: Op) -> bool:
    data, weights, bias = map(op.input, WEIGHTED_OPS.get(op.type, (0, 1, 2)))
    if data is None or weights is None or any(t.dtype != data.dtype for t in op.outputs):
        return False
    weight_types, bias_types = _WEIGHTS.get(data.dtype, ([], []))
    if op.type == "TRANSPOSE_CONV":  # it reads any bias of int16 data as int64
        weight_types, bias_types = weight_types[:1], bias_types[-1:]
    if weights.quantization is not None and weights.quantization.zero_points.any():
        return False
    if weights.scale_count > 1 and (op.type, weights.dtype) == ("FULLY_CONNECTED", "int4"):
        return False
    return weights.dtype in weight_types and (bias is None or bias.dtype in bias_types)


@check("its bias is marked absent, or its depth_multiplier is wrong", "export the model again")
def micro_depthwise(op: Op) -> bool:
    return is_spelled_out(op)


@check("its result lacks the scale that its kernel assumes", "quantize with the stock converter")
def micro_fixed_scale(op: Op) -> bool:
    wanted = ((_FIXED_SCALES.get((op.type, t.dtype)), t.quantization) for t in op.outputs)
    return all(fixed is None or Quantization.of(*fixed).matches(steps) for fixed, steps in wanted)


@check("it may drop the activation of an int32 op", "use MAXIMUM and MINIMUM instead")
def micro_integer_activation(op: Op) -> bool:
    has_integers = any(tensor.dtype == "int32" for tensor in op.outputs)
    return not (has_integers and op.activation in CLAMPS)


@check("it cannot quantize between these types", "go through int8")
def micro_requantization(op: Op) -> bool:
    pairs = zip(op.operands, op.outputs, strict=False)
    return all(new.dtype in _REQUANTIZED.get(old.dtype, ()) for old, new in pairs)


@check("its window leaves out some axes", "give a begin, an end and a stride for each axis")
def micro_whole_window(op: Op) -> bool:
    return len(op.integers(1)) == len(input_shape(op))


@check("the stored shape of its result is a placeholder", "give real sizes with --input-shape")
def micro_stored_sizes(op: Op) -> bool:
    return len({tensor.elements for tensor in (*op.operands[:1], *op.outputs)}) <= 1
