"""What makes two ops alike, so that a device is asked about only one of them."""

import hashlib
from collections.abc import Hashable

from tac_opt.model import Op, Tensor


def op_signature(op: Op) -> Hashable:
    """Equal for ops that differ only in names and weights, which no device tells apart."""
    return (
        op.type,
        op.custom_code,
        op.custom_options and hashlib.sha256(op.custom_options.load()).digest(),
        op.version,
        *op.options.values(),
        len(op.intermediates),
        len(op.inputs),
        len(set(op.inputs)),  # a GPU refuses SUB(x, x)
        *[tensor and _tensor_signature(tensor) for tensor in op.inputs + op.outputs],
    )


def _tensor_signature(tensor: Tensor) -> Hashable:
    plain = (tensor.dtype, tensor.shape, tensor.shape_signature, tensor.is_variable, tensor.dynamic)
    quantization = tensor.quantization
    if quantization is None and not tensor.is_constant:
        return plain
    return (
        *plain,
        tensor.is_constant,
        tensor.is_readable,
        tensor.is_quantized,
        tuple(tensor.small_integers() or ()),
        tensor.sparse,
        tensor.weight_op and _origin(tensor.weight_op),
        quantization and (len(quantization.scales), quantization.axis),
        quantization and (quantization.scales[0], quantization.zero_points.tobytes()),
    )


def _origin(weight_op: Op) -> Hashable:
    source = weight_op.operands[0]
    return weight_op.type, source.dtype, source.is_readable, source.weight_op is None
