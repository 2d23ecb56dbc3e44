"""Which release of the runtime first loads an op, going by the op's version."""

import tomllib
from functools import cache
from pathlib import Path

from tac_opt.model import Model

Release = tuple[int, ...]


@cache
def _releases() -> dict[str, list[str]]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {op_type: row.split() for op_type, row in table.items()}


def latest_version(op_type: str) -> int:
    """The highest that the CPU is known to load."""
    return len(_releases().get(op_type, "1"))


def oldest_runtime(model: Model) -> Release:
    """Empty if no op says. A version newer than the table counts as the table's last."""
    kinds = {(op.type, op.version) for _, op in model.all_ops()}
    known = (_releases().get(op_type, [])[: max(version, 1)] for op_type, version in kinds)
    return max((parse_release(own[-1]) for own in known if own), default=())


def parse_release(text: str) -> Release:
    """Empty if it is none."""
    parts = text.split(".")
    is_release = all(part.isdecimal() and len(part) < 9 for part in parts)
    return (*map(int, parts), 0, 0)[:3] if is_release else ()


def release_name(release: Release) -> str | None:
    return ".".join(map(str, release)) or None
