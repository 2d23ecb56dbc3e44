"""Rewrites of paddings, and of the ops that read them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.graph.annotations import PADDED
from tac_opt.model import OPEN, Buffer, Op, Quantization, Tensor
from tac_opt.transforms.axes import FULL_RANK, resized, to_full_rank
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.rewrite import Rewrite, ending_in, integers, like, reshaped, unreshapable
from tac_opt.transforms.rewrites.broadcasting import MAX_BROADCAST_BYTES
from tac_opt.transforms.versions import make, remake


class PadPadding(Rewrite):
    """A PAD, PADV2 or MIRROR_PAD below rank 4 -> the same at rank 4, between RESHAPEs."""

    op_types = ("PAD", "PADV2", "MIRROR_PAD")

    def mismatch(self, op: Op) -> str | None:
        rank = len(op.operands[0].shape)
        if not 0 < rank < FULL_RANK or len(op.integers(1)) != 2 * rank:
            return "its rank is not below 4, or its paddings are not constant"
        return unreshapable(op.operands[0], op.outputs[0])

    def build(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        data = reshaped(op.operands[0], to_full_rank, ops)
        result = like(op.outputs[0], "padded", to_full_rank)
        rows = np.array([0, 0] * FULL_RANK + op.integers(1), np.int32).reshape(-1, 2)[-FULL_RANK:]
        inputs = (data, Tensor.constant(f"{result.name}/paddings", rows), *op.inputs[2:])
        return ending_in([*ops, remake(op, inputs, [result])], op.outputs[0])


class PadToConcat(Rewrite):
    """A PAD or PADV2 -> for each padded axis, a CONCATENATION with constants."""

    op_types = ("PAD", "PADV2")

    def mismatch(self, op: Op) -> str | None:
        data, output, value, amounts = op.operands[0], op.outputs[0], op.input(2), op.integers(1)
        if len(amounts) != 2 * len(data.shape) or not any(amounts) or min(amounts) < 0:
            return "its paddings are not constant, or add nothing"
        if value is not None and not (value.is_readable and value.elements == 1):
            return "its value is not a constant"
        if output.dtype not in np.sctypeDict or OPEN in data.sizes:
            return "its values are packed, or its sizes are not fixed"
        if len({tensor.encoding[2] for tensor in (data, output, value or output)}) > 1:
            return "its tensors are quantized differently"
        if output.nbytes - data.nbytes > MAX_BROADCAST_BYTES:
            return "its padding is too large to store"
        return unreshapable(data, output)

    def build(self, op: Op) -> list[Op]:
        data, output, value, ops = op.operands[0], op.outputs[0], op.input(2), list[Op]()
        zero = output.quantization.zero_points.sum() if output.quantization else 0
        fill = value.values().item() if value else zero
        for axis, amounts in enumerate(np.reshape(op.integers(1), (-1, 2)).tolist()):
            before, after = ([filled(data, axis, size, fill)] if size else [] for size in amounts)
            if before or after:
                shape = resized(data.shape, {axis: data.shape[axis] + sum(amounts)})
                wider = replace(like(output, f"axis{axis}"), shape=shape)
                ops.append(make("CONCATENATION", [*before, data, *after], wider, axis=axis))
                data = wider
        return ending_in(ops, output)


class MirrorPadToGather(Rewrite):
    """MIRROR_PAD -> for each padded axis, a GATHER of the mirrored positions."""

    op_types = ("MIRROR_PAD",)

    def mismatch(self, op: Op) -> str | None:
        data, output, amounts = op.operands[0], op.outputs[0], op.integers(1)
        if len(amounts) != 2 * len(data.shape) or not any(amounts) or min(amounts) < 0:
            return "its paddings are not constant, or add nothing"
        if any(
            size == OPEN and any(amounts[2 * n : 2 * n + 2]) for n, size in enumerate(data.sizes)
        ):
            return "it pads an open size"
        return unreshapable(data, output) if max(amounts) <= max(data.shape) else "it pads too far"

    def build(self, op: Op) -> list[Op]:
        data, output, ops = op.operands[0], op.outputs[0], list[Op]()
        for axis, amounts in enumerate(np.reshape(op.integers(1), (-1, 2)).tolist()):
            if any(amounts):
                positions = np.arange(data.shape[axis])
                picks = np.pad(
                    positions, amounts, "symmetric" if op.options.get("mode") else "reflect"
                )
                wider = like(data, f"mirrored{axis}", partial(resized, sizes={axis: len(picks)}))
                inputs = data, integers(wider, "picks", picks.tolist())
                ops.append(make("GATHER", inputs, data := wider, axis=axis))
        return ending_in(ops, output)


def filled(beside: Tensor, axis: int, size: int, value: float) -> Tensor:
    """A constant of one value, which can be joined to the other tensor along that axis."""
    block = like(beside, f"fill{axis}_{size}", lambda shape: resized(shape, {axis: size}))
    block.data = Buffer(
        block.nbytes, lambda: memoryview(np.full(block.shape, value, block.dtype).tobytes())
    )
    return block


class CopyPaddedInput(Rewrite):
    """An op that reads a padding -> the same on that padding times 1."""

    op_types = ("ADD", "AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")

    def mismatch(self, op: Op) -> str | None:
        if not (padded := _padded_inputs(op)):
            return "it reads no padding"
        is_real = all(tensor.dtype == "float32" or is_eight_bit(tensor) for tensor in padded)
        return None if is_real else "the padding is neither float32 nor 8-bit"

    def build(self, op: Op) -> list[Op]:
        copies = {tensor: like(tensor, f"for_{op.name}") for tensor in _padded_inputs(op)}
        ops = []
        for tensor, copy in copies.items():
            scale = tensor.quantization and Quantization.of(1)
            one = Tensor.constant(f"{copy.name}/one", np.ones(1, tensor.dtype), scale)
            ops.append(make("MUL", (tensor, one), copy, fused_activation_function=0))
        return [*ops, replace(op.with_tensors(copies), index=-1)]


def _padded_inputs(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.operands if tensor.annotations & PADDED]


class PadTopK(Rewrite):
    """TOPK_V2(x) -> the same on x padded with minus infinity, to rows of a multiple of 4."""

    op_types = ("TOPK_V2",)

    def mismatch(self, op: Op) -> str | None:
        data = op.operands[0]
        if data.dtype != "float32" or len(op.outputs) != 2 or not data.shape:
            return "it is not a float32 op"
        if OPEN in data.sizes or data.shape[-1] % 4 == 0:
            return "its sizes are not fixed, or its rows are a multiple of 4"
        is_small = 3 * data.nbytes <= MAX_BROADCAST_BYTES * data.shape[-1]
        return unreshapable(data) if is_small else "its padding is too large to store"

    def build(self, op: Op) -> list[Op]:
        data = op.operands[0]
        last, added = len(data.shape) - 1, -data.shape[-1] % 4
        wider = like(data, f"for_{op.name}", lambda shape: (*shape[:-1], shape[-1] + added))
        # Not a PADV2, whose value a GPU writes into a program that cannot hold an infinity.
        least = filled(data, last, added, -math.inf)
        padding = make("CONCATENATION", (data, least), wider, axis=last)
        return [padding, remake(op, (wider, *op.inputs[1:]), op.outputs)]
