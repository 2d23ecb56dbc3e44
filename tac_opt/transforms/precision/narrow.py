"""Runs a float op in int8 or int16, with spans from calibration."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tac_opt.base import Array
from tac_opt.base.disjoint_sets import DisjointSets
from tac_opt.graph.annotations import PADDED, REPADDED, SCALED
from tac_opt.model import FLOAT, Buffer, Op, Quantization, Tensor
from tac_opt.transforms.precision.rounding import balanced
from tac_opt.transforms.precision.widen import (
    WEIGHTED_OPS,
    bias_quantization,
    dequantized,
    real_range,
)
from tac_opt.transforms.versions import needed_version

_IN_BOTH = (
    "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION CONV_2D "
    "DEPTHWISE_CONV_2D DIV EXP EXPAND_DIMS FULLY_CONNECTED GATHER GATHER_ND GELU LEAKY_RELU "
    "LOG LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 REDUCE_MAX "
    "REDUCE_MIN REDUCE_PROD RELU RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RSQRT "
    "SLICE SOFTMAX SPACE_TO_BATCH_ND SPLIT SPLIT_V SQRT SQUEEZE STRIDED_SLICE SUB SUM TANH TILE "
    "TRANSPOSE TRANSPOSE_CONV UNPACK"
)
_IN_INT8 = (
    "DEPTH_TO_SPACE ELU HARD_SWISH PRELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SPACE_TO_DEPTH "
    "SQUARED_DIFFERENCE"
)
# Left out are kernels that ignore scales, such as FLOOR_DIV's, or that dictate an output scale
# which narrowing does not give, such as LOG_SOFTMAX's.
QUANTIZED_KERNELS = {
    "int8": frozenset(f"{_IN_BOTH} {_IN_INT8}".split()),
    "int16": frozenset(_IN_BOTH.split()),
}
Span = tuple[float, float]  # the least and the greatest value of a tensor
WeightStore = dict[object, Array]  # weights' peaks and integers, which are slow to work out

NARROW_DTYPES = ("int8", "int16")
# Their results need a measured range. LiteRT has integer kernels for all of them.
STATISTICS_OPS = frozenset(
    "ABS ADD BATCH_MATMUL EXP GELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU RELU RELU6 "
    "RELU_N1_TO_1 SQUARED_DIFFERENCE SUB SUM".split()
).union(WEIGHTED_OPS)
# Their kernels dictate the output's quantization: the int8 scale and zero point.
FIXED_OUTPUT_OPS = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
_BY_TABLE = ("EXP", "GELU", *FIXED_OUTPUT_OPS)  # they look results up, at any scale
_PORT_OPS = {"DEQUANTIZE": 0, "QUANTIZE": -1}  # where their quantized tensor is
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


def covering(span: Span, dtype: str) -> Quantization:
    """The finest steps that reach both ends, and zero."""
    low, high = min(span[0], 0.0), max(span[1], _SMALLEST_SPAN)
    if dtype == "int16":
        return Quantization.of(max(-low, high) / 32767)
    scale = (high - low) / 255
    return Quantization.of(scale, round(np.iinfo(dtype).min - low / scale))


def fixed_output(op_type: str, dtype: str) -> Quantization:
    """Of one of the `FIXED_OUTPUT_OPS`."""
    scale, zero = FIXED_OUTPUT_OPS[op_type]
    if dtype == "int16":
        return Quantization.of(2**-15)
    return Quantization.of(scale, zero + 128 * (dtype == "uint8"))


def _converted(op: Op) -> Tensor | None:
    """The quantized activation that the op turns into a float one, or makes of that."""
    if op.type not in _PORT_OPS or len(op.tensors) != 2 or op.tensors[0].is_constant:
        return None
    tensor, other = op.tensors[_PORT_OPS[op.type]], op.tensors[-1 - _PORT_OPS[op.type]]
    is_plain = tensor.scale_count == 1 and tensor.dtype in ("uint8", *NARROW_DTYPES)
    return tensor if is_plain and other.dtype == "float32" else None


class Narrower:
    """Gives each float tensor one quantization for each integer dtype, whatever the placement.

    The tensors around a value-identity op share theirs, since its kernel copies the integers.

    Where all devices are `recent`, a FULLY_CONNECTED has a scale for each channel. An int16 layer
    then adds up in 32 bits, which Qualcomm's NPU does anyway and LiteRT's CPU ten times faster.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        spans: Mapping[Tensor, Span],
        value_identity: Collection[str],
        op_types: Collection[str],
        recent: bool = False,
        store: WeightStore | None = None,
    ) -> None:
        self._value_identity, self._is_recent = value_identity, recent
        self._store = {} if store is None else store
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
        self._ports = {
            self._root(tensor): port
            for op in ops
            if (port := _converted(op))
            for tensor in op.tensors
            if tensor is not port
        }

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
            return float(self._peaks(tensor, 0).max())
        return max(-low, high)

    def _peaks(self, tensor: Tensor, axis: int) -> Array:
        """Of a constant's finite values, for each place along the axis."""
        if (key := (tensor.packed.data, tensor.packed.encoding, axis)) not in self._store:
            values = np.moveaxis(np.atleast_1d(float_values(tensor)), axis, 0)
            sizes = np.abs(values).reshape(len(values), -1)
            self._store[key] = sizes.max(axis=1, initial=0, where=np.isfinite(sizes))
        return self._store[key]

    def can_narrow(self, op: Op, dtype: str) -> bool:
        """Whether the op is a float one with every range and weight that it needs."""
        floats = [tensor for tensor in op.tensors if tensor.dtype == "float32"]
        if port := _converted(op):
            is_convertible = dtype == "int8" or port.dtype != "uint8"
            return is_convertible and self._root(floats[0]) in self._spans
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
        quantization = fixed_output(fixed, dtype) if fixed and fits else covering(span, dtype)
        if (port := self._ports.get(root)) and not fits:
            quantization = _like_port(port, span, dtype) or quantization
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
        if op.type in _PORT_OPS:
            narrowed = Op("QUANTIZE", narrowed.inputs, narrowed.outputs, index=op.index)
        ops = [narrowed]
        result = narrowed.outputs[0]
        if op.type in FIXED_OUTPUT_OPS and not fixed_output(op.type, dtype).matches(
            result.quantization
        ):
            dictated = _integer_tensor(result, dtype, fixed_output(op.type, dtype))
            dictated.name = f"{result.name}_fixed"
            narrowed.outputs = (dictated,)
            ops.append(Op("QUANTIZE", (dictated,), (result,)))
        if dtype == "int16" and "pot_scale_int16" in op.options:
            narrowed.options = {**op.options, "pot_scale_int16": False}
        for each in ops:
            each.version = needed_version(each)
        return ops

    def weights_of(self, op: Op, dtype: str) -> tuple[Array, Array]:
        """A layer's weights in int8, and their scales in a shape that broadcasts over them."""
        weights = self.narrow(op, dtype, lambda t: self.as_integer(t, dtype))[0].operands[1]
        assert weights.quantization is not None
        axis, rank = weights.quantization.axis, len(weights.shape)
        return weights.values(), weights.quantization.scales.reshape(-1, *[1] * (rank - 1 - axis))

    def _narrow_weights(self, op: Op, dtype: str, inputs: list[Tensor | None]) -> None:
        """Symmetric int8 weights, mostly by channel, and a bias at the derived scale."""
        data_at, weights_at, bias_at = WEIGHTED_OPS[op.type]
        inputs += [None] * (bias_at + 1 - len(inputs))
        data, weights, bias = inputs[data_at], inputs[weights_at], inputs[bias_at]
        assert data and data.quantization and weights  # noqa: PT018
        axis = 3 if op.type == "DEPTHWISE_CONV_2D" and len(weights.shape) == 4 else 0
        scales = np.maximum(self._peaks(weights, axis), _SMALLEST_SPAN) / 127
        is_quick = self._is_recent and op.type in ("CONV_2D", "FULLY_CONNECTED")
        needs_bias = op.type in ("CONV_2D", "DEPTHWISE_CONV_2D") or (is_quick and dtype == "int16")
        if bias is None and needs_bias:
            bias = Tensor.constant(f"{weights.name}_bias", np.zeros(len(scales), np.float32))
        if bias is not None and bias.shape == scales.shape:
            # A channel with tiny weights must not push its bias, or its sum, out of 31 bits.
            most = np.abs(np.nan_to_num(float_values(bias)))
            most = most + 2 * self._peak(op.outputs[0]) * (is_quick and dtype == "int16")
            scales = np.maximum(scales, most / data.quantization.scales[0] / 2**30)
        if op.type == "FULLY_CONNECTED" and not self._is_recent:
            scales = scales.max()
        narrowed = _integer_tensor(weights, "int8", steps := Quantization.of(scales, 0, axis))
        narrowed.data = Buffer.lazy(narrowed.nbytes, lambda: self._rounded(weights, steps))
        inputs[weights_at] = self._shared(weights, narrowed)
        if bias is not None:
            derived = bias_quantization(data.quantization, Quantization.of(scales))
            wide = "int64" if dtype == "int16" and not is_quick else "int32"
            inputs[bias_at] = _integer_tensor(bias, wide, derived)

    def _rounded(self, weights: Tensor, steps: Quantization) -> Array:
        key = (weights.packed.data, weights.packed.encoding, steps.axis, steps.scales.tobytes())
        if key not in self._store:
            self._store[key] = balanced(float_values(weights), steps.scales, steps.axis)
        return self._store[key]

    def _shared(self, source: Tensor, narrowed: Tensor) -> Tensor:
        """Weights that several ops share stay shared, if they get the same scales."""
        return self._constants.setdefault((source.data or source, narrowed.encoding), narrowed)


