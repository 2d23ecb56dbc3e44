"""Computes in int32 what the file computes in int64, wherever the values are proved to fit."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from tac_opt.graph.op_types import COMPARISONS
from tac_opt.model import Op, Tensor
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.versions import make, needed_version

Interval = tuple[float, float]
_ANYTHING: Interval = (-math.inf, math.inf)  # NaN included
_ROUNDING = 1e-3  # a share that covers the error of one float op, in float16 too

# The inputs that each op takes its output's values from.
_PICKS = {
    **dict.fromkeys(
        "RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE TILE BROADCAST_TO GATHER "
        "GATHER_ND REVERSE_V2 UNPACK SPLIT_V REDUCE_MAX REDUCE_MIN TOPK_V2".split(),
        slice(1),
    ),
    **dict.fromkeys(["CONCATENATION", "PACK"], slice(None)),
    **dict.fromkeys(["SELECT", "SELECT_V2", "SPLIT"], slice(1, None)),
    "PADV2": slice(None, None, 2),
}
_INT32_CODE = 2  # in the schema


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _corners(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    """For a function that only rises or only falls along each argument."""
    if not all(map(math.isfinite, a + b)):
        return _ANYTHING
    values = [function(x, y) for x, y in product(a, b)]
    return min(values), max(values)


def _quotient(a: Interval, b: Interval) -> Interval:
    return _ANYTHING if b[0] <= 0 <= b[1] else _whole(_corners(lambda x, y: x / y, a, b))


def _whole(interval: Interval) -> Interval:
    is_finite = all(map(math.isfinite, interval))
    return (math.floor(interval[0]), math.ceil(interval[1])) if is_finite else _ANYTHING


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "ADD": lambda a, b: _corners(lambda x, y: x + y, a, b),
    "SUB": lambda a, b: _corners(lambda x, y: x - y, a, b),
    "MUL": lambda a, b: _corners(lambda x, y: x * y, a, b),
    "MAXIMUM": lambda a, b: _corners(max, a, b),
    "MINIMUM": lambda a, b: _corners(min, a, b),
    "DIV": _quotient,
    "FLOOR_DIV": _quotient,
    "FLOOR_MOD": lambda a, b: (0, b[1]) if b[0] > 0 and math.isfinite(a[0] + a[1]) else _ANYTHING,
    "NEG": lambda a: (-a[1], -a[0]),
    "ABS": lambda a: (0, max(-a[0], a[1])),
    "PAD": lambda a, _: _hull(a, (0, 0)),
    **dict.fromkeys(["CAST", "FLOOR", "CEIL", "ROUND"], _whole),
}
_KNOWN_OPS = frozenset([*_PICKS, *_ARITHMETIC, *COMPARISONS, "SUM", "CUMSUM", "ARG_MAX", "ARG_MIN"])
# Besides those whose results have known intervals, these have int32 kernels.
_NARROWABLE = _KNOWN_OPS | {"ONE_HOT", "SCATTER_ND", "DYNAMIC_UPDATE_SLICE", "MIRROR_PAD", "MEAN"}


class Intervals:
    """Bounds on each tensor that hold for every input, from constants, types and sizes."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._known: dict[Tensor, Interval] = {}
        for op in ops:
            if op.type not in _KNOWN_OPS or not op.operands or not op.outputs:
                continue
            for position, tensor in enumerate(op.outputs):
                (low, high), (least, most) = self._result(op, position), _of_type(tensor)
                if tensor.dtype.startswith("float") and op.type not in _PICKS:
                    low, high = low - abs(low) * _ROUNDING, high + abs(high) * _ROUNDING
                    least, most = (-65504, 65504) if tensor.dtype == "float16" else (-1e38, 1e38)
                # What passes the type's ends wraps around, to any value.
                if least <= low <= high <= most and not tensor.is_quantized:
                    self._known[tensor] = low, high

    def of(self, tensor: Tensor) -> Interval:
        if tensor not in self._known and tensor.is_readable and tensor.elements:
            values = tensor.values()
            is_plain = values.dtype.kind in "biuf" and np.isfinite(values).all()
            if is_plain and not tensor.is_quantized:
                self._known[tensor] = values.min().item(), values.max().item()
        return self._known.get(tensor) or _of_type(tensor)

    def _result(self, op: Op, position: int) -> Interval:
        data = op.operands[0]
        count = math.inf if data.dynamic or data.shape_signature else data.elements
        if op.type in ("ARG_MAX", "ARG_MIN") or (op.type == "TOPK_V2" and position):
            axes = [-1] if op.type == "TOPK_V2" else op.integers(1)
            is_known = count < math.inf and axes and -len(data.shape) <= axes[0] < len(data.shape)
            return 0, min(data.shape[axes[0]] if is_known else count, 2**31) - 1
        if op.activation or not self._may_be_bounded(op):
            return _ANYTHING
        if op.type in _PICKS:
            return _hull(*map(self.of, op.operands[_PICKS[op.type]] or [data]))
        if op.type in ("SUM", "CUMSUM"):
            return _corners(lambda x, n: x * n, self.of(data), (0, count))
        try:
            return _ARITHMETIC[op.type](*map(self.of, op.operands))
        except (KeyError, TypeError):  # a comparison, or an op with too many or too few inputs
            return _ANYTHING

    def _may_be_bounded(self, op: Op) -> bool:
        """Spares reading the weights that are added to a float which nothing bounds."""
        computed = [tensor for tensor in op.operands if not tensor.is_constant]
        return all(t in self._known or not t.dtype.startswith("float") for t in computed)


