"""Seeded containers, with damage to their layout, their lists of members and their models."""

import re
import struct
import zipfile

from testkit.containers import MODEL_SECTION, litertlm_of, zip_of
from testkit.fuzzing import damage_bytes, mutant

NAMES = [
    *["model.tflite"] * 4,
    *["TF_LITE_EMBEDDER", "inner.task", "a/b.tflite", "a", "a/", "/a", "../a", ".", " ", "it's"],
    *["a\nerror: b", "\x1b[2J", "模型", "x" * 5000],
]
METHODS = [*[zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 8, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
SIZES = (0, 1, 2**30, 2**30 + 1, 2**31, 2**32 - 2, 2**32 - 1)


def container_mutant(model, random):
    """A container of the model, and the names of what was done to it."""
    changes = []
    if random.random() < 0.15:
        model, changes = mutant(model, random)
    content = model
    for depth in reversed(range(random.choice([1, 1, 1, 1, 2, 2, 3, 5]))):
        others = random.choices([b"", b"labels", model, model[:9]], k=random.randrange(3))
        members = [(random.choice(NAMES), own) for own in [content, *others]]
        random.shuffle(members)
        pack = random.choice([_zip, _zip, _litertlm])
        content, places = pack(members, random)
        changes.append(pack.__name__[1:])
        if random.random() < (0.3 if depth else 0.8):
            damage = _sizes if pack is _zip and random.random() < 0.25 else damage_bytes
            content = damage(content, random, places)
            changes.append("sizes" if damage is _sizes else "bytes")
    return content, changes


def _zip(members, random):
    """The container, and the places of its own structure."""
    content = zip_of(members, random.choice(METHODS), bytes(random.choice([0, 2, 2, 4])))
    headers = [found.start() for found in re.finditer(b"PK(\3\4|\1\2|\5\6)", content)]
    return content, [at for start in headers for at in range(start, min(start + 60, len(content)))]


def _litertlm(members, random):
    kinds = [MODEL_SECTION] * 12 + [0, 1, 4, 7, 255]
    sections = [(random.choice([name, None]), own, random.choice(kinds)) for name, own in members]
    content = litertlm_of(sections, random.choice([1, 64]))
    return content, range(min(struct.unpack_from("<Q", content, 24)[0], 600))


def _sizes(content, random, _):
    """The last entry lies about its packed size, its unpacked size, or both."""
    data, entry = bytearray(content), content.rindex(b"PK\1\2")
    size = random.choice([*SIZES, random.randrange(len(data))])
    for offset in random.choice([[20], [24], [24], [20, 24]]):
        struct.pack_into("<I", data, entry + offset, size)
    return bytes(data)
