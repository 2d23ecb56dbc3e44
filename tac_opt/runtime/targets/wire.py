"""Messages to and from the agent: JSON, followed by the arrays and bytes that it refers to.

Unlike pickles, these hold across versions of Python and numpy, and cannot run code.
"""

from __future__ import annotations

import io
import json
import struct
from typing import IO, Any

import numpy as np

GREETING = b"tac-opt agent"  # what comes before it is a login script's chatter
_LENGTH = struct.Struct("<Q")


def send(stream: IO[bytes], message: dict[str, Any]) -> None:
    """Writes a message, whose values may include arrays and bytes."""
    parts: list[bytes] = []

    def set_aside(value: object) -> dict[str, int]:
        if isinstance(value, bytes):
            parts.append(value)
            return {"$bytes": len(parts) - 1}
        array, file = np.asarray(value), io.BytesIO()
        np.save(file, array.astype(bytes) if array.dtype == object else array, allow_pickle=False)
        parts.append(file.getvalue())
        return {"$array": len(parts) - 1}

    text = json.dumps(message, default=set_aside).encode()
    stream.write(_LENGTH.pack(len(parts) + 1))
    for part in (*parts, text):
        stream.write(_LENGTH.pack(len(part)))
        stream.write(part)
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any]:
    """Raises EOFError if the other side has gone."""

    def read(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    def length() -> int:
        return int(_LENGTH.unpack(read(_LENGTH.size))[0])

    def restored(value: dict[str, Any]) -> object:
        if "$array" in value:
            return np.load(io.BytesIO(parts[value["$array"]]), allow_pickle=False)
        return parts[value["$bytes"]] if "$bytes" in value else value

    parts = [read(length()) for _ in range(length())]
    return dict(json.loads(parts[-1], object_hook=restored))
