"""How each op's results scale with its float operands."""

import math
from collections.abc import Sequence

from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import MOVING, PRODUCTS
from tac_opt.model import Op, Tensor
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

FLOAT16_MAX = 65504.0
FLOAT16_TINY = 2.0**-14  # a phone may flush what is smaller to zero
_FEW_ROWS, _THREADS = 16, 8  # as LiteRT's accelerator has it on lavapipe

SUMMING = frozenset("ADD ADD_N CUMSUM SUB SUM".split())
# Scale all their float operands alike, and their results scale with them.
LINEAR = MOVING.union(
    SUMMING,
    "ABS AVERAGE_POOL_2D LEAKY_RELU MAX_POOL_2D MAXIMUM MEAN MINIMUM NEG REDUCE_MAX REDUCE_MIN "
    "RELU RESIZE_BILINEAR".split(),
)
BILINEAR = PRODUCTS | {"MUL"}
_RANKING = frozenset(
    "ARG_MAX ARG_MIN NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 TFLite_Detection_PostProcess "
    "TOPK_V2".split()
)


def is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == "float32"


def floats(tensors: list[Tensor] | tuple[Tensor, ...]) -> list[Tensor]:
    """With the quantized weights, which stand for floats."""
    return [t for t in tensors if is_float(t) or (t.is_constant and t.is_quantized)]


def factors(op: Op) -> tuple[int, int, int]:
    """The positions of a product's two factors, and that of its bias if it has one."""
    return WEIGHTED_OPS.get(op.type, (0, 1, 2))


def is_square(op: Op) -> bool:
    if op.type == "POW":
        return single_float(op.input(1)) == 2
    is_product = op.type == "MUL" and op.input(0) is op.input(1)
    return is_product or op.type in ("SQUARE", "SQUARED_DIFFERENCE")


def terms_of(op: Op) -> int:
    """How many values, or products of two, go into one value of its result."""
    data, weights = map(op.input, factors(op)[:2])
    if op.type == "AVERAGE_POOL_2D":
        return op.pool_window[0] * op.pool_window[1]
    if data is None or not data.shape:
        return 1
    if op.type in ("MEAN", "SUM"):
        return max(data.elements // max(op.outputs[0].elements, 1), 1)
    if op.type == "BATCH_MATMUL":
        return data.shape[-2:][0 if op.options.get("adj_x") else -1]
    if op.type in WEIGHTED_OPS and weights is not None and weights.shape:
        channels = weights.shape[-1 if op.type == "DEPTHWISE_CONV_2D" else 0]
        return weights.elements // max(channels, 1)
    return len(op.operands) if op.type == "ADD_N" else 1


def serial_terms(product: Op) -> int:
    """How many of them a GPU adds in a row. For a few rows, it shares each sum among threads."""
    return terms_of(product) // _THREADS + 1 if has_few_rows(product) else terms_of(product)


def has_few_rows(product: Op) -> bool:
    rows = math.prod(product.outputs[0].shape[:-1])
    return product.type in ("CONV_2D", "FULLY_CONNECTED") and rows <= _FEW_ROWS


def ranked_ops(ops: Sequence[Op]) -> list[Op]:
    """Those that rank their operands' values, and all that depend on such a choice."""
    found, behind = [], set[Tensor]()
    for op in ops:
        if op.kind in _RANKING or not behind.isdisjoint(op.operands):
            found.append(op)
            behind.update(op.outputs)
    return found
