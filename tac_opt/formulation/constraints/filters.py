"""Applies TAC filters to a model."""

from collections.abc import Sequence
from dataclasses import replace

from tac_opt.base import InputError
from tac_opt.formulation.constraints import tac_filter_pb2 as proto
from tac_opt.formulation.constraints.effort import Effort
from tac_opt.formulation.constraints.filter_file import FilterFile
from tac_opt.formulation.constraints.patterns import Matches, Pattern, match_names, read_pattern
from tac_opt.formulation.constraints.posix import portability_warning
from tac_opt.formulation.constraints.rules import CustomOptions, Rule
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware


def filter_rules(
    file: FilterFile, flow: Dataflow, devices: Sequence[Hardware], effort: Effort
) -> list[Rule]:
    """One rule for each filter, as if it were the only one."""
    entries, everywhere = file.filters.tac_filters, frozenset(range(len(devices)))
    cpus = frozenset(number for number in everywhere if devices[number].is_cpu)
    patterns, warnings = _read_patterns(file, effort)
    of_ops = [p for p, entry in zip(patterns, entries, strict=True) if entry.HasField("op_filter")]
    in_ops = match_names(of_ops, [op.name for op in flow.ops], effort)
    of_functions = [
        p for p, e in zip(patterns, entries, strict=True) if not e.HasField("op_filter")
    ]
    in_functions = _match_functions(of_functions, flow, effort)
    rules = []
    for number, (entry, pattern) in enumerate(zip(entries, patterns, strict=True), 1):
        label = f"filter {number}"
        if entry.HasField("op_filter"):
            devices_by_type = cpus, everywhere - cpus
            rule = _op_rule(
                entry.op_filter, label, in_ops[pattern], len(flow.ops), *devices_by_type
            )
        else:
            selected = [op for index in in_functions[pattern] for op in flow.subgraphs[index]]
            rule = _function_rule(entry.function_filter, label, selected, cpus, everywhere)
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


def _function_rule(
    entry: proto.FunctionFilter,
    label: str,
    selected: list[int],
    cpus: frozenset[int],
    everywhere: frozenset[int],
) -> Rule:
    label += f" (function {entry.function_name_pattern!r})"
    if entry.filter_type == entry.INCLUDE_TARGET_ANNOTATION:
        return Rule("include", label, "free of any SKIP", everywhere, selected)
    return Rule("skip", label, "on the CPU", cpus, selected)


def _op_rule(
    entry: proto.OpFilter,
    label: str,
    matches: Matches,
    op_count: int,
    cpus: frozenset[int],
    others: frozenset[int],
) -> Rule:
    selected, joined = matches
    pattern = repr(entry.op_name_pattern)
    if entry.match_type == entry.INVERT_MATCH:
        selected = sorted(set(range(op_count)).difference(selected))
        pattern = f"not {pattern}"
    label += f" ({entry.tag or pattern})"
    options = None
    if entry.HasField("custom_options"):
        options = CustomOptions(entry.custom_options.type_url, entry.custom_options.value)
    on_cpu = entry.device_type == entry.CPU
    effect = "on the CPU" if on_cpu else "on an accelerator"
    devices = cpus if on_cpu else others
    return Rule(
        "op filter", label, effect, devices, selected, joined=joined, custom_options=options
    )


def _check_enums(entry: proto.OpFilter | proto.FunctionFilter, where: str) -> None:
    """proto3 accepts any number for an enum."""
    for field, value in entry.ListFields():
        if field.enum_type is not None and value not in field.enum_type.values_by_number:
            names = " or ".join(field.enum_type.values_by_name)
            raise InputError(f"{where}: {field.name} is {value}; use {names}")
