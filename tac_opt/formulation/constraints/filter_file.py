"""Loads `TacFilters` from a text or binary protobuf file, and applies them to a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, text_format, unknown_fields

from tac_opt.base import MIB, InputError, PathLike, read_bytes, suggest
from tac_opt.base.files import decode
from tac_opt.formulation.constraints import tac_filter_pb2 as proto
from tac_opt.formulation.constraints.patterns import (
    Matches,
    Pattern,
    match_names,
    portability_warning,
    read_pattern,
)
from tac_opt.formulation.constraints.rules import CustomOptions, Effort, Rule
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware

MAX_FILTER_BYTES = 4 * MIB
MAX_FILTERS = 10_000
_BINARY_SUFFIXES = (".pb", ".binpb")
_WELL_KNOWN = ("any", "duration", "empty", "struct", "timestamp", "wrappers")
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|[{}<>\n]|_name_pattern""")


@dataclass(frozen=True)
class FilterFile:
    """The filters of one file, and where each stands in it."""

    path: PathLike
    filters: proto.TacFilters
    lines: list[int]  # of each filter's pattern; empty for a binary file

    def place(self, number: int) -> str:
        """Where a filter stands. They count from 1."""
        line = f":{self.lines[number - 1]}" if self.lines else ""
        return f"{self.path}{line}: filter {number}"


def read_filter_file(path: PathLike, descriptor_set: PathLike | None = None) -> FilterFile:
    """Parses a text or binary file. `descriptor_set` has the types of its custom options."""
    data = read_bytes(path, "filter file", MAX_FILTER_BYTES)
    filters, lines = _parse_binary(data), []
    if filters is None:
        if Path(path).suffix.lower() in _BINARY_SUFFIXES:
            raise InputError(
                f"{path}: not a binary TacFilters message; if it is text, name it .pbtxt"
            )
        text = decode(data, path)
        filters, lines = _parse_text(text, path, _option_types(descriptor_set)), _lines(text)
    if (count := len(filters.tac_filters)) > MAX_FILTERS:
        raise InputError(f"{path}: {count:,} filters; the limit is {MAX_FILTERS:,}")
    return FilterFile(path, filters, lines)


def _lines(text: str) -> list[int]:
    """The line of each filter's pattern, or else of its start. Protobuf keeps no places."""
    lines, line, depth = [], 1, 0
    for token in _TOKEN.findall(text):
        line += token == "\n"
        if token in ("{", "<") and depth == 0:
            lines.append(line)
        elif token == "_name_pattern" and depth == 2:
            lines[-1] = line
        depth += (token in ("{", "<")) - (token in ("}", ">"))
    return lines


def _parse_binary(data: bytes) -> proto.TacFilters | None:
    """Text may happen to decode, but never into known fields alone."""
    try:
        filters = proto.TacFilters.FromString(data)
    except message.DecodeError:
        return None
    parts: list[Any] = [filters, *filters.tac_filters]
    return None if any(len(unknown_fields.UnknownFieldSet(part)) for part in parts) else filters


def _parse_text(text: str, path: PathLike, pool: Any) -> proto.TacFilters:
    try:
        return text_format.Parse(text, proto.TacFilters(), descriptor_pool=pool)
    except RecursionError:
        raise InputError(f"{path}: custom_options are nested too deeply") from None
    except text_format.ParseError as error:
        line = error.GetLine() or _line_of_type(text, str(error))
        place = ":".join(str(part) for part in (path, line, error.GetColumn()) if part)
        cause = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error), flags=re.DOTALL)
        raise InputError(f"{place}: {_with_remedy(cause)}") from None
    except ValueError as error:  # a number too wide for its field, for which there is no place
        raise InputError(f"{path}: {str(error)[:200]}") from None


def _line_of_type(text: str, cause: str) -> int | None:
    """Protobuf gives no place for an unknown type."""
    found = re.search(r"Type (\S+) not found", cause)
    return text.count("\n", 0, max(text.find(f"{found[1]}]"), 0)) + 1 if found else None


def _with_remedy(cause: str) -> str:
    pool = descriptor_pool.Default()
    ours = re.escape(proto.DESCRIPTOR.package)
    if found := re.match(rf'Message type "({ours}\S+)" has no field named "(.*)"', cause):
        kind = pool.FindMessageTypeByName(found[1])
        return f"{kind.name} has no field {found[2]!r}; {suggest(found[2], kind.fields_by_name)}"
    if found := re.match(rf'Enum type "({ours}\S+)" has no value named (.*)\.', cause):
        enum = pool.FindEnumTypeByName(found[1])
        return f"{enum.name} has no value {found[2]}; {suggest(found[2], enum.values_by_name)}"
    if found := re.match(r"Type (\S+) not found", cause):
        return (
            f"custom_options has the unknown type {found[1]}; pass --descriptor-set FILE "
            "(from protoc --include_imports -o FILE), or write its type_url and value instead"
        )
    short = cause.replace(proto.DESCRIPTOR.package + ".", "").rstrip(".")
    return f'{short}; a filter reads like: tac_filters {{ op_filter {{ op_name_pattern: "x" }} }}'