def _of_type(tensor: Tensor) -> Interval:
    if tensor.dtype == "bool":
        return 0, 1
    if "int" not in tensor.dtype or tensor.dtype not in np.sctypeDict or tensor.is_quantized:
        return _ANYTHING
    return np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max


def narrow_integers(draft: Draft) -> None:
    """Narrows each op whose int64 values fit. Inputs and outputs stay int64, behind a CAST."""
    intervals, limits = Intervals(draft.ops), np.iinfo(np.int32)
    narrow: dict[Tensor, Tensor] = {}

    def fits(tensor: Tensor) -> bool:
        low, high = intervals.of(tensor)
        return limits.min <= low and high <= limits.max and not tensor.is_quantized

    def narrowed(op: Op) -> list[Op] | None:
        wide = [tensor for tensor in dict.fromkeys(op.tensors) if tensor.dtype == "int64"]
        if not wide or not all(map(fits, wide)) or (op.type == "MEAN" and op.input(0) in wide):
            return None
        if op.type == "CAST" and (source := op.operands[0]).dtype == "int32":
            narrow[op.outputs[0]] = source
            return None
        if op.type == "CAST" and source in wide and source not in narrow:
            return None
        before, after = [], []
        for tensor in (tensor for tensor in wide if tensor not in narrow):
            if tensor.is_readable:
                narrow[tensor] = Tensor.constant(tensor.name, tensor.values().astype(np.int32))
                continue
            narrow[tensor] = replace(like(tensor, "int32"), dtype="int32")
            if tensor in op.outputs:
                after.append(make("CAST", [narrow[tensor]], tensor))
            else:
                before.append(make("CAST", [tensor], narrow[tensor]))
        op = op.with_tensors({tensor: narrow[tensor] for tensor in wide})
        if op.type == "CAST":
            op = make("CAST", op.inputs, op.outputs[0])
            if op.operands[0].dtype == op.outputs[0].dtype and op.outputs[0] not in draft.roots:
                draft.substitute(op.outputs[0], op.operands[0])
                narrow.update(dict.fromkeys(wide, op.operands[0]))
        elif "output_type" in op.options:
            op = replace(op, options={**op.options, "output_type": _INT32_CODE})
        op.version = needed_version(op)
        return [*before, op, *after]

    draft.replace_each(_NARROWABLE, narrowed)
