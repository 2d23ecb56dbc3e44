"""Rewrites that spell out the axes which an op adds or drops by itself.

The classic GPU delegate takes every first axis for a batch, and changes no rank but in a RESHAPE.
"""
# ruff: noqa: N802

from dataclasses import replace

from tac_opt.model import OPEN, Op, Shape, Tensor
from tac_opt.transforms.axes import FULL_RANK, padded, plain_axis, product, resized, to_full_rank
from tac_opt.transforms.reshapes import (
    UNIT,
    group_axes,
    merged,
    reshaped,
    unreshapable,
    unreshapable_ends,
)
from tac_opt.transforms.rewrite import Built, ending_in, like, rewrite
from tac_opt.transforms.rewrites.broadcasting import BROADCASTING_OPS
from tac_opt.transforms.rewrites.weighted import with_rows
from tac_opt.transforms.versions import remake
from tac_opt.transforms.windows import sliced, window_of


def _unusable_operands(op: Op) -> str | None:
    rank = len(op.outputs[0].shape)
    if rank > FULL_RANK or any(len(tensor.shape) > rank for tensor in op.operands):
        return "it has a tensor above rank 4, or its shapes are not recorded"
    return unreshapable(*op.tensors)


def _shaped_operands(op: Op) -> list[Tensor]:
    """A single value below rank 2 is broadcast alike everywhere, and a select takes no other."""
    return [t for t in op.operands if t.sizes != (1,) and (t.sizes or not t.is_constant)]


@rewrite(*BROADCASTING_OPS, unless=_unusable_operands)
def EqualRanks(op: Op) -> Built:
    """An op that broadcasts -> the same with leading axes of size 1 on operands of lower rank."""
    rank, ops = len(op.outputs[0].shape), list[Op]()
    if not (lower := [tensor for tensor in _shaped_operands(op) if len(tensor.shape) < rank]):
        return "no operand has a lower rank"
    raised = {t: reshaped(t, lambda shape: padded(shape, rank), ops) for t in dict.fromkeys(lower)}
    return [*ops, remake(op, op.with_tensors(raised).inputs, op.outputs)]


@rewrite(*BROADCASTING_OPS, unless=_unusable_operands)
def UnitBatch(op: Op) -> Built:
    """An op that broadcasts -> the same with an axis of 1 in front, between RESHAPEs. At rank 4,
    two neighbours along which the same operands are broadcast become one axis."""
    output, operands, ops = op.outputs[0], _shaped_operands(op), list[Op]()
    if output.sizes[:1] in ((), (1,)) or OPEN in output.sizes:
        return "its first size is 1, or a size is open"
    shapes = [padded(tensor.shape, len(output.shape)) for tensor in operands]
    roles = [
        UNIT if size == 1 else tuple(shape[axis] == 1 for shape in shapes)
        for axis, size in enumerate(output.shape)
    ]
    if len(groups := group_axes(roles, FULL_RANK - 1)) >= FULL_RANK:
        return "no two of its axes are broadcast alike"

    def unbatched(shape: Shape) -> Shape:
        return (1, *merged(shape, groups))

    views = {tensor: reshaped(tensor, unbatched, ops) for tensor in dict.fromkeys(operands)}
    result = like(output, "unbatched", unbatched)
    return ending_in([*ops, remake(op, op.with_tensors(views).inputs, [result])], output)


@rewrite("ADD")
def SwapSummands(op: Op) -> Built:
    """ADD(x, y) of two computed tensors of unequal shape -> ADD(y, x)."""
    if len({tensor.sizes for tensor in op.operands if not tensor.is_constant}) != 2:
        return "it does not add computed tensors of two shapes"
    return [replace(op, inputs=op.inputs[::-1], index=-1)]


@rewrite("MEAN", unless=lambda op: unreshapable(op.outputs[0]))
def KeepMeanAxes(op: Op) -> Built:
    """A MEAN that drops axes -> one with keep_dims, and a RESHAPE."""
    data, output = op.operands[0], op.outputs[0]
    axes = [plain_axis(axis, len(data.shape)) for axis in op.integers(1)]
    if op.options.get("keep_dims") or not axes or None in axes:
        return "it keeps its axes, or they are not constants in range"
    if output.sizes != tuple(size for axis, size in enumerate(data.sizes) if axis not in axes):
        return "its shapes are not recorded"
    ones = {axis: 1 for axis in axes if axis is not None}
    kept = like(data, f"for_{op.name}", lambda shape: resized(shape, ones))
    kept.dtype, kept.quantization = output.dtype, output.quantization
    return ending_in([remake(op, op.inputs, [kept], keep_dims=True)], output)


@rewrite("FULLY_CONNECTED", unless=unreshapable_ends)
def KeepInputAxes(op: Op) -> Built:
    """A FULLY_CONNECTED that merges its input's axes -> one with keep_num_dims, and a RESHAPE."""
    data, weights, output = op.operands[0], op.operands[1].shape, op.outputs[0]
    if op.options.get("keep_num_dims") or len(data.shape) < 3 or len(op.outputs) > 1:
        return "it keeps its input's axes, or also writes a workspace"
    if len(weights) != 2 or data.sizes[-1] != weights[1]:
        return "its input's last size is not the weights' width"
    if output.sizes != (product(data.sizes[:-1]), weights[0]):
        return "its shapes are not recorded"
    kept = like(data, f"for_{op.name}", lambda shape: (*shape[:-1], weights[0]))
    kept.dtype, kept.quantization = output.dtype, output.quantization
    kept.annotations = output.annotations  # since the RESHAPE may go
    return ending_in([with_rows(op, data, kept, keeps_axes=True)], output)


@rewrite("BATCH_MATMUL", unless=_unusable_operands)
def PadMatmul(op: Op) -> Built:
    """A BATCH_MATMUL of computed tensors -> the same with all of one rank, and at least 3."""
    output, ops = op.outputs[0], list[Op]()
    rank = max(3, len(output.shape))
    if op.operands[1].is_constant or all(len(tensor.shape) == rank for tensor in op.tensors):
        return "its right side is a constant, or its tensors have one rank above 2"
    raised = {t: reshaped(t, lambda s: padded(s, rank), ops) for t in dict.fromkeys(op.operands)}
    result = like(output, "batched", lambda shape: padded(shape, rank))
    return ending_in([*ops, remake(op, op.with_tensors(raised).inputs, [result])], output)


@rewrite("SLICE", "STRIDED_SLICE", unless=unreshapable_ends)
def PadWindow(op: Op) -> Built:
    """A slice below rank 4, with any strides and masks -> one at rank 4, between RESHAPEs."""
    added, window, ops = FULL_RANK - len(op.operands[0].shape), window_of(op), list[Op]()
    if added < 1 or window is None:
        return "its rank is not below 4, or its window is not constant"
    image = reshaped(op.operands[0], to_full_rank, ops)
    ops.append(sliced(image, {axis + added: run for axis, run in window.items()}, f"for_{op.name}"))
    ops[-1].outputs[0].quantization = op.outputs[0].quantization
    return ending_in(ops, op.outputs[0])
