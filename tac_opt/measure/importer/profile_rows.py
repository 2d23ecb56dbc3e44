"""Reads the per-op rows of a `benchmark_model` profile: text, CSV or protobuf."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import re2
from ai_edge_litert.profiling_info_pb2 import BenchmarkProfilingData
from google.protobuf.message import DecodeError

from tac_opt.base import MIB, InputError, PathLike, read_bytes, shorten
from tac_opt.base.files import decode
from tac_opt.measure.importer.kernels import Engine, kernel_engine, kernel_kinds

MAX_IMPORT_BYTES = 32 * MIB
REMEDY = "make one with benchmark_model --enable_op_profiling=true"
INTERNAL = -1  # in place of a subgraph: the table "Delegate internal", which all of them share
_MAX_US = 1e12
_RESAVED = "if a spreadsheet has saved it again, import the original file from benchmark_model"

# RE2 takes linear time on any line. Types hold commas and numbers, so the name anchors a row.
_LOG_PREFIX = re2.compile(r"(?i)^(?:INFO:|[\d\-:. ]*I[ /]tflite *(?:\([ \d]+\))? *:)")
_SUBGRAPH = re2.compile(r"^subgraph \(index: *(\d{1,9})\b")
_NUMBER = r"-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)"
# benchmark_model puts a blank after each comma between cells, and no cell in quotes. So neither a
# decimal comma nor a spreadsheet's quote can be misread.
_GAP = r"(?:,?\s)+"
_FIGURE = rf"{_GAP}({_NUMBER})"
_TYPE, _NAME = r'([^"].*?)', r'([^\d\s,"](?:.*[^"])?)'
_ROW_END = rf"{_FIGURE}{_FIGURE}(?:{_GAP}{_NUMBER}%?){{3}}{_GAP}(\d{{1,18}}){_GAP}{_NAME}$"
_ROW = re2.compile(rf"(?i)^{_TYPE}(){_ROW_END}")
_ROW_WITH_START = re2.compile(rf"(?i)^{_TYPE}{_FIGURE}{_ROW_END}")
_TABLE_ENDS = ("=", "number of nodes", "timings (")
_THREADS = re2.compile(r"(?i)(?:num threads|#threads used for cpu inference): *\[(-?\d{1,4})\]")
_NOT_DELEGATED = re2.compile(r"(?i)will not be executed by the delegate|no operations will run on")


class ProfileError(Exception):
    """The rows cannot be those of one run of the model."""


def other_model(cause: str) -> ProfileError:
    return ProfileError(f"not a whole profile of this model: {cause}")


@dataclass(slots=True, eq=False)
class Row:
    """One line of a profile: an op, a delegate's partition or kernel, or a step of the runtime."""

    place: str  # where the user finds it in the file
    subgraph: int
    type: str
    name: str
    us: float  # the mean of one call
    calls: int
    span: tuple[float, float] | None = None  # when its first call began and ended

    @property
    def is_kernel(self) -> bool:
        """Whether it is one of a delegate's own kernels, which name no op."""
        return any(text[:9].casefold() == "delegate/" for text in (self.name, self.type))

    @property
    def is_partition(self) -> bool:
        is_named_so = "delegate" in self.op_type or self.op_type.startswith("litert_")
        return is_named_so and not self.is_kernel

    @property
    def is_builtin(self) -> bool:
        return self.name.startswith("[") and not (self.is_kernel or self.is_partition)

    @property
    def op_type(self) -> str:
        return self.type.casefold().partition("/")[0]  # a kernel's description may follow

    @property
    def number(self) -> int | None:
        """An op's index, or a kernel's place in its partition. Old versions print neither."""
        digits = self.name.rpartition(":")[2]
        return int(digits) if digits.isdecimal() and len(digits) < 10 else None

    @property
    def outputs(self) -> str:
        """The names between the brackets."""
        return self.name.rpartition("]")[0][1:]

    @property
    def engine(self) -> Engine:
        """Whose kernel or partition it is."""
        if self.is_kernel:
            return kernel_engine(self._tag)
        return Engine.XNNPACK if "xnnpack" in self.op_type else Engine.ACCELERATOR

    @property
    def kinds(self) -> tuple[str, ...]:
        return kernel_kinds(self._tag)

    @property
    def _label(self) -> str:
        return self.name if self.name[:9].casefold() == "delegate/" else self.type

    @property
    def _tag(self) -> str:
        return self._label[9:].casefold().partition(":")[0]

    def describe(self) -> str:
        return f"{self.place} {shorten(self._label)!r}"


