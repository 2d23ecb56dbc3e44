"""Functions that a CPU may have no kernel for, from those that it has."""
# ruff: noqa: N802

import math
from collections.abc import Callable
from functools import wraps

from tac_opt.graph.op_types import CLAMPS
from tac_opt.model import Op, Tensor
from tac_opt.transforms.reshapes import unreshapable_ends
from tac_opt.transforms.rewrite import Built, Formula, Rewrite, integers, rewrite
from tac_opt.transforms.versions import make

# Abramowitz and Stegun's formula 7.1.26 for erfc, which errs by at most 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_FACTORS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_COMBINING = {
    **dict.fromkeys(["MEAN", "SUM"], "ADD"),
    "REDUCE_MAX": "MAXIMUM",
    "REDUCE_MIN": "MINIMUM",
    "REDUCE_PROD": "MUL",
}
_BINARY = ("ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL", "POW", "SUB")
_OPERAND_COUNTS = dict.fromkeys([*_BINARY, *_COMBINING, "REDUCE_ANY"], 2)


def _function(
    *op_types: str, dtypes: tuple[str, ...] = ("float32",)
) -> Callable[[Callable[[Formula, Op, Tensor], Tensor | str]], type[Rewrite]]:
    """Like `rewrite`, for a formula over the op's first operand that returns its last value."""

    def as_class(spell: Callable[[Formula, Op, Tensor], Tensor | str]) -> type[Rewrite]:
        @wraps(spell)
        def build(op: Op) -> Built:
            x, formula = op.operands[0], Formula(op.outputs[0])
            if op.type != "ADD_N" and len(op.operands) != _OPERAND_COUNTS.get(op.type, 1):
                return "it has too few or too many inputs"
            if op.type in _BINARY and op.operands[1].dtype != x.dtype:
                return "its inputs differ in type"
            last = spell(formula, op, x) if x.dtype in dtypes else f"it is not for {x.dtype}"
            return last if isinstance(last, str) else formula.ending_in(last)

        return rewrite(*op_types)(build)

    return as_class


@_function("GELU")
def UnrollGelu(f: Formula, op: Op, x: Tensor) -> Tensor:
    """GELU(x) -> its formula with TANH, or with a series for erf that is as exact as float32."""
    square = f("MUL", x, x)
    if op.options.get("approximate"):
        factor = math.sqrt(2 / math.pi)
        inner = f("MUL", x, f("ADD", f("MUL", square, 0.044715 * factor), factor))
        return f("MUL", f("MUL", x, 0.5), f("ADD", f("TANH", inner), 1))
    size = f("ABS", x)
    t = f("DIV", 1, f("ADD", f("MUL", size, _ERFC_P / math.sqrt(2)), 1))
    series = f("MUL", t, _ERFC_FACTORS[0] / 2)
    for factor in _ERFC_FACTORS[1:]:
        series = f("MUL", f("ADD", series, factor / 2), t)
    tail = f("MUL", series, f("EXP", f("MUL", square, -0.5)))
    return f("SUB", f("RELU", x), f("MUL", size, tail))


@_function("RELU_0_TO_1", "RELU_N1_TO_1")
def ReluToBounds(f: Formula, op: Op, x: Tensor) -> Tensor:
    """RELU_0_TO_1(x) or RELU_N1_TO_1(x) -> MINIMUM(MAXIMUM(x, low), 1)."""
    return f("MINIMUM", f("MAXIMUM", x, 0 if op.type == "RELU_0_TO_1" else -1), 1)


@_function("SIGN", dtypes=("float32", "int32"))
def SignToComparisons(f: Formula, op: Op, x: Tensor) -> Tensor:
    """SIGN(x) -> (x > 0) - (x < 0)."""
    return f("SUB", *(f.cast(f(test, x, 0), x.dtype) for test in ("GREATER", "LESS")))


