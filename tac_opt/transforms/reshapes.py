"""Gives an op its tensors in other shapes, such as with the axes that it treats alike merged."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tac_opt.model import OPEN, Op, Shape, Tensor
from tac_opt.transforms.axes import padded, product
from tac_opt.transforms.rewrite import like, reshape_op

Groups = list[range]  # of axes, each of which becomes one
UNIT = None  # the role of an axis whose size is 1 in every tensor; it merges with any other
_INT32 = range(-(2**31), 2**31)


def reshaped(source: Tensor, reshape: Callable[[Shape], Shape], ops: list[Op]) -> Tensor:
    """`source` in another shape. Unless it is a constant, this appends a RESHAPE to `ops`."""
    shape = reshape(source.shape)
    if shape == source.shape and reshape(source.sizes) == source.sizes:
        return source
    if source.data is not None and not (source.sparse or source.companions):
        return replace(source, shape=shape, shape_signature=(), index=-1, extras=None)
    result = like(source, "reshaped", reshape)
    result.annotations = source.annotations
    weight_op = source.weight_op
    if weight_op is not None and weight_op.operands[0].is_readable:
        halves = reshaped(weight_op.operands[0], reshape, ops)
        result.weight_op = replace(weight_op, inputs=(halves,), outputs=(result,), index=-1)
    else:
        ops.append(reshape_op(source, result))
    return result


def unreshapable(*tensors: Tensor) -> str | None:
    """Why a RESHAPE with a constant shape cannot yield these tensors' shapes, if so."""
    for tensor in tensors:
        if tensor.dynamic or tensor.sizes.count(OPEN) > 1:
            return "its sizes are not fixed"
        if not tensor.elements or len(tensor.sizes) != len(tensor.shape):
            return "a tensor is empty or has no recorded shape"
        if tensor.elements not in _INT32 or math.prod(tensor.sizes) not in _INT32:
            return "a tensor has more elements than one axis can hold"
        if tensor.scale_count > 1:
            return "a tensor is quantized per channel"
    return None


def unreshapable_ends(op: Op) -> str | None:
    """Why RESHAPEs cannot stand before the op's first input and after its result, if so."""
    return unreshapable(op.operands[0], op.outputs[0])


def group_axes(roles: Sequence[Hashable], limit: int) -> Groups:
    """Merges neighbours of one role, but only until `limit` axes are left. There may be more.

    Unit axes go first, and then the outermost, so that neighbouring ops tend to agree.
    """
    groups = [(range(axis, axis + 1), role) for axis, role in enumerate(roles)]
    while len(groups) > max(limit, 1):
        pairs = list(enumerate(pairwise(role for _, role in groups)))
        units = [at for at, pair in pairs if UNIT in pair]
        if not (mergeable := units or [at for at, (a, b) in pairs if a == b]):
            break
        at = mergeable[0]
        (first, role), (second, other) = groups[at : at + 2]
        groups[at : at + 2] = [(range(first.start, second.stop), other if role is UNIT else role)]
    return [axes for axes, _ in groups]


def merged(shape: Shape, groups: Groups) -> Shape:
    """The shape with each group of axes as one."""
    shape = padded(shape, groups[-1].stop)
    return tuple(product(shape[axes.start : axes.stop]) for axes in groups)


@dataclass
class Regrouped:
    """Builds an op over merged axes, between the RESHAPEs that lead there and back."""

    groups: Groups
    _before: list[Op] = field(default_factory=list)
    _after: list[Op] = field(default_factory=list)

    def axis(self, axis: int) -> int:
        """The number of the merged axis that holds this one."""
        return next(number for number, axes in enumerate(self.groups) if axis in axes)

    def read(self, tensor: Tensor) -> Tensor:
        return reshaped(tensor, lambda shape: merged(shape, self.groups), self._before)

    def write(self, tensor: Tensor) -> Tensor:
        if merged(tensor.sizes, self.groups) == tensor.sizes:
            return tensor
        result = like(tensor, "merged", lambda shape: merged(shape, self.groups))
        result.annotations = tensor.annotations  # since the RESHAPE may go
        self._after.append(reshape_op(result, tensor))
        return result

    def around(self, op: Op) -> list[Op]:
        return [*self._before, op, *self._after]
