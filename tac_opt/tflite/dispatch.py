"""LiteRT's precompiled NPU op, which finds its code by an offset into the model's file."""

import struct
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from tac_opt.base import InputError
from tac_opt.model import Buffer
from tac_opt.tflite.tables import MalformedError

CUSTOM_CODE = "DISPATCH_OP"
_PAGE = 16384  # drivers may map the code, so it starts on a page
_WORTH_PADDING = 1 << 16


def bytecode(options: Buffer, file: memoryview) -> Buffer | None:
    """The code that the op's options point to, if they point to any."""
    try:
        fields = flexbuffers.GetRoot(bytes(options.load())).AsMap
        offset, size = fields["bytecode_offset"].AsInt, fields["bytecode_size"].AsInt
    except (KeyError, TypeError, ValueError, IndexError, OverflowError, struct.error):
        return None  # options in another format are opaque bytes, like any custom op's
    if not 0 <= offset <= offset + size <= len(file):
        raise MalformedError(f"the code of its {CUSTOM_CODE} lies past the end of the file")
    return Buffer(size, lambda: file[offset : offset + size], outside=True) if size else None


def graph_name(options: Buffer) -> str:
    """Which of the graphs in its code the op runs. Several ops may share that code."""
    return str(flexbuffers.GetRoot(bytes(options.load())).AsMap["name"].AsString)


def relocate(op_table: Any, earliest: int) -> int:
    """Gives the code an offset from `earliest` on: its old one, if that wastes little."""
    options = bytearray(op_table.customOptions)
    field = flexbuffers.GetRoot(options).AsMap["bytecode_offset"]
    if 0 <= field.AsInt - earliest < _WORTH_PADDING:
        return int(field.AsInt)
    offset = earliest + -earliest % _PAGE
    if not field.MutateInt(offset):
        raise InputError(
            f"cannot export: the options of {CUSTOM_CODE} have no room for a new offset"
        )
    op_table.customOptions = np.frombuffer(options, np.uint8)
    return offset
