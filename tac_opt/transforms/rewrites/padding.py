"""Rewrites of paddings, and of the ops that read them."""
# ruff: noqa: N802

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.graph.annotations import PADDED, REPADDED, SOILED
from tac_opt.model import OPEN, Buffer, Op, Quantization, Shape, Tensor
from tac_opt.transforms.axes import FULL_RANK, resized, to_full_rank
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.reshapes import reshaped, unreshapable, unreshapable_ends
from tac_opt.transforms.rewrite import Built, emit, ending_in, integers, like, rewrite
from tac_opt.transforms.rewrites.broadcasting import MAX_BROADCAST_BYTES
from tac_opt.transforms.versions import make, remake

_MOST_PARTS = 5  # of a CONCATENATION that XNNPACK takes


@rewrite("PAD", "PADV2", "MIRROR_PAD", unless=unreshapable_ends)
def PadPadding(op: Op) -> Built:
    """A PAD, PADV2 or MIRROR_PAD below rank 4 -> the same at rank 4, between RESHAPEs."""
    rank, ops = len(op.operands[0].shape), list[Op]()
    if not 0 < rank < FULL_RANK or len(op.integers(1)) != 2 * rank:
        return "its rank is not below 4, or its paddings are not constant"
    data = reshaped(op.operands[0], to_full_rank, ops)
    result = like(op.outputs[0], "padded", to_full_rank)
    result.annotations |= op.outputs[0].annotations & {SOILED}
    rows = np.array([0, 0] * FULL_RANK + op.integers(1), np.int32).reshape(-1, 2)[-FULL_RANK:]
    inputs = (data, Tensor.constant(f"{result.name}/paddings", rows), *op.inputs[2:])
    return ending_in([*ops, remake(op, inputs, [result])], op.outputs[0])


def _unknown_amounts(op: Op) -> str | None:
    amounts = op.integers(1)
    if len(amounts) != 2 * len(op.operands[0].shape) or not any(amounts) or min(amounts) < 0:
        return "its paddings are not constant, or add nothing"
    return None


def _unusable_amounts(op: Op) -> str | None:
    return _unknown_amounts(op) or unreshapable_ends(op)


def _amounts_by_axis(op: Op) -> dict[int, list[int]]:
    """What it adds before and after, along each axis that it pads."""
    rows = enumerate(np.reshape(op.integers(1), (-1, 2)).tolist())
    return {axis: amounts for axis, amounts in rows if any(amounts)}


@rewrite("PAD", "PADV2", unless=_unusable_amounts)
def PadToConcat(op: Op) -> Built:
    """A PAD or PADV2 -> for each padded axis, a CONCATENATION with constants."""
    data, output, value, ops = op.operands[0], op.outputs[0], op.input(2), list[Op]()
    if value is not None and not (value.is_readable and value.elements == 1):
        return "its value is not a constant"
    if output.dtype not in np.sctypeDict or OPEN in data.sizes:
        return "its values are packed, or its sizes are not fixed"
    if len({tensor.encoding[2] for tensor in (data, output, value or output)}) > 1:
        return "its tensors are quantized differently"
    if output.nbytes - data.nbytes > MAX_BROADCAST_BYTES:
        return "its padding is too large to store"
    zero = output.quantization.zero_points.sum() if output.quantization else 0
    fill = value.values().item() if value else zero
    for axis, amounts in _amounts_by_axis(op).items():
        before, after = ([filled(data, axis, size, fill)] if size else [] for size in amounts)
        shape = resized(data.shape, {axis: data.shape[axis] + sum(amounts)})
        wider = replace(like(output, f"axis{axis}"), shape=shape)
        data = emit(ops, make("CONCATENATION", [*before, data, *after], wider, axis=axis))
    return ending_in(ops, output)


@rewrite("PAD", unless=_unusable_amounts)
def PadWholeRows(op: Op) -> Built:
    """A PAD that leaves the channels alone -> the same with those merged into the axis before."""
    data, amounts, ops = op.operands[0], np.reshape(op.integers(1), (-1, 2)), list[Op]()
    if len(amounts) < 2 or amounts[-1].any() or not amounts[-2].any() or OPEN in data.sizes[-2:]:
        return "it pads the last axis or not the one before, or their sizes are open"

    def merged(shape: Shape) -> Shape:
        return (*shape[:-2], shape[-2] * shape[-1])

    rows, result = reshaped(data, merged, ops), like(op.outputs[0], "rows", merged)
    amounts[-2] *= data.shape[-1]
    margins = Tensor.constant(f"{result.name}/paddings", amounts[:-1].astype(np.int32))
    return ending_in([*ops, remake(op, (rows, margins), [result])], op.outputs[0])


@rewrite("MIRROR_PAD", unless=_unusable_amounts)
def MirrorPadToGather(op: Op) -> Built:
    """MIRROR_PAD -> for each padded axis, a GATHER of the mirrored positions."""
    data, by_axis, ops = op.operands[0], _amounts_by_axis(op), list[Op]()
    if any(data.sizes[axis] == OPEN for axis in by_axis):
        return "it pads an open size"
    if max(op.integers(1)) > max(data.shape):
        return "it pads too far"
    for axis, amounts in by_axis.items():
        positions = np.arange(data.shape[axis])
        picks = np.pad(positions, amounts, "symmetric" if op.options.get("mode") else "reflect")
        wider = like(data, f"mirrored{axis}", partial(resized, sizes={axis: len(picks)}))
        inputs = data, integers(wider, "picks", picks.tolist())
        data = emit(ops, make("GATHER", inputs, wider, axis=axis))
    return ending_in(ops, op.outputs[0])


