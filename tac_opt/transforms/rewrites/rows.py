"""Rewrites that move the axis that an op works along away from the first and the last place."""

from dataclasses import replace

import numpy as np

from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import given_axis, product, resized
from tac_opt.transforms.rewrite import Rewrite, ending_in, like, reshaped, unreshapable
from tac_opt.transforms.rewrites.padding import filled
from tac_opt.transforms.versions import make, remake
from tac_opt.transforms.windows import window_op

_AXIS = 2  # in [1, before, size, after]


def _around_axis(op: Op, ops: list[Op]) -> Tensor:
    """Its input as [1, before, size, after]."""
    at = given_axis(op) or 0
    return reshaped(
        op.operands[0], lambda s: (1, product(s[:at]), s[at], product(s[at + 1 :])), ops
    )


class AlongInnerAxis(Rewrite):
    """An op along a first or last axis -> the same along the third of four, between RESHAPEs."""

    op_types = ("ARG_MAX", "CUMSUM", "REVERSE_V2")

    def mismatch(self, op: Op) -> str | None:
        if given_axis(op) not in (0, len(op.operands[0].shape) - 1):
            return "it does not work along just the first or the last axis"
        return unreshapable(op.operands[0], op.outputs[0])

    def build(self, op: Op) -> list[Op]:
        output, ops = op.outputs[0], list[Op]()
        data = _around_axis(op, ops)
        drops_axis = op.type == "ARG_MAX"
        result = like(data, op.type.lower(), lambda s: s[:_AXIS] + s[_AXIS + drops_axis :])
        result.dtype, result.quantization = output.dtype, output.quantization
        axis = Tensor.constant(f"{op.name}/axis", np.full(op.operands[1].shape, _AXIS, np.int32))
        return ending_in([*ops, remake(op, (data, axis), [result])], output)


class UnrollCumsum(Rewrite):
    """An int32 CUMSUM over n values -> log2(n) times: shift by SLICE and CONCATENATION, and ADD."""

    op_types = ("CUMSUM",)

    def mismatch(self, op: Op) -> str | None:
        data, axis = op.operands[0], given_axis(op)
        if data.dtype != "int32" or op.options.get("exclusive") or op.options.get("reverse"):
            return "it is not a plain running sum of int32"
        if axis is None or OPEN in data.sizes or data.shape[axis] < 2:
            return "its axis is not constant, or its sizes are not fixed"
        return unreshapable(data, op.outputs[0])

    def build(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        total = _around_axis(op, ops)
        size = total.shape[_AXIS]
        for shift in (1 << step for step in range((size - 1).bit_length())):
            head = replace(like(total, "head"), shape=resized(total.shape, {_AXIS: size - shift}))
            shifted, summed = like(total, "shifted"), like(total, "")
            summed.name = f"{op.name}/{shift}"
            zeros = filled(head, _AXIS, shift, 0)
            ops.append(window_op(total, {_AXIS: range(size - shift)}, head))
            ops.append(make("CONCATENATION", (zeros, head), shifted, axis=_AXIS))
            ops.append(make("ADD", (total, shifted), summed))
            total = summed
        return ending_in(ops, op.outputs[0])


class PadSoftmax(Rewrite):
    """The SOFTMAX of a vector -> that of a matrix with one row, between RESHAPEs."""

    op_types = ("SOFTMAX",)

    def mismatch(self, op: Op) -> str | None:
        is_vector = all(len(tensor.shape) == 1 for tensor in op.tensors)
        return unreshapable(*op.tensors) if is_vector else "its input is not a vector"

    def build(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        row = reshaped(op.operands[0], lambda shape: (1, *shape), ops)
        result = like(op.outputs[0], "row", lambda shape: (1, *shape))
        return ending_in([*ops, remake(op, [row], [result])], op.outputs[0])
