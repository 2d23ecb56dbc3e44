"""Rewrites that move the axis that an op works along away from the first and the last place."""
# ruff: noqa: N802

from dataclasses import replace

import numpy as np

from tac_opt.graph.annotations import READ_ALONE
from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import given_axis, product, resized
from tac_opt.transforms.reshapes import reshaped, unreshapable, unreshapable_ends
from tac_opt.transforms.rewrite import Built, emit, ending_in, integers, like, rewrite
from tac_opt.transforms.rewrites.padding import filled
from tac_opt.transforms.versions import make, remake
from tac_opt.transforms.windows import window_op

_AXIS = 2  # in [1, before, size, after]
_EXACT_IN_FLOAT16 = 2048  # whole numbers up to this


def _around_axis(op: Op, ops: list[Op]) -> Tensor:
    """Its input as [1, before, size, after]."""
    data, at = op.operands[0], given_axis(op) or 0
    return reshaped(data, lambda s: (1, product(s[:at]), s[at], product(s[at + 1 :])), ops)


@rewrite("ARG_MAX", "CUMSUM", "REVERSE_V2", unless=unreshapable_ends)
def AlongInnerAxis(op: Op) -> Built:
    """An op along a first or last axis -> the same along the third of four, between RESHAPEs."""
    if given_axis(op) not in (0, len(op.operands[0].shape) - 1):
        return "it does not work along just the first or the last axis"
    output, ops = op.outputs[0], list[Op]()
    data, drops_axis = _around_axis(op, ops), op.type == "ARG_MAX"
    result = like(data, op.type.lower(), lambda s: s[:_AXIS] + s[_AXIS + drops_axis :])
    result.dtype, result.quantization = output.dtype, output.quantization
    axis = Tensor.constant(f"{op.name}/axis", np.full(op.operands[1].shape, _AXIS, np.int32))
    return ending_in([*ops, remake(op, (data, axis), [result])], output)


@rewrite("CUMSUM", unless=unreshapable_ends)
def PlainCumsum(op: Op) -> Built:
    """A CUMSUM that is reversed, exclusive or along a negative axis -> a plain one, between
    REVERSE_V2s, and shifted by a zero."""
    axis, data, ops = given_axis(op), op.operands[0], list[Op]()
    if axis is None or not (any(op.options.values()) or op.integers(1)[0] < 0):
        return "its axis is not constant, or it is plain already"
    if op.options.get("exclusive") and (OPEN in data.sizes or data.shape[axis] < 2):
        return "it is exclusive, and its sizes are not fixed or it sums nothing"

    def then(op_type: str, source: Tensor, parameter: Tensor) -> Tensor:
        return emit(ops, make(op_type, (source, parameter), like(op.outputs[0], f"step{len(ops)}")))

    if is_reversed := op.options.get("reverse"):
        data = then("REVERSE_V2", data, integers(data, "axes", [axis]))
    data = then("CUMSUM", data, Tensor.constant(f"{op.name}/axis", np.array(axis, np.int32)))
    if op.options.get("exclusive"):
        data = _shifted(data, axis, 1, ops)
    if is_reversed:
        then("REVERSE_V2", data, integers(op.outputs[0], "axes", [axis]))
    return ending_in(ops, op.outputs[0])


def _shifted(data: Tensor, axis: int, shift: int, ops: list[Op]) -> Tensor:
    """Moves the values towards the end of an axis, with zeros before them."""
    kept = data.shape[axis] - shift
    head = replace(like(data, "head"), shape=resized(data.shape, {axis: kept}))
    parts = filled(head, axis, shift, 0), emit(ops, window_op(data, {axis: range(kept)}, head))
    return emit(ops, make("CONCATENATION", parts, like(data, "shifted"), axis=axis))


