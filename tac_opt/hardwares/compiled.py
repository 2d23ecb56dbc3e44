"""Custom ops that hold a vendor compiler's output, and so run on one chip only."""

from typing import NamedTuple

from tac_opt.model import Op


class Chip(NamedTuple):
    name: str
    profile: str | None  # a built-in one that has it


_CHIPS = {
    "edgetpu-custom-op": Chip("an Edge TPU", "coral"),
    "ethos-u": Chip("an Ethos-U NPU", "ethos-u55"),
    "DISPATCH_OP": Chip("a vendor's NPU", None),
}


def compiled_for(op: Op) -> Chip | None:
    return _CHIPS.get(op.custom_code) if op.type == "CUSTOM" else None
