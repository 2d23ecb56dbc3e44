"""Rewrites of ops that only move values."""

from itertools import accumulate
from typing import ClassVar

from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import FULL_RANK, plain_axis, to_full_rank
from tac_opt.transforms.rewrite import (
    Rewrite,
    ending_in,
    integers,
    like,
    reshape_op,
    reshaped,
    unreshapable,
)
from tac_opt.transforms.versions import make
from tac_opt.transforms.windows import cut, window_of, window_op


def _slice(source: Tensor, begin: list[int], size: list[int], target: Tensor) -> Op:
    window = integers(target, "begin", begin), integers(target, "size", size)
    return make("SLICE", (source, *window), target)


def _slice_along(source: Tensor, axis: int, start: int, target: Tensor) -> Op:
    return window_op(source, {axis: range(start, start + target.shape[axis])}, target)


class LowerPackIntoConcatReshape(Rewrite):
    """PACK(a, b) -> RESHAPE(CONCATENATION(a, b)). A new last axis must be added before joining."""

    op_types = ("PACK",)

    def mismatch(self, op: Op) -> str | None:
        rank = len(op.outputs[0].shape)
        if plain_axis(op.options.get("axis", 0), rank) is None:
            return "its axis is out of range"
        if any(len(tensor.shape) != rank - 1 for tensor in op.operands):
            return "its shapes are not recorded"
        return unreshapable(*op.tensors)

    def build(self, op: Op) -> list[Op]:
        (output,), parts = op.outputs, op.operands
        axis = op.options.get("axis", 0) % len(output.shape)
        if len(parts) == 1:
            return [reshape_op(parts[0], output)]
        if axis == len(output.shape) - 1:
            ops: list[Op] = []
            columns = [reshaped(part, lambda shape: (*shape, 1), ops) for part in parts]
            return [*ops, make("CONCATENATION", columns, output, axis=axis)]

        def merged(shape: tuple[int, ...]) -> tuple[int, ...]:
            return (*shape[:axis], max(shape[axis] * shape[axis + 1], OPEN), *shape[axis + 2 :])

        joined = like(output, "joined", merged)
        return [make("CONCATENATION", parts, joined, axis=axis), reshape_op(joined, output)]


class UnrollSplit(Rewrite):
    """SPLIT(axis, x) -> one SLICE of x for each output."""

    op_types: ClassVar[tuple[str, ...]] = ("SPLIT",)
    data_position, axis_position = 1, 0

    def _axis(self, op: Op) -> int | None:
        axis, data = op.integers(self.axis_position), op.input(self.data_position)
        return plain_axis(axis[0], len(data.shape)) if axis and data else None

    def mismatch(self, op: Op) -> str | None:
        axis, data = self._axis(op), op.input(self.data_position)
        if axis is None or data is None:
            return "its axis is not a constant in range"
        if any(t.dynamic or len(t.sizes) != len(data.shape) for t in [data, *op.outputs]):
            return "its shapes are not recorded"
        pieces = [output.sizes[axis] for output in op.outputs]
        if min(pieces) < 1 or sum(pieces) != data.sizes[axis]:
            return "its pieces are empty or not of fixed size"
        return None

    def build(self, op: Op) -> list[Op]:
        axis, data = self._axis(op), op.operands[self.data_position]
        assert axis is not None
        starts = accumulate((output.sizes[axis] for output in op.outputs), initial=0)
        return [
            _slice_along(data, axis, s, out) for s, out in zip(starts, op.outputs, strict=False)
        ]


class UnrollSplitV(UnrollSplit):
    """SPLIT_V(x, sizes, axis) -> one SLICE of x for each output."""

    op_types = ("SPLIT_V",)
    data_position, axis_position = 0, 2


class UnrollUnpack(Rewrite):
    """UNPACK(x) -> RESHAPE(SLICE(x)) for each output."""

    op_types = ("UNPACK",)

    def mismatch(self, op: Op) -> str | None:
        data = op.operands[0]
        axis = plain_axis(op.options.get("axis", 0), len(data.shape))
        if axis is None or data.sizes[axis : axis + 1] != (len(op.outputs),):
            return "its axis is out of range or not of fixed size"
        return unreshapable(*op.tensors)

    def build(self, op: Op) -> list[Op]:
        data = op.operands[0]
        axis = op.options.get("axis", 0) % len(data.shape)
        ops = []
        for position, output in enumerate(op.outputs):
            piece = like(output, "piece", lambda shape: (*shape[:axis], 1, *shape[axis:]))
            ops += [_slice_along(data, axis, position, piece), reshape_op(piece, output)]
        return ops


