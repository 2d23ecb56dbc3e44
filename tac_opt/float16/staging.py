"""Means and products whose long sums are made in several short ones.

A GPU adds a product's terms one by one in float16, so its error grows with the root of their
number. Layers amplify that very unevenly, and dividing the few worst ones is enough.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.float16.algebra import has_few_rows, terms_of
from tac_opt.graph.lanes import LANES
from tac_opt.graph.op_types import CLAMPS, VALID_PADDING
from tac_opt.model import OPEN, Buffer, Op, Tensor
from tac_opt.transforms.axes import product, resized, row_count
from tac_opt.transforms.precision.narrow import float_values
from tac_opt.transforms.reshapes import reshaped, unreshapable
from tac_opt.transforms.rewrite import emit, ending_in, integers, like
from tac_opt.transforms.versions import make, remake

STAGED_MEAN, STAGED_PRODUCT = "StagedMean", "StagedProduct"
_MOST_PARTS = 16
_OWN_ROUNDING = 4  # storing the partial sums adds as much noise as this many terms
_DENSE = dict.fromkeys(["stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"], 1)
_DENSE |= {"padding": VALID_PADDING}
_AIM = 0.005  # for the error that products cause
_LEAST_GAIN = 0.003  # of the squared error that is left, for one more division


def staged_mean(op: Op) -> list[Op] | None:
    """A MEAN of many values -> a MEAN of the MEANs of their runs, whose sums are all short."""
    data, result = op.operands[0], op.outputs[0]
    axes = sorted({axis % len(data.shape) for axis in op.integers(1)}) if data.shape else []
    long, ops = [axis for axis in axes if data.shape[axis] > 1], list[Op]()
    if len(long) > 1:
        axis = long[-1]
        runs = like(data, "runs", partial(resized, sizes={axis: 1}))
        inner = make("MEAN", (data, integers(runs, "axes", [axis])), runs, keep_dims=True)
        return [inner, replace(op, inputs=(runs, *op.inputs[1:]), index=-1)]
    if not long or OPEN in data.sizes or unreshapable(data, result):
        return None
    size, before = data.shape[long[0]], math.prod(data.shape[: long[0]])
    count = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    if count == 1:
        return None
    shape = (before, count, size // count, data.elements // (before * size))
    value = reshaped(data, lambda _: shape, ops)
    for axis in (2, 1):
        mean = like(value, "mean", partial(resized, sizes={axis: 1}))
        value = emit(
            ops, make("MEAN", (value, integers(mean, "axes", [axis])), mean, keep_dims=True)
        )
    return ending_in(ops, result)


def staged_product(op: Op, count: int) -> list[Op] | None:
    """One product that gives a partial sum for each of `count` runs of the channels, and a SUM."""
    data, weights, ops = op.input(0), op.input(1), list[Op]()
    # With quantized weights a CPU rounds the input by its range, and that must not change.
    is_plain = all(t.dtype == "float32" and not t.packed.is_quantized for t in op.tensors)
    if not (data and weights and is_plain) or data.is_constant or unreshapable(*op.tensors):
        return None
    op = _on_patches(op, ops)
    divide = _by_batches if op.type == "BATCH_MATMUL" else _by_groups
    if (op.activation and op.activation not in CLAMPS) or not (divided := divide(op, count, ops)):
        return None
    partials, axis = divided
    total = like(partials, "total", partial(resized, sizes={axis: 1}))
    ops.append(make("SUM", (partials, integers(total, "axes", [axis])), total, keep_dims=True))
    if clamp := CLAMPS.get(op.activation):
        ops.append(make(clamp.op_type, [total], like(total, "clamped")))
    return ending_in(ops, op.outputs[0])


def _on_patches(op: Op, ops: list[Op]) -> Op:
    """A convolution whose windows tile an image reads them as channels, which divide better."""
    (data, weights), side = op.operands[:2], op.strides[0]
    is_tiling = weights.shape[1:] == (side, side, *data.shape[3:]) and op.strides == (side, side)
    if op.type != "CONV_2D" or side == 1 or not is_tiling or op.dilations != (1, 1):
        return op
    if any(size == OPEN or size % side for size in data.sizes[1:3]):
        return op
    depth = terms_of(op)
    patches = like(data, "patches", lambda s: (s[0], s[1] // side, s[2] // side, depth))
    ops.append(make("SPACE_TO_DEPTH", [data], patches, block_size=side))
    inputs = patches, reshaped(weights, lambda s: (s[0], 1, 1, depth), ops), *op.inputs[2:]
    return remake(op, inputs, op.outputs, **_DENSE)


def _by_groups(op: Op, count: int, ops: list[Op]) -> tuple[Tensor, int] | None:
    """A grouped convolution. Returns the partial sums, and the axis along which they lie."""
    (data, weights), bias, result = op.operands[:2], op.input(2), op.outputs[0]
    is_dense = op.type == "FULLY_CONNECTED" and not op.options.get("weights_format")
    if not (is_dense or op.type == "CONV_2D") or len(weights.shape) != (2 if is_dense else 4):
        return None
    width, depth = weights.shape[0], weights.shape[-1]
    is_stored = all(tensor.packed.is_readable for tensor in op.operands[1:])
    unit = count * (1 if depth % LANES else LANES)  # which keeps a GPU's lanes full
    if not is_stored or depth % unit or not (is_dense or data.shape[-1] == depth):
        return None
    window = (1, 1) if is_dense else weights.shape[1:3]

    def grouped() -> Array:
        runs = weights.packed.values().reshape(width, *window, count, depth // count)
        return np.moveaxis(runs, 3, 0)

    shape, biases = (count * width, *window, depth // count), np.zeros((count, width), np.float32)
    stored = Tensor(f"{weights.name}/in_{count}_runs", weights.packed.dtype, shape)
    stored.data = Buffer.lazy(stored.nbytes, grouped)
    if weights.weight_op is not None:
        halves, stored = stored, Tensor(f"{stored.name}/float32", "float32", shape)
        stored.weight_op = make("DEQUANTIZE", [halves], stored)
    biases[0] = 0 if bias is None else float_values(bias).ravel()
    options = dict(op.options) | {"fused_activation_function": 0}
    if is_dense:
        data = reshaped(data, lambda s: (1, 1, row_count(s, depth), depth), ops)
        result, options = like(result, "rows", lambda s: (1, 1, row_count(s, width), width)), _DENSE
    inputs = data, stored, Tensor.constant(f"{op.name}/biases", biases.ravel())
    wide = like(result, "partial_sums", lambda s: (*s[:3], count * width))
    ops.append(make("CONV_2D", inputs, wide, **options))
    return reshaped(wide, lambda s: (1, product(s[:3]), count, width), ops), 2


def _by_batches(op: Op, count: int, ops: list[Op]) -> tuple[Tensor, int] | None:
    """Each run is one more matrix of the batch."""
    left, right = op.operands
    if right.is_constant or len(left.shape) < 2 or left.sizes[:-2] != right.sizes[:-2]:
        return None
    if terms_of(op) % count or OPEN in (*left.sizes[-2:], *right.sizes[-2:]):
        return None
    run = terms_of(op) // count

    def divided(matrices: Tensor, is_along_rows: bool) -> Tensor:
        if is_along_rows:
            return reshaped(matrices, lambda s: (product(s[:-2]), count, run, s[-1]), ops)
        runs = reshaped(matrices, lambda s: (product(s[:-2]), s[-2], count, run), ops)
        result = like(runs, f"for_{op.name}", lambda s: (s[0], s[2], s[1], s[3]))
        return emit(ops, make("TRANSPOSE", (runs, integers(result, "order", (0, 2, 1, 3))), result))

    inputs = (
        divided(left, bool(op.options.get("adj_x"))),
        divided(right, not op.options.get("adj_y")),
    )
    sums = like(op.outputs[0], "partial_sums", lambda s: (product(s[:-2]), count, *s[-2:]))
    return emit(ops, remake(op, inputs, [sums])), 1


class _Step(NamedTuple):
    parts: int
    gain: float
    price: float


def choose_stages(
    noises: Mapping[Op, float],
    least: Mapping[Op, int],
    allowance: float,
    price: Callable[[Op], float],
) -> dict[Op, int]:
    """Into how many parts to divide each product, from the `least`, by gain for its price.

    `noises` are the squared errors that they cause in the outputs. It stops once those are small,
    or the parts would cost more than the `allowance`.
    """
    counts = {op: least.get(op, 1) for op in noises}

    def noise(op: Op, count: int) -> float:
        return noises[op] * (1 / count + (count > 1) * _OWN_ROUNDING / terms_of(op))

    def cost(op: Op, count: int) -> float:
        return sum(map(price, (count > 1 and staged_product(op, count)) or [op]))

    def next_step(op: Op) -> _Step | None:
        """To at least twice as many parts."""
        now = counts[op]
        for count in () if has_few_rows(op) else range(2 * now, _MOST_PARTS + 1):
            if parts := staged_product(op, count):
                extra = max(sum(map(price, parts)) - cost(op, now), 1e-9)
                return _Step(count, noise(op, now) - noise(op, count), extra)
        return None

    steps = {op: next_step(op) for op in noises}
    allowance -= sum(max(cost(op, count) - price(op), 0) for op, count in least.items())
    while (left := sum(map(noise, counts, counts.values()))) > _AIM**2:
        worthwhile = ((op, s) for op, s in steps.items() if s and s.gain > _LEAST_GAIN * left)
        if not (offers := [(op, step) for op, step in worthwhile if step.price <= allowance]):
            break
        op, step = max(offers, key=lambda offer: offer[1].gain / offer[1].price)
        allowance, counts[op] = allowance - step.price, step.parts
        steps[op] = next_step(op)
    return {op: count for op, count in counts.items() if count > 1}
