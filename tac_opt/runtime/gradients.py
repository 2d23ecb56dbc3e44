"""Carries a gradient from an op's results back to its operands, in numpy.

It only ranks tensors by how much their noise matters, so an op without a rule needs none: it is
taken to pass relative noise on unchanged.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.op_types import CLAMPS, VALID_PADDING
from tac_opt.model import Op, Tensor
from tac_opt.transforms.precision.narrow import float_values
from tac_opt.transforms.precision.widen import WEIGHTED_OPS, dequantized
from tac_opt.transforms.windows import window_of

_Window = tuple[slice, ...]
_CLAMPING = {clamp.op_type: (clamp.low, clamp.high) for clamp in CLAMPS.values()}
# Of an operand and its result.
_SLOPES: dict[str, Callable[[Array, Array], Array]] = {
    "ABS": lambda x, _: np.sign(x),
    "ELU": lambda _, y: np.minimum(y + 1, 1),
    "EXP": lambda _, y: y,
    "GELU": lambda x, _: np.clip(0.5 + 0.6 * x, 0, 1),  # near enough
    "HARD_SWISH": lambda x, _: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
    "LEAKY_RELU": lambda x, y: y / x,
    "LOG": lambda x, _: 1 / x,
    "LOGISTIC": lambda _, y: y * (1 - y),
    "NEG": lambda x, _: -np.ones_like(x),
    "PRELU": lambda x, y: y / x,
    "RSQRT": lambda _, y: -(y**3) / 2,
    "SQRT": lambda _, y: 0.5 / y,
    "SQUARE": lambda x, _: 2 * x,
    "TANH": lambda _, y: 1 - y * y,
}
# Of two operands, by each.
_PARTIALS: dict[str, Callable[[Array, Array], tuple[Array | float, Array | float]]] = {
    "ADD": lambda *_: (1, 1),
    "DIV": lambda a, b: (1 / b, -a / (b * b)),
    "MAXIMUM": lambda a, b: (a >= b, a < b),
    "MINIMUM": lambda a, b: (a <= b, a > b),
    "MUL": lambda a, b: (b, a),
    "POW": lambda a, b: (b * a ** (b - 1), a**b * np.log(a)),
    "SQUARED_DIFFERENCE": lambda a, b: (2 * (a - b), 2 * (b - a)),
    "SUB": lambda *_: (1, -1),
}


def is_real(tensor: Tensor) -> bool:
    return tensor.dtype == "float32" or tensor.quantization is not None


def energy(values: Array) -> float:
    """The sum of their squares."""
    return float(np.vdot(values, values))


class Backward:
    """For one call of a model, whose activations have the real `values`."""

    def __init__(self, values: Mapping[Tensor, Array], random: np.random.Generator) -> None:
        self._values, self._random = values, random

    def value(self, tensor: Tensor | None) -> Array:
        assert tensor is not None
        if tensor in self._values or not tensor.packed.is_readable:
            return self._values[tensor]
        return dequantized(tensor, tensor.values()) if tensor.quantization else float_values(tensor)

    def signs(self, shape: tuple[int, ...], size: float) -> Array:
        """Random ones, times `size`."""
        bits = self._random.integers(0, 2, shape, np.int8)
        return np.asarray(np.float32(2 * size) * bits - np.float32(size))

    def before_clamp(self, op: Op, gradient: Array) -> Array:
        """Of a result that its activation may have cut off."""
        clamp = CLAMPS.get(op.activation)
        if (ends := clamp[1:] if clamp else _CLAMPING.get(op.type)) is None:
            return gradient
        result = self.value(op.outputs[0])
        return np.asarray(gradient * ((ends[0] < result) & (result < ends[1])))

    def through(self, op: Op, gradients: Sequence[Array]) -> list[tuple[Tensor, Array]]:
        """By operand. `gradients` are by result, before any clamp."""
        with suppress(ValueError, LookupError):  # an unusual form of the op
            if found := [*self._by_rule(op, gradients)]:
                return [(t, _summed_to(part, self.value(t).shape)) for t, part in found if t]
        effect = self.relative_effect(op, gradients)
        operands = ((t, self._values[t]) for t in op.operands if t in self._values and is_real(t))
        sizes = ((t, values.shape, _finite_energy(values)) for t, values in operands)
        return [
            (t, self.signs(shape, math.sqrt(effect / size))) for t, shape, size in sizes if size
        ]

    def relative_effect(self, op: Op, gradients: Sequence[Array]) -> float:
        """The power that reaches the outputs from noise as large as the op's results."""
        results = (self._values.get(tensor, np.zeros(1)) for tensor in op.outputs)
        pairs = zip(gradients, results, strict=True)
        return sum(energy(g) * _finite_energy(y) / max(y.size, 1) for g, y in pairs)

    def with_weights(self, op: Op, weights: Array) -> Array | None:
        """What a layer makes of its input with these weights and no bias, if a rule tells."""
        data = self.value(op.input(WEIGHTED_OPS[op.type][0]))
        result = np.zeros(self.value(op.outputs[0]).shape, np.float32)
        if op.type == "FULLY_CONNECTED":
            return np.reshape(data.reshape(-1, weights.shape[1]) @ weights.T, result.shape)
        if op.type == "TRANSPOSE_CONV" or weights.shape[3] != data.shape[3]:
            return None
        for (row, column), read, written in self._taps(op, weights.shape[1:3]):
            tap, part = weights[:, row, column], data[read]
            result[written] += _mixed(part, tap.T) if op.type == "CONV_2D" else part * tap
        return result

    def _by_rule(self, op: Op, results: Sequence[Array]) -> Iterator[tuple[Tensor | None, Array]]:
        gradient, first, option = results[0], op.input(0), op.options.get
        if op.type in _PARTIALS:
            partials = _PARTIALS[op.type](*map(self.value, op.operands[:2]))
            yield from zip(op.operands, (gradient * each for each in partials), strict=False)
        elif op.type in _SLOPES:
            slopes = _SLOPES[op.type](self.value(first), self.value(op.outputs[0]))
            yield first, gradient * np.nan_to_num(slopes, posinf=0, neginf=0)
        elif op.type in (*_CLAMPING, "QUANTIZE", "DEQUANTIZE", "BROADCAST_TO"):
            yield first, gradient
        elif op.type in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"):
            yield first, gradient.reshape(self.value(first).shape)
        elif op.type == "TRANSPOSE":
            yield first, gradient.transpose(np.argsort(op.integers(1))).copy()
        elif op.type == "SOFTMAX":
            weighted = gradient * (result := self.value(op.outputs[0]))
            yield first, option("beta", 1) * (weighted - result * weighted.sum(-1, keepdims=True))
        elif op.type in ("MEAN", "SUM"):
            data = self.value(first)
            axes = {axis % max(data.ndim, 1) for axis in op.integers(1)}
            kept = gradient.reshape([1 if n in axes else size for n, size in enumerate(data.shape)])
            share = kept.size / max(data.size, 1) if op.type == "MEAN" else 1
            yield first, np.broadcast_to(kept * share, data.shape)
        elif op.type == "BATCH_MATMUL":
            flips = option("adj_x"), option("adj_y")
            left, right = map(_flipped, map(self.value, op.operands), flips)
            yield first, _flipped(gradient @ _flipped(right), flips[0])
            yield op.input(1), _flipped(_flipped(left) @ gradient, flips[1])
        elif op.type == "FULLY_CONNECTED":
            weights = self.value(op.input(1))
            rows = gradient.reshape(-1, len(weights))
            yield first, (rows @ weights).reshape(self.value(first).shape)
        elif op.type in ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"):
            yield first, self._through_window(op, gradient)
        else:
            yield from self._through_move(op, results)

    def _through_move(
        self, op: Op, results: Sequence[Array]
    ) -> Iterator[tuple[Tensor | None, Array]]:
        gradient, first, axis = results[0], op.input(0), op.options.get("axis", 0)
        if op.type == "CONCATENATION":
            ends = np.cumsum([self.value(tensor).shape[axis] for tensor in op.operands])
            yield from zip(op.operands, np.split(gradient, ends[:-1], axis), strict=True)
        elif op.type == "PACK":
            yield from zip(op.operands, np.moveaxis(gradient, axis, 0), strict=True)
        elif op.type == "UNPACK":
            yield first, np.stack(results, axis)
        elif op.type == "SPLIT":
            yield op.input(1), np.concatenate(results, op.integers(0)[0])
        elif op.type == "SPLIT_V":
            yield first, np.concatenate(results, op.integers(2)[0])
        elif op.type in ("PAD", "PADV2", "MIRROR_PAD"):
            spans = zip(op.integers(1)[::2], self.value(first).shape, strict=True)
            yield first, gradient[tuple(slice(start, start + size) for start, size in spans)]
        elif (window := window_of(op)) is not None:
            whole = np.zeros(self.value(first).shape, np.float32)
            shape: tuple[int, ...] = whole.shape
            runs = [np.array(window.get(n, range(size))) for n, size in enumerate(shape)]
            whole[np.ix_(*runs)] = gradient.reshape([run.size for run in runs])
            yield first, whole

    def _through_window(self, op: Op, gradient: Array) -> Array:
        data, result = self.value(op.input(0)), self.value(op.outputs[0])
        weights = self.value(op.input(1)) if op.type in WEIGHTED_OPS else None
        window = op.pool_window if weights is None else weights.shape[1:3]
        found = np.zeros(data.shape, np.float32)
        for (row, column), read, written in self._taps(op, window):
            part = gradient[written]
            if weights is not None:
                tap = weights[:, row, column]
                found[read] += _mixed(part, tap) if op.type == "CONV_2D" else part * tap
            elif op.type == "MAX_POOL_2D":
                found[read] += part * (data[read] == result[written])
            else:
                found[read] += part / math.prod(window)
        return found

    def _taps(
        self, op: Op, window: Sequence[int]
    ) -> Iterator[tuple[tuple[int, ...], _Window, _Window]]:
        """Each place in the window, with the pixels that it reads and those that it adds to."""
        sizes, counts = (self.value(t).shape[1:3] for t in (op.input(0), op.outputs[0]))
        is_padded = op.options.get("padding", 0) != VALID_PADDING
        for place in np.ndindex(*window):
            read, written = [slice(None)], [slice(None)]
            axes = zip(place, window, op.strides, op.dilations, sizes, counts, strict=True)
            for tap, taps, stride, dilation, size, count in axes:
                overhang = (count - 1) * stride + (taps - 1) * dilation + 1 - size
                start = tap * dilation - is_padded * max(overhang, 0) // 2
                first = max(0, -(start // stride))
                last = max(first, min(count, -((start - size) // stride)))
                read.append(slice(start + first * stride, start + last * stride, stride))
                written.append(slice(first, last))
            yield place, tuple(read), tuple(written)


def _mixed(pixels: Array, matrix: Array) -> Array:
    """As one product, which is far quicker than one for each row."""
    flat = pixels.reshape(-1, pixels.shape[-1]) @ np.ascontiguousarray(matrix)
    return np.reshape(flat, (*pixels.shape[:-1], matrix.shape[1]))


def _flipped(matrices: Array, flips: object = True) -> Array:
    return matrices.swapaxes(-1, -2) if flips else matrices


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    if (gradient := np.asarray(gradient, np.float32)).shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(gradient.sum(axes), shape)


def _finite_energy(values: Array) -> float:
    return energy(values[np.isfinite(values)].astype(float))
