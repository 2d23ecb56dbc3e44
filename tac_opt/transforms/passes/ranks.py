"""Brings every op within a device's limit on rank.

An op above the limit is put between RESHAPEs. Where its neighbours are too, those then merge, and
the tensor of high rank is gone.
"""

import math

from tac_opt.model import Op
from tac_opt.transforms.passes.draft import Draft, Parts, fusion
from tac_opt.transforms.passes.low_rank import at_rank, rank_of
from tac_opt.transforms.passes.movement import RESHAPES, only_moves
from tac_opt.transforms.patterns import Match, Node
from tac_opt.transforms.permutations import Permutation, transposed
from tac_opt.transforms.rewrite import like, unreshapable
from tac_opt.transforms.rewrites.layout import UnrollSplit, UnrollSplitV, UnrollUnpack
from tac_opt.transforms.windows import WINDOW_OPS, cut, window_of, window_op

_UNROLLING = {"SPLIT": UnrollSplit(), "SPLIT_V": UnrollSplitV(), "UNPACK": UnrollUnpack()}


def exceeded_limit(op: Op, draft: Draft) -> int | None:
    """The accelerator's limit on rank, if the op is above it."""
    limit = draft.context.accelerator and draft.context.accelerator.rank_limit(op)
    return limit if limit and rank_of(op) > limit > 0 else None


def reduce_ranks(draft: Draft) -> None:
    """Replaces the ops above the limit by ops within it, wherever their shapes are known."""

    def unrolled(op: Op) -> Parts:
        rewrite = _UNROLLING[op.type]
        applies = exceeded_limit(op, draft) and draft.unsure.isdisjoint(op.tensors)
        return rewrite.build(op) if applies and not rewrite.mismatch(op) else None

    def reduced(op: Op) -> Parts:
        if op.type in RESHAPES or (limit := exceeded_limit(op, draft)) is None or not op.outputs:
            return None
        if not draft.unsure.isdisjoint(op.tensors) or any(t.is_variable for t in op.tensors):
            return None
        parts = at_rank(op, limit)
        return parts if parts and all(map(_is_sound, parts)) else None

    draft.replace_each(_UNROLLING, unrolled)
    _slice_first(draft)
    draft.replace_each(None, reduced)


@fusion(Node(WINDOW_OPS, Node("TRANSPOSE", "x", shared=True)))
def _slice_first(draft: Draft, match: Match) -> Parts:
    """SLICE(TRANSPOSE(x)) -> TRANSPOSE(SLICE(x)), as where attention parts its q, k and v.

    A piece has fewer axes to move, so one TRANSPOSE may do where the whole would need two.
    """
    (op, transpose), x = match.ops, match.tensors["x"]
    limit = exceeded_limit(transpose, draft)
    if not (limit and only_moves(op, draft) and only_moves(transpose, draft)):
        return None
    window, whole = window_of(op), Permutation.of(transpose)
    if not (window and whole and whole.least_rank > limit and _is_dealt_out(transpose, draft)):
        return None
    earlier = {whole.order[axis]: positions for axis, positions in window.items()}
    piece = like(x, f"piece_for_{op.name}", lambda shape: cut(shape, earlier))
    if (order := Permutation(piece.sizes, whole.order)).least_rank > limit:
        return None
    return [window_op(x, earlier, piece), *transposed(piece, [order], limit, op.outputs[0])]


def _is_dealt_out(op: Op, draft: Draft) -> bool:
    """Whether only slices read its result, which together take no more than it holds."""
    result = op.outputs[0]
    readers = draft.uses.readers(result)
    if result in draft.roots or any(reader.input(0) is not result for reader in readers):
        return False
    if any(window_of(reader) is None or draft.is_protected(reader) for reader in readers):
        return False
    return sum(reader.outputs[0].elements for reader in readers) <= result.elements


def _is_sound(part: Op) -> bool:
    """It is not if the file's shapes contradict each other, or leave too much open."""
    if part.type != "RESHAPE":
        return True
    source, result = part.operands[0], part.outputs[0]
    return not unreshapable(source, result) and math.prod(source.sizes) == math.prod(result.sizes)
