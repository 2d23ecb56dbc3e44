"""Applies TAC filters to a model."""

from tac_opt.base import InputError, PathLike
from tac_opt.constraints import tac_filter_pb2 as proto
from tac_opt.constraints.rules import CustomOptions, Rule, match_names, matcher
from tac_opt.graph.dataflow import Dataflow
from tac_opt.placement import CPU

_ONLY_CPU = frozenset({CPU})


def filter_rules(
    filters: proto.TacFilters, path: PathLike, flow: Dataflow, device_count: int
) -> list[Rule]:
    """One rule for each filter, as if it were the only one."""
    everywhere = frozenset(range(device_count))
    rules: list[Rule] = []
    for number, entry in enumerate(filters.tac_filters, 1):
        label = f"filter {number}"
        where = f"{path}: {label}"
        if entry.HasField("op_filter"):
            rules.append(_op_rule(entry.op_filter, label, where, flow, everywhere))
            continue
        if not entry.HasField("function_filter"):
            raise InputError(f"{where} is empty; give it an op_filter or a function_filter")
        function = entry.function_filter
        _check_enums(function, where)
        matches = matcher(function.function_name_pattern, where)
        selected = [
            op
            for index, ops in enumerate(flow.subgraphs)
            if any(map(matches, flow.model.subgraph_names(index)))
            for op in ops
        ]
        label += f" (function {function.function_name_pattern!r})"
        if function.filter_type == function.INCLUDE_TARGET_ANNOTATION:
            rules.append(Rule("include", label, "free of any SKIP", everywhere, selected))
        else:
            rules.append(Rule("skip", label, "on the CPU", _ONLY_CPU, selected))
    return rules


def _op_rule(
    entry: proto.OpFilter, label: str, where: str, flow: Dataflow, everywhere: frozenset[int]
) -> Rule:
    _check_enums(entry, where)
    selected, joined = match_names(flow.ops, matcher(entry.op_name_pattern, where))
    pattern = repr(entry.op_name_pattern)
    if entry.match_type == entry.INVERT_MATCH:
        selected = sorted(set(range(len(flow.ops))).difference(selected))
        pattern = f"not {pattern}"
    label += f" ({entry.tag or pattern})"
    options = None
    if entry.HasField("custom_options"):
        options = CustomOptions(entry.custom_options.type_url, entry.custom_options.value)
    on_cpu = entry.device_type == entry.CPU
    effect = "on the CPU" if on_cpu else "on an accelerator"
    devices = _ONLY_CPU if on_cpu else everywhere - _ONLY_CPU
    return Rule(
        "op filter", label, effect, devices, selected, joined=joined, custom_options=options
    )


def _check_enums(entry: proto.OpFilter | proto.FunctionFilter, where: str) -> None:
    """proto3 accepts any number for an enum."""
    for field, value in entry.ListFields():
        if field.enum_type is not None and value not in field.enum_type.values_by_number:
            names = " or ".join(field.enum_type.values_by_name)
            raise InputError(f"{where}: {field.name} is {value}; use {names}")
