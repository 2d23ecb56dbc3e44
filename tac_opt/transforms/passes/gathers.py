"""Simplifies gathers by what is known of their positions."""

import math
from collections.abc import Callable

import numpy as np

from tac_opt.model import OPEN, Op
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.passes.movement import only_moves
from tac_opt.transforms.rewrite import like, reshape_op, reshaped
from tac_opt.transforms.rewrites.indexing import GatherNdToGather, gather_at, joined_coordinates
from tac_opt.transforms.windows import cut, progression, window_of, window_op

GATHER_TO_SLICE = "GatherToSlice"
JOIN_COORDINATES = "JoinCoordinates"
_GATHERS = ("GATHER", "GATHER_ND")


def slice_gathers(draft: Draft, is_refused: Callable[[Op], bool]) -> None:
    """One that takes everything in order is always a RESHAPE. Others change only if refused."""
    if not any(op.type in _GATHERS for op in draft.ops):
        return
    unsure = draft.unsure_shapes()

    def sliced(op: Op) -> list[Op] | None:
        if not only_moves(op, unsure) or (parts := _as_slice(op)) is None:
            return None
        if all(part.type == "RESHAPE" for part in parts):
            return [reshape_op(op.operands[0], op.outputs[0])]
        return parts if is_refused(op) else None

    draft.sweep(GATHER_TO_SLICE, _GATHERS, sliced)


def join_coordinates(draft: Draft, is_refused: Callable[[Op], bool]) -> None:
    """GATHER_ND(x, CONCATENATION(i, j)) -> GATHER(x, i * width + j), as in sampling a grid."""

    def joined(op: Op) -> list[Op] | None:
        if not only_moves(op, unsure) or GatherNdToGather().mismatch(op) or not is_refused(op):
            return None
        data, indices = op.operands[:2]
        joining, depth = draft.producer(indices), indices.shape[-1]
        if joining is None or joining.type != "CONCATENATION" or indices.dtype != "int32":
            return None
        column = (*indices.sizes[:-1], 1)
        if len(column) < 2 or [tensor.sizes for tensor in joining.operands] != [column] * depth:
            return None
        if joining.options.get("fused_activation_function"):
            return None
        ops: list[Op] = []
        # Along an axis of size 1, every coordinate is 0.
        axes = [axis for axis in range(depth) if data.sizes[axis] != 1] or [0]
        columns = [reshaped(joining.operands[n], lambda shape: shape[:-1], ops) for n in axes]
        return gather_at(op, joined_coordinates(columns, [data.shape[n] for n in axes], ops), ops)

    if any(op.type == "GATHER_ND" for op in draft.ops):
        unsure = draft.unsure_shapes()
        draft.sweep(JOIN_COORDINATES, ["GATHER_ND"], joined)


def _as_slice(op: Op) -> list[Op] | None:
    data, indices, output = op.operands[0], op.input(1), op.outputs[0]
    ops: list[Op] = []
    if op.type == "GATHER":
        window = window_of(op)
    elif indices and indices.is_readable and indices.shape and "int" in indices.dtype:
        depth = indices.shape[-1]
        indexed, inner = data.sizes[:depth], data.sizes[depth:]
        if not 0 < depth == len(indexed) or OPEN in data.sizes:
            return None
        rows = indices.values().reshape(-1, depth)
        if output.sizes != indices.shape[:-1] + inner or ((rows < 0) | (rows >= indexed)).any():
            return None
        count = math.prod(indexed)
        positions = np.asarray(np.ravel_multi_index(tuple(rows.T), indexed))
        if (own := progression(positions, count)) is None:
            return None
        data = reshaped(data, lambda _: (count, math.prod(inner)), ops)
        window = {0: range(count)[own]} if len(rows) < count else {}
    else:
        return None
    if window:
        piece = like(data, "piece", lambda shape: cut(shape, window))
        ops.append(window_op(data, window, piece))
        data = piece
    return None if window is None else [*ops, reshape_op(data, output)]
