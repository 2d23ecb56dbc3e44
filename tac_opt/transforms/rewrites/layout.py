"""Rewrites of ops that only move values."""
# ruff: noqa: N802

from itertools import accumulate

from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import FULL_RANK, plain_axis, to_full_rank
from tac_opt.transforms.reshapes import reshaped, unreshapable, unreshapable_ends
from tac_opt.transforms.rewrite import Built, ending_in, integers, like, reshape_op, rewrite
from tac_opt.transforms.versions import make
from tac_opt.transforms.windows import cut, sliced, window_of, window_op


def _slice_along(source: Tensor, axis: int, start: int, piece: Tensor) -> Op:
    return window_op(source, {axis: range(start, start + piece.shape[axis])}, piece)


@rewrite("PACK", unless=lambda op: unreshapable(*op.tensors))
def LowerPackIntoConcatReshape(op: Op) -> Built:
    """PACK(a, b) -> RESHAPE(CONCATENATION(a, b)). A new last axis must be added before joining."""
    (output,), parts, rank = op.outputs, op.operands, len(op.outputs[0].shape)
    if (axis := plain_axis(op.options.get("axis", 0), rank)) is None:
        return "its axis is out of range"
    if any(len(tensor.shape) != rank - 1 for tensor in parts):
        return "its shapes are not recorded"
    if len(parts) == 1:
        return [reshape_op(parts[0], output)]
    if axis == rank - 1:
        ops: list[Op] = []
        columns = [reshaped(part, lambda shape: (*shape, 1), ops) for part in parts]
        return [*ops, make("CONCATENATION", columns, output, axis=axis)]

    def merged(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:axis], max(shape[axis] * shape[axis + 1], OPEN), *shape[axis + 2 :])

    joined = like(output, "joined", merged)
    return [make("CONCATENATION", parts, joined, axis=axis), reshape_op(joined, output)]


@rewrite("SPLIT")
def UnrollSplit(op: Op) -> Built:
    """SPLIT(axis, x) -> one SLICE of x for each output."""
    return _slices(op.input(1), op.integers(0), op.outputs)


@rewrite("SPLIT_V")
def UnrollSplitV(op: Op) -> Built:
    """SPLIT_V(x, sizes, axis) -> one SLICE of x for each output."""
    return _slices(op.input(0), op.integers(2), op.outputs)


def _slices(data: Tensor | None, axes: list[int], pieces: tuple[Tensor, ...]) -> Built:
    if not (data and axes) or (axis := plain_axis(axes[0], len(data.shape))) is None:
        return "its axis is not a constant in range"
    if any(t.dynamic or len(t.sizes) != len(data.shape) for t in [data, *pieces]):
        return "its shapes are not recorded"
    sizes = [piece.sizes[axis] for piece in pieces]
    if min(sizes) < 1 or sum(sizes) != data.sizes[axis]:
        return "its pieces are empty or not of fixed size"
    starts = zip(accumulate(sizes, initial=0), pieces, strict=False)
    return [_slice_along(data, axis, start, piece) for start, piece in starts]


@rewrite("UNPACK", unless=lambda op: unreshapable(*op.tensors))
def UnrollUnpack(op: Op) -> Built:
    """UNPACK(x) -> RESHAPE(SLICE(x)) for each output."""
    data, ops = op.operands[0], list[Op]()
    axis = plain_axis(op.options.get("axis", 0), len(data.shape))
    if axis is None or data.sizes[axis : axis + 1] != (len(op.outputs),):
        return "its axis is out of range or not of fixed size"
    for position, output in enumerate(op.outputs):
        piece = like(output, "piece", lambda shape: (*shape[:axis], 1, *shape[axis:]))
        ops += [_slice_along(data, axis, position, piece), reshape_op(piece, output)]
    return ops