@rewrite("MIRROR_PAD", unless=_unknown_amounts)
def MirrorPadToSlices(op: Op) -> Built:
    """MIRROR_PAD -> for each padded axis, a CONCATENATION with slices counted from either end."""
    data, ops, skipped = op.operands[0], list[Op](), int(not op.options.get("mode"))
    if max(op.integers(1)) > _MOST_PARTS:
        return "it pads too far"
    if not len(data.sizes) == len(data.shape) <= FULL_RANK or not data.elements:
        return "its input is empty, or has no recorded shape or a high rank"
    if data.encoding[2] != op.outputs[0].encoding[2] or data.scale_count > 1:
        return "its tensors are quantized differently, or by channel"

    def joined(parts: list[Tensor], axis: int, role: str) -> Tensor:
        sizes = [part.sizes[axis] for part in parts]
        whole = like(parts[0], role)
        whole.shape = resized(whole.shape, {axis: sum(part.shape[axis] for part in parts)})
        signature = resized(whole.sizes, {axis: OPEN if OPEN in sizes else sum(sizes)})
        whole.shape_signature = signature * (OPEN in signature)
        return emit(ops, make("CONCATENATION", parts, whole, axis=axis))

    for axis, (before, after) in _amounts_by_axis(op).items():
        if data.sizes[axis] != OPEN and max(before, after) + skipped > data.shape[axis]:
            return "it pads too far"
        starts = range(before + skipped - 1, skipped - 1, -1)
        ends = range(-1 - skipped, -1 - skipped - after, -1)
        sides = [[emit(ops, _one_of(data, axis, at)) for at in side] for side in (starts, ends)]
        if before + after >= _MOST_PARTS:
            sides = [[joined(side, axis, "side")] if side[1:] else side for side in sides]
        data = joined([*sides[0], data, *sides[1]], axis, "mirrored")
    return [*ops[:-1], ops[-1].with_tensors({data: op.outputs[0]})]


def _one_of(data: Tensor, axis: int, position: int) -> Op:
    """It holds for any size, also along the other axes."""
    piece = like(data, f"axis{axis}_at{position}", partial(resized, sizes={axis: 1}))
    zeros, others = (0,) * len(data.shape), (1 << len(data.shape)) - 1 - (1 << axis)
    begin = integers(piece, "begin", resized(zeros, {axis: position}))
    end = integers(piece, "end", resized(zeros, {axis: position + 1}))
    inputs = data, begin, end, integers(piece, "strides", [1] * len(zeros))
    to_the_end = others | (position == -1) << axis
    return make("STRIDED_SLICE", inputs, piece, begin_mask=others, end_mask=to_the_end)


def filled(beside: Tensor, axis: int, size: int, value: float) -> Tensor:
    """A constant of one value, which can be joined to the other tensor along that axis."""
    block = like(beside, f"fill{axis}_{size}", lambda shape: resized(shape, {axis: size}))
    block.data = Buffer.lazy(block.nbytes, lambda: np.full(block.shape, value, block.dtype))
    return block


@rewrite("ADD", "AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")
def CopyPaddedInput(op: Op) -> Built:
    """An op that reads a padding -> the same on that padding times 1."""
    paddings = (tensor for tensor in op.operands if tensor.annotations & {*PADDED, REPADDED})
    copies, ops = {tensor: like(tensor, f"for_{op.name}") for tensor in paddings}, []
    for tensor, copy in copies.items():
        if tensor.dtype != "float32" and not is_eight_bit(tensor):
            return "the padding is neither float32 nor 8-bit"
        scale = tensor.quantization and Quantization.of(1)
        one = Tensor.constant(f"{copy.name}/one", np.ones(1, tensor.dtype), scale)
        ops.append(make("MUL", (tensor, one), copy, fused_activation_function=0))
    return [*ops, replace(op.with_tensors(copies), index=-1)] if ops else "it reads no padding"


@rewrite("TOPK_V2", unless=lambda op: unreshapable(op.operands[0]))
def PadTopK(op: Op) -> Built:
    """TOPK_V2(x) -> the same on x padded with minus infinity, to rows of a multiple of 4."""
    data = op.operands[0]
    if data.dtype != "float32" or len(op.outputs) != 2 or not data.shape:
        return "it is not a float32 op"
    last, added = len(data.shape) - 1, -data.shape[-1] % 4
    if OPEN in data.sizes or not added:
        return "its sizes are not fixed, or its rows are a multiple of 4"
    if 3 * data.nbytes > MAX_BROADCAST_BYTES * data.shape[-1]:
        return "its padding is too large to store"
    wider = like(data, f"for_{op.name}", lambda shape: (*shape[:-1], shape[-1] + added))
    # Not a PADV2, whose value a GPU writes into a program that cannot hold an infinity.
    padding = make("CONCATENATION", (data, filled(data, last, added, -math.inf)), wider, axis=last)
    return [padding, remake(op, (wider, *op.inputs[1:]), op.outputs)]
