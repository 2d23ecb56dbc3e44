"""Reading the user's files, and writing results without harming them."""

import io
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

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
    with reporting(path, f"read the {kind}"), Path(path).open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path}: too large for a {kind}; the limit is {limit // MIB} MiB")
    return data


def decode(data: bytes, path: PathLike) -> str:
    """UTF-8, with or without a byte order mark, and with any line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def read_text(path: PathLike, kind: str, limit: int) -> str:
    return decode(read_bytes(path, kind, limit), path)


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuses, before any work is done, an output that would replace an input or another output."""
    sources = [Path(path) for path in inputs if path is not None and Path(path).exists()]
    seen = set()
    for output in (Path(path) for path in outputs if path is not None and path != "-"):
        for source in sources:
            if output.exists() and output.samefile(source):
                raise InputError(f"{output} is also an input; choose another name for the output")
        if output.resolve() in seen:
            raise InputError(f"{output} is named for two outputs; give each its own name")
        seen.add(output.resolve())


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
        target = Path(path).resolve()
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
