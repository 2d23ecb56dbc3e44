"""Turns a gather of evenly spaced, constant positions into a slice or a reshape."""

import math
from collections.abc import Callable

import numpy as np

from tac_opt.model import OPEN, Op
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.passes.movement import only_moves
from tac_opt.transforms.rewrite import like, reshape_op, reshaped
from tac_opt.transforms.windows import cut, progression, window_of, window_op

GATHER_TO_SLICE = "GatherToSlice"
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