def _option_types(descriptor_set: PathLike | None) -> Any:
    """The message types that text-form custom options may use."""
    pool = descriptor_pool.DescriptorPool()
    known = [import_module(f"google.protobuf.{name}_pb2").DESCRIPTOR for name in _WELL_KNOWN]
    built_in = {pool.AddSerializedFile(file.serialized_pb).name for file in known}
    if descriptor_set is not None:
        data = read_bytes(descriptor_set, "descriptor set", MAX_FILTER_BYTES)
        try:
            for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
                if file.name not in built_in:
                    pool.Add(file)
        except (message.DecodeError, TypeError) as error:
            raise InputError(
                f"{descriptor_set}: not a usable descriptor set ({error}); "
                "make one with protoc --include_imports -o FILE"
            ) from None
    return pool


def filter_rules(
    file: FilterFile, flow: Dataflow, devices: Sequence[Hardware], effort: Effort
) -> list[Rule]:
    """One rule for each filter, as if it were the only one."""
    entries, everywhere = file.filters.tac_filters, frozenset(range(len(devices)))
    cpus = frozenset(number for number in everywhere if devices[number].is_cpu)
    accelerators = everywhere - cpus
    patterns, warnings = _read_patterns(file, effort)
    pairs = list(zip(entries, patterns, strict=True))
    of_ops = [pattern for entry, pattern in pairs if entry.HasField("op_filter")]
    of_functions = [pattern for entry, pattern in pairs if not entry.HasField("op_filter")]
    in_ops = match_names(of_ops, [op.name for op in flow.ops], effort)
    in_functions = _match_functions(of_functions, flow, effort)
    rules = []
    for number, (entry, pattern) in enumerate(pairs, 1):
        label = f"filter {number}"
        if entry.HasField("op_filter"):
            allowed = cpus if entry.op_filter.device_type == proto.OpFilter.CPU else accelerators
            rule = _op_rule(entry.op_filter, label, in_ops[pattern], len(flow.ops), allowed)
        else:
            selected = [op for index in in_functions[pattern] for op in flow.subgraphs[index]]
            function = entry.function_filter
            label += f" (function {function.function_name_pattern!r})"
            if function.filter_type == function.INCLUDE_TARGET_ANNOTATION:
                rule = Rule("include", label, "free of any SKIP", everywhere, selected)
            else:
                rule = Rule("skip", label, "on the CPU", cpus, selected)
        effort.visit(len(flow.ops))
        rules.append(replace(rule, warning=warnings.get(number)))
    return rules


def _read_patterns(file: FilterFile, effort: Effort) -> tuple[list[Pattern], dict[int, str]]:
    """Each filter's pattern, and a warning for the first use of one that is not portable."""
    patterns, warnings = [], {}
    known: dict[str, Pattern] = {}
    for number, entry in enumerate(file.filters.tac_filters, 1):
        where = f"{file.path}: filter {number}"
        if (kind := entry.WhichOneof("filter")) is None:
            raise InputError(f"{where} is empty; give it an op_filter or a function_filter")
        _check_enums(getattr(entry, kind), where)
        text = entry.op_filter.op_name_pattern or entry.function_filter.function_name_pattern
        if text not in known:
            known[text] = read_pattern(text, where, effort)
            if warning := portability_warning(text):
                warnings[number] = f"{file.place(number)}: {warning}"
        patterns.append(known[text])
    return patterns, warnings


def _match_functions(
    patterns: list[Pattern], flow: Dataflow, effort: Effort
) -> dict[Pattern, list[int]]:
    """The subgraphs that each pattern selects by any of their names."""
    if not patterns:
        return {}
    subgraphs = range(len(flow.subgraphs))
    named = [(index, name) for index in subgraphs for name in flow.model.subgraph_names(index)]
    found = match_names(patterns, [name for _, name in named], effort)
    return {p: sorted({named[n][0] for n in matches.selected}) for p, matches in found.items()}


def _op_rule(
    entry: proto.OpFilter, label: str, matches: Matches, op_count: int, devices: frozenset[int]
) -> Rule:
    selected, joined = matches
    pattern = repr(entry.op_name_pattern)
    if entry.match_type == entry.INVERT_MATCH:
        selected = sorted(set(range(op_count)).difference(selected))
        pattern = f"not {pattern}"
    label += f" ({entry.tag or pattern})"
    effect = "on the CPU" if entry.device_type == entry.CPU else "on an accelerator"
    rule = Rule("op filter", label, effect, devices, selected, joined=joined)
    if not entry.HasField("custom_options"):
        return rule
    options = CustomOptions(entry.custom_options.type_url, entry.custom_options.value)
    return replace(rule, custom_options=options)


def _check_enums(entry: proto.OpFilter | proto.FunctionFilter, where: str) -> None:
    """proto3 accepts any number for an enum."""
    for field, value in entry.ListFields():
        if field.enum_type is not None and value not in field.enum_type.values_by_number:
            names = " or ".join(field.enum_type.values_by_name)
            raise InputError(f"{where}: {field.name} is {value}; use {names}")
