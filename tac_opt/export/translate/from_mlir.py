"""Exports TFL-dialect MLIR as a flatbuffer, undoing any earlier placement."""

import math
import re
from typing import Any

from tac_opt.base import MIB, InputError, printable, shorten
from tac_opt.export.translate import dialect
from tac_opt.export.translate.dialect import body_of, functions_of, name_of, nested_ops
from tac_opt.tflite.containers.member import HEAD_BYTES
from tac_opt.tflite.containers.opening import is_container

MAX_INLINED_OPS = 1_000_000


def mlir_to_flatbuffer(source: bytes, label: str) -> bytes:
    from litert_converter.mlir import ir
    from litert_converter.mlir._mlir_libs import converter_api_ext

    if source[4:8] == b"TFL3":
        raise InputError(f"{label}: this is a .tflite model, not MLIR; leave out -input-mlir")
    if is_container(source[:HEAD_BYTES]):
        raise InputError(f"{label}: this is a container of models, not MLIR; leave out -input-mlir")
    with dialect.tfl_context(f"{label}: not valid MLIR of the TFL dialect"):
        try:
            module = ir.Module.parse(source)
            _inline_calls(module, label)
            check_exportable(module, label)
            for op in nested_ops(module.operation):
                _drop_placement(op)
            return bytes(converter_api_ext.export_flatbuffer_to_bytes(module.operation))
        except InputError:
            raise
        except (ValueError, IndexError, RuntimeError) as error:
            raise InputError(f"{label}: the MLIR is not a TFLite model: {_cause(error)}") from None
        except MemoryError:
            raise InputError(f"{label}: converting it ran out of memory; free some") from None


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError) or "str(): conversion error" in str(error):
        return "a name or a string in it is not UTF-8"
    return dialect.one_line(str(error))


def _inline_calls(module: Any, label: str) -> None:
    """LiteRT has no kernel for a call. MLIR's own inliner would also fold and drop ops.

    A call inside the region of a loop or a branch stays: that is how the exporter finds its body.
    """
    functions = {name_of(function): function for function in functions_of(module)}
    pending: list[tuple[Any, tuple[str, ...]]] = [
        (op, (name,)) for name, function in functions.items() for op in _calls(body_of(function))
    ]
    inlined, added = set(), 0
    while pending:
        call, callers = pending.pop()
        name = call.attributes["callee"].value
        if name in callers:
            raise InputError(f"{label}: @{name} calls itself, which a TFLite model cannot do")
        if len(functions[name].regions[0].blocks) != 1:
            raise InputError(f"{label}: @{name} is called, so it needs a body of one block")
        copies = _inline(call, functions[name])
        pending += [(op, (*callers, name)) for op in _calls(copies)]
        inlined.add(name)
        added += len(copies)
        if added > MAX_INLINED_OPS:
            raise InputError(f"{label}: its calls expand to over {MAX_INLINED_OPS:,} ops")
    _drop_unused(module, functions, inlined)


def _calls(ops: list[Any]) -> list[Any]:
    return [op for op in ops if op.name == "func.call"]


def _inline(call: Any, callee: Any) -> list[Any]:
    from litert_converter.mlir import ir

    copy = callee.clone(ip=ir.InsertionPoint(callee)).operation
    for argument, value in zip(copy.regions[0].blocks[0].arguments, call.operands, strict=True):
        argument.replace_all_uses_with(value)
    *ops, terminator = body_of(copy)
    for op in ops:
        op.move_before(call)
    dialect.replace_op(call, list(terminator.operands))
    copy.erase()
    return ops


def _drop_unused(module: Any, functions: dict[str, Any], inlined: set[str]) -> None:
    """Otherwise every alternative and every inlined function would become a subgraph."""
    from litert_converter.mlir import ir

    mentioned = set()
    for op in nested_ops(module.operation):
        for name in op.attributes:
            value = op.attributes[name]
            if isinstance(value, ir.StringAttr | ir.FlatSymbolRefAttr) and name != "sym_name":
                mentioned.add(str(value).lstrip("@").strip('"'))
    for name, function in functions.items():
        is_entry = name == "main" or "tf.entry_function" in function.attributes
        is_spare = name in inlined or dialect.INTERFACE_NAME in function.attributes
        if is_spare and not is_entry and name not in mentioned:
            function.erase()


def _drop_placement(op: Any) -> None:
    # The exporter would copy these into the options of a Flex op.
    for name in list(op.attributes):
        if name.startswith("tac.") or name == dialect.PER_DEVICE_COSTS:
            del op.attributes[name]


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
    shapes = (kind.shape for kind in types if isinstance(kind, ir.RankedTensorType))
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
