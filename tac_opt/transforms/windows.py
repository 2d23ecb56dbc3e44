"""The evenly spaced positions that a slice or a gather takes along each axis."""

import numpy as np

from tac_opt.base import Array
from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import Shape, plain_axis, resized
from tac_opt.transforms.rewrite import integers, like
from tac_opt.transforms.versions import make

Window = dict[int, range]  # by axis; the others are taken whole
TO_THE_END = -1  # as a SLICE size


def window_of(op: Op) -> Window | None:
    """What the op takes of its input, if that is constant, not empty, and fits its output."""
    data, reader = op.input(0), _READERS.get(op.type)
    if reader is None or data is None or len(op.outputs) != 1 or len(data.sizes) != len(data.shape):
        return None
    if (slices := reader(op, data.sizes)) is None:
        return None
    window = {}
    for axis, along in slices.items():
        if data.sizes[axis] == OPEN:
            if along.start or along.stop is not None or along.step not in (None, 1):
                return None
        elif (positions := range(data.sizes[axis])[along]) != range(data.sizes[axis]):
            window[axis] = positions
    taken, output = cut(data.sizes, window), op.outputs[0].sizes
    fits = [size for size in taken if size != 1] == [size for size in output if size != 1]
    return window if fits and all(taken) else None


def cut(shape: Shape, window: Window) -> Shape:
    """The shape of what the window takes."""
    return resized(shape, {axis: len(positions) for axis, positions in window.items()})


def window_op(source: Tensor, window: Window, result: Tensor) -> Op:
    """A SLICE, or else a STRIDED_SLICE, that keeps every axis.

    LiteRT makes the result of a SLICE with an open size dynamic, and no GPU loads such a file.
    """
    axes = [window.get(axis, range(max(size, 0))) for axis, size in enumerate(source.sizes)]
    begin = integers(result, "begin", [run.start for run in axes])
    if OPEN not in source.sizes and all(run.step == 1 or len(run) < 2 for run in axes):
        size = integers(result, "size", [len(run) or TO_THE_END for run in axes])
        return make("SLICE", (source, begin, size), result)
    ends = [run[-1] + (1 if run.step > 0 else -1) if run else -1 for run in axes]
    to_the_end = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    end = integers(result, "end", [max(end, 0) for end in ends])
    strides = integers(result, "strides", [run.step for run in axes])
    return make("STRIDED_SLICE", (source, begin, end, strides), result, end_mask=to_the_end)


def sliced(source: Tensor, window: Window, role: str) -> Op:
    """Like `window_op`, into a new tensor."""
    return window_op(source, window, like(source, role, lambda shape: cut(shape, window)))


def progression(indices: Array, size: int) -> slice | None:
    """The slice that takes just these positions of an axis, if they rise evenly within it."""
    flat = indices.ravel().astype(np.int64)
    if not flat.size or flat[0] < 0 or flat[-1] >= size:
        return None
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    is_even = step > 0 and (np.diff(flat) == step).all()
    return slice(int(flat[0]), int(flat[-1]) + 1, step) if is_even else None


def _of_slice(op: Op, sizes: Shape) -> dict[int, slice] | None:
    begin, size = op.integers(1), op.integers(2)
    if not len(sizes) == len(begin) == len(size) or min(begin, default=0) < 0:
        return None
    pairs = enumerate(zip(begin, size, strict=True))
    return {axis: slice(at, None if n == TO_THE_END else at + max(n, 0)) for axis, (at, n) in pairs}


def _of_strided_slice(op: Op, sizes: Shape) -> dict[int, slice] | None:
    begin, end, strides = (op.integers(position) for position in (1, 2, 3))
    if op.options.get("offset") or not 0 < len(begin) == len(end) == len(strides) or 0 in strides:
        return None

    def entries(mask: str) -> list[int]:
        return [at for at in range(len(begin)) if op.options.get(f"{mask}_mask", 0) >> at & 1]

    ellipses, shrunk = entries("ellipsis"), entries("shrink_axis")
    named = [at for at in range(len(begin)) if at not in ellipses + entries("new_axis")]
    if len(ellipses) > 1 or (skipped := len(sizes) - len(named)) < 0:
        return None
    slices = {}
    for axis, at in enumerate(named):
        first = None if at in entries("begin") else begin[at]
        along = slice(first, None if at in entries("end") else end[at], strides[at])
        if at in shrunk:
            if strides[at] < 0:
                return None
            along = slice(first or 0, (first or 0) + 1 or None)
        slices[axis + skipped * (bool(ellipses) and at > ellipses[0])] = along
    return slices


def _of_gather(op: Op, sizes: Shape) -> dict[int, slice] | None:
    axis, indices = plain_axis(op.options.get("axis", 0), len(sizes)), op.input(1)
    if axis is None or indices is None or op.options.get("batch_dims"):
        return None
    is_vector = sum(size != 1 for size in indices.shape) <= 1
    if not (is_vector and indices.is_readable and "int" in indices.dtype):
        return None
    along = progression(indices.values(), sizes[axis])
    return along and {axis: along}


_READERS = {"SLICE": _of_slice, "STRIDED_SLICE": _of_strided_slice, "GATHER": _of_gather}
WINDOW_OPS = frozenset(_READERS)
