"""Makes static what the file's shapes already decide: shape arithmetic, and dynamic results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.shapes import flag_dynamic
from tac_opt.model import OPEN, Model, Op, Subgraph, Tensor
from tac_opt.transforms.passes.draft import Draft, hides_shapes
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.rewrites.copies import can_copy, copy_op
from tac_opt.transforms.windows import window_of, window_op

FOLD_STATIC_SHAPES = "FoldStaticShapes"
_MAX_ELEMENTS = 64


def fold_static_shapes(draft: Draft) -> None:
    """Makes constants of SHAPE and RANK, and of the integer arithmetic on their results."""
    values: dict[Tensor, Array] = {}  # as floats, with NaN for a size that is open
    unsure: set[Tensor] = set()  # whose recorded shape may be a placeholder
    folded: dict[Op, list[Op]] = {}
    for op in draft.ops:
        value = None if draft.is_protected(op) else _evaluate(op, values, unsure)
        if value is not None:
            values[op.outputs[0]] = value
        inputs = tuple(t and (_constant(op, t, values[t]) if t in values else t) for t in op.inputs)
        if inputs != op.inputs:
            folded[op] = [replace(op, inputs=inputs)]
        if hides_shapes(folded.get(op, [op])[0], unsure):
            unsure.update(tensor for tensor in op.outputs if not tensor.shape_signature)
    draft.replace_each(None, folded.get)


def _constant(reader: Op, tensor: Tensor, value: Array) -> Tensor:
    if reader.type == "RESHAPE" and reader.input(1) is tensor and not (value <= 0).any():
        # RESHAPE works out one open size for itself.
        value = np.nan_to_num(value, nan=OPEN) if np.isnan(value).sum() == 1 else value
    if np.isnan(value).any():
        return tensor
    return Tensor.constant(f"{tensor.name}/folded", value.astype(tensor.dtype))


def _evaluate(op: Op, values: dict[Tensor, Array], unsure: set[Tensor]) -> Array | None:
    if len(op.outputs) != 1 or not op.operands or op.outputs[0].dtype not in ("int32", "int64"):
        return None
    if op.type in ("SHAPE", "RANK"):
        source = op.operands[0]
        has_rank = len(source.sizes) == len(source.shape) and (source.shape or source.has_rank)
        if source in unsure or not has_rank:
            return None
        shape = np.array([np.nan if size == OPEN else size for size in source.sizes])
        return shape if op.type == "SHAPE" else np.array(float(len(shape)))
    if op.type not in _ARITHMETIC or op.activation or values.keys().isdisjoint(op.operands):
        return None
    operands = []
    for tensor in op.operands:
        is_plain = tensor.is_readable and "int" in tensor.dtype and not tensor.is_quantized
        if tensor not in values and not (is_plain and tensor.elements <= _MAX_ELEMENTS):
            return None
        operands.append(values[tensor] if tensor in values else tensor.values().astype(float))
    try:
        with np.errstate(all="raise"):
            result = np.asarray(_ARITHMETIC[op.type](op, *operands), float)
    except (ValueError, IndexError, TypeError, ArithmeticError):
        return None  # operands that are open or malformed: the op stays, for the runtime to judge
    fits = 0 < result.size <= _MAX_ELEMENTS and not (np.abs(result) >= 2**31).any()
    return result if fits and result.shape == op.outputs[0].shape else None


def _strided_slice(op: Op, data: Array, begin: Array, end: Array, strides: Array) -> Array:
    option = op.options.get
    if data.ndim != 1 or option("ellipsis_mask") or option("new_axis_mask") or option("offset"):
        raise ValueError("only plain slices of a vector are folded")
    if option("shrink_axis_mask"):
        return np.asarray(data[0 if option("begin_mask") else int(begin[0])])
    first = None if option("begin_mask") else int(begin[0])
    return data[first : None if option("end_mask") else int(end[0]) : int(strides[0])]


def _whole(values: Array) -> list[int]:
    return [int(value) for value in values.ravel()]


_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "ADD": lambda op, a, b: a + b,
    "SUB": lambda op, a, b: a - b,
    "MUL": lambda op, a, b: a * b,
    "FLOOR_DIV": lambda op, a, b: np.floor(a / b),
    "MAXIMUM": lambda op, a, b: np.maximum(a, b),
    "MINIMUM": lambda op, a, b: np.minimum(a, b),
    "CAST": lambda op, a: a,
    "PACK": lambda op, *parts: np.stack(parts, op.options.get("axis", 0)),
    "CONCATENATION": lambda op, *parts: np.concatenate(parts, op.options.get("axis", 0)),
    "RESHAPE": lambda op, a, shape: a.reshape(_whole(shape)),
    "EXPAND_DIMS": lambda op, a, axis: np.expand_dims(a, _whole(axis)),
    "GATHER": lambda op, a, at: a.reshape(len(a))[_whole(at)].reshape(at.shape),
    "REDUCE_PROD": lambda op, a, axes: a.prod(
        tuple(_whole(axes)), keepdims=bool(op.options.get("keep_dims"))
    ),
    "STRIDED_SLICE": _strided_slice,
}


def make_results_static(draft: Draft) -> None:
    """LiteRT makes the result of a SLICE or TOPK_V2 dynamic if its input has an open size. The
    first becomes a STRIDED_SLICE, and the second reads a copy that records none. Both still follow
    when an app resizes the input."""

    def static(op: Op) -> list[Op] | None:
        data = op.operands[0]
        if OPEN not in data.recorded_signature or not draft.is_refused(op):
            return None
        if op.type == "SLICE":
            window = window_of(op)
            return None if window is None else [window_op(data, window, op.outputs[0])]
        copy = replace(like(data, f"for_{op.name}"), stored_signature=(), dynamic=False)
        if not (op.integers(1) and (can_copy(data) or data.dtype == "int64")):
            return None
        return [copy_op(data, copy), op.with_tensors({data: copy})]

    draft.replace_each(("SLICE", "TOPK_V2"), static)


def refresh_dynamic_flags(draft: Draft) -> None:
    """Finds anew which results are dynamic, since shapes that were computed may now be constant."""
    if dynamic := [tensor for op in draft.ops for tensor in op.outputs if tensor.dynamic]:
        for tensor in dynamic:
            tensor.dynamic = False
        flag_dynamic(Model([Subgraph("", draft.ops, [], [])]))
