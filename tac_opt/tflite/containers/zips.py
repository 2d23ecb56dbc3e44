"""Zip files. A MediaPipe `.task` is one, with zeros before each member to align it."""

import copy
import io
import lzma
import shutil
import struct
import zipfile
import zlib
from functools import partial
from typing import BinaryIO

from tac_opt.base.files import MIB, spooled
from tac_opt.tflite.containers import member
from tac_opt.tflite.containers.member import DAMAGED, HEAD_BYTES, Allowance, ContainerError, Member

# What zipfile and its codecs raise for a damaged, encrypted or exotic file.
_CODEC_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error)
ZIP_ERRORS = (*_CODEC_ERRORS, EOFError, OSError, OverflowError, RuntimeError, ValueError)
# With any other method, zipfile cannot bound what one read unpacks.
BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ENCRYPTED = 1
_ALIGNMENT = 16  # runtimes read a stored model in place
_PADDING = struct.Struct("<HHH")  # Android's extra field for that: its id, its size, the alignment
_PADDING_ID = 0xD935
_ZIP64_FIELD_BYTES = 20


class ViewFile(io.RawIOBase):
    """Reads memory as a file. BytesIO would copy all of it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        rest = self._data[self._position :]
        content = bytes(rest if size < 0 else rest[:size])
        self._position += len(content)
        return content


class _BoundedFile(ViewFile):
    """zipfile's only large read is that of the list of members, which it then parses whole."""

    def read(self, size: int = -1) -> bytes:
        member.check_index_size(size)
        return super().read(size)


def matches(head: bytes) -> bool:
    """Whether a file that starts so is a zip."""
    return head.lstrip(b"\0").startswith((b"PK\3\4", b"PK\5\6"))


def members(data: memoryview, allowance: Allowance) -> list[Member]:
    """Lists the files in a zip, and unpacks none."""
    try:
        archive = zipfile.ZipFile(_BoundedFile(data))
    except ZIP_ERRORS as error:
        raise _damaged(error) from None
    entries = archive.infolist()
    allowance.count(len(entries))
    if sum(entry.compress_size for entry in entries) > len(data):
        raise _damaged(f"its members claim a larger size than its {len(data):,} bytes")

    def member_at(position: int, entry: zipfile.ZipInfo) -> Member:
        head, load = partial(_head, archive, entry), partial(_load, archive, entry, data, allowance)
        return Member(entry.filename, position, head, load, _is_called_model(entry.filename))

    return [member_at(n, entry) for n, entry in enumerate(entries) if entry.filename[-1:] != "/"]


def write_replacing(data: memoryview, position: int, content: memoryview, file: BinaryIO) -> None:
    """The zip, with other content in the member at that position."""
    try:
        with zipfile.ZipFile(ViewFile(data)) as old, zipfile.ZipFile(file, "w") as new:
            new.comment = old.comment
            for number, entry in enumerate(old.infolist()):
                written, is_replaced = copy.copy(entry), number == position
                written.file_size = len(content) if is_replaced else entry.file_size
                is_large = written.file_size * 1.05 > zipfile.ZIP64_LIMIT
                offset = file.tell() + _ZIP64_FIELD_BYTES * is_large
                written.extra = _aligning_field(written, offset)
                source = ViewFile(content) if is_replaced else _open(old, entry)
                with source, new.open(written, "w", force_zip64=is_large) as sink:
                    shutil.copyfileobj(source, sink, MIB)
    except (*_CODEC_ERRORS, EOFError) as error:
        raise _damaged(error) from None


def _aligning_field(entry: zipfile.ZipInfo, offset: int) -> bytes:
    if entry.compress_type != zipfile.ZIP_STORED:
        return b""
    start = offset + _LOCAL_HEADER.size + len(entry.filename.encode()) + _PADDING.size
    zeros = bytes(-start % _ALIGNMENT)
    return _PADDING.pack(_PADDING_ID, 2 + len(zeros), _ALIGNMENT) + zeros


def _is_called_model(name: str) -> bool:
    # macOS zips each file's attributes under the file's own name, after "._".
    name = name.rpartition("/")[2].lower()
    return name.endswith((".tflite", ".task", ".litertlm")) and not name.startswith("._")


def _open(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> io.BufferedIOBase:
    if entry.flag_bits & _ENCRYPTED:
        raise ContainerError("it is encrypted")
    if entry.compress_type not in BOUNDED_METHODS:
        raise ContainerError("it is compressed by another method than deflate")
    return archive.open(entry)  # type: ignore[return-value]


def _head(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    try:
        with _open(archive, entry) as content:
            return content.read(HEAD_BYTES)
    except (ContainerError, *ZIP_ERRORS):
        return b""


def _load(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, data: memoryview, allowance: Allowance
) -> memoryview:
    try:
        with _open(archive, entry) as content:  # which also checks the member's own header
            if entry.compress_type == zipfile.ZIP_STORED:
                found = _in_place(entry, data)
            else:
                allowance.unpack(entry.file_size)
                found = _unpacked(content)
    except ZIP_ERRORS as error:
        raise _damaged(error) from None
    if len(found) != entry.file_size:
        raise _damaged(f"it gives a size of {entry.file_size:,} bytes, but holds {len(found):,}")
    return found


def _in_place(entry: zipfile.ZipInfo, data: memoryview) -> memoryview:
    """Leaves the checksum unchecked, which would mean reading every weight."""
    lengths = _LOCAL_HEADER.unpack_from(data, entry.header_offset)
    start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    return data[start : start + entry.compress_size]


def _unpacked(content: io.BufferedIOBase) -> memoryview:
    """Into a mapped file, to keep weights out of memory. zipfile stops at the size it was told."""
    try:
        return spooled(lambda file: file.writelines(iter(lambda: content.read(MIB), b"")))
    except OSError as error:
        cause = f"cannot unpack it: {error.strerror or error}"
        raise ContainerError(cause, "set TMPDIR to a folder with room") from None


def _damaged(cause: object) -> ContainerError:
    words = str(cause) or "it ends too early"
    return ContainerError(f"the zip is truncated or invalid: {words[:200]}", DAMAGED)
