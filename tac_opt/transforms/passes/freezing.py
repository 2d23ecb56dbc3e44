"""Makes a file fail at input sizes that other passes have taken as fixed."""

from dataclasses import replace

import numpy as np

from tac_opt.model import OPEN, Buffer, Op, Shape, Tensor
from tac_opt.transforms.axes import FULL_RANK, resized
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.rewrite import emit, integers, like, reshape_op
from tac_opt.transforms.versions import make

FREEZE_SIZES = "FreezeSizes"
_ACCELERATED_DTYPES = frozenset({"float32", "int8", "uint8"})  # of a SPLIT_V
_SPLIT_DTYPES = _ACCELERATED_DTYPES | {"int16", "int32", "int64"}


def can_freeze(source: Tensor) -> bool:
    """Whether its sizes can be checked. Booleans can be joined, but not split."""
    return OPEN not in source.sizes[1:] if source.dtype == "bool" else source.dtype in _SPLIT_DTYPES


def freeze_sizes(draft: Draft) -> None:
    """Puts a check of its sizes behind each frozen input."""
    for source, sizes in draft.context.frozen.items():
        draft.prepend(source, _guard(source, sizes))


def _guard(source: Tensor, sizes: Shape) -> list[Op]:
    """Copies that LiteRT cannot prepare at other sizes.

    Accelerators run a SPLIT_V for each axis. Where they would not, one CONCATENATION is cheaper.
    A RESHAPE checks only the count of elements, so it can stand for just the last axis left.
    """
    rank, ops, data = len(sizes), list[Op](), source
    is_accelerated = source.dtype in _ACCELERATED_DTYPES and 1 < rank <= FULL_RANK
    if is_accelerated or sizes.count(OPEN) > 1:
        for axis in (axis for axis in range(rank) if sizes[axis] != source.sizes[axis]):
            data = emit(ops, _split_in_one(data, axis))
        return ops
    if rank > 1:
        axis = sizes.index(OPEN) if OPEN in sizes else 0
        suits_gpu = source.dtype in ("int32", "bool") and rank <= FULL_RANK
        ops += _joined_and_cut(source, axis) if suits_gpu else [_joined_to_nothing(source, axis)]
        data = ops[-1].outputs[0]
    if OPEN not in sizes:
        ops.append(reshape_op(data, replace(like(source, "frozen"), shape_signature=())))
    return ops


def _split_in_one(data: Tensor, axis: int) -> Op:
    """It checks that axis."""
    piece = like(data, f"axis{axis}")
    sizes = resized(data.sizes, {axis: data.shape[axis]})
    piece.shape_signature = sizes if OPEN in sizes else ()
    which = Tensor.constant(f"{piece.name}/axis", np.array(axis, np.int32))
    size = integers(piece, "size", [data.shape[axis]])
    return make("SPLIT_V", (data, size, which), piece, num_splits=1)


def _joined_to_nothing(data: Tensor, axis: int) -> Op:
    """It checks every other axis."""
    joined = like(data, "joined")
    joined.shape_signature = resized(data.shape, {axis: OPEN})
    shape = resized(data.shape, {axis: 0})
    nothing = Tensor(f"{data.name}/nothing", data.dtype, shape, data.quantization, Buffer.of(b""))
    return make("CONCATENATION", (data, nothing), joined, axis=axis)


def _joined_and_cut(data: Tensor, axis: int) -> list[Op]:
    """The same check in a form that the GPU runs, since it crashes on an empty constant."""
    rank, kept = len(data.shape), like(data, "checked")
    kept.shape_signature = resized(data.shape, {axis: OPEN})
    joined = replace(like(kept, "joined"), shape=resized(data.shape, {axis: data.shape[axis] + 1}))
    zeros = np.zeros(resized(data.shape, {axis: 1}), data.dtype)
    spare = Tensor.constant(f"{data.name}/spare", zeros, data.quantization)
    rows = {"begin": [0] * rank, "end": resized(data.shape, {axis: -1}), "strides": [1] * rank}
    window = [integers(kept, role, row) for role, row in rows.items()]
    joining = make("CONCATENATION", (data, spare), joined, axis=axis)
    return [joining, make("STRIDED_SLICE", (joined, *window), kept)]
