"""Reads the per-op rows of a `benchmark_model` profile: text, CSV or protobuf."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import re2
from ai_edge_litert.profiling_info_pb2 import BenchmarkProfilingData
from google.protobuf.message import DecodeError

from tac_opt.base import MIB, InputError, PathLike, read_bytes
from tac_opt.base.files import decode

MAX_IMPORT_BYTES = 32 * MIB
_MAX_US = 1e12
_REMEDY = "make one with benchmark_model --enable_op_profiling=true"

# RE2 takes linear time on any line. Types hold commas and spaces, so the percentages anchor a row.
_LOG_PREFIX = re2.compile(r"(?i)^(?:INFO:|[\d\-:. ]*I[ /]tflite *(?:\([ \d]+\))? *:)")
_SUBGRAPH = re2.compile(r"^subgraph \(index: *(\d{1,9})\b")
_NUMBER = r"-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)"
_ROW_END = rf"[,\s]+({_NUMBER})(?:[,\s]+{_NUMBER}%){{2}}[,\s]+{_NUMBER}[,\s]+\d+[,\s]+(\S.*)$"
_ROW = re2.compile(rf"(?i)^(.+?)[,\s]+{_NUMBER}{_ROW_END}")
_ROW_WITH_START = re2.compile(rf"(?i)^(.+?)(?:[,\s]+{_NUMBER}){{2}}{_ROW_END}")
_TABLE_ENDS = ("=", "number of nodes", "timings (")


class Row(NamedTuple):
    """One kernel's line in a profile."""

    place: str  # where the user finds it in the file
    subgraph: int
    type: str
    name: str
    us: float  # the mean of one call


def read_rows(path: PathLike) -> list[Row]:
    """The rows of the regular runs, in run order."""
    data = read_bytes(path, "profile", MAX_IMPORT_BYTES)
    if b"run order" in data.lower() or data.startswith((b"\xff\xfe", b"\xfe\xff")):
        rows = list(_text_rows(decode(data, path), path))
    else:
        rows = list(_proto_rows(data, path))
    if not rows:
        raise InputError(f"{path}: no per-op rows of regular runs; {_REMEDY}")
    for row in rows:
        if not 0 <= row.us <= _MAX_US:
            raise InputError(f"{path}: {row.place}: {row.us:g} us is not a possible time")
    return rows


def _text_rows(text: str, path: PathLike) -> Iterator[Row]:
    subgraph, pattern = 0, _ROW
    initializing = in_table = False
    for number, raw in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        line = _LOG_PREFIX.sub("", raw.strip()).strip()
        folded = line.casefold()
        if not line or line.startswith(("#", "//")):
            continue
        if "profiling info for" in folded:
            subgraph, initializing, in_table = 0, "initialization" in folded, False
        elif folded.startswith(("primary graph", "delegate internal")):
            subgraph, in_table = 0, False
        elif heading := _SUBGRAPH.match(folded):
            subgraph, in_table = int(heading[1]), False
        elif folded.startswith(_TABLE_ENDS):
            in_table = folded.strip("= ,") == "run order" and not initializing
        elif in_table and folded.startswith(("[node type]", "node type")):
            pattern = _ROW_WITH_START if "start" in folded else _ROW
        elif in_table:
            try:
                kind, milliseconds, name = pattern.match(line).groups()
                yield Row(f"line {number}", subgraph, kind, name, float(milliseconds) * 1000)
            except (AttributeError, ValueError):
                raise InputError(
                    f"{path}:{number}: not a row of the Run Order table; "
                    "import the profile as benchmark_model wrote it"
                ) from None


def _proto_rows(data: bytes, path: PathLike) -> Iterator[Row]:
    try:
        profile = BenchmarkProfilingData.FromString(data).runtime_profile
    except (DecodeError, UnicodeDecodeError):
        raise InputError(
            f"{path}: neither text with a Run Order table nor a binary BenchmarkProfilingData; "
            f"{_REMEDY}"
        ) from None
    tables: list[tuple[int, Any]] = [(t.subgraph_index, t) for t in profile.subgraph_profiles]
    tables += [(0, table) for table in profile.delegate_profiles]
    entries = ((subgraph, entry) for subgraph, table in tables for entry in table.per_op_profiles)
    for number, (subgraph, entry) in enumerate(entries, 1):
        times = entry.inference_microseconds
        us = times.sum / times.count if times.count and times.sum else times.avg  # avg is rounded
        yield Row(f"entry {number}", subgraph, str(entry.node_type), str(entry.name), float(us))