def _like_port(port: Tensor, span: Span, dtype: str) -> Quantization | None:
    """The port's own steps, so that nothing is rounded twice; None if they do not fit."""
    assert port.quantization is not None
    (low, high), step = real_range(port), port.quantization.scales[0]
    zero = port.quantization.zero_points[:1].sum() - 128 * (port.dtype == "uint8")
    is_alike = port.dtype.removeprefix("u") == dtype and (dtype == "int8" or not zero)
    fits = low - step <= span[0] and span[1] <= high + step
    return Quantization.of(step, zero) if is_alike and fits else None


def _span(values: Array) -> Span:
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _integer_tensor(tensor: Tensor, dtype: str, quantization: Quantization) -> Tensor:
    narrowed = Tensor(f"{tensor.name}_{dtype}", dtype, tensor.shape, quantization)
    narrowed.shape_signature, narrowed.dynamic = tensor.shape_signature, tensor.dynamic
    narrowed.stored_signature = tensor.stored_signature
    narrowed.annotations = tensor.annotations & {
        *PADDED,
        REPADDED,
        SCALED,
    }  # which hold in any type
    if tensor.is_constant:
        narrowed.data = Buffer.lazy(
            narrowed.nbytes, lambda: quantized(float_values(tensor), quantization, dtype)
        )
    return narrowed