@rewrite("SLICE", unless=unreshapable_ends)
def PadSlice(op: Op) -> Built:
    """A SLICE below rank 4 -> RESHAPE(SLICE(RESHAPE(x))) at rank 4."""
    rank, begin, size = len(op.operands[0].shape), op.integers(1), op.integers(2)
    if not 0 < rank < FULL_RANK:
        return "its rank is not below 4"
    if not rank == len(begin) == len(size):
        return "its begin and size are not constants"
    result, ops = like(op.outputs[0], "padded", to_full_rank), list[Op]()
    data = reshaped(op.operands[0], to_full_rank, ops)
    starts = integers(result, "begin", [0] * (FULL_RANK - rank) + begin)
    sizes = integers(result, "size", [1] * (FULL_RANK - rank) + size)
    return [*ops, make("SLICE", (data, starts, sizes), result), reshape_op(result, op.outputs[0])]


@rewrite("CONCATENATION", unless=lambda op: unreshapable(*op.tensors))
def PadConcat(op: Op) -> Built:
    """A CONCATENATION below rank 4 -> the same at rank 4, between RESHAPEs."""
    (output,), rank, ops = op.outputs, len(op.outputs[0].shape), list[Op]()
    if not 0 < rank < FULL_RANK:
        return "its rank is not below 4"
    if (axis := plain_axis(op.options.get("axis", 0), rank)) is None:
        return "its axis is out of range"
    parts = [reshaped(part, to_full_rank, ops) for part in op.operands]
    joined, options = like(output, "padded", to_full_rank), {**op.options}
    options["axis"] = axis + FULL_RANK - rank
    return [*ops, make("CONCATENATION", parts, joined, **options), reshape_op(joined, output)]


def _as_reshape(op: Op) -> Built:
    data, output = op.operands[0], op.outputs[0]
    if [s for s in data.sizes if s != 1] != [s for s in output.sizes if s != 1]:
        return "its shapes are not recorded"
    return unreshapable(data, output) or [reshape_op(data, output)]


@rewrite("SQUEEZE")
def SqueezeToReshape(op: Op) -> Built:
    """SQUEEZE(x) -> RESHAPE(x)."""
    return _as_reshape(op)


@rewrite("EXPAND_DIMS")
def ExpandDimsToReshape(op: Op) -> Built:
    """EXPAND_DIMS(x, axis) -> RESHAPE(x)."""
    return _as_reshape(op)


@rewrite("STRIDED_SLICE", unless=unreshapable_ends)
def StridedSliceToSlice(op: Op) -> Built:
    """A STRIDED_SLICE -> a SLICE, or with strides one that keeps every axis, and a RESHAPE."""
    data, output, window = op.operands[0], op.outputs[0], window_of(op)
    if not data.shape or window is None:
        return "its window is not constant and of fixed size"
    piece = like(data, f"for_{output.name}", lambda shape: cut(shape, window))
    piece.quantization = output.quantization
    ops = ending_in([window_op(data, window, piece)], output)
    is_alike = all(op.integers(position) == ops[0].integers(position) for position in (1, 2, 3))
    is_same = is_alike and (ops[0].type, ops[0].outputs) == (op.type, op.outputs)
    return "it is in that form already" if is_same else ops


@rewrite("CONCATENATION")
def SingleConcatToReshape(op: Op) -> Built:
    """CONCATENATION(x) -> RESHAPE(x)."""
    if len(op.inputs) > 1 or op.operands[0].encoding != op.outputs[0].encoding:
        return "it joins several tensors, or rescales one"
    return "it has a fused activation" if op.activation else _as_reshape(op)


@rewrite("STRIDED_SLICE", unless=unreshapable_ends)
def ReverseThenSlice(op: Op) -> Built:
    """A STRIDED_SLICE that steps backwards -> a REVERSE_V2 of each such axis, and a slice."""
    data, window, ops = op.operands[0], window_of(op) or {}, list[Op]()
    for axis in [axis for axis, positions in window.items() if positions.step < 0]:
        flipped, last, taken = like(data, f"flipped{axis}"), data.shape[axis] - 1, window[axis]
        ops.append(make("REVERSE_V2", (data, integers(flipped, "axis", [axis])), flipped))
        data, window[axis] = flipped, range(last - taken.start, last - taken.stop, -taken.step)
    if not ops:
        return "it has no constant window that steps backwards"
    if cut(data.shape, window) != data.shape:
        ops.append(sliced(data, window, "cut"))
    return ending_in(ops, op.outputs[0])
