"""Containers of models, with the same bytes on every call."""

import io
import struct
import warnings
import zipfile

import flatbuffers

MODEL_SECTION, TOKENIZER_SECTION = 3, 4
_STRING_VALUE = 9


def zip_of(members, method=zipfile.ZIP_STORED, prefix=b""):
    """`members` are pairs of a name and its bytes. Names may repeat."""
    stream = io.BytesIO()
    stream.write(prefix)
    with zipfile.ZipFile(stream, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return stream.getvalue()


def task_of(members, method=zipfile.ZIP_STORED):
    return zip_of(members, method, prefix=b"\0\0")


def litertlm_of(sections, block=64):
    """`sections` are triples: a `model_type` or None, the bytes, and the type of section."""
    spans, body = [], b""
    first = _round_up(32 + len(_header(sections, [(1, 1)] * len(sections))), block)
    for _, content, _ in sections:
        body = body.ljust(_round_up(len(body), block), b"\0")
        spans.append((first + len(body), first + len(body) + len(content)))
        body += content
    header = _header(sections, spans)
    prefix = struct.pack("<8s3I4xQ", b"LITERTLM", 1, 5, 0, 32 + len(header))
    return (prefix + header).ljust(first, b"\0") + body


def _round_up(size, block):
    return size + -size % block


def _header(sections, spans):
    builder = flatbuffers.Builder()

    def table(*fields):
        builder.StartObject(len(fields))
        for slot, (kind, value) in enumerate(fields):
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return "UOffsetTRelative", builder.EndObject()

    def vector(tables):
        builder.StartVector(4, len(tables), 4)
        for _, offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return "UOffsetTRelative", builder.EndVector()

    def text(value):
        return "UOffsetTRelative", builder.CreateString(value)

    def section(name, kind, start, end):
        pairs = [] if name is None else [("backend_constraint", "cpu"), ("model_type", name)]
        items = [table(text(key), ("Uint8", _STRING_VALUE), table(text(v))) for key, v in pairs]
        return table(vector(items), ("Uint64", start), ("Uint64", end), ("Uint8", kind))

    pairs = zip(sections, spans, strict=True)
    listed = vector([section(name, kind, *span) for (name, _, kind), span in pairs])
    builder.Finish(table(table(vector([])), table(listed))[1])
    return bytes(builder.Output())
