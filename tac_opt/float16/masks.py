"""Attention masks of minus infinity or the least float, as numbers that float16 holds.

A mask of -32,768 leaves a softmax as it is, to the last bit, while the scores stay within a quarter
of that: each masked exponential is 0 either way. Only a row that is masked throughout differs,
since a huge mask absorbs its scores, so such sums get a floor that absorbs them too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tac_opt.float16.algebra import FLOAT16_MAX, floats, is_float
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import COMPARISONS, MOVING, PRODUCTS
from tac_opt.model import Buffer, Op, Tensor
from tac_opt.runtime.ranges import Range
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.precision.narrow import float_values
from tac_opt.transforms.rewrite import emit, like
from tac_opt.transforms.versions import make

FINITE_MASK = "FiniteMask"
DEPTH = 2.0**15
_LARGEST_SCORE = DEPTH / 16  # on the samples, which leaves room for others
_LEAST_SCALE = 1 / 32  # of a product after the mask
_ABSORBING = 1e9  # a float32 this large swallows the scores that are added to it
_KEEPING_FLAGS = MOVING.union(["ADD", "MUL", "NEG", "SUB"])


@dataclass(eq=False)
class Mask:
    """One source of huge values, and all that it reaches on its way to softmaxes."""

    source: Tensor  # a constant or an input
    absorbs: bool
    depths: dict[Tensor, float] = field(default_factory=dict)  # what a masked place will hold
    sums: set[Tensor] = field(default_factory=set)  # with scores
    is_sound: bool = True  # whether the change is shown to leave the results alone


def find_masks(draft: Draft, ranges: Mapping[Tensor, Range]) -> list[Mask]:
    """Those that can be made finite."""
    if not any(op.type == "SOFTMAX" for op in draft.ops):
        return []
    masks: list[Mask] = []
    carried: dict[Tensor, Mask] = {}
    flags = _flags(draft)
    for op in draft.ops:
        for tensor in (t for t in op.operands if is_float(t) and t not in carried):
            is_source = tensor.is_constant or draft.uses.producer(tensor) is None
            if is_source and (extreme := _extreme(op, tensor, ranges)):
                absorbs = abs(extreme) >= _ABSORBING and _needs_floor(tensor, extreme)
                masks.append(Mask(tensor, absorbs, {tensor: math.copysign(DEPTH, extreme)}))
                carried[tensor] = masks[-1]
        met = [*dict.fromkeys(carried[t] for t in op.operands if t in carried)]
        for mask in met:
            depth = _depth_after(op, mask, ranges, flags)
            is_end = op.type == "SOFTMAX" and depth is not None
            is_free = not (draft.is_protected(op) or op.activation)
            mask.is_sound &= depth is not None and len(met) == 1 and is_free
            if depth is not None and not is_end:
                mask.depths |= dict.fromkeys(op.outputs, depth)
                carried |= dict.fromkeys(op.outputs, mask)
    return [mask for mask in masks if mask.is_sound and draft.roots.isdisjoint(mask.depths)]


def _extreme(op: Op, tensor: Tensor, ranges: Mapping[Tensor, Range]) -> float | None:
    """Its value beyond float16, if it has such of just one sign."""
    if op.type in PRODUCTS or op.type == "EMBEDDING_LOOKUP" or (seen := ranges.get(tensor)) is None:
        return None
    low, high = seen.ends
    if (low < -FLOAT16_MAX) == (high > FLOAT16_MAX):
        return None
    return low if low < -FLOAT16_MAX else high


def _needs_floor(source: Tensor, extreme: float) -> bool:
    """A row of minus infinities is NaN anyway, and a causal mask leaves every row a value."""
    if source.is_constant and source.elements > 1 and source.shape[-1] > 1:
        return bool((abs(float_values(source)) > FLOAT16_MAX).all(-1).any())
    return math.isfinite(extreme) or not source.is_constant


def _flags(draft: Draft) -> set[Tensor]:
    """The tensors that may say which places to mask: no layer has had a part in them."""
    flags = {t for op in draft.ops for t in op.operands if draft.uses.producer(t) is None}
    for op in draft.ops:
        is_whole = op.type in COMPARISONS or (op.type == "CAST" and not floats(op.operands))
        if is_whole or (op.type in _KEEPING_FLAGS and flags.issuperset(floats(op.operands))):
            flags.update(op.outputs)
    return flags


def _depth_after(
    op: Op, mask: Mask, ranges: Mapping[Tensor, Range], flags: set[Tensor]
) -> float | None:
    """None if the op might tell the finite mask from the huge one."""
    masked = [tensor for tensor in op.operands if tensor in mask.depths]
    others = [tensor for tensor in floats(op.operands) if tensor not in mask.depths]
    depth, factor = mask.depths[masked[0]], single_float(others[0]) if others else None
    scale = abs(depth) / DEPTH
    if op.type == "SOFTMAX":
        return depth if -depth * op.options.get("beta", 1) >= DEPTH * _LEAST_SCALE else None
    if op.type in ("MUL", "DIV") and len(masked) == 1 and factor:
        if op.type == "DIV" and op.operands[0] is not masked[0]:
            return None
        depth *= factor if op.type == "MUL" else 1 / factor
        return depth if _LEAST_SCALE * DEPTH <= abs(depth) <= DEPTH else None
    if op.type == "MUL" and masked == [mask.source] and mask.source.elements == 1:
        seen = ranges.get(others[0]) if others and others[0] in flags else None
        if seen is None or seen.peak > 2 or not mask.source.is_constant:
            return None
        return -depth if seen.low < 0 and seen.high <= 0 else depth
    if not all(t in ranges and ranges[t].peak <= _LARGEST_SCORE * scale for t in others):
        return None
    if op.type in ("ADD", "SUB") and len(masked) == 1:
        mask.sums.add(op.outputs[0])
        is_subtracted = op.type == "SUB" and op.operands[1] is masked[0]
        return -depth if is_subtracted else depth
    is_alike = len({mask.depths[tensor] for tensor in masked}) == 1
    return depth if op.type in MOVING and is_alike else None


def make_finite(draft: Draft, masks: list[Mask]) -> None:
    """Each masked tensor gets a new name, since it holds other values."""
    owners = {tensor: mask for mask in masks for tensor in mask.depths}
    finite: dict[Tensor, Tensor] = {}
    floors: dict[tuple[Tensor, float], Tensor] = {}

    def floor_under(masked: Tensor, depth: float, ops: list[Op]) -> Tensor:
        """A quarter of the depth where nothing is masked, and three quarters elsewhere."""
        if (masked, depth) not in floors:
            half = math.copysign(0.5, depth * owners[masked].depths[masked])
            halved = emit(ops, _with_number("MUL", finite[masked], half, "halved"))
            floors[masked, depth] = emit(ops, _with_number("ADD", halved, depth / 4, "floor"))
        return floors[masked, depth]

    def rewritten(op: Op) -> list[Op] | None:
        if not (masked := [tensor for tensor in op.operands if tensor in owners]):
            return None
        mask, ops = owners[masked[0]], list[Op]()
        if mask.source not in finite:
            finite[mask.source] = _clamped(mask, ops)
        finite.update({t: like(t, "finite") for t in op.outputs if t in owners})
        ops.append(op.with_tensors({t: finite[t] for t in op.tensors if t in finite}))
        if mask.absorbs and (total := op.outputs[0]) in mask.sums:
            floor = floor_under(masked[0], depth := mask.depths[total], ops)
            bounding = "MAXIMUM" if depth < 0 else "MINIMUM"
            finite[total] = emit(ops, make(bounding, (finite[total], floor), like(total, "level")))
        return ops

    draft.replace_each(None, rewritten)


def _clamped(mask: Mask, ops: list[Op]) -> Tensor:
    source, depth = mask.source, mask.depths[mask.source]
    if not source.is_constant:
        return emit(
            ops, _with_number("MAXIMUM" if depth < 0 else "MINIMUM", source, depth, "finite")
        )
    data = Buffer.lazy(source.nbytes, lambda: np.clip(float_values(source), -DEPTH, DEPTH))
    return Tensor(f"{source.name}/finite", "float32", source.shape, data=data)


def _with_number(op_type: str, tensor: Tensor, number: float, role: str) -> Op:
    constant = Tensor.constant(f"{tensor.name}/{role}/number", np.array(number, np.float32))
    return make(op_type, (tensor, constant), like(tensor, role))
