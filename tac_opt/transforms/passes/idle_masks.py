"""Removes attention masks that hide nothing, which exports without a mask input still add."""

from dataclasses import replace

from tac_opt.graph.annotations import DEEP, MASKED
from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import padded
from tac_opt.transforms.passes.draft import Draft, Parts
from tac_opt.transforms.reshapes import unreshapable
from tac_opt.transforms.rewrite import like, reshape_op

_MASKS = frozenset({DEEP, MASKED})


def drop_idle_masks(draft: Draft) -> None:
    """ADD(x, a mask that has folded into zeros) -> x. The softmax then needs no guard either."""

    def dropped(op: Op) -> Parts:
        if len(op.operands) != 2 or len(op.outputs) != 1 or op.activation:
            return None
        if not draft.unsure.isdisjoint(op.tensors):
            return None
        if DEEP not in (result := op.outputs[0]).annotations or result in draft.roots:
            return None
        for scores, mask in (op.operands, op.operands[::-1]):
            if scores.is_constant or not _is_idle(mask, scores):
                continue
            if scores.sizes == result.sizes:
                draft.substitute(result, scores)
                return []
            if padded(scores.sizes, len(result.sizes)) == result.sizes and not unreshapable(result):
                plain = replace(like(result, "unmasked"), annotations=scores.annotations & _MASKS)
                draft.substitute(result, plain)
                return [reshape_op(scores, plain)]
        return None

    draft.replace_each(("ADD",), dropped)


def _is_idle(mask: Tensor, scores: Tensor) -> bool:
    """At any size, since it might also broadcast an open axis."""
    axes = zip(reversed(mask.shape), reversed(scores.sizes), strict=False)
    is_narrow = all(size == 1 or other != OPEN for size, other in axes)
    return is_narrow and mask.dtype == "float32" and mask.is_readable and not mask.values().any()