@_function("POW")
def PowToExp(f: Formula, op: Op, x: Tensor) -> Tensor:
    """POW(x, y) -> EXP(y * LOG(ABS(x))), with the sign that a whole y gives a negative x."""
    y = op.operands[1]
    size = f("EXP", f("MUL", y, f("LOG", f("ABS", x))))
    size = f("SELECT_V2", f("EQUAL", y, 0), 1, size)
    sign = f("SUB", 1, f("MUL", f("FLOOR_MOD", y, 2), 2))
    sign = f("SELECT_V2", f("NOT_EQUAL", f("FLOOR", y), y), math.nan, sign)
    return f("SELECT_V2", f("LESS", x, 0), f("MUL", sign, size), size)


@_function("ABS", "ADD_N", "FLOOR_DIV", "FLOOR_MOD", "NEG", dtypes=("int32",))
def UnrollIntegerOp(f: Formula, op: Op, x: Tensor) -> Tensor:
    """An int32 ABS, ADD_N, NEG, FLOOR_DIV or FLOOR_MOD -> the same from ADD, SUB, MUL and DIV."""
    if op.type == "ADD_N":
        for other in op.operands[1:]:
            x = f("ADD", x, other)
        return x
    if op.type in ("ABS", "NEG"):
        negated = f("SUB", 0, x)
        return negated if op.type == "NEG" else f("MAXIMUM", x, negated)
    # DIV rounds toward 0, which is one too many where the rest and y differ in sign.
    y = op.operands[1]
    quotient = f("DIV", x, y)
    rest = f("SUB", x, f("MUL", quotient, y))
    sign = f("MINIMUM", f("MAXIMUM", y, -1), 1)
    excess = f("MAXIMUM", f("MINIMUM", f("MUL", rest, sign), 0), -1)
    if op.type == "FLOOR_DIV":
        return f("ADD", quotient, excess)
    return f("SUB", rest, f("MUL", excess, y))


@_function("ADD", "DIV", "MUL", "SUB", dtypes=("int32",))
def ActivationToBounds(f: Formula, op: Op, x: Tensor) -> Tensor | str:
    """An int32 op with a fused activation -> the same without, then MAXIMUM and MINIMUM."""
    if (clamp := CLAMPS.get(op.activation)) is None:
        return "it has no activation"
    x = f("MAXIMUM", f(op.type, *op.operands), clamp.low)
    return x if clamp.high == math.inf else f("MINIMUM", x, clamp.high)


@_function("REDUCE_ANY", dtypes=("bool",))
def ReduceAnyToAll(f: Formula, op: Op, x: Tensor) -> Tensor:
    """REDUCE_ANY(x) -> LOGICAL_NOT(REDUCE_ALL(LOGICAL_NOT(x)))."""
    inputs = [f("LOGICAL_NOT", x), op.operands[1]]
    none = f.tensor("bool", op.outputs[0].shape)
    return f("LOGICAL_NOT", f.add(make("REDUCE_ALL", inputs, none, **op.options)))


@_function(*_COMBINING, dtypes=("float32", "int32"))
def UnrollReduction(f: Formula, op: Op, x: Tensor) -> Tensor | str:
    """A reduction -> along each axis, again and again, the first half combined with the second."""
    if not (op.integers(1) and x.shape):
        return "its axes are computed"
    if reason := unreshapable_ends(op):
        return reason
    shape, count = list(x.shape), x.elements // op.outputs[0].elements
    for axis in sorted({axis % len(shape) for axis in op.integers(1)}):
        x = f.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
        odd_ones = []
        while (size := x.shape[1]) > 1:
            half = size // 2
            odd_ones += [_rows(f, x, size - 1, 1)] if size % 2 else []
            x = f(_COMBINING[op.type], _rows(f, x, 0, half), _rows(f, x, half, half))
        for row in odd_ones:
            x = f(_COMBINING[op.type], x, row)
        shape[axis] = 1
    x = f.reshape(x, op.outputs[0].shape)
    return f("DIV", x, count) if op.type == "MEAN" else x


def _rows(f: Formula, x: Tensor, start: int, count: int) -> Tensor:
    part = f.tensor(x.dtype, (x.shape[0], count, x.shape[2]))
    window = integers(part, "begin", [0, start, 0]), integers(part, "size", part.shape)
    return f.add(make("SLICE", [x, *window], part))
