"""Loads `TacFilters` from a text or binary protobuf file."""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, text_format, unknown_fields

from tac_opt.base import MIB, InputError, PathLike, read_bytes, suggest
from tac_opt.base.files import decode
from tac_opt.formulation.constraints import tac_filter_pb2 as proto

MAX_FILTER_BYTES = 4 * MIB
MAX_FILTERS = 10_000
_BINARY_SUFFIXES = (".pb", ".binpb")
_WELL_KNOWN = ("any", "duration", "empty", "struct", "timestamp", "wrappers")
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|[{}<>\n]|_name_pattern""")


@dataclass(frozen=True)
class FilterFile:
    path: PathLike
    filters: proto.TacFilters
    lines: list[int]  # of each filter's pattern; empty for a binary file

    def place(self, number: int) -> str:
        """Where a filter stands. They count from 1."""
        line = f":{self.lines[number - 1]}" if self.lines else ""
        return f"{self.path}{line}: filter {number}"


def read_filter_file(path: PathLike, descriptor_set: PathLike | None = None) -> FilterFile:
    data = read_bytes(path, "filter file", MAX_FILTER_BYTES)
    filters, lines = _parse_binary(data), []
    if filters is None:
        if Path(path).suffix.lower() in _BINARY_SUFFIXES:
            raise InputError(
                f"{path}: not a binary TacFilters message; if it is text, name it .pbtxt"
            )
        text = decode(data, path)
        filters, lines = _parse_text(text, path, _option_types(descriptor_set)), _lines(text)
    if len(filters.tac_filters) > MAX_FILTERS:
        raise InputError(
            f"{path}: {len(filters.tac_filters):,} filters; the limit is {MAX_FILTERS:,}"
        )
    return FilterFile(path, filters, lines)


def _lines(text: str) -> list[int]:
    """The line of each filter's pattern, or else of its start. Protobuf keeps no places."""
    lines, line, depth = [], 1, 0
    for token in _TOKEN.findall(text):
        line += token == "\n"
        if token in ("{", "<") and depth == 0:
            lines.append(line)
        elif token == "_name_pattern" and depth == 2:
            lines[-1] = line
        depth += (token in ("{", "<")) - (token in ("}", ">"))
    return lines


def _parse_binary(data: bytes) -> proto.TacFilters | None:
    """Text may happen to decode, but never into known fields alone."""
    try:
        filters = proto.TacFilters.FromString(data)
    except message.DecodeError:
        return None
    parts: list[Any] = [filters, *filters.tac_filters]
    return None if any(len(unknown_fields.UnknownFieldSet(part)) for part in parts) else filters


def _parse_text(text: str, path: PathLike, pool: Any) -> proto.TacFilters:
    try:
        return text_format.Parse(text, proto.TacFilters(), descriptor_pool=pool)
    except RecursionError:
        raise InputError(f"{path}: custom_options are nested too deeply") from None
    except text_format.ParseError as error:
        line = error.GetLine() or _line_of_type(text, str(error))
        place = ":".join(str(part) for part in (path, line, error.GetColumn()) if part)
        cause = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error), flags=re.DOTALL)
        raise InputError(f"{place}: {_with_remedy(cause)}") from None
    except ValueError as error:  # a number too wide for its field, for which there is no place
        raise InputError(f"{path}: {str(error)[:200]}") from None


def _line_of_type(text: str, cause: str) -> int | None:
    """Protobuf gives no place for an unknown type."""
    found = re.search(r"Type (\S+) not found", cause)
    return text.count("\n", 0, max(text.find(f"{found[1]}]"), 0)) + 1 if found else None


def _with_remedy(cause: str) -> str:
    pool = descriptor_pool.Default()
    ours = re.escape(proto.DESCRIPTOR.package)
    if found := re.match(rf'Message type "({ours}\S+)" has no field named "(.*)"', cause):
        kind = pool.FindMessageTypeByName(found[1])
        return f"{kind.name} has no field {found[2]!r}; {suggest(found[2], kind.fields_by_name)}"
    if found := re.match(rf'Enum type "({ours}\S+)" has no value named (.*)\.', cause):
        enum = pool.FindEnumTypeByName(found[1])
        return f"{enum.name} has no value {found[2]}; {suggest(found[2], enum.values_by_name)}"
    if found := re.match(r"Type (\S+) not found", cause):
        return (
            f"custom_options has the unknown type {found[1]}; pass --descriptor-set FILE "
            "(from protoc --include_imports -o FILE), or write its type_url and value instead"
        )
    short = cause.replace(proto.DESCRIPTOR.package + ".", "").rstrip(".")
    return f'{short}; a filter reads like: tac_filters {{ op_filter {{ op_name_pattern: "x" }} }}'


def _option_types(descriptor_set: PathLike | None) -> Any:
    """The message types that text-form custom options may use."""
    pool = descriptor_pool.DescriptorPool()
    known = [import_module(f"google.protobuf.{name}_pb2").DESCRIPTOR for name in _WELL_KNOWN]
    built_in = {pool.AddSerializedFile(file.serialized_pb).name for file in known}
    if descriptor_set is not None:
        data = read_bytes(descriptor_set, "descriptor set", MAX_FILTER_BYTES)
        try:
            for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
                if file.name not in built_in:
                    pool.Add(file)
        except (message.DecodeError, TypeError) as error:
            raise InputError(
                f"{descriptor_set}: not a usable descriptor set ({error}); "
                "make one with protoc --include_imports -o FILE"
            ) from None
    return pool
