"""Which ops the GPU accelerator may claim: as it comes, and with its option `use_ir_model`.

That option is to become the default. It takes rank 5, and elementwise ops of any rank.
"""

import math

from tac_opt.backends.claims import Claims, gpu_claims
from tac_opt.hardwares.conditions.operands import input_shape
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Op

_ELEMENTWISE = frozenset(
    "ABS ADD ATAN2 BITWISE_XOR CAST CEIL COS DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU "
    "GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT "
    "LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW RELU RELU6 RELU_N1_TO_1 RIGHT_SHIFT "
    "ROUND RSQRT SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH".split()
)
_REDUCTIONS = "CUMSUM MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"
# The types of which it takes more than without the option.
_MAX_RANKS = {
    **dict.fromkeys(
        [*_ELEMENTWISE, *f"{_REDUCTIONS} DEQUANTIZE QUANTIZE SOFTMAX TOPK_V2".split()], math.inf
    ),
    **dict.fromkeys("BATCH_MATMUL CONCATENATION RESHAPE SLICE TILE TRANSPOSE UNPACK".split(), 5),
    **dict.fromkeys(
        "ARG_MAX DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE MIRROR_PAD PAD PADV2 RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR SPACE_TO_DEPTH STRIDED_SLICE".split(),
        4,
    ),
}
_MAX_VERSIONS = {
    **dict.fromkeys(
        "EQUAL GREATER_EQUAL LESS LOGISTIC NOT_EQUAL RELU RELU6 RSQRT STRIDED_SLICE TANH".split(), 2
    ),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SUB"], 3),
    **dict.fromkeys(["PAD", "PADV2"], 5),
    **dict.fromkeys(["CONCATENATION", "DEQUANTIZE"], 6),
    "QUANTIZE": 4,
}
_DTYPES = "bfloat16 bool float16 float32 int4 int8 int16 int32 uint8 uint16 uint32".split()
_WITH_INT64 = ("ARG_MAX", "DYNAMIC_UPDATE_SLICE", "SLICE", "STRIDED_SLICE")
# It refuses some ops of these types, and some of the next unless they are float.
_OFTEN_REFUSED = frozenset(
    "ADD_N DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP MIRROR_PAD ONE_HOT PACK REVERSE_V2 SPLIT_V "
    "TRANSPOSE_CONV".split()
)
_BEST_IN_FLOAT = frozenset(
    "AVERAGE_POOL_2D DEPTHWISE_CONV_2D LEAKY_RELU MAX_POOL_2D PRELU RELU RELU6 RELU_N1_TO_1 SPLIT "
    "TOPK_V2".split()
)


def views_of(gpu: Hardware) -> list[Claims]:
    """A file must follow its plan under each. The first is the stock accelerator's, and the last
    two are the most and the least that it claims with the option."""
    views = gpu_claims(gpu)

    def at_most(op: Op) -> bool:
        return views[0](op) or _is_added(op)

    return [*views, at_most, lambda op: at_most(op) and not _may_be_refused(op)]


def _is_added(op: Op) -> bool:
    computed = [tensor for tensor in op.operands if not tensor.data]
    if op.type not in _MAX_RANKS or not computed:
        return False
    dtypes = {tensor.dtype for tensor in (*computed, *op.outputs)}
    if not dtypes <= {*_DTYPES, *["int64"] * (op.type in _WITH_INT64)}:
        return False
    if op.type == "STRIDED_SLICE" and "int64" not in dtypes:
        return False
    rank = max(len(tensor.shape) for tensor in op.tensors)
    return rank <= _MAX_RANKS[op.type] and op.version <= _MAX_VERSIONS.get(op.type, op.version)


def _may_be_refused(op: Op) -> bool:
    if op.type in _BEST_IN_FLOAT:
        return any(tensor.dtype != "float32" for tensor in op.outputs[:1])
    if op.type == "TRANSPOSE":
        return len(input_shape(op)) < 2
    if op.type == "CONCATENATION":
        return len(op.operands) < 2
    if op.type == "SOFTMAX":
        return op.options.get("beta") != 1
    return op.type in _OFTEN_REFUSED
