"""LiteRT-LM's files: a fixed prefix, a flatbuffer that lists the sections, and the sections.

Numeric slots are those of `litertlm_header_schema.fbs`.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

from flatbuffers.number_types import Uint8Flags, Uint64Flags
from flatbuffers.table import Table

from tac_opt.base.files import passing_chunks
from tac_opt.tflite.containers import member
from tac_opt.tflite.containers.member import DAMAGED, HEAD_BYTES, Allowance, ContainerError, Member

_MAGIC = b"LITERTLM"
_PREFIX = struct.Struct("<8xI12xQ")  # the major version, and where the flatbuffer ends
_MAJOR_VERSION = 1
_MODEL_SECTION = 3
_STRING_VALUE = 9
_LONGEST_NAME = 200
_BLOCK_BYTES = 16384  # sections start on multiples, so that they can be mapped


def matches(head: bytes) -> bool:
    """Whether a file that starts so is a `.litertlm`."""
    return head.startswith(_MAGIC)


def members(data: memoryview, allowance: Allowance) -> list[Member]:
    """The model sections, each named by its `model_type`."""
    try:
        version, end = _PREFIX.unpack_from(data)
        if version != _MAJOR_VERSION:
            known = f"tac-opt reads version {_MAJOR_VERSION}"
            raise ContainerError(f"it is a .litertlm of version {version}, and {known}")
        if end > len(data):
            raise _damaged(f"its header ends past the file's {len(data):,} bytes")
        member.check_index_size(end)
        header = data[_PREFIX.size : end]
        return [
            _member(section, position, data, allowance)
            for position, section in enumerate(_sections(header, allowance))
            if section.GetSlot(_entry(3), 0, Uint8Flags) == _MODEL_SECTION
        ]
    except (struct.error, TypeError):  # the second is how flatbuffers refuses a negative offset
        raise _damaged("its header cannot be read") from None


def write_replacing(data: memoryview, position: int, content: memoryview, file: BinaryIO) -> None:
    """The file, with other content in one section. Later sections move by whole blocks."""
    header_end = _PREFIX.unpack_from(data)[1]
    header = bytearray(data[_PREFIX.size : header_end])
    sections = list(_sections(memoryview(header), Allowance()))
    spans = [*map(_span, sections)]
    start, end = spans[position]
    others = spans[:position] + spans[position + 1 :]
    if start < header_end or any(first < end and start < last for first, last in others):
        raise _damaged("its sections overlap")
    resumes = min((first for first, _ in others if first >= end), default=len(data))
    new_end = start + len(content)
    padding = (resumes - new_end) % _BLOCK_BYTES if resumes < len(data) else 0
    for number, (section, span) in enumerate(zip(sections, spans, strict=True)):
        if number == position or span[0] >= end:
            moved = [offset + new_end + padding - resumes for offset in span]
            for slot, value in enumerate([start, new_end] if number == position else moved, 1):
                if not (field := section.Offset(_entry(slot))):
                    raise _damaged("a section has no place")
                struct.pack_into("<Q", header, section.Pos + field, value)
    parts = [data[: _PREFIX.size], memoryview(header), data[header_end:start], content]
    for part in [*parts, memoryview(bytes(padding)), data[resumes:]]:
        file.writelines(passing_chunks(part))


def _sections(header: memoryview, allowance: Allowance) -> Iterator[Table]:
    root = Table(header, struct.unpack_from("<I", header)[0])
    return _tables(_child(root, 1), 0, allowance)


def _span(section: Table) -> list[int]:
    return [section.GetSlot(_entry(slot), 0, Uint64Flags) for slot in (1, 2)]


def _member(section: Table, position: int, data: memoryview, allowance: Allowance) -> Member:
    start, end = _span(section)

    def load() -> memoryview:
        if not start <= end <= len(data):
            raise _damaged(
                f"the section spans bytes {start:,} to {end:,}, in a size of {len(data):,}"
            )
        return data[start:end]

    texts = _texts(section, allowance)
    name, backends = texts.get("model_type"), texts.get("backend_constraint", "")
    head = data[start:end][:HEAD_BYTES]
    return Member(name or f"section_{position}", position, head.tobytes, load, True, backends)


def _texts(section: Table, allowance: Allowance) -> dict[str, str]:
    """The section's metadata that is text, by key. Where a key repeats, its first entry counts."""
    texts: dict[str, str] = {}
    for item in _tables(section, 0, allowance):
        if item.GetSlot(_entry(1), 0, Uint8Flags) == _STRING_VALUE:
            texts.setdefault(_text(item, 0).lower(), _text(_child(item, 2), 0))
    return texts


def _entry(slot: int) -> int:
    return 4 + 2 * slot


def _child(table: Table, slot: int) -> Table:
    if not (field := table.Offset(_entry(slot))):
        raise _damaged("its header lacks a table")
    return Table(table.Bytes, table.Indirect(table.Pos + field))


def _vector(table: Table, slot: int, item_size: int) -> range:
    """Where each of the vector's items lies."""
    if not (field := table.Offset(_entry(slot))):
        return range(0)
    start = table.Vector(field)
    end = start + table.VectorLen(field) * item_size
    if end > len(table.Bytes):
        raise _damaged("a list runs past the end of its header")
    return range(start, end, item_size)


def _tables(table: Table, slot: int, allowance: Allowance) -> Iterator[Table]:
    places = _vector(table, slot, 4)
    allowance.count(len(places))
    return (Table(table.Bytes, table.Indirect(place)) for place in places)


def _text(table: Table, slot: int) -> str:
    span = _vector(table, slot, 1)[:_LONGEST_NAME]
    return str(table.Bytes[span.start : span.stop], "utf-8", "replace")


def _damaged(cause: str) -> ContainerError:
    return ContainerError(f"the .litertlm is truncated or invalid: {cause}", DAMAGED)
