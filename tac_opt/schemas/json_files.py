"""Writing JSON, and reading the versioned files that users keep."""

from typing import Any, TypeVar

import msgspec

from tac_opt.base import InputError, PathLike
from tac_opt.base.files import read_text

Json = dict[str, Any]
Document = TypeVar("Document")


class _Versioned(msgspec.Struct):
    format: int


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode() + "\n"


def load_json(
    schema: type[Document], path: PathLike, kind: str, version: int, limit: int, remedy: str
) -> Document:
    """The version is checked first, so that a newer file is not called a damaged one."""
    text = read_text(path, kind, limit)
    try:
        if (found := msgspec.json.decode(text, type=_Versioned).format) != version:
            raise InputError(f"{path}: format {found} is not {version}; upgrade tac-opt")
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a {kind}: {error}; {remedy}") from None
