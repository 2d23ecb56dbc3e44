"""The version that an op needs, as LiteRT's converter works it out in `op_version.cc`.

A runtime or delegate refuses versions above those that it knows, and an old one misreads an op
whose version is too low.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tac_opt.model import Op, Tensor

# For each dtype of an op's data, the version that brought it. Every other pair is in version 1.
_SINCE = {
    "int8": {
        2: "ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION "
        "DEPTH_TO_SPACE DEQUANTIZE EQUAL EXP FLOOR_MOD GATHER GELU GREATER GREATER_EQUAL "
        "L2_NORMALIZATION LESS LESS_EQUAL LOG LOG_SOFTMAX LOGISTIC MAX_POOL_2D MAXIMUM MEAN "
        "MINIMUM MIRROR_PAD MUL NOT_EQUAL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU "
        "RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPACE_TO_BATCH_ND "
        "SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TOPK_V2 "
        "TRANSPOSE TRANSPOSE_CONV UNPACK",
        3: "BROADCAST_TO FILL FLOOR_DIV REVERSE_V2 SPARSE_TO_DENSE TILE",
    },
    "uint8": {2: "ABS GELU RELU UNPACK", 3: "SPARSE_TO_DENSE"},
    "int16": {
        2: "EXP FLOOR_MOD LEAKY_RELU LOG QUANTIZE REDUCE_PROD SQRT",
        3: "ABS AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION DEQUANTIZE FILL FLOOR_DIV "
        "GATHER_ND GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PACK PAD PADV2 "
        "REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH TOPK_V2",
        4: "BATCH_TO_SPACE_ND DYNAMIC_UPDATE_SLICE GATHER MAXIMUM MINIMUM MUL NOT_EQUAL "
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND SPLIT UNPACK",
        5: "EQUAL TRANSPOSE",
    },
    "float32": {2: "FLOOR_DIV"},
    "float16": {
        2: "COS SIN",
        3: "DEQUANTIZE DYNAMIC_UPDATE_SLICE GELU",
        4: "FILL SOFTMAX",
        5: "UNPACK",
        6: "ADD CONCATENATION",
        8: "MUL SLICE",
        9: "TRANSPOSE",
    },
    "bfloat16": {5: "UNPACK", 6: "DYNAMIC_UPDATE_SLICE", 8: "TRANSPOSE"},
    "bool": {
        2: "FILL REVERSE_V2",
        3: "ARG_MAX ARG_MIN GATHER TRANSPOSE STRIDED_SLICE UNPACK",
        5: "GATHER_ND PAD PADV2",
    },
    "string": {2: "FILL GATHER_ND SQUEEZE TILE", 3: "EQUAL NOT_EQUAL SLICE", 5: "STRIDED_SLICE"},
    "int2": {5: "EMBEDDING_LOOKUP", 7: "DEQUANTIZE"},
    "int4": {
        4: "EMBEDDING_LOOKUP QUANTIZE",
        5: "CONCATENATION DYNAMIC_UPDATE_SLICE",
        6: "DEQUANTIZE",
        7: "GATHER SLICE TRANSPOSE",
    },
    "uint4": {5: "QUANTIZE", 8: "DEQUANTIZE"},
    "int32": {2: "SIGN", 3: "SPLIT", 5: "ABS"},
    "uint32": {4: "CONCATENATION PACK", 6: "SLICE", 7: "MUL STRIDED_SLICE"},
    "int64": {2: "RANGE SPARSE_TO_DENSE", 4: "ADD SUB", 5: "MUL"},
    "complex64": {6: "MUL"},
    "float8": {
        3: "SPLIT_V",
        4: "BROADCAST_TO REVERSE_V2",
        5: "FILL PACK SPLIT",
        6: "GATHER_ND PAD PADV2 UNPACK",
        7: "CONCATENATION",
        8: "GATHER",
        9: "DEQUANTIZE",
    },
}
_BY_DTYPE = {
    (op_type, dtype): version
    for dtype, versions in _SINCE.items()
    for version, op_types in versions.items()
    for op_type in op_types.split()
}
# The input whose dtype counts, where it is not the first.
_DATA_AT = {"EMBEDDING_LOOKUP": 1, "FILL": 1, "SPLIT": 1, "TRANSPOSE_CONV": 1, "SPARSE_TO_DENSE": 2}
_ABOVE_RANK_4 = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BROADCAST_ABOVE_RANK_4 = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}

# By type, the latest version that this module can tell the need for.
_LATEST = {
    **{op_type: version for (op_type, _), version in sorted(_BY_DTYPE.items(), key=lambda p: p[1])},
    "CONV_2D": 8,
    "DEPTHWISE_CONV_2D": 7,
    "FULLY_CONNECTED": 14,
    "TRANSPOSE_CONV": 4,
    "BATCH_MATMUL": 4,
    "DIV": 2,
    "STRIDED_SLICE": 8,
    "SUB": 5,
}


def make(op_type: str, inputs: Sequence[Tensor | None], output: Tensor, **options: Any) -> Op:
    """A new op, at the version that it needs."""
    op = Op(op_type, tuple(inputs), (output,), options)
    op.version = needed_version(op)
    return op


def remake(
    op: Op, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **options: Any
) -> Op:
    """An op of the same type over other tensors, with some of its options changed."""
    merged = {**op.options, **options} if options else op.options
    new = replace(op, inputs=tuple(inputs), outputs=tuple(outputs), options=merged, index=-1)
    new.version = needed_version(new) if _is_covered(op) else op.version
    return new


def lowest_version(op: Op) -> int:
    """The version that the op needs, or the one it has if that may mean a feature unknown here."""
    return min(op.version, needed_version(op)) if op.version > 1 and _is_covered(op) else op.version


def _is_covered(op: Op) -> bool:
    return op.version <= _LATEST.get(op.type, 1)


def needed_version(op: Op) -> int:
    """The version that the converter would give the op. It does not cover CAST, FAKE_QUANT or
    quantized recurrent ops."""
    data = op.input(_DATA_AT.get(op.type, 0))
    if data is None or not op.outputs:
        return 1
    if op.type in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        weights = op.input(1)
        return _for_weights(op, data, weights) if weights else 1
    typed = op.outputs[0] if op.type == "QUANTIZE" and data.dtype not in ("int4", "uint4") else data
    by_dtype = _BY_DTYPE.get((op.type, typed.dtype.partition("_")[0]), 1)  # any float8
    return max(by_dtype, _for_shapes(op, data), _for_features(op, data))


def _for_weights(op: Op, data: Tensor, weights: Tensor) -> int:
    """The first case that applies decides, even if a later one has a higher version."""
    option = op.options.get
    same_ends = data.dtype == op.outputs[0].dtype
    dtypes = (data.dtype, weights.dtype) if same_ends else None
    is_hybrid = dtypes == ("float32", "int8")
    channels = weights.shape[3:] if op.type == "DEPTHWISE_CONV_2D" else weights.shape[:1]
    by_channel = weights.quantization is not None and weights.quantization.scales.shape == channels
    types_its_bias = dtypes == ("int16", "int8") and option("quantized_bias_type")
    cases: dict[int, object]
    if op.type == "CONV_2D":
        is_grouped = data.shape and data.shape[3:] != weights.shape[3:]
        cases = {8: types_its_bias, 6: is_grouped, 5: is_hybrid and by_channel, 2: is_hybrid}
        cases |= {3: dtypes == ("int8", "int8"), 7: dtypes == ("int8", "int4")}
    elif op.type == "DEPTHWISE_CONV_2D":
        cases = {6: is_hybrid and by_channel, 4: is_hybrid}
        cases |= {3: dtypes == ("int8", "int8"), 7: dtypes == ("int8", "int4")}
        cases[2] = op.dilations != (1, 1)
    else:
        cases = {
            14: weights.dtype == "int2",
            13: dtypes == ("int16", "int4"),
            12: is_hybrid and by_channel,
            11: types_its_bias,
            8: weights.sparse,
            7: dtypes == ("int16", "int16"),
            6: len(op.inputs) == 2,
            5: option("keep_num_dims"),
            4: dtypes == ("int8", "int8"),
            10: dtypes == ("int8", "int4"),
            9: is_hybrid and option("asymmetric_quantize_inputs"),
            3: is_hybrid,
            2: option("weights_format"),
        }
    return next((version for version, applies in cases.items() if applies), 1)


def _for_shapes(op: Op, data: Tensor) -> int:
    rank, shapes = len(data.shape), {tensor.shape for tensor in op.operands}
    match op.type:
        case "BATCH_TO_SPACE_ND" | "SPACE_TO_BATCH_ND" if rank != 4:
            return 3
        case "SELECT" if 5 in map(len, shapes):
            return 3
        case "TRANSPOSE" if rank > 5:
            return 6 if rank == 6 else 8
    if len(shapes) > 1 and max(map(len, shapes)) > 4 and op.type in _BROADCAST_ABOVE_RANK_4:
        return _BROADCAST_ABOVE_RANK_4[op.type]
    return _ABOVE_RANK_4.get(op.type, 1) if rank > 4 else 1


def _for_features(op: Op, data: Tensor) -> int:
    option, dtypes = op.options.get, [tensor.dtype for tensor in op.operands]
    match op.type:
        case "ABS" | "ADD" | "MUL" if data.dtype == "int16" and not data.is_quantized:
            return {"ABS": 4, "ADD": 5, "MUL": 7}[op.type]
        case "ADD" | "SUB" if data.dtype == "int16" and not _has_power_of_two_scales(op):
            return 3 if op.type == "ADD" else 5
        case "MUL" if _scales_up(op):
            return 3
        case "BATCH_MATMUL" if dtypes == ["float32", "int8"]:
            return 4 if option("asymmetric_quantize_inputs") else 1
        case "BROADCAST_TO":
            return 2  # there never was a version 1
        case "DEQUANTIZE" if data.dtype == "int8" and data.scale_count > 1:
            return 5
        case "QUANTIZE" if op.outputs[0].scale_count > 1:
            return 3
        case "EMBEDDING_LOOKUP" if data.scale_count > 1:
            return 4
        case "DYNAMIC_UPDATE_SLICE" if dtypes[2:] == ["int64"]:
            return 2
        case "GATHER" | "GATHER_ND" if dtypes[1:] == ["int16"]:
            return 6 if op.type == "GATHER" else 4
        case "GATHER" if option("batch_dims"):
            return 5
        case "TOPK_V2" if any(tensor.dtype == "int16" for tensor in op.tensors):
            return 3
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if option("half_pixel_centers"):
            return 3
        case "RESIZE_NEAREST_NEIGHBOR" if option("align_corners"):
            return 3
        case "STRIDED_SLICE" if option("offset"):
            return 8
        case "STRIDED_SLICE" if option("ellipsis_mask") or option("new_axis_mask"):
            return 6
        case "TRANSPOSE_CONV":
            return 4 if option("fused_activation_function") else 3 if op.input(3) else 1
        case "LSTM" if option("kernel_type"):
            return 2  # the basic kernel
        case "WHERE" if data.dtype != "bool":
            return 2
    return 1


def _has_power_of_two_scales(op: Op) -> bool:
    """The option is true by default, and false if the op has no table of options at all."""
    return bool(op.options.get("pot_scale_int16", op.options or op.options_table))


def _scales_up(op: Op) -> bool:
    """In float32, as the converter reckons it."""
    match [tensor.quantization.scales[0] for tensor in op.tensors if tensor.quantization]:
        case [left, right, result] if result:
            with np.errstate(all="ignore"):
                return bool(left * right / result >= 1)
    return False
