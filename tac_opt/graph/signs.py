"""Finds the float tensors that are above zero, whatever a graph's inputs are."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache

from tac_opt.graph.op_types import MOVING, REARRANGING, RELU, RELU6
from tac_opt.graph.use_def import UseDef
from tac_opt.model import Op, Tensor


class _Sign(IntEnum):
    """Each says more than the one before."""

    ANY = 0
    NOT_NEGATIVE = 1
    PEAKED = 2  # and each row holds a 1, as EXP(x - REDUCE_MAX(x)) does
    POSITIVE = 3


# EXP and LOGISTIC underflow to zero, and so may a product of positive values.
_NEVER_NEGATIVE = frozenset(
    "ABS EXP LOGISTIC RELU RELU6 RELU_0_TO_1 RSQRT SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE".split()
)
_MULTIPLYING = frozenset("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D DIV FULLY_CONNECTED MUL".split())
_COPYING = REARRANGING | {"CAST", "DEQUANTIZE"}
_PICKING = frozenset(
    "CONCATENATION GATHER MAX_POOL_2D MINIMUM PACK REDUCE_MAX REDUCE_MIN SLICE SPLIT SPLIT_V "
    "STRIDED_SLICE UNPACK".split()
)
_DEPTH = 16  # the ops that are looked back over


def positivity(uses: UseDef) -> Callable[[Tensor], bool]:
    """Says whether a tensor is known to hold nothing at or below zero."""

    @cache
    def sign(tensor: Tensor, depth: int) -> _Sign:
        if not tensor.dtype.startswith("float"):
            return _Sign.ANY
        if tensor.is_readable and tensor.elements:
            least = tensor.values().min()
            return _Sign.POSITIVE if least > 0 else _Sign(int(least == 0))
        if not depth or (op := tensor.weight_op or uses.producer(tensor)) is None:
            return _Sign.ANY
        signs = [sign(t, depth - 1) for t in op.operands if t.dtype.startswith("float")]
        return max(_from_operands(op, signs or [_Sign.ANY]), _from_kind(op, uses))

    return lambda tensor: sign(tensor, _DEPTH) == _Sign.POSITIVE


def _from_kind(op: Op, uses: UseDef) -> _Sign:
    if op.type == "EXP" and _is_less_its_maximum(op.operands[0], uses):
        return _Sign.PEAKED
    is_square = op.type == "MUL" and len(set(op.operands)) == 1
    is_known = is_square or op.type in _NEVER_NEGATIVE or op.activation in (RELU, RELU6)
    return _Sign.NOT_NEGATIVE if is_known else _Sign.ANY


def _from_operands(op: Op, signs: list[_Sign]) -> _Sign:
    least, most = min(signs), max(signs)
    if op.type in _COPYING:
        return least
    if op.type == "MAXIMUM" or (op.type in ("ADD", "ADD_N") and least):
        return most
    if op.type in ("MEAN", "SUM"):
        return _Sign.POSITIVE if least == _Sign.PEAKED else least
    if least == _Sign.POSITIVE and (op.type in _PICKING or op.type in ("ABS", "SQRT")):
        return least
    keeps_sign = op.type in _MULTIPLYING or op.type in _PICKING or op.type in MOVING
    return min(least, _Sign.NOT_NEGATIVE) if keeps_sign else _Sign.ANY


def _is_less_its_maximum(tensor: Tensor, uses: UseDef) -> bool:
    difference = uses.producer(tensor)
    if difference is None or difference.type != "SUB":
        return False
    peak = uses.producer(difference.operands[-1])
    return bool(peak and peak.type == "REDUCE_MAX" and peak.operands[0] is difference.operands[0])
