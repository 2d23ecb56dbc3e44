"""The zip of associated files, such as labels, that may follow a model."""

import copy
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from tac_opt.base import MIB, InputError
from tac_opt.model import Buffer
from tac_opt.tflite.containers import zips

MAX_ARCHIVE_BYTES = 1024 * MIB  # once unpacked


def find_archive(data: memoryview) -> Buffer | None:
    """The bytes of the zip at the file's end, if there is one."""
    try:
        with zipfile.ZipFile(zips.ViewFile(data)) as archive:
            start = min(member.header_offset for member in archive.infolist())
    except zips.ZIP_ERRORS:
        return None
    return Buffer(len(data) - start, lambda: data[start:]) if 0 < start < len(data) else None


def append_archive(archive: Buffer, file: BinaryIO) -> None:
    """Writes the members again, because a zip records their offsets in the whole file."""
    with zipfile.ZipFile(file, "w") as new:
        for member, content in _members(archive):
            new.writestr(copy.copy(member), content)


def _members(archive: Buffer) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    try:
        with zipfile.ZipFile(zips.ViewFile(archive.load())) as old:
            members = {member.filename: member for member in old.infolist()}.values()
            if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
                raise ValueError(f"they unpack to over {MAX_ARCHIVE_BYTES // MIB} MiB")
            for member in members:
                if member.compress_type not in zips.BOUNDED_METHODS:
                    raise ValueError("one is compressed by another method than deflate")
                with old.open(member) as content:
                    yield member, content.read(member.file_size + 1)
    except zips.ZIP_ERRORS as error:
        raise InputError(
            f"cannot copy the files zipped to the model's end: {error}; "
            "export or download the model again"
        ) from None