class PadSlice(Rewrite):
    """A SLICE below rank 4 -> RESHAPE(SLICE(RESHAPE(x))) at rank 4."""

    op_types = ("SLICE",)

    def mismatch(self, op: Op) -> str | None:
        rank = len(op.operands[0].shape)
        if not 0 < rank < FULL_RANK:
            return "its rank is not below 4"
        if any(len(op.integers(position)) != rank for position in (1, 2)):
            return "its begin and size are not constants"
        return unreshapable(op.operands[0], *op.outputs)

    def build(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        data = reshaped(op.operands[0], to_full_rank, ops)
        begin, size = op.integers(1), op.integers(2)
        added = FULL_RANK - len(begin)
        sliced = like(op.outputs[0], "padded", to_full_rank)
        ops.append(_slice(data, [0] * added + begin, [1] * added + size, sliced))
        return [*ops, reshape_op(sliced, op.outputs[0])]


class PadConcat(Rewrite):
    """A CONCATENATION below rank 4 -> the same at rank 4, between RESHAPEs."""

    op_types = ("CONCATENATION",)

    def mismatch(self, op: Op) -> str | None:
        rank = len(op.outputs[0].shape)
        if not 0 < rank < FULL_RANK:
            return "its rank is not below 4"
        if plain_axis(op.options.get("axis", 0), rank) is None:
            return "its axis is out of range"
        return unreshapable(*op.tensors)

    def build(self, op: Op) -> list[Op]:
        (output,), rank = op.outputs, len(op.outputs[0].shape)
        ops: list[Op] = []
        parts = [reshaped(part, to_full_rank, ops) for part in op.operands]
        axis = op.options.get("axis", 0) % rank + FULL_RANK - rank
        joined = like(output, "padded", to_full_rank)
        ops.append(make("CONCATENATION", parts, joined, **{**op.options, "axis": axis}))
        return [*ops, reshape_op(joined, output)]


class SqueezeToReshape(Rewrite):
    """SQUEEZE(x) -> RESHAPE(x)."""

    op_types: ClassVar[tuple[str, ...]] = ("SQUEEZE",)

    def mismatch(self, op: Op) -> str | None:
        data, output = op.operands[0], op.outputs[0]
        if [s for s in data.sizes if s != 1] != [s for s in output.sizes if s != 1]:
            return "its shapes are not recorded"
        return unreshapable(data, output)

    def build(self, op: Op) -> list[Op]:
        return [reshape_op(op.operands[0], op.outputs[0])]


class ExpandDimsToReshape(SqueezeToReshape):
    """EXPAND_DIMS(x, axis) -> RESHAPE(x)."""

    op_types = ("EXPAND_DIMS",)


class StridedSliceToSlice(Rewrite):
    """A STRIDED_SLICE -> a SLICE, or with strides one that keeps every axis, and a RESHAPE."""

    op_types = ("STRIDED_SLICE",)

    def mismatch(self, op: Op) -> str | None:
        if not op.operands[0].shape or window_of(op) is None:
            return "its window is not constant and of fixed size"
        if reason := unreshapable(op.operands[0], op.outputs[0]):
            return reason
        built = self.build(op)[0]
        given = [[own.integers(position) for position in (1, 2, 3)] for own in (op, built)]
        is_plain = built.type == op.type and built.outputs == op.outputs and given[0] == given[1]
        return "it is in that form already" if is_plain else None

    def build(self, op: Op) -> list[Op]:
        data, output, window = op.operands[0], op.outputs[0], window_of(op) or {}
        piece = like(data, f"for_{output.name}", lambda shape: cut(shape, window))
        piece.quantization = output.quantization
        return ending_in([window_op(data, window, piece)], output)


class SingleConcatToReshape(SqueezeToReshape):
    """CONCATENATION(x) -> RESHAPE(x)."""

    op_types = ("CONCATENATION",)

    def mismatch(self, op: Op) -> str | None:
        if len(op.inputs) > 1 or op.operands[0].encoding != op.outputs[0].encoding:
            return "it joins several tensors, or rescales one"
        is_plain = not op.activation
        return super().mismatch(op) if is_plain else "it has a fused activation"


class ReverseThenSlice(Rewrite):
    """A STRIDED_SLICE that steps backwards -> a REVERSE_V2 of each such axis, and a slice."""

    op_types = ("STRIDED_SLICE",)

    def mismatch(self, op: Op) -> str | None:
        if not any(positions.step < 0 for positions in (window_of(op) or {}).values()):
            return "it has no constant window that steps backwards"
        return unreshapable(op.operands[0], op.outputs[0])

    def build(self, op: Op) -> list[Op]:
        data, output, window, ops = op.operands[0], op.outputs[0], window_of(op) or {}, list[Op]()
        for axis in [axis for axis, positions in window.items() if positions.step < 0]:
            flipped, last, taken = like(data, f"flipped{axis}"), data.shape[axis] - 1, window[axis]
            ops.append(make("REVERSE_V2", (data, integers(flipped, "axis", [axis])), flipped))
            data, window[axis] = flipped, range(last - taken.start, last - taken.stop, -taken.step)
        if cut(data.shape, window) != data.shape:
            ops.append(window_op(data, window, like(data, "cut", lambda shape: cut(shape, window))))
        return ending_in(ops, output)
