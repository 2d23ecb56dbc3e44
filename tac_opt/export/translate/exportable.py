"""Valid MLIR on which the converter's exporter would crash, fill the memory or change a size."""

import math
import re
from typing import Any

from tac_opt.base import MIB, InputError, printable, shorten
from tac_opt.export.translate.dialect import nested_ops

MAX_CONSTANT_BYTES = 2048 * MIB  # what the longest input can spell out, in hexadecimal


def check_exportable(module: Any, label: str) -> None:
    from litert_converter.mlir import ir

    types, attributes = set[Any](), set[Any]()
    for op in nested_ops(module.operation):
        if "." not in op.name.strip("."):
            raise InputError(
                f'{label}: the op "{printable(shorten(op.name))}" has no dialect; '
                'write it as in "tfl.add"'
            )
        types.update(value.type for value in (*op.operands, *op.results))
        attributes.update(op.attributes[name] for name in op.attributes)
    shapes = (
        tensor_type.shape for tensor_type in types if isinstance(tensor_type, ir.RankedTensorType)
    )
    if (size := max((size for shape in shapes for size in shape), default=0)) >= 2**31:
        raise InputError(f"{label}: a tensor has the size {size:,}; the limit is 2^31 - 1")
    constants = [value.type for value in attributes if isinstance(value.type, ir.ShapedType)]
    if any(str(constant.element_type).startswith("!tf_type.resource") for constant in constants):
        raise InputError(f"{label}: a resource is a constant; make it with tfl.var_handle")
    # A lone value, as in dense<0>, stands for a constant of any shape.
    if (total := sum(map(_bytes_of, constants))) > MAX_CONSTANT_BYTES:
        raise InputError(
            f"{label}: its constants take {total:,} bytes, and the limit is "
            f"{MAX_CONSTANT_BYTES // MIB} MiB; check their shapes"
        )


def _bytes_of(shaped: Any) -> int:
    """The first number in an element type's name is its bits, also if it is quantized."""
    name = str(shaped.element_type)
    bits = re.search(r"\d+", name)
    width = math.ceil(int(bits[0]) / 8) * (1 + name.startswith("complex")) if bits else 8
    return width * math.prod(shaped.shape if shaped.has_static_shape else ())
