"""What makes two ops alike, so that a device is asked about only one of them."""

import hashlib
from collections.abc import Hashable

from tac_opt.model import Op, Tensor


def op_signature(op: Op) -> Hashable:
    """A key that is equal for ops which differ only in names and weights."""
    return (
        op.type,
        op.custom_code,
        op.custom_options and hashlib.sha256(op.custom_options.load()).digest(),
        op.version,
        *op.options.values(),
        len(op.intermediates),
        len(op.inputs),
        *map(op.inputs.index, op.inputs),  # a GPU refuses SUB(x, x)
        *[tensor and _tensor_signature(tensor) for tensor in op.inputs + op.outputs],
        *map(single_float, op.inputs if op.type in ("PADV2", "POW") else ()),
    )


def single_float(tensor: Tensor | None) -> float | None:
    """The value of a constant such as an exponent, which is more of an option than a weight."""
    if tensor is None or tensor.dtype != "float32" or tensor.elements != 1:
        return None
    return float(tensor.values().item()) if tensor.is_readable else None


def _tensor_signature(tensor: Tensor) -> Hashable:
    flags = (tensor.is_variable, tensor.dynamic, tensor.annotations)
    plain = (tensor.dtype, tensor.shape, tensor.shape_signature, tensor.stored_signature, flags)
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
        tensor.data and tensor.data.outside,
        tensor.weight_op and _origin(tensor.weight_op),
        quantization and (len(quantization.scales), quantization.axis),
        quantization and (quantization.scales[0], quantization.zero_points.tobytes()),
    )


def _origin(weight_op: Op) -> Hashable:
    source = weight_op.operands[0]
    is_stored = source.weight_op is None
    kind = weight_op.type, weight_op.version
    return *kind, source.dtype, source.is_readable, is_stored, source.scale_count


def form_key(op: Op) -> str:
    """Names an op in a cost file, so it must not change between releases.

    It leaves out scales, which depend on calibration data that `measure` does not have.
    """
    inputs, outputs = (", ".join(map(_tensor_key, side)) for side in (op.inputs, op.outputs))
    options = [
        f" {name}={value:g}"
        for name, value in sorted(op.options.items())
        if isinstance(value, int | float) and value
    ]
    if op.custom_options:
        options.append(f" options={hashlib.sha256(op.custom_options.load()).hexdigest()[:16]}")
    return f"{op.profile_name}({inputs}) -> {outputs}{''.join(options)}"


def _tensor_key(tensor: Tensor | None) -> str:
    if tensor is None:
        return "-"
    words = [tensor.describe()]
    if tensor.is_quantized:
        words.append({0: "by block", 1: "scaled"}.get(tensor.scale_count, "by channel"))
    if tensor.weight_op:
        words.append(f"from {tensor.weight_op.type} of {tensor.packed.dtype}")
    elif tensor.is_constant:
        values = None if tensor.is_quantized else tensor.small_integers()
        words.append("constant" if values is None else f"={','.join(map(str, values))}")
    words += ["variable"] * tensor.is_variable + ["dynamic"] * tensor.dynamic
    return " ".join(words)
