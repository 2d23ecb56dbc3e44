"""The version that an op needs once the tool has made or retyped it.

A runtime or delegate refuses versions above those that it knows, and an old one misreads an op
whose version is too low.
"""

from collections.abc import Sequence
from typing import Any

from tac_opt.model import Op, Tensor

_FIRST_IN_2 = (
    "ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION "
    "DEPTH_TO_SPACE DEQUANTIZE EQUAL EXP GATHER GELU GREATER GREATER_EQUAL L2_NORMALIZATION LESS "
    "LESS_EQUAL LOG LOG_SOFTMAX LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL "
    "PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT "
    "SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUARED_DIFFERENCE "
    "STRIDED_SLICE SUB SUM TANH TOPK_V2 TRANSPOSE TRANSPOSE_CONV UNPACK"
)
_INT8 = dict.fromkeys(_FIRST_IN_2.split(), 2) | {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
}
_INT16 = dict.fromkeys(_FIRST_IN_2.split(), 3) | {
    **dict.fromkeys(["EXP", "LOG", "LEAKY_RELU", "SPLIT_V", "SUM", "QUANTIZE"], 2),
    **dict.fromkeys(["ADD", "CONV_2D", "GATHER", "MAXIMUM", "MINIMUM", "MUL", "PACK"], 4),
    **dict.fromkeys(["RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPLIT", "UNPACK"], 4),
    **dict.fromkeys(["DEPTHWISE_CONV_2D", "SUB", "TRANSPOSE"], 5),
    "FULLY_CONNECTED": 7,
}
_ABOVE_RANK_4 = {
    "DIV": 2,
    **dict.fromkeys(["MAXIMUM", "MINIMUM", "SUB"], 3),
    **dict.fromkeys(["PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE"], 4),
    "SLICE": 5,
}


def make(op_type: str, inputs: Sequence[Tensor | None], output: Tensor, **options: Any) -> Op:
    """A new op, at the version that it needs."""
    op = Op(op_type, tuple(inputs), (output,), options)
    op.version = needed_version(op)
    return op


def needed_version(op: Op) -> int:
    data = op.operands[-1] if op.type == "SPLIT" else op.input(2 * (op.type == "TRANSPOSE_CONV"))
    if data is None:
        return 1
    by_type = {"int8": _INT8, "int16": _INT16}.get(data.dtype, {})
    by_rank = _ABOVE_RANK_4 if any(len(tensor.shape) > 4 for tensor in op.operands) else {}
    return max(by_type.get(op.type, 1), by_rank.get(op.type, 1), _for_features(op))


def _for_features(op: Op) -> int:
    option = op.options.get
    match op.type:
        case "CONV_2D" if op.operands[0].shape[3:] != op.operands[1].shape[3:]:
            return 6  # grouped
        case "DEPTHWISE_CONV_2D" if max(option(f"dilation_{a}_factor", 1) for a in "hw") > 1:
            return 2
        case "FULLY_CONNECTED":
            return 6 if len(op.inputs) == 2 else 5 if option("keep_num_dims") else 1
        case "TRANSPOSE_CONV":
            return 4 if option("fused_activation_function") else 3 if op.input(3) else 1
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if option("half_pixel_centers") or (
            option("align_corners") and op.type != "RESIZE_BILINEAR"
        ):
            return 3
        case "STRIDED_SLICE" if option("offset"):
            return 8
        case "STRIDED_SLICE" if option("ellipsis_mask") or option("new_axis_mask"):
            return 6
        case "GATHER" if option("batch_dims"):
            return 5
    return 1