@rewrite("CUMSUM", unless=unreshapable_ends)
def UnrollCumsum(op: Op) -> Built:
    """An int32 CUMSUM over n values -> log2(n) times: shift by SLICE and CONCATENATION, and ADD."""
    data, axis, ops = op.operands[0], given_axis(op), list[Op]()
    if data.dtype != "int32" or op.options.get("exclusive") or op.options.get("reverse"):
        return "it is not a plain running sum of int32"
    if axis is None or OPEN in data.sizes or data.shape[axis] < 2:
        return "its axis is not constant, or its sizes are not fixed"
    total = _around_axis(op, ops)
    for shift in (1 << step for step in range((data.shape[axis] - 1).bit_length())):
        summed = replace(like(total, ""), name=f"{op.name}/{shift}")
        total = emit(ops, make("ADD", (total, _shifted(total, _AXIS, shift, ops)), summed))
    return ending_in(ops, op.outputs[0])


@rewrite("SOFTMAX", unless=lambda op: unreshapable(*op.tensors))
def PadSoftmax(op: Op) -> Built:
    """The SOFTMAX of a vector -> that of a matrix with one row, between RESHAPEs."""
    if any(len(tensor.shape) != 1 for tensor in op.tensors):
        return "its input is not a vector"
    result, ops = like(op.outputs[0], "row", lambda shape: (1, *shape)), list[Op]()
    row = reshaped(op.operands[0], lambda shape: (1, *shape), ops)
    return ending_in([*ops, remake(op, [row], [result])], op.outputs[0])


@rewrite("REVERSE_V2")
def ReverseToGather(op: Op) -> Built:
    """REVERSE_V2 along one axis -> a GATHER of its positions, last to first."""
    data, output, axis = op.operands[0], op.outputs[0], given_axis(op)
    if axis is None or data.dynamic or data.sizes[axis] < 1:
        return "it does not reverse one constant axis of fixed size"
    picks = integers(output, "picks", range(data.shape[axis])[::-1])
    return [make("GATHER", (data, picks), output, axis=axis)]


@rewrite("ARG_MAX", unless=unreshapable_ends)
def ArgMaxToReductions(op: Op) -> Built:
    """ARG_MAX(x) over n values -> n - REDUCE_MAX((x == REDUCE_MAX(x)) * [n, ..., 1])."""
    data, output, ops = op.operands[0], op.outputs[0], list[Op]()
    if (data.dtype, output.dtype) != ("float32", "int32") or (at := given_axis(op)) is None:
        return "it is not from float32 to int32, along a constant axis"
    if not 0 < (count := data.sizes[at]) <= _EXACT_IN_FLOAT16:
        return "its axis is open, or too long for float16 to count"
    if at == len(data.shape) - 1:
        image, axis = reshaped(data, lambda s: (1, 1, product(s[:-1]), s[-1]), ops), _AXIS + 1
    else:
        image, axis = _around_axis(op, ops), _AXIS

    def step(kind: str, *inputs: Tensor, dtype: str = "float32", **options: bool) -> Tensor:
        computed = next(tensor for tensor in inputs if not tensor.is_constant)
        sizes = {axis: 1} if kind == "REDUCE_MAX" else {}
        result = like(computed, "", lambda shape: resized(shape, sizes))
        result.name, result.dtype = f"{op.name}/step{len(ops)}", dtype
        result.annotations = frozenset({READ_ALONE})
        return emit(ops, make(kind, inputs, result, **options))

    axes = integers(output, "axes", [axis])
    lead = np.arange(count, 0, -1, dtype=np.float32).reshape(resized((1, 1, 1, 1), {axis: count}))
    hits = step("EQUAL", image, step("REDUCE_MAX", image, axes, keep_dims=True), dtype="bool")
    leads = step("MUL", step("CAST", hits), Tensor.constant(f"{op.name}/leads", lead))
    first = step("REDUCE_MAX", leads, axes, keep_dims=True)
    step("SUB", Tensor.constant(f"{op.name}/count", np.array(count, np.float32)), first)
    ops = ending_in(ops, replace(like(output, "as_float"), dtype="float32"))
    return [*ops, make("CAST", ops[-1].outputs, output)]
