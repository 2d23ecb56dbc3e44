"""Arithmetic on shapes and axes, whose sizes may be open."""

import math
from collections.abc import Sequence

from tac_opt.model import OPEN, Op

Shape = tuple[int, ...]
FULL_RANK = 4  # that of an image, which every accelerator takes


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
