"""Functions that a CPU may have no kernel for, from those that it has."""

import math

from tac_opt.model import Op, Tensor
from tac_opt.transforms.rewrite import Rewrite, integers, unreshapable
from tac_opt.transforms.substitutes.formula import Formula
from tac_opt.transforms.versions import make

# Abramowitz and Stegun's formula 7.1.26 for erfc, which errs by at most 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_FACTORS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_BOUNDS = {1: (0, None), 2: (-1, 1), 3: (0, 6)}  # by fused activation
_COMBINING = {
    **dict.fromkeys(["MEAN", "SUM"], "ADD"),
    "REDUCE_MAX": "MAXIMUM",
    "REDUCE_MIN": "MINIMUM",
    "REDUCE_PROD": "MUL",
}
_BINARY = ("ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL", "POW", "SUB")
_OPERAND_COUNTS = dict.fromkeys([*_BINARY, *_COMBINING, "REDUCE_ANY"], 2)


class _Function(Rewrite):
    """Of the operands' plain values."""

    dtypes: tuple[str, ...] = ("float32",)

    def mismatch(self, op: Op) -> str | None:
        x = op.operands[0]
        if op.type != "ADD_N" and len(op.operands) != _OPERAND_COUNTS.get(op.type, 1):
            return "it has too few or too many inputs"
        if op.type in _BINARY and op.operands[1].dtype != x.dtype:
            return "its inputs differ in type"
        return None if x.dtype in self.dtypes else f"it is not for {x.dtype}"

    def build(self, op: Op) -> list[Op]:
        formula = Formula(op.outputs[0])
        return formula.ending_in(self.spell(formula, op, op.operands[0]))

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
        raise NotImplementedError


class UnrollGelu(_Function):
    """GELU(x) -> its formula with TANH, or with a series for erf that is as exact as float32."""

    op_types = ("GELU",)

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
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


class ReluToBounds(_Function):
    """RELU_0_TO_1(x) or RELU_N1_TO_1(x) -> MINIMUM(MAXIMUM(x, low), 1)."""

    op_types = ("RELU_0_TO_1", "RELU_N1_TO_1")

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
        return f("MINIMUM", f("MAXIMUM", x, 0 if op.type == "RELU_0_TO_1" else -1), 1)


class SignToComparisons(_Function):
    """SIGN(x) -> (x > 0) - (x < 0)."""

    op_types = ("SIGN",)
    dtypes = ("float32", "int32")

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
        return f("SUB", *(f.cast(f(test, x, 0), x.dtype) for test in ("GREATER", "LESS")))


class PowToExp(_Function):
    """POW(x, y) -> EXP(y * LOG(ABS(x))), with the sign that a whole y gives a negative x."""

    op_types = ("POW",)

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
        y = op.operands[1]
        size = f("EXP", f("MUL", y, f("LOG", f("ABS", x))))
        size = f("SELECT_V2", f("EQUAL", y, 0), 1, size)
        sign = f("SUB", 1, f("MUL", f("FLOOR_MOD", y, 2), 2))
        sign = f("SELECT_V2", f("NOT_EQUAL", f("FLOOR", y), y), math.nan, sign)
        return f("SELECT_V2", f("LESS", x, 0), f("MUL", sign, size), size)


class UnrollIntegerOp(_Function):
    """An int32 ABS, ADD_N, NEG, FLOOR_DIV or FLOOR_MOD -> the same from ADD, SUB, MUL and DIV."""

    op_types = ("ABS", "ADD_N", "FLOOR_DIV", "FLOOR_MOD", "NEG")
    dtypes = ("int32",)

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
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


class ActivationToBounds(_Function):
    """An int32 op with a fused activation -> the same without, then MAXIMUM and MINIMUM."""

    op_types = ("ADD", "DIV", "MUL", "SUB")
    dtypes = ("int32",)

    def mismatch(self, op: Op) -> str | None:
        is_bounded = op.activation in _BOUNDS
        return super().mismatch(op) if is_bounded else "it has no activation"

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
        low, high = _BOUNDS[op.activation]
        x = f("MAXIMUM", f(op.type, *op.operands), low)
        return x if high is None else f("MINIMUM", x, high)


class ReduceAnyToAll(_Function):
    """REDUCE_ANY(x) -> LOGICAL_NOT(REDUCE_ALL(LOGICAL_NOT(x)))."""

    op_types = ("REDUCE_ANY",)
    dtypes = ("bool",)

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
        inputs = [f("LOGICAL_NOT", x), op.operands[1]]
        none = f.tensor("bool", op.outputs[0].shape)
        return f("LOGICAL_NOT", f.add(make("REDUCE_ALL", inputs, none, **op.options)))


class UnrollReduction(_Function):
    """A reduction -> along each axis, again and again, the first half combined with the second."""

    op_types = tuple(_COMBINING)
    dtypes = ("float32", "int32")

    def mismatch(self, op: Op) -> str | None:
        x = op.operands[0]
        if not (op.integers(1) and x.shape):
            return "its axes are computed"
        return super().mismatch(op) or unreshapable(x, op.outputs[0])

    def spell(self, f: Formula, op: Op, x: Tensor) -> Tensor:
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
