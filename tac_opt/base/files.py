"""Reading the user's files, and writing results without harming them."""

import io
import mmap
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

from tac_opt.base.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
MIB = 1 << 20


@contextmanager
def reporting(path: PathLike, action: str) -> Iterator[None]:
    """Turns the operating system's complaint about `path` into one message."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path}: cannot {action}: {cause}; check the path") from None


def read_bytes(path: PathLike, kind: str, limit: int) -> bytes:
    """A whole file of at most `limit` bytes. Errors call it a `kind`."""
    with reporting(path, f"read the {kind}"), Path(path).open("rb") as file:
        return read_limited(file, path, kind, limit)


def read_limited(file: BinaryIO, label: PathLike, kind: str, limit: int) -> bytes:
    """In parts, because one read would set aside the whole limit."""
    data = io.BytesIO()
    while chunk := file.read(MIB):
        if data.tell() + data.write(chunk) > limit:
            raise InputError(f"{label}: too large for a {kind}; the limit is {limit // MIB} MiB")
    return data.getvalue()


def decode(data: bytes, path: PathLike) -> str:
    """UTF-8, with or without a byte order mark, and with any line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def read_text(path: PathLike, kind: str, limit: int) -> str:
    """Like `read_bytes`, and decoded."""
    return decode(read_bytes(path, kind, limit), path)


def mapped(path: Path) -> memoryview:
    """The bytes of a file that is not empty, read on demand."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def spooled(write: Callable[[BinaryIO], object]) -> memoryview:
    """What a function writes, kept out of memory. The file has no name, and goes when the last
    view of it does: Windows cannot delete a mapped file by its name."""
    with tempfile.TemporaryFile() as file:
        write(cast(BinaryIO, file))
        file.flush()
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def passing_chunks(data: memoryview) -> Iterator[memoryview]:
    """The data in parts. A mapped file's pages are dropped once read, and do not pile up."""
    for start in range(0, len(data), 16 * MIB):
        yield data[start : start + 16 * MIB]
        if isinstance(data.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            data.obj.madvise(mmap.MADV_DONTNEED)


def split_at_file(path: PathLike) -> tuple[Path, str]:
    """For a path that leads into a container, that file and the rest. Otherwise the rest is ""."""
    whole = Path(path)
    for parent in whole.parents:
        if os.path.isfile(parent):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return parent, "/".join(whole.parts[len(parent.parts) :])
    return whole, ""


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuses, before any work is done, an output that would replace an input or another output."""
    files = (split_at_file(path)[0] for path in inputs if path is not None)
    sources = list(filter(os.path.exists, files))
    seen = set()
    for output in (Path(path) for path in outputs if path is not None and path != "-"):
        # As it will be written: resolving turns `a.task/../a.task` into `a.task`.
        target = os.path.realpath(output)
        file, inside = split_at_file(target)
        if os.path.exists(file) and any(map(file.samefile, sources)):  # noqa: PTH110
            fault = "lies inside an input" if inside else "is also an input"
            raise InputError(f"{output} {fault}; choose another name for the output")
        if target in seen:
            raise InputError(f"{output} is named for two outputs; give each its own name")
        seen.add(target)


def check_writable(path: PathLike) -> None:
    """For a file that is written only after minutes of work. Its folder need not exist yet."""
    with reporting(path, "write"):
        if (target := real_path(path)).is_dir():
            raise InputError(f"{path} is a folder; name a file")
        tempfile.TemporaryFile(dir=next(filter(Path.exists, target.parents))).close()


def real_path(path: PathLike) -> Path:
    """`Path.resolve` would raise on a loop of links."""
    return Path(os.path.realpath(path))


def scratch_beside(path: Path) -> Path:
    """An unused name on the same file system, from which a rename is atomic."""
    return path.with_name(f".tac-opt-{secrets.token_hex(6)}")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    with reporting(path, "write"):
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or a device such as /dev/stdout must be written to, not replaced.
            with Path(path).open("wb") as file:
                yield file
            return
        target = real_path(path)
        scratch = scratch_beside(target)
        try:
            with scratch.open("wb") as file:
                yield file
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def write_bytes(path: PathLike, data: bytes) -> None:
    """Atomically."""
    with atomic_file(path) as file:
        file.write(data)
