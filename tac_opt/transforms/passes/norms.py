"""Normalizations and means in forms that stay within float16, whatever their input."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from tac_opt.graph.use_def import UseDef
from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import resized
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.patterns import PREVIOUS, Chain, Node, OneOf, matches
from tac_opt.transforms.precision.narrow import float_values
from tac_opt.transforms.reshapes import reshaped, unreshapable
from tac_opt.transforms.rewrite import emit, ending_in, integers, like, reshape_op
from tac_opt.transforms.versions import make

SAFE_NORM, STAGED_MEAN = "SafeNorm", "StagedMean"
_LEAST_PEAK = 2.0**-14  # that float16 is sure to hold
_REDUCTIONS = ("MEAN", "SUM")
_WITH_A_FLOOR = ("ADD", "MAXIMUM")  # whose constant is an epsilon
_SCALED_BY = {"RSQRT": "MUL", "SQRT": "DIV"}  # the op that applies each root
_SQUARE = OneOf(
    Node(("SQUARE", "SQUARED_DIFFERENCE"), "x"), Node("MUL", "x", "x"), Node("POW", "x", 2)
)


def _is_plain_float(tensor: Tensor) -> bool:
    return tensor.packed.is_readable and tensor.dtype == "float32"


_KEEPING_SCALE = OneOf(
    Node((*_WITH_A_FLOOR, "MUL", "DIV"), PREVIOUS, _is_plain_float),
    Node((*_REDUCTIONS, "RESHAPE"), PREVIOUS),
)
_NORM = Node(_SCALED_BY, Chain(_KEEPING_SCALE, _SQUARE))


class Norm(NamedTuple):
    """The ops from a square to the root of its mean or sum."""

    chain: list[Op]
    # The RESHAPEs of the root, and the ops that multiply or divide by it. Empty if others read it.
    tail: list[Op]

    @property
    def ops(self) -> list[Op]:
        return self.chain + self.tail

    @property
    def inner(self) -> list[Tensor]:
        """The tensors that its safe form does without."""
        inside = self.chain + [op for op in self.tail if op.type == "RESHAPE"]
        return [op.outputs[0] for op in (inside if self.tail else self.chain[:-1])]


def find_norms(uses: UseDef) -> Iterator[Norm]:
    roots = (op for op in uses.ops if op.type in _SCALED_BY)
    for match in (match for op in roots for match in islice(matches(_NORM, op, uses), 1)):
        square, *later = chain = list(match.ops[::-1])
        reductions = [op for op in later if op.type in _REDUCTIONS]
        if not reductions or not all(op.integers(1) for op in reductions):
            continue
        first = chain.index(reductions[0])
        grows = any(op.outputs[0].elements > _previous(op).elements for op in later)
        grows |= square.type == "POW" and square.operands[0].shape != square.outputs[0].shape
        is_fixed = not unreshapable(*(op.outputs[0] for op in chain[first:]))
        is_early = all(op.type == "RESHAPE" for op in chain[1:first])
        is_staged = later[first - 1 : first - 1 + len(reductions)] == reductions and all(
            len(op.outputs[0].shape) == len(op.operands[0].shape) for op in reductions[:-1]
        )
        is_float = all(op.outputs[0].dtype == "float32" for op in chain)
        if is_float and is_fixed and is_early and is_staged and not grows:
            yield Norm(chain, _tail(chain[-1], uses))


def _previous(op: Op) -> Tensor:
    return next((tensor for tensor in op.operands if not tensor.is_constant), op.operands[0])


def _tail(root: Op, uses: UseDef) -> list[Op]:
    tail, carriers = [], [root.outputs[0]]
    for carrier in carriers:
        for op in uses.readers(carrier):
            others = [tensor for tensor in op.operands if tensor not in carriers]
            if op.type == "RESHAPE" and not unreshapable(op.outputs[0]):
                carriers.append(op.outputs[0])
            elif (
                op.type != _SCALED_BY[root.type]
                or len(others) != 1
                or op in tail
                or others[0].is_constant
                or (op.type == "DIV" and others[0] is not op.operands[0])
            ):
                return []
            tail.append(op)
    return tail if uses.outputs.isdisjoint(carriers) else []


def make_norms_safe(draft: Draft, overflows: Callable[[Op], bool]) -> None:
    """Those with an op that `overflows`."""
    forms: dict[Op, list[Op]] = {}
    for norm in find_norms(draft.uses):
        is_chosen = any(map(overflows, norm.chain))
        if is_chosen and not any(draft.is_protected(op) or op in forms for op in norm.ops):
            forms |= safe_norm(norm)
    draft.replace_each({op.type for op in forms}, forms.get)


def safe_norm(norm: Norm) -> dict[Op, list[Op]]:
    """x * RSQRT(MEAN(x²) + e) -> u * RSQRT(MEAN(u²) + e / m²), where u = x / m, and m is the
    largest magnitude in each row of x. Returns the ops that take the place of each."""
    square, *middle, root = norm.chain
    first = next(n for n, op in enumerate(middle) if op.type in _REDUCTIONS)
    floors = [t for op in middle if op.type in _WITH_A_FLOOR for t in op.operands if t.is_constant]
    epsilon = max((float(np.abs(float_values(floor)).max()) for floor in floors), default=0)
    least = float(np.float32(max(math.sqrt(epsilon), _LEAST_PEAK)))
    forms: dict[Op, list[Op]] = {op: [] for op in norm.ops}
    data, ops = square.operands[0], forms[square]
    if square.type == "SQUARED_DIFFERENCE":
        data = emit(ops, make("SUB", square.inputs, like(square.outputs[0], "difference")))
    for op in middle[:first]:
        rows = like(op.outputs[0], "rows")
        data = emit(forms[op], op.with_tensors({op.operands[0]: data, op.outputs[0]: rows}))
    ops = forms[middle[first]]
    axes = {a % len(data.shape) for op in middle if op.type in _REDUCTIONS for a in op.integers(1)}
    peak = like(data, "peak", partial(resized, sizes=dict.fromkeys(axes, 1)))
    sizes = emit(ops, make("ABS", [data], like(data, "sizes")))
    ops.append(make("REDUCE_MAX", (sizes, integers(peak, "axes", [*axes])), peak, keep_dims=True))
    peak = emit(ops, make("MAXIMUM", (peak, _number(peak, least)), like(peak, "floored")))
    unit = emit(ops, make("DIV", (data, peak), like(data, "unit")))
    value = emit(ops, make("SQUARE", [unit], like(data, "unit_squares")))

    def peak_beside(tensor: Tensor, ops: list[Op]) -> Tensor:
        if tensor.shape == peak.shape:
            return peak
        return emit(ops, reshape_op(peak, like(tensor, f"peak_{len(ops)}")))

    for op in [*middle[first:], root]:
        ops = forms[op]
        new = {_previous(op): value, op.outputs[0]: like(op.outputs[0], "of_units")}
        for floor in (t for t in op.operands if op.type in _WITH_A_FLOOR and t.is_constant):
            ratio = make(
                "DIV", (_number(value, least), peak_beside(value, ops)), like(value, "ratio")
            )
            new[floor] = emit(ops, make("SQUARE", [emit(ops, ratio)], like(value, "epsilon")))
            if not np.allclose(rest := float_values(floor) / least**2, 1, rtol=3e-7, atol=0):
                scaled = like(op.outputs[0], "epsilon")
                new[floor] = emit(ops, make("MUL", (new[floor], _number(scaled, rest)), scaled))
        value = emit(ops, op.with_tensors(new))
    if not norm.tail:
        undoing = "DIV" if root.type == "RSQRT" else "MUL"
        ops.append(make(undoing, (value, peak_beside(value, ops)), root.outputs[0]))
    roots = {root.outputs[0]: value}
    for op in norm.tail:
        ops, carrier = forms[op], next(tensor for tensor in op.operands if tensor in roots)
        new = {carrier: roots[carrier]}
        if op.type == "RESHAPE":
            roots[op.outputs[0]] = new[op.outputs[0]] = like(op.outputs[0], "of_units")
        elif (other := next(t for t in op.operands if t not in roots)) is data and (
            carrier.shape == peak.shape
        ):
            new[other] = unit
        else:
            shrunk = like(op.outputs[0], "unit")
            new[other] = emit(ops, make("DIV", (other, peak_beside(carrier, ops)), shrunk))
        ops.append(op.with_tensors(new))
    return forms


def _number(beside: Tensor, values: object) -> Tensor:
    return Tensor.constant(f"{beside.name}/number", np.array(values, np.float32))


def staged_mean(op: Op) -> list[Op] | None:
    """A MEAN of many values -> a MEAN of the MEANs of their runs, whose sums are all short."""
    data, result = op.operands[0], op.outputs[0]
    axes = sorted({axis % len(data.shape) for axis in op.integers(1)}) if data.shape else []
    long, ops = [axis for axis in axes if data.shape[axis] > 1], list[Op]()
    if len(long) > 1:
        axis = long[-1]
        runs = like(data, "runs", partial(resized, sizes={axis: 1}))
        inner = make("MEAN", (data, integers(runs, "axes", [axis])), runs, keep_dims=True)
        return [inner, replace(op, inputs=(runs, *op.inputs[1:]), index=-1)]
    if not long or OPEN in data.sizes or unreshapable(data, result):
        return None
    size, before = data.shape[long[0]], math.prod(data.shape[: long[0]])
    count = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    if count == 1:
        return None
    shape = (before, count, size // count, data.elements // (before * size))
    value = reshaped(data, lambda _: shape, ops)
    for axis in (2, 1):
        mean = like(value, "mean", partial(resized, sizes={axis: 1}))
        value = emit(
            ops, make("MEAN", (value, integers(mean, "axes", [axis])), mean, keep_dims=True)
        )
    return ending_in(ops, result)
