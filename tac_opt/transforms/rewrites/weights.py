"""Rewrites that store the quantized weights of a float op as floats."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tac_opt.model import Buffer, Op, Tensor
from tac_opt.transforms.precision.widen import FloatCopies, can_be_float
from tac_opt.transforms.rewrite import Rewrite
from tac_opt.transforms.versions import make, remake


def quantized_source(tensor: Tensor) -> Tensor | None:
    """The stored integers of a constant, which may be behind a DEQUANTIZE."""
    source = tensor.packed
    return source if source.is_constant and source.is_quantized else None


class WeightsToFloat(Rewrite):
    """A float op with quantized weights -> the same with those weights in float32.

    On a CPU, the stored op also rounds its input to 8 bits, and this one does not.
    """

    op_types = (
        *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
        *("EMBEDDING_LOOKUP", "GATHER", "ADD", "MUL"),
    )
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

        def load() -> memoryview:
            return memoryview(wide.values().clip(-most, most).astype(np.float16).tobytes())

        data = self._halves.setdefault(wide.data, Buffer(wide.nbytes // 2, load))
        halves = Tensor(f"{weights.name}_float16", "float16", weights.shape, data=data)
        unpacked = replace(wide, data=None)
        unpacked.weight_op = make("DEQUANTIZE", [halves], unpacked)
        return unpacked
