"""What the constants and the ops themselves prove of a model's values, with no run."""

import math

import numpy as np

from tac_opt.float16.algebra import (
    BILINEAR,
    FLOAT16_MAX,
    FLOAT16_TINY,
    LINEAR,
    SUMMING,
    factors,
    is_square,
    terms_of,
)
from tac_opt.float16.constants import Constants
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import CLAMPS, MOVING
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.transforms.precision.narrow import float_values
from tac_opt.transforms.precision.widen import WEIGHTED_OPS, can_be_float, real_range

_OWN_BOUNDS = {
    **dict.fromkeys("COS LOGISTIC RELU_0_TO_1 RELU_N1_TO_1 SIGN SIN SOFTMAX TANH".split(), 1),
    "RELU6": 6,
}
_CONVERTING = frozenset({"CAST", "DEQUANTIZE", "QUANTIZE"})
_NOT_GROWING = _CONVERTING.union("CEIL ELU FLOOR GELU HARD_SWISH ROUND SQRT TOPK_V2".split())


def is_bounded(model: Model, constants: Constants, input_peak: float = math.inf) -> bool:
    """Whether float16 holds every real value, if no float input passes that peak. A quantized
    tensor is bounded by its type."""
    graphs = {entry.subgraph for entry in model.entries()}
    if any(op.called_subgraphs for index in graphs for op in model.subgraphs[index].ops):
        return False
    return all(_is_bounded(model.subgraphs[index], constants, input_peak) for index in graphs)


def computes_floats(op: Op) -> bool:
    """Rather than only converting or moving them, or running on the host in any case."""
    is_passive = op.type in _CONVERTING or op.type in MOVING or op.custom_code or op.is_weight_op
    return not is_passive and any(tensor.dtype == "float32" for tensor in op.tensors)


def _is_bounded(graph: Subgraph, constants: Constants, input_peak: float) -> bool:
    bounds = {tensor: input_peak for tensor in graph.inputs if tensor.dtype == "float32"}

    def bound(tensor: Tensor | None) -> float:
        if tensor is None:
            return 0.0
        if tensor.is_quantized and can_be_float(tensor) and tensor.dtype != "int4":
            return max(map(abs, real_range(tensor)))
        if tensor.is_constant:
            seen = constants.range(tensor)
            return max(map(abs, seen.ends)) if seen else math.inf
        is_narrow = tensor.dtype in ("bool", "int8", "uint8")
        return bounds.get(tensor, 255.0 if is_narrow else math.inf)

    for op in (op for op in graph.ops if not (op.is_weight_op or op.custom_code)):
        bounds |= dict.fromkeys(op.outputs, _result_bound(op, [*map(bound, op.inputs)]))
        # A value beyond the range of a QUANTIZE is clamped, be it infinite or not.
        tensors = op.outputs if op.type == "QUANTIZE" or op.type in MOVING else op.tensors
        for tensor in (t for t in tensors if t.dtype == "float32" or t.quantization):
            if tensor.is_constant and tensor.is_quantized:
                continue  # it fits between tensors that do
            is_passed_on = op.type in MOVING and bound(tensor) == input_peak == math.inf
            if not (is_passed_on or bound(tensor) <= FLOAT16_MAX):
                return False
            if 0 < bound(tensor) < 8 * FLOAT16_TINY:
                return False
    return True


def _result_bound(op: Op, bounds: list[float]) -> float:
    """`bounds` are those of its inputs."""
    is_real = any(tensor.dtype == "float32" for tensor in op.outputs)
    pairs = zip(op.inputs, bounds, strict=True)
    data = [b for t, b in pairs if t and (t.dtype == "float32" or t.is_quantized or not is_real)]
    largest, bound = max(data or bounds, default=0.0), math.inf
    if op.type in _OWN_BOUNDS:
        bound = _OWN_BOUNDS[op.type]
    elif is_square(op):
        bound = min(sum(data), 1e100) ** 2
    elif op.type in BILINEAR:
        left, right, bias = ([*bounds, 0.0, 0.0, 0.0][position] for position in factors(op))
        bound = left * _gain(op, right) + bias
    elif op.type == "DIV" and (divisor := single_float(op.input(1))):
        bound = bounds[0] / abs(divisor)
    elif op.type in SUMMING:
        bound = sum(data) * (op.operands[0].elements if op.type == "CUMSUM" else terms_of(op))
    elif op.type in LINEAR or op.type in _NOT_GROWING:
        is_summed = op.type in ("AVERAGE_POOL_2D", "MEAN")
        bound = math.inf if is_summed and largest * terms_of(op) > FLOAT16_MAX else largest
        bound += op.type in _NOT_GROWING
    elif op.type in ("ARG_MAX", "ARG_MIN"):
        bound = op.operands[0].elements
    elif op.type == "EXP" and largest < 88:
        bound = math.exp(largest)
    if not bound <= FLOAT16_MAX:  # then a fused clamp comes too late
        return math.inf
    clamp = CLAMPS.get(op.activation)
    return min(bound, max(-clamp.low, clamp.high)) if clamp else bound


def _gain(op: Op, weight_peak: float) -> float:
    """The most by which a product multiplies its input's peak."""
    weights = op.input(1)
    is_stored = weights is not None and weights.packed.is_readable and weights.dtype == "float32"
    if op.type not in WEIGHTED_OPS or not (weights and is_stored and min(weights.shape, default=0)):
        return weight_peak * terms_of(op)
    channels = np.moveaxis(float_values(weights), -1 if op.type == "DEPTHWISE_CONV_2D" else 0, 0)
    return float(np.abs(channels).reshape(len(channels), -1).sum(1, dtype=float).max())
