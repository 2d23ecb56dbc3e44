"""Removes masks that hide nothing, and bounds that bound nothing. Exports still add both."""

import math
from dataclasses import replace
from itertools import permutations

import numpy as np

from tac_opt.graph.annotations import DEEP, MASKED
from tac_opt.graph.op_signature import single_float
from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import padded
from tac_opt.transforms.passes.draft import Draft, Parts
from tac_opt.transforms.reshapes import unreshapable
from tac_opt.transforms.rewrite import like, reshape_op
from tac_opt.transforms.versions import make

_MASKS = frozenset({DEEP, MASKED})
_NO_BOUNDS = {"MAXIMUM": -math.inf, "MINIMUM": math.inf}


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


def drop_infinite_bounds(draft: Draft) -> None:
    """MAXIMUM(x, -inf) or MINIMUM(x, inf) -> x times 1. After two clamps, XNNPACK would leave its
    result unwritten."""

    def dropped(op: Op) -> Parts:
        for x, bound in permutations(op.operands) if len(op.operands) == 2 else ():
            if single_float(bound) == _NO_BOUNDS[op.type] and x.dtype == "float32":
                one = Tensor.constant(f"{bound.name}/one", np.ones(bound.shape, np.float32))
                return [make("MUL", (x, one), op.outputs[0])]
        return None

    draft.replace_each(_NO_BOUNDS, dropped)
