"""Rewrites of a BATCH_MATMUL's operands."""
# ruff: noqa: N802

import math
from dataclasses import replace

import numpy as np

from tac_opt.model import OPEN, Buffer, Op, Tensor
from tac_opt.transforms.axes import FULL_RANK, padded, to_full_rank
from tac_opt.transforms.reshapes import reshaped
from tac_opt.transforms.rewrite import Built, emit, ending_in, like, rewrite
from tac_opt.transforms.rewrites.broadcasting import (
    MAX_BROADCAST_BYTES,
    flipped,
    transpose_matrices,
    unusable_matrices,
)
from tac_opt.transforms.versions import make, remake
from tac_opt.transforms.windows import sliced


@rewrite("BATCH_MATMUL", unless=unusable_matrices)
def TransposeMatmulOperands(op: Op) -> Built:
    """A BATCH_MATMUL with adj_x or adj_y -> a plain one on transposed operands."""
    flags, ops = [op.options.get("adj_x"), op.options.get("adj_y")], list[Op]()
    if not any(flags):
        return "it transposes neither side"
    inputs = [
        _transposed(t, ops) if flag else t for t, flag in zip(op.operands, flags, strict=True)
    ]
    return [*ops, remake(op, inputs, op.outputs, adj_x=False, adj_y=False)]


def _transposed(matrices: Tensor, ops: list[Op]) -> Tensor:
    stored = matrices.packed
    if not stored.is_readable or stored.dtype == "int4" or stored.scale_count > 1:
        return emit(ops, transpose_matrices(matrices))
    turned = like(stored, "transposed", flipped)
    turned.data = Buffer.lazy(stored.nbytes, lambda: stored.values().swapaxes(-1, -2))
    if matrices.weight_op is None:
        return turned
    result = like(matrices, "transposed", flipped)
    result.weight_op = replace(matrices.weight_op, inputs=(turned,), outputs=(result,), index=-1)
    return result


@rewrite("BATCH_MATMUL", unless=unusable_matrices)
def DropConstantBatch(op: Op) -> Built:
    """A BATCH_MATMUL by a constant with batch axes of size 1 -> one by a plain matrix."""
    (left, right), output, ops = op.operands, op.outputs[0], list[Op]()
    if not right.is_constant or len(right.shape) == 2 or math.prod(right.shape[:-2]) != 1:
        return "its right side is not one constant matrix with batch axes"
    matrix = reshaped(right, lambda shape: shape[-2:], ops)
    result = like(output, "product", lambda shape: shape[-len(left.shape) :])
    return ending_in([*ops, remake(op, (left, matrix), [result])], output)


@rewrite("BATCH_MATMUL", unless=unusable_matrices)
def ComputeConstant(op: Op) -> Built:
    """A BATCH_MATMUL with a constant c -> the same on c - 0, which counts as computed."""
    constant, other = sorted(op.operands, key=lambda tensor: not tensor.is_constant)
    if not constant.is_constant or other.is_constant or constant.dtype != other.dtype:
        return "it has not just one constant, of the other side's type"
    if constant is op.operands[1] and math.prod(constant.shape[:-2]) == 1:
        return "its constant is one matrix on the right"
    if constant.nbytes > MAX_BROADCAST_BYTES or len(op.outputs[0].shape) > FULL_RANK:
        return "its constant is too large, or its rank is above 4"
    if OPEN in other.sizes or constant.dtype == "int16":
        return "its sizes are not fixed, or it has 16 bits"
    ops: list[Op] = []
    raised = reshaped(constant, lambda shape: padded(shape, len(other.shape)), ops)
    copy = computed_copy(raised, other, f"for_{op.name}", ops)
    return [*ops, remake(op, op.with_tensors({constant: copy}).inputs, op.outputs)]


def computed_copy(constant: Tensor, source: Tensor, role: str, ops: list[Op]) -> Tensor:
    """The constant less a zero, which is the padding of any one value of a computed `source`."""
    image = reshaped(source, to_full_rank, ops)
    value = emit(ops, sliced(image, dict.fromkeys(range(FULL_RANK), range(1)), role))
    pair = like(value, "padded", lambda _: (1, 1, 2, 1))
    amounts = np.array([[0, 0], [0, 0], [0, 1], [0, 0]], np.int32)
    ops.append(make("PAD", (value, Tensor.constant(f"{pair.name}/amounts", amounts)), pair))
    zero = emit(ops, sliced(pair, {2: range(1, 2)}, "zero"))
    block = reshaped(constant, lambda s: (1, math.prod(s[:-2]), *padded(s, 2)[-2:]), ops)
    copy = emit(ops, make("SUB", (block, zero), like(block, role)))
    return reshaped(copy, lambda _: constant.shape, ops)
