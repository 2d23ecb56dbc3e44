"""Runs a float op in int8 or int16, with spans from calibration."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tac_opt.base import Array
from tac_opt.base.disjoint_sets import DisjointSets
from tac_opt.model import FLOAT, Buffer, Op, Quantization, Tensor
from tac_opt.transforms.precision.widen import WEIGHTED_OPS, bias_quantization, dequantized
from tac_opt.transforms.versions import needed_version

_IN_BOTH = (
    "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION CONV_2D "
    "DEPTHWISE_CONV_2D DIV EXP EXPAND_DIMS FULLY_CONNECTED GATHER GATHER_ND LEAKY_RELU LOG "
    "LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 REDUCE_MAX "
    "REDUCE_MIN REDUCE_PROD RELU RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RSQRT "
    "SLICE SOFTMAX SPACE_TO_BATCH_ND SPLIT SPLIT_V SQRT SQUEEZE STRIDED_SLICE SUB SUM TANH TILE "
    "TRANSPOSE TRANSPOSE_CONV UNPACK"
)
_IN_INT8 = (
    "DEPTH_TO_SPACE ELU GELU HARD_SWISH PRELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SPACE_TO_DEPTH "
    "SQUARED_DIFFERENCE"
)
# Left out are kernels that ignore scales, such as FLOOR_DIV's, or that dictate an output scale
# which narrowing does not give, such as LOG_SOFTMAX's.
QUANTIZED_KERNELS = {
    "int8": frozenset(f"{_IN_BOTH} {_IN_INT8}".split()),
    "int16": frozenset(_IN_BOTH.split()),
}
Span = tuple[float, float]  # the least and the greatest value of a tensor

NARROW_DTYPES = ("int8", "int16")
# Their results need a measured range. LiteRT has integer kernels for all of them.
STATISTICS_OPS = frozenset(
    "ABS ADD BATCH_MATMUL EXP GELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU RELU RELU6 "
    "RELU_N1_TO_1 SQUARED_DIFFERENCE SUB SUM".split()
).union(WEIGHTED_OPS)
# Their kernels dictate the output's quantization: the int8 scale and zero point.
FIXED_OUTPUT_OPS = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
_BY_TABLE = ("EXP", "GELU", *FIXED_OUTPUT_OPS)  # they look results up, at any scale
_SMALLEST_SPAN = 1e-9  # a constant of zeros still needs a positive scale


def float_values(tensor: Tensor) -> Array:
    """A float constant's values, also from behind a DEQUANTIZE."""
    if tensor.weight_op is None:
        return tensor.values()
    source = tensor.packed
    values = source.values()
    return dequantized(source, values) if source.quantization else values.astype(np.float32)


def _has_values(tensor: Tensor) -> bool:
    return tensor.packed.is_readable and tensor.elements > 0


def quantized(values: Array, quantization: Quantization, dtype: str) -> Array:
    """Real values as stored integers, rounded and saturated."""
    shape = [-1 if axis == quantization.axis else 1 for axis in range(values.ndim)]
    scales = quantization.scales.reshape(shape if quantization.scales.size > 1 else [])
    limits = np.iinfo(dtype)
    steps = np.rint(np.nan_to_num(values / scales.astype(np.float64))) + quantization.zero_points[0]
    return np.asarray(np.clip(steps, limits.min, min(limits.max, 2**62)), dtype)


def _covering(span: Span, dtype: str) -> Quantization:
    low, high = min(span[0], 0.0), max(span[1], _SMALLEST_SPAN)
    if dtype == "int16":
        return Quantization.of(max(-low, high) / 32767)
    scale = (high - low) / 255
    return Quantization.of(scale, round(-128 - low / scale))


def _fixed(op_type: str, dtype: str) -> Quantization:
    return Quantization.of(*(FIXED_OUTPUT_OPS[op_type] if dtype == "int8" else (2**-15, 0)))


