"""The operands and options that an op must have, for the types that the tool takes apart.

Other types are only priced and copied, so any operands will do for them.
"""

from typing import NamedTuple

from tac_opt.base import plural
from tac_opt.model import Op
from tac_opt.tflite import schema

_ANY = 1 << 31


class _Counts(NamedTuple):
    inputs: range  # only those past the least count may be absent
    outputs: range


def _counts(inputs: tuple[int, int], outputs: tuple[int, int] = (1, 1)) -> _Counts:
    return _Counts(*(range(least, most + 1) for least, most in (inputs, outputs)))


_COUNTS = {
    **dict.fromkeys("DEQUANTIZE QUANTIZE DENSIFY SQUARE SQUEEZE".split(), _counts((1, 1))),
    **dict.fromkeys("SUB SQUARED_DIFFERENCE MEAN EXPAND_DIMS TRANSPOSE".split(), _counts((2, 2))),
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D"], _counts((2, 3))),
    **dict.fromkeys(["CONCATENATION", "PACK"], _counts((1, _ANY))),
    "FULLY_CONNECTED": _counts((2, 3), (1, 2)),  # shuffled weights come with a workspace
    "TRANSPOSE_CONV": _counts((3, 4)),
    "SLICE": _counts((3, 3)),
    "STRIDED_SLICE": _counts((4, 4)),
    "SPLIT": _counts((2, 2), (1, _ANY)),
    "SPLIT_V": _counts((3, 3), (1, _ANY)),
    "UNPACK": _counts((1, 1), (0, _ANY)),
    "VAR_HANDLE": _counts((0, 0)),
    "READ_VARIABLE": _counts((1, 1)),
    "ASSIGN_VARIABLE": _counts((2, 2), (0, 0)),
}
_OPTION_TABLES = {
    name: schema.options_table(name)
    for name in "ADD SUB MUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV "
    "CONCATENATION PACK UNPACK STRIDED_SLICE VAR_HANDLE".split()
}


def operand_fault(op: Op) -> str | None:
    """What is wrong with the op, as the rest of a sentence about it."""
    if op.options_table and _OPTION_TABLES.get(op.type, op.options_table) != op.options_table:
        return f"has {op.options_table}, not {_OPTION_TABLES[op.type]}"
    if (counts := _COUNTS.get(op.type)) is None:
        return None
    if len(op.inputs) not in counts.inputs:
        return f"has {plural(len(op.inputs), 'input')}, not {_spell(counts.inputs)}"
    if len(op.outputs) not in counts.outputs:
        return f"has {plural(len(op.outputs), 'output')}, not {_spell(counts.outputs)}"
    required = op.inputs if counts.inputs[-1] == _ANY else op.inputs[: counts.inputs.start]
    return f"lacks its input {required.index(None)}" if None in required else None


def _spell(counts: range) -> str:
    return f"{counts.start} or more" if counts[-1] == _ANY else " or ".join(map(str, counts))
