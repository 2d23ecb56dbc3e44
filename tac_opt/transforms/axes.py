"""Merges neighbouring axes that an op treats alike, to give it a lower rank."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.rewrite import like, reshape_op, reshaped

Shape = tuple[int, ...]
Groups = list[range]  # of axes, each of which becomes one
FULL_RANK = 4  # that of an image, which every accelerator takes
UNIT = None  # the role of an axis whose size is 1 in every tensor; it merges with any other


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


def product(sizes: Sequence[int]) -> int:
    """The size of some axes as one, which is open if any of them is."""
    return OPEN if OPEN in sizes else math.prod(sizes)


def row_count(shape: Shape, depth: int) -> int:
    """How many vectors of `depth` a tensor holds, whatever its last axis."""
    return OPEN if OPEN in shape else math.prod(shape) // depth


def padded(shape: Shape, rank: int) -> Shape:
    """The shape with leading axes of size 1, as broadcasting aligns it."""
    return (1,) * (rank - len(shape)) + shape


def to_full_rank(shape: Shape) -> Shape:
    """The shape with leading axes of size 1, up to the rank of an image."""
    return padded(shape, FULL_RANK)


def merged(shape: Shape, groups: Groups) -> Shape:
    """The shape with each group of axes as one."""
    shape = padded(shape, groups[-1].stop)
    return tuple(product(shape[axes.start : axes.stop]) for axes in groups)


def group_of(axis: int, groups: Groups) -> int:
    """The number of the merged axis that holds this one."""
    return next(number for number, axes in enumerate(groups) if axis in axes)


def resized(shape: Shape, sizes: dict[int, int]) -> Shape:
    """The shape with other sizes along some axes."""
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def plain_axis(axis: int, rank: int) -> int | None:
    """The axis as counted from the front, or None if it is out of range."""
    return axis % rank if -rank <= axis < rank else None


def given_axis(op: Op) -> int | None:
    """The one axis of its first input that its second names, if that is a constant in range."""
    given = op.integers(1)
    return plain_axis(given[0], len(op.operands[0].shape)) if len(given) == 1 else None


@dataclass
class Regrouped:
    """Builds an op over merged axes, between the RESHAPEs that lead there and back."""

    groups: Groups
    _before: list[Op] = field(default_factory=list)
    _after: list[Op] = field(default_factory=list)

    def read(self, tensor: Tensor) -> Tensor:
        return reshaped(tensor, lambda shape: merged(shape, self.groups), self._before)

    def write(self, tensor: Tensor) -> Tensor:
        if merged(tensor.sizes, self.groups) == tensor.sizes:
            return tensor
        result = like(tensor, "merged", lambda shape: merged(shape, self.groups))
        self._after.append(reshape_op(result, tensor))
        return result

    def around(self, op: Op) -> list[Op]:
        return [*self._before, op, *self._after]