class Narrower:
    """Gives each float tensor one quantization for each integer dtype, whatever the placement.

    The tensors around a value-identity op share theirs, since its kernel copies the integers.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        spans: Mapping[Tensor, Span],
        value_identity: Collection[str],
        op_types: Collection[str],
    ) -> None:
        self._value_identity = value_identity
        sharing = DisjointSets[Tensor]()
        self._root = sharing.root
        self._spans: dict[Tensor, Span] = {}
        self._fixed_by: dict[Tensor, str] = {}
        self._constants: dict[object, Tensor] = {}
        self._op_types = {*op_types, *value_identity, *FIXED_OUTPUT_OPS}
        known = dict(spans)
        for op in ops:
            if op.type in FIXED_OUTPUT_OPS and op.outputs and op.outputs[0] in known:
                self._fixed_by[op.outputs[0]] = op.type
            elif op.type in value_identity:
                floats = [tensor for tensor in op.tensors if tensor.dtype == "float32"]
                if all(t in known or _has_values(t) for t in floats):
                    known |= {t: _span(float_values(t)) for t in floats if t not in known}
                    for tensor in floats[1:]:
                        sharing.join(tensor, floats[0])
        for tensor, (low, high) in known.items():
            others = self._spans.get(root := self._root(tensor), (low, high))
            self._spans[root] = (min(low, others[0]), max(high, others[1]))
        self._fixed_by = {self._root(tensor): kind for tensor, kind in self._fixed_by.items()}
        made = {self._root(tensor) for op in ops for tensor in op.outputs}
        for root, span in self._spans.items():
            if root not in made and span == (0, 0):
                self._spans[root] = (0, 1)
        for op in ops:
            if op.outputs and self._root(op.outputs[0]) in self._spans:
                self._keep_from_vanishing(op)

    def _keep_from_vanishing(self, op: Op) -> None:
        """Kernels abort or overflow if the output's scale is far below what the inputs' imply, as
        for x - x or a RELU that never fires. Their rounding leaves it no finer steps anyway."""
        low, high = self._spans[root := self._root(op.outputs[0])]
        least = 0.0
        if op.type in self._op_types and op.type not in (*self._value_identity, *_BY_TABLE):
            factors = WEIGHTED_OPS.get(op.type, range(len(op.inputs)))[:2]
            peaks = [self._peak(t) for t in map(op.input, factors) if t and t.dtype == "float32"]
            if op.type in (*WEIGHTED_OPS, "MUL", "BATCH_MATMUL"):
                least = math.prod(peaks) / 1000
            elif op.type == "SQUARED_DIFFERENCE":
                least = max(peaks, default=0) ** 2 / 10_000
            else:
                least = max(peaks[: 1 if op.type == "PRELU" else 2], default=0) / 1000
        if low == high == 0:
            least = 1000 * least or 1  # other inputs may wake it, so it gets a usual range
        self._spans[root] = (low, max(high, least + min(low, 0)))

    def _peak(self, tensor: Tensor) -> float:
        low, high = self._spans.get(self._root(tensor), (0, 0))
        if tensor.is_constant and _has_values(tensor):
            low, high = _span(float_values(tensor))
        return max(-low, high)

    def can_narrow(self, op: Op, dtype: str) -> bool:
        """Whether the op is a float one with every range and weight that it needs."""
        floats = [tensor for tensor in op.tensors if tensor.dtype == "float32"]
        if op.inference_type != FLOAT or op.type not in QUANTIZED_KERNELS[dtype]:
            return False
        if op.type not in self._op_types or {t.dtype for t in op.outputs} != {"float32"}:
            return False
        if len(floats) == len(op.outputs) or any(t.is_quantized for t in op.operands):
            return False
        if op.type in WEIGHTED_OPS:
            data, weights, bias = map(op.input, WEIGHTED_OPS[op.type])
            if not (data and weights and weights.is_constant and len(weights.shape) in (2, 4)):
                return False
            if data.is_constant or (bias and not (bias.is_constant and len(bias.shape) == 1)):
                return False
        if op.type in self._value_identity and len({self._root(tensor) for tensor in floats}) > 1:
            return False
        has_spans = all(self._root(t) in self._spans for t in floats if not t.is_constant)
        return has_spans and all(_has_values(tensor) for tensor in floats if tensor.is_constant)

    def as_integer(self, tensor: Tensor, dtype: str) -> Tensor:
        """A new tensor for the integer counterpart of an activation or a plain constant."""
        root = self._root(tensor)
        span = self._spans.get(root) or _span(float_values(tensor))
        fixed = self._fixed_by.get(root)
        fits = fixed and span[0] >= (-1 if fixed == "TANH" else 0) and span[1] <= 1
        quantization = _fixed(fixed, dtype) if fixed and fits else _covering(span, dtype)
        return _integer_tensor(tensor, dtype, quantization)

    def narrow(self, op: Op, dtype: str, retype: Callable[[Tensor], Tensor]) -> list[Op]:
        """The op over the integer counterparts of its float activations."""

        def integer(tensor: Tensor) -> Tensor:
            if tensor.dtype == "float32" and tensor.is_constant:
                return self._shared(tensor, self.as_integer(tensor, dtype))
            return retype(tensor) if tensor.dtype == "float32" else tensor

        positions = WEIGHTED_OPS.get(op.type, (0,))
        inputs = [t and (t if n in positions[1:] else integer(t)) for n, t in enumerate(op.inputs)]
        if op.type in WEIGHTED_OPS:
            self._narrow_weights(op, dtype, inputs)
        narrowed = replace(op, inputs=tuple(inputs), outputs=tuple(map(integer, op.outputs)))
        ops = [narrowed]
        result = narrowed.outputs[0]
        if op.type in FIXED_OUTPUT_OPS and not _fixed(op.type, dtype).matches(result.quantization):
            dictated = _integer_tensor(result, dtype, _fixed(op.type, dtype))
            dictated.name = f"{result.name}_fixed"
            narrowed.outputs = (dictated,)
            ops.append(Op("QUANTIZE", (dictated,), (result,)))
        if dtype == "int16" and "pot_scale_int16" in op.options:
            narrowed.options = {**op.options, "pot_scale_int16": False}
        for each in ops:
            each.version = needed_version(each)
        return ops

    def _narrow_weights(self, op: Op, dtype: str, inputs: list[Tensor | None]) -> None:
        """Symmetric int8 weights, by channel for convolutions, and a bias at the derived scale."""
        data_at, weights_at, bias_at = WEIGHTED_OPS[op.type]
        inputs += [None] * (bias_at + 1 - len(inputs))
        data, weights, bias = inputs[data_at], inputs[weights_at], inputs[bias_at]
        assert data and data.quantization and weights  # noqa: PT018
        axis = 3 if op.type == "DEPTHWISE_CONV_2D" and len(weights.shape) == 4 else 0
        values = np.abs(np.nan_to_num(float_values(weights)))
        peaks = np.moveaxis(values, axis, 0).reshape(weights.shape[axis], -1).max(axis=1)
        if bias is None and op.type in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            bias = Tensor.constant(f"{weights.name}_bias", np.zeros(len(peaks), np.float32))
        scales = np.maximum(peaks, _SMALLEST_SPAN) / 127
        if bias is not None and bias.shape == scales.shape:
            # A channel with tiny weights must not push its bias out of 31 bits.
            floor = np.abs(np.nan_to_num(float_values(bias))) / data.quantization.scales[0] / 2**30
            scales = np.maximum(scales, floor)
        if op.type == "FULLY_CONNECTED":
            scales = scales.max()  # older runtimes and most NPUs take one scale here
        narrowed = _integer_tensor(weights, "int8", Quantization.of(scales, 0, axis))
        inputs[weights_at] = self._shared(weights, narrowed)
        if bias is not None:
            derived = bias_quantization(data.quantization, Quantization.of(scales))
            wide = "int64" if dtype == "int16" else "int32"
            inputs[bias_at] = _integer_tensor(bias, wide, derived)

    def _shared(self, source: Tensor, narrowed: Tensor) -> Tensor:
        """Weights that several ops share stay shared, if they get the same scales."""
        return self._constants.setdefault((source.data or source, narrowed.encoding), narrowed)


def _span(values: Array) -> Span:
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _integer_tensor(tensor: Tensor, dtype: str, quantization: Quantization) -> Tensor:
    narrowed = Tensor(f"{tensor.name}_{dtype}", dtype, tensor.shape, quantization)
    narrowed.shape_signature, narrowed.dynamic = tensor.shape_signature, tensor.dynamic
    narrowed.stored_signature = tensor.stored_signature
    if tensor.is_constant:
        narrowed.data = Buffer.lazy(
            narrowed.nbytes, lambda: quantized(float_values(tensor), quantization, dtype)
        )
    return narrowed
