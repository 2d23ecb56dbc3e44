"""Rewrites of how an op's weights are stored: as floats, or in pieces that fit a GPU's buffers."""
# ruff: noqa: N802

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.base import MIB
from tac_opt.graph.op_types import PRODUCTS
from tac_opt.model import Buffer, Op, Quantization, Tensor
from tac_opt.transforms.axes import resized
from tac_opt.transforms.precision.widen import FloatCopies, can_be_float
from tac_opt.transforms.rewrite import Built, Rewrite, like, rewrite
from tac_opt.transforms.versions import make, remake

# Vulkan and WebGPU promise 128 MiB, and a kernel pads its weights to whole blocks of channels.
MAX_BUFFER_BYTES = 120 * MIB
LANES = 4  # a GPU stores a last axis in groups of this many values


def quantized_source(tensor: Tensor) -> Tensor | None:
    """The stored integers of a constant, which may be behind a DEQUANTIZE."""
    source = tensor.packed
    return source if source.is_constant and source.is_quantized else None


class WeightsToFloat(Rewrite):
    """A float op with quantized weights -> the same with those weights in float32.

    On a CPU, the stored op also rounds its input to 8 bits, and this one does not.
    """

    op_types = (*sorted(PRODUCTS), "EMBEDDING_LOOKUP", "GATHER", "ADD", "MUL")
    retypes = True

    def __init__(self) -> None:
        self._floats = FloatCopies()

    def mismatch(self, op: Op) -> str | None:
        sources = [*filter(None, map(quantized_source, op.operands))]
        if not sources or op.outputs[0].dtype != "float32":
            return "it is not a float op with quantized weights"
        if any(tensor.is_quantized and not tensor.is_constant for tensor in op.operands):
            return "a computed input is quantized"
        if not all(map(can_be_float, sources)) or op.options.get("weights_format"):
            return "its weights are sparse, shuffled or quantized block by block"
        return None

    def build(self, op: Op) -> list[Op]:
        sources = [tensor and quantized_source(tensor) for tensor in op.inputs]
        inputs = [self._unpacked(s) if s else t for s, t in zip(sources, op.inputs, strict=True)]
        dropped = ("asymmetric_quantize_inputs", "quantized_bias_type")
        options = {name: value for name, value in op.options.items() if name not in dropped}
        return [remake(replace(op, options=options), inputs, op.outputs)]

    def _unpacked(self, weights: Tensor) -> Tensor:
        return self._floats(weights)


class WeightsToFloat16(WeightsToFloat):
    """Like WeightsToFloat, at half the size: each weight is rounded to float16."""

    lossy = True

    def __init__(self) -> None:
        super().__init__()
        self._halves: dict[Hashable, Buffer] = {}

    def _unpacked(self, weights: Tensor) -> Tensor:
        wide, most = self._floats(weights), np.finfo(np.float16).max
        data = Buffer.lazy(wide.nbytes // 2, lambda: wide.values().clip(-most, most).astype("f2"))
        data = self._halves.setdefault(wide.data, data)
        halves = Tensor(f"{weights.name}_float16", "float16", weights.shape, data=data)
        unpacked = replace(wide, data=None)
        unpacked.weight_op = make("DEQUANTIZE", [halves], unpacked)
        return unpacked


@rewrite("EMBEDDING_LOOKUP", "FULLY_CONNECTED", "GATHER")
def SplitWeights(op: Op) -> Built:
    """A lookup or product with huge weights -> a CONCATENATION of several, by runs of channels."""
    weights, bias = op.input(0 if op.type == "GATHER" else 1) or op.operands[0], op.input(2)
    output, axis = op.outputs[0], int(op.type != "FULLY_CONNECTED")  # that of the channels
    if len(weights.shape) != 2 or (width := _width(weights, axis)) >= weights.shape[axis]:
        return "its weights are no matrix, or fit one buffer"
    if not all(t.is_readable and t.dtype != "int4" for t in (weights, bias) if t is not None):
        return "its weights are not plain constants"
    picks_rows = op.type != "GATHER" or not (op.options.get("axis") or op.options.get("batch_dims"))
    is_plain = picks_rows and len(op.outputs) == 1 and not op.options.get("weights_format")
    if not is_plain or output.sizes[-1:] != (size := weights.shape[axis],):
        return "its result's last axis is not along the weights"
    if not width:
        return "even four channels are too large"
    last, ops = len(output.shape) - 1, []
    for start in range(0, size, width):
        run = range(start, min(start + width, size))
        cuts = {weights: _cut(weights, axis, run)}
        cuts |= {bias: _cut(bias, len(bias.shape) - 1, run)} if bias else {}
        part = like(output, f"from{start}", partial(resized, sizes={last: len(run)}))
        ops.append(remake(op, op.with_tensors(cuts).inputs, [part]))
    return [*ops, make("CONCATENATION", [part.outputs[0] for part in ops], output, axis=last)]


def _width(weights: Tensor, axis: int) -> int:
    """The most channels that fit."""
    channel_bytes = math.ceil(weights.shape[1 - axis] / LANES) * LANES * weights.nbytes
    return MAX_BUFFER_BYTES * weights.elements // max(channel_bytes, 1) // LANES * LANES


def _cut(tensor: Tensor, axis: int, run: range) -> Tensor:
    part = like(tensor, f"from{run.start}", lambda shape: resized(shape, {axis: len(run)}))
    index = (*[slice(None)] * axis, slice(run.start, run.stop))
    part.data = Buffer.lazy(part.nbytes, lambda: tensor.values()[index])
    steps = tensor.quantization
    if steps is None or len(steps.scales) == 1 or (steps.axis != axis and len(tensor.shape) > 1):
        return part
    zero_points = steps.zero_points[index[-1]] if len(steps.zero_points) > 1 else steps.zero_points
    return replace(part, quantization=Quantization.of(steps.scales[index[-1]], zero_points, axis))
