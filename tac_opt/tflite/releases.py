"""Which release of the runtime first loads an op, going by the op's version."""

import tomllib
from functools import cache
from pathlib import Path

from tac_opt.model import Model, Op

Release = tuple[int, ...]


@cache
def _releases() -> dict[str, list[str]]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {op_type: row.split() for op_type, row in table.items()}


def latest_version(op_type: str) -> int:
    """The highest version of the op that the CPU is known to load."""
    return len(_releases().get(op_type, "1"))


def oldest_runtime(model: Model) -> Release:
    """The first release that loads every op; empty if none says. A version newer than the table
    counts as the table's last."""
    kinds = {(op.type, _telling_version(op)) for _, op in model.all_ops()}
    known = (_releases().get(op_type, [])[: max(version, 1)] for op_type, version in kinds)
    return max((parse_release(releases[-1]) for releases in known if releases), default=())


def _telling_version(op: Op) -> int:
    """16x8 kernels have no version of their own. They came with these, which are for int16."""
    is_int16 = bool(op.operands) and op.operands[0].dtype == "int16"
    return max(op.version, is_int16 * {"CONV_2D": 4, "FULLY_CONNECTED": 7}.get(op.type, 0))


def parse_release(text: str) -> Release:
    """The numbers of a release such as 2.17; empty if the text is none."""
    parts = text.split(".")
    is_release = all(part.isdecimal() and len(part) < 9 for part in parts)
    return (*map(int, parts), 0, 0)[:3] if is_release else ()


def release_name(release: Release) -> str | None:
    """A release as text, such as 2.17.0; None for an empty one."""
    return ".".join(map(str, release)) or None