class Profile(NamedTuple):
    """What a profile states, before it is tied to a model."""

    rows: list[Row]  # of the regular runs, in the order in which they first ran
    threads: int | None = None
    is_undelegated: bool = False  # the log says that the delegate took no op


def read_profile(path: PathLike) -> Profile:
    """Reads a file in any of the formats."""
    data = read_bytes(path, "profile", MAX_IMPORT_BYTES)
    is_text = any(mark in data.lower() for mark in (b"run order", b"node type"))
    if is_text or data.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = decode(data, path)
        stated = _THREADS.search(text)
        threads = max(int(stated[1]), 1) if stated else None  # -1 is the default, which is one
        profile = Profile(list(_text_rows(text, path)), threads, bool(_NOT_DELEGATED.search(text)))
    else:
        profile = Profile(list(_proto_rows(data, path)))
    for row in profile.rows:
        if not 0 <= row.us <= _MAX_US:
            raise InputError(f"{path}: {row.place}: {row.us:g} us is not a possible time")
    return profile


def _text_rows(text: str, path: PathLike) -> Iterator[Row]:
    subgraph, pattern = 0, _ROW
    initializing = in_table = has_banner = False
    for number, logged in enumerate(text.split("\n"), 1):
        line = _LOG_PREFIX.sub("", logged.strip()) if ":" in logged.lstrip()[:80] else logged
        folded = (line := line.strip().strip(", \t")).casefold()
        if not line or line.startswith(("#", "//")):
            continue
        if "profiling info for" in folded:
            subgraph, initializing, in_table = 0, "initialization" in folded, False
        elif (heading := _heading(folded)) is not None:
            subgraph, in_table = heading, False
        elif folded.startswith(_TABLE_ENDS):
            is_run_order = folded.strip("= ,") == "run order"
            in_table, has_banner = is_run_order and not initializing, has_banner or is_run_order
        elif in_table and folded.startswith(("[node type]", "node type")):
            pattern = _ROW_WITH_START if "start" in folded else _ROW
        elif in_table:
            try:
                kind, start, first, mean, calls, name = pattern.match(line).groups()
                span = (float(start), float(start) + float(first)) if start else None
                us = float(mean) * 1000
            except (AttributeError, ValueError):
                fault = "not a row of the Run Order table"
                raise InputError(f"{path}:{number}: {fault}; {_RESAVED}") from None
            yield Row(f"line {number}", subgraph, kind, name, us, int(calls), span)
    # A banner starts with "=", so a spreadsheet takes it for a formula.
    if not has_banner and "node type" in text.casefold():
        raise InputError(f"{path}: its tables have lost their Run Order banner; {_RESAVED}")


def _heading(line: str) -> int | None:
    """The subgraph whose tables follow the line."""
    if line.startswith("subgraph") and (found := _SUBGRAPH.match(line)):
        return int(found[1])
    if line.startswith("delegate internal"):
        return INTERNAL
    return 0 if line.startswith("primary graph") else None


def _proto_rows(data: bytes, path: PathLike) -> Iterator[Row]:
    try:
        profile = BenchmarkProfilingData.FromString(data).runtime_profile
    except (DecodeError, UnicodeDecodeError):
        raise InputError(
            f"{path}: neither text with a Run Order table nor a binary BenchmarkProfilingData; "
            f"{REMEDY}"
        ) from None
    tables: list[tuple[int, Any]] = [(t.subgraph_index, t) for t in profile.subgraph_profiles]
    tables += [(INTERNAL, table) for table in profile.delegate_profiles]
    entries = ((subgraph, entry) for subgraph, table in tables for entry in table.per_op_profiles)
    for number, (subgraph, entry) in enumerate(entries, 1):
        times = entry.inference_microseconds
        us = times.sum / times.count if times.count and times.sum else times.avg  # avg is rounded
        kind, name = str(entry.node_type), str(entry.name)
        yield Row(f"entry {number}", subgraph, kind, name, float(us), entry.times_called)
