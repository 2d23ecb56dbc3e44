"""The arithmetic of counters and sizes, on values that are known before the model runs.

A value is a short flat array of floats. NaN stands for an element that is not known.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.op_types import RELU
from tac_opt.model import OPEN, Op, Tensor

_MOST_ELEMENTS = 8
# In the order of StableHLO's comparison directions.
_COMPARISONS = {
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "GREATER_EQUAL": np.greater_equal,
    "GREATER": np.greater,
    "LESS_EQUAL": np.less_equal,
    "LESS": np.less,
}
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **_COMPARISONS,
    **dict.fromkeys(["SUB", "SUBTRACT"], np.subtract),
    **dict.fromkeys(["MUL", "MULTIPLY"], np.multiply),
    **dict.fromkeys(["DIV", "DIVIDE"], np.divide),
    **dict.fromkeys(["LOGICAL_AND", "AND"], np.logical_and),
    **dict.fromkeys(["LOGICAL_OR", "OR"], np.logical_or),
    **dict.fromkeys(["SELECT", "SELECT_V2"], np.where),
    "ADD": np.add,
    "NEG": np.negative,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MINIMUM": np.minimum,
    "MAXIMUM": np.maximum,
    "LOGICAL_NOT": np.logical_not,
}
_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["REDUCE_MIN", "REDUCE_ALL"], np.min),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_ANY"], np.max),
    "REDUCE_PROD": np.prod,
    "SUM": np.sum,
}
_COPIES = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST", "CONVERT"})


def is_short(tensor: Tensor) -> bool:
    """Whether its value is worth following, as that of a counter or a size."""
    return tensor.elements <= _MOST_ELEMENTS and not tensor.is_quantized


def constant_value(tensor: Tensor) -> Array | None:
    """A short constant's value; None for any other tensor."""
    if tensor.weight_op is not None:  # a float16 constant
        return constant_value(tensor.packed)
    if is_short(tensor) and tensor.is_readable and not tensor.dtype.startswith("complex"):
        return tensor.values().astype(float).ravel()
    return None


def results(op: Op, operands: Sequence[Array | None]) -> list[Array]:
    """The values of the op's outputs, from those of its operands. Empty if they are not known."""
    if op.type == "SHAPE" and op.operands:
        return [_sizes(op.operands[0])]
    if any(value is None for value in operands) or not (operands and op.outputs):
        return []
    # A damaged model can have any operands.
    with np.errstate(all="ignore"), suppress(ValueError, TypeError, IndexError, OverflowError):
        computed = _computed(op, [value for value in operands if value is not None])
        if [len(value) for value in computed] == [tensor.elements for tensor in op.outputs]:
            return [_stored_as(value, op.outputs[0].dtype) for value in computed]
    return []


def _sizes(tensor: Tensor) -> Array:
    """A 1 in a size that may change is a placeholder."""
    is_open = np.equal(tensor.sizes, OPEN) if tensor.shape_signature else tensor.dynamic
    return np.where(is_open & np.equal(tensor.shape, 1), np.nan, tensor.shape)


def _computed(op: Op, values: list[Array]) -> list[Array]:
    kind, (first, *rest) = op.type.removeprefix("STABLEHLO_"), values
    if kind == "COMPARE":
        kind = [*_COMPARISONS][op.options.get("comparison_direction", 0)]
    if (activation := op.activation) > RELU:
        return []
    if kind in _COPIES:
        return [first]
    if kind in _ELEMENTWISE:
        result = np.where(np.isnan(sum(values)), np.nan, _ELEMENTWISE[kind](*map(np.copy, values)))
        return [np.maximum(result, 0) if activation else result]
    if kind in _REDUCTIONS:
        return [np.ravel(_REDUCTIONS[kind](first))]
    if len(op.operands[0].shape) > 1:
        return []
    if kind in ("PACK", "CONCATENATION") and len(op.outputs[0].shape) == 1:
        return [np.concatenate(values)]
    if kind == "UNPACK":
        return list(first[:, None])
    indices = [[int(index) for index in value] for value in rest]
    if kind == "GATHER":
        return [first[indices[0]]]
    if kind == "SLICE":
        (start,), (size,) = indices
        return [first[start:][: None if size < 0 else size]]
    if kind == "STRIDED_SLICE":
        (start,), (stop,), (step,) = indices
        if op.options.get("shrink_axis_mask"):
            return [first[[start]]]
        from_start, to_end = op.options.get("begin_mask"), op.options.get("end_mask")
        return [first[None if from_start else start : None if to_end else stop : step]]
    return []


def _stored_as(value: Array, dtype: str) -> Array:
    if dtype == "bool":
        return np.asarray(np.sign(np.abs(value)))
    return value.astype(np.float32).astype(float) if "float" in dtype else np.trunc(value)
