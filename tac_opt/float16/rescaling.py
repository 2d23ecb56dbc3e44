"""Gives each float tensor a power of two by which it is stored, so that all fit in float16.

That is exact in float32. Constants take up most changes for nothing, and a MUL does elsewhere.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace

import numpy as np

from tac_opt.float16.algebra import (
    BILINEAR,
    LINEAR,
    factors,
    floats,
    is_float,
    is_square,
    ranked_ops,
)
from tac_opt.float16.constants import SMALL_BYTES, Constants, scaled_name
from tac_opt.float16.levels import Use
from tac_opt.graph.op_types import COMPARISONS, MOVING, RELU
from tac_opt.model import Op, Tensor
from tac_opt.runtime.ranges import Range
from tac_opt.solver.exponents import Constraint, ExponentProblem, Wish
from tac_opt.transforms.passes.draft import Draft, is_pure
from tac_opt.transforms.versions import make

RESCALE = "Rescale"
_ZERO = 0  # the exponent that is always 0
_BLIND = frozenset({"RANK", "SHAPE", "SIGN"})  # to their operand's scale
_ROOTS = {"SQRT": 2, "RSQRT": -2}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Rescaling:
    """The equations that tie one subgraph's exponents together, and the graph for a solution."""

    def __init__(
        self,
        draft: Draft,
        ranges: Mapping[Tensor, Range],
        constants: Constants,
        price: Callable[[Op], int],
        fixed: Collection[Tensor],
        uncut: Collection[Tensor],
    ) -> None:
        """Ops with `fixed` tensors stay as they are, and no MUL may follow an `uncut` one."""
        self._draft, self._ranges, self._constants = draft, ranges, constants
        self._price, self._fixed, self._uncut = price, fixed, uncut
        self._count, self._prices = 1, list[int]()
        self._constraints = [Constraint(((_ZERO, 1),))]
        self._wishes: list[Wish] = []
        self._written: dict[Tensor, int] = {}
        self._read: dict[tuple[Op, Tensor], int] = {}
        self._copies: dict[Tensor, list[int]] = {}
        everywhere = (t for _, op in draft.context.model.all_ops() for t in {*op.operands})
        self._readers = Counter[Hashable](t.packed.data for t in everywhere if t.is_constant)
        # The emulation judges what these read, so that must stay as it is.
        self._ranked = set(ranked_ops(draft.ops))
        for op in draft.ops:
            self._relate(op)

    @property
    def problem(self) -> ExponentProblem:
        constraints, prices = tuple(self._constraints), tuple(self._prices)
        return ExponentProblem(self._count, constraints, prices, tuple(self._wishes))

    def exponents_of(self, use: Use) -> list[int]:
        """The one with which it is written, and those of its copies."""
        tensor, reader = use
        if reader is not None:
            return [self._read.get((reader, tensor), _ZERO)]
        return [*dict.fromkeys([self._written.get(tensor, _ZERO), *self._copies.get(tensor, ())])]

    def waiver(self, price: int) -> int:
        self._prices.append(price)
        return len(self._prices) - 1

    def require(self, exponent: int, low: int, high: int, waivers: tuple[int, ...]) -> None:
        self._constraints.append(Constraint(((exponent, 1),), low, high, waivers))

    def wish(self, exponent: int, low: int, high: int, weight: int) -> None:
        if exponent != _ZERO:
            self._wishes.append(Wish(exponent, low, high, weight))

    def _relate(self, op: Op) -> None:
        operands = [*dict.fromkeys(floats(op.operands))]
        can_scale = self._can_scale(op, operands)
        if op.type in _BLIND and can_scale:
            self._read |= {(op, t): self._written.get(t, _ZERO) for t in operands}
        elif not (can_scale and self._equations(op, operands)):
            for tensor in (tensor for tensor in operands if not tensor.is_constant):
                self._link(op, tensor, _ZERO)

    def _can_scale(self, op: Op, operands: list[Tensor]) -> bool:
        tensors = [*operands, *floats(op.outputs)]
        return (
            bool(operands)
            and is_pure(op)
            and op not in self._ranked
            and not self._draft.is_protected(op)
            and all(t not in self._fixed and (t.is_constant or t in self._ranges) for t in tensors)
            and not any(t.is_quantized and not t.is_constant for t in op.tensors)
        )

    def _equations(self, op: Op, operands: list[Tensor]) -> bool:
        """False if its results do not scale with its operands."""

        def read(position: int) -> int:
            tensor = op.input(position)
            return self._operand(op, tensor) if tensor in operands and tensor else _ZERO

        if op.type in COMPARISONS:
            self._equate((read(0), 1), (read(1), -1))
            return True
        if not op.outputs or not all(map(is_float, op.outputs)):
            return False
        result = self._new()
        if is_square(op):
            self._equate((read(0), 2), (result, -1))
            if op.type == "SQUARED_DIFFERENCE":
                self._equate((read(0), 1), (read(1), -1))
        elif op.type in LINEAR:
            if op.type in MOVING and len(operands) == 1 and not operands[0].is_constant:
                result = self._read[op, operands[0]] = self._written.get(operands[0], _ZERO)
            for tensor in operands:
                self._equate((self._operand(op, tensor), 1), (result, -1))
        elif op.type in BILINEAR or op.type == "DIV":
            left, right, bias = factors(op)
            self._equate(
                (read(left), 1), (read(right), -1 if op.type == "DIV" else 1), (result, -1)
            )
            if op.input(bias) is not None:
                self._equate((read(bias), 1), (result, -1))
        elif op.type in _ROOTS:
            self._equate((read(0), 1), (result, -_ROOTS[op.type]))
        else:
            return False
        if op.activation not in (0, RELU):
            self._equate((result, 1))
        for tensor in op.outputs:
            self._written[tensor] = result
            if tensor in self._draft.roots:
                self._equate((result, 1), waivers=(self._multiplication(tensor),))
                self._copies.setdefault(tensor, []).append(_ZERO)
        return True

    def _operand(self, op: Op, tensor: Tensor) -> int:
        if (op, tensor) in self._read:
            return self._read[op, tensor]
        if not tensor.is_constant:
            return self._link(op, tensor, self._new())
        # A copy of large weights would grow the file.
        is_shared = self._readers[tensor.packed.data] > 1 and tensor.nbytes > SMALL_BYTES
        exponent = _ZERO
        if not is_shared and tensor in self._ranges and self._constants.can_scale(tensor):
            peak = self._ranges[tensor].peak or 1
            self.require(exponent := self._new(), -99, int(math.log2(_FLOAT32_MAX / peak)), ())
        self._read[op, tensor] = exponent
        return exponent

    def _link(self, op: Op, tensor: Tensor, exponent: int) -> int:
        """The op reads the tensor with that exponent, through a MUL if that is not its own."""
        own = self._written.get(tensor, _ZERO)
        is_tied = self._draft.is_protected(op) or tensor in self._uncut or tensor in self._fixed
        waivers = () if is_tied or own == exponent else (self._multiplication(tensor),)
        self._equate((own, 1), (exponent, -1), waivers=waivers)
        self._copies.setdefault(tensor, []).append(exponent)
        self._read[op, tensor] = exponent
        return exponent

    def _new(self) -> int:
        self._count += 1
        self.wish(self._count - 1, 0, 0, 1)
        return self._count - 1

    def _equate(self, *terms: tuple[int, int], waivers: tuple[int, ...] = ()) -> None:
        self._constraints.append(Constraint(terms, waivers=waivers))

    def _multiplication(self, tensor: Tensor) -> int:
        return self.waiver(self._price(_times(tensor, 1, replace(tensor))))

    def apply(self, values: list[int]) -> None:
        """Changes the draft."""
        copies: dict[tuple[Tensor, int], Tensor] = {}

        def held(tensor: Tensor, exponent: int, ops: list[Op]) -> Tensor:
            own = values[self._written.get(tensor, _ZERO)]
            if (tensor, exponent) in copies or exponent == own == 0:
                return copies.get((tensor, exponent), tensor)
            if tensor.is_constant:
                copy = self._constants.scaled(tensor, exponent)
            else:
                name = scaled_name(tensor, exponent)
                copy = replace(tensor, name=name, index=-1, extras=None) if exponent else tensor
            if exponent != own and not tensor.is_constant:
                ops.append(_times(held(tensor, own, ops), exponent - own, copy))
            return copies.setdefault((tensor, exponent), copy)

        def rescaled(op: Op) -> list[Op] | None:
            ops: list[Op] = []
            read = (t for t in op.operands if (op, t) in self._read)
            new = {t: held(t, values[self._read[op, t]], ops) for t in read}
            new |= {t: held(t, values[self._written.get(t, _ZERO)], ops) for t in op.outputs}
            if not ops and all(old is copy for old, copy in new.items()):
                return None
            ops.append(op.with_tensors(new))
            for tensor in self._draft.roots.intersection(op.outputs):
                held(tensor, 0, ops)
            return ops

        self._draft.replace_each(None, rescaled)


def _times(source: Tensor, exponent: int, result: Tensor) -> Op:
    factor = Tensor.constant(f"{result.name}/factor", np.array(2.0**exponent, np.float32))
    return make("MUL", (source, factor), result)
