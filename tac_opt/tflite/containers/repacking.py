"""Writes a container again, with another model in the place of one."""

from functools import partial
from typing import BinaryIO

from tac_opt.base.files import spooled
from tac_opt.tflite.containers import litertlm, zips
from tac_opt.tflite.containers.member import HEAD_BYTES
from tac_opt.tflite.containers.opening import Located, naming


def repack(found: Located, content: memoryview, file: BinaryIO) -> None:
    """Writes the containers around a model with that content in its place. Every other member
    keeps its bytes and its place."""

    def write(depth: int, member: memoryview, sink: BinaryIO) -> None:
        old = found.containers[depth]
        kind = litertlm if litertlm.matches(bytes(old[:HEAD_BYTES])) else zips
        with naming(found.label):
            kind.write_replacing(old, found.route[depth].position, member, sink)

    for depth in reversed(range(1, len(found.route))):
        content = spooled(partial(write, depth, content))
    write(0, content, file)
