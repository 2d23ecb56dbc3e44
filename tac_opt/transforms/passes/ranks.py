"""Brings every op within a device's limit on rank.

An op above the limit is put between RESHAPEs. Where its neighbours are too, those then merge, and
the tensor of high rank is gone.
"""

import math
from collections.abc import Callable

from tac_opt.model import Op, Tensor
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.passes.low_rank import at_rank, rank_of
from tac_opt.transforms.passes.movement import RESHAPES, only_moves
from tac_opt.transforms.permutations import Permutation, transposed
from tac_opt.transforms.rewrite import Rewrite, like, unreshapable
from tac_opt.transforms.rewrites.layout import UnrollSplit, UnrollSplitV, UnrollUnpack
from tac_opt.transforms.windows import WINDOW_OPS, cut, window_of, window_op

REDUCE_RANK = "ReduceRank"
_UNROLLING: dict[str, Rewrite] = {
    own.op_types[0]: own for own in (UnrollSplit(), UnrollSplitV(), UnrollUnpack())
}


def reduce_ranks(draft: Draft, rank_limit: Callable[[Op], int | None]) -> None:
    def excess(op: Op) -> int | None:
        """The limit, if the op is above it."""
        limit = rank_limit(op)
        return limit if limit is not None and rank_of(op) > limit > 0 else None

    if not any(map(excess, draft.ops)):
        return
    unsure = draft.unsure_shapes()

    def unrolled(op: Op) -> list[Op] | None:
        rewrite = _UNROLLING[op.type]
        applies = excess(op) and unsure.isdisjoint(op.tensors) and not rewrite.mismatch(op)
        return rewrite.build(op) if applies else None

    def sliced_first(op: Op) -> list[Op] | None:
        before = draft.producer(op.operands[0]) if op.operands else None
        if before is None or before.type != "TRANSPOSE" or (limit := excess(before)) is None:
            return None
        if not (only_moves(op, unsure) and only_moves(before, unsure)):
            return None
        return _sliced_first(op, before, limit) if _is_dealt_out(draft, before) else None

    def reduced(op: Op) -> list[Op] | None:
        if op.type in RESHAPES or (limit := excess(op)) is None or not op.outputs:
            return None
        if not unsure.isdisjoint(op.tensors) or any(t.is_variable for t in op.tensors):
            return None
        parts = at_rank(op, limit)
        return parts if parts and all(map(_is_sound, parts)) else None

    draft.sweep(REDUCE_RANK, _UNROLLING, unrolled)
    draft.sweep(REDUCE_RANK, WINDOW_OPS, sliced_first)
    draft.sweep(REDUCE_RANK, None, reduced)


def _is_dealt_out(draft: Draft, op: Op) -> bool:
    """Whether only slices read its result, which together take no more than it holds."""
    result = op.outputs[0]
    readers = draft.readers(result)
    if result in draft.roots or any(own.input(0) is not result for own in readers):
        return False
    if any(window_of(own) is None or draft.is_protected(own) for own in readers):
        return False
    return sum(own.outputs[0].elements for own in readers) <= result.elements


def _sliced_first(op: Op, transpose: Op, limit: int) -> list[Op] | None:
    """SLICE(TRANSPOSE(x)) -> TRANSPOSE(SLICE(x)), as where attention parts its q, k and v.

    A piece has fewer axes to move, so one TRANSPOSE may do where the whole would need two.
    """
    window, whole, source = window_of(op), Permutation.of(transpose), transpose.operands[0]
    if not window or whole is None or whole.least_rank <= limit:
        return None
    earlier = {whole.order[axis]: positions for axis, positions in window.items()}
    piece: Tensor = like(source, f"piece_for_{op.name}", lambda shape: cut(shape, earlier))
    own = Permutation(piece.sizes, whole.order)
    if own.least_rank > limit:
        return None
    return [window_op(source, earlier, piece), *transposed(piece, [own], limit, op.outputs[0])]


def _is_sound(part: Op) -> bool:
    """It is not if the file's shapes contradict each other, or leave too much open."""
    if part.type != "RESHAPE":
        return True
    source, target = part.operands[0], part.outputs[0]
    return not unreshapable(source, target) and math.prod(source.sizes) == math.prod(target.sizes)
