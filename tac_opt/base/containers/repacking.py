"""Writes a container again, with another model in the place of one."""

import tempfile
from pathlib import Path
from typing import BinaryIO

from tac_opt.base.containers import litertlm, zips
from tac_opt.base.containers.member import HEAD_BYTES
from tac_opt.base.containers.opening import Located, naming
from tac_opt.base.files import mapped


def repack(found: Located, content: memoryview, file: BinaryIO) -> None:
    """From the innermost container outwards. Every other member keeps its bytes and its place."""

    def write(depth: int, member: memoryview, target: BinaryIO) -> None:
        old = found.containers[depth]
        kind = litertlm if litertlm.matches(bytes(old[:HEAD_BYTES])) else zips
        with naming(found.label):
            kind.write_replacing(old, found.route[depth].position, member, target)

    with tempfile.TemporaryDirectory() as folder:
        for depth in reversed(range(1, len(found.route))):
            with (path := Path(folder, str(depth))).open("wb") as inner:
                write(depth, content, inner)
            content = mapped(path)
        write(0, content, file)
