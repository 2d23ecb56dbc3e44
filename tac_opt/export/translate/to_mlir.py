"""Imports an arranged flatbuffer into the TFL dialect, and adds its calls and attributes."""

import os
import re
import sys
from typing import Any

from tac_opt.export.translate import dialect
from tac_opt.export.translate.dialect import (
    Attachments,
    Attributes,
    OpPlace,
    body_of,
    functions_of,
    name_of,
)

# The importer wraps each location in a note of where the op or tensor lay in the flatbuffer.
_ORIGIN = re.compile(r'loc\(fused<"tflite\.subgraph=(\d+)\.(op|tensor)=(\d+)')
# It adds these itself, at the location of the op that needs them.
_HELPER_OPS = frozenset({"tfl.no_value", "tfl.pseudo_const", "quantfork.stats"})


def flatbuffer_to_mlir(flatbuffer: bytes, attached: Attachments, label: str) -> str:
    from litert_converter.mlir import ir
    from litert_converter.mlir._mlir_libs import model_utils_ext

    with dialect.tfl_context(f"{label}: the TFL dialect cannot express this model") as context:
        with context.attach_diagnostic_handler(_stop_at_error):
            module = model_utils_ext.flatbuffer_to_mlir(flatbuffer, context)
        for function in functions_of(module):
            _set_attributes(function, attached.functions.get(name_of(function), {}))
            for op in body_of(function):
                _apply(op, attached)
        module.operation.verify()
        # Locations hold the tensors' names, which filters match when the text is read back.
        text: str = module.operation.get_asm(enable_debug_info=True)
    # The printer accepts constants that the parser does not, such as a buffer of the wrong size.
    with dialect.tfl_context(f"{label}: the TFL dialect cannot read this model's MLIR back"):
        ir.Module.parse(text)
    return text


def _stop_at_error(diagnostic: Any) -> bool:
    """The importer crashes after an error. Stopping first leaves the reason as the last word."""
    from litert_converter.mlir import ir

    if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
        print(dialect.one_line(diagnostic.message), file=sys.stderr, flush=True)
        os._exit(1)
    return True


def _apply(op: Any, attached: Attachments) -> None:
    place = _take_place(op)
    if place in attached.callees:
        op = _replace_with_call(op, attached.callees[place])
    if place in attached.ops:
        _set_attributes(op, attached.ops[place])


def _take_place(op: Any) -> OpPlace | None:
    """Also removes the importer's note, whose indices mean nothing outside the arranged model."""
    origin = _ORIGIN.match(str(op.location))
    if origin is None:
        return None
    op.location = op.location.locations[0]
    is_placed = origin[2] == "op" and op.name not in _HELPER_OPS
    return (int(origin[1]), int(origin[3])) if is_placed else None


def _replace_with_call(placeholder: Any, callee: str) -> Any:
    from litert_converter.mlir import ir

    call = ir.Operation.create(
        "func.call",
        results=[result.type for result in placeholder.results],
        operands=list(placeholder.operands),
        attributes={"callee": ir.FlatSymbolRefAttr.get(callee)},
        ip=ir.InsertionPoint(placeholder),
    )
    dialect.replace_op(placeholder, call.results)
    return call


def _set_attributes(op: Any, attributes: Attributes) -> None:
    for name, value in attributes.items():
        op.attributes[name] = _attribute(value)


def _attribute(value: str | float | dict[str, float]) -> Any:
    from litert_converter.mlir import ir

    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, dict):
        return ir.DictAttr.get({key: _attribute(item) for key, item in value.items()})
    return ir.FloatAttr.get_f32(value)
