"""`--pin SELECTOR=DEVICE`."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from tac_opt.base import InputError, shorten, suggest
from tac_opt.formulation.constraints.patterns import match_names, read_pattern
from tac_opt.formulation.constraints.rules import Effort, Rule
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import find_devices
from tac_opt.tflite.schema import OP_CODES

_USAGE = "write type:SUM=CPU, name:REGEX=GPU, index:7=CPU, index:7-12=CPU or index:2:7=CPU"


def pin_rules(
    pins: Sequence[str], flow: Dataflow, devices: Sequence[Hardware], effort: Effort
) -> list[Rule]:
    """Reads each `SELECTOR=DEVICE` as a rule, with the ops that it selects."""
    rules, patterns = [], {}
    of_type: dict[str, list[int]] = {}
    for number, pin in enumerate(pins):
        where = f"--pin {pin}"
        selector, equals, device = pin.rpartition("=")
        kind, colon, argument = selector.partition(":")
        kind = kind.strip().lower()
        if not (equals and colon and kind in ("type", "name", "index")):
            raise InputError(f"{where}: {_USAGE}")
        numbers = find_devices(device, devices, where)
        selected: list[int] = []
        if kind == "name":
            patterns[number] = read_pattern(argument, where, effort)
        elif kind == "type":
            if argument not in of_type:
                effort.visit(len(flow.ops))
                of_type[argument] = _of_type(argument.strip(), flow, where)
            selected = of_type[argument]
        else:
            selected = _at_indices(argument.strip(), flow, where)
            effort.visit(len(selected))
        rules.append(pinned(selector, device.strip().upper(), numbers, selected))
    found = match_names(patterns.values(), [op.name for op in flow.ops], effort) if patterns else {}
    for number, pattern in patterns.items():
        selected, joined = found[pattern]
        rules[number] = replace(rules[number], selected=selected, joined=joined)
    return rules


def pinned(selector: str, device: str, numbers: Sequence[int], ops: list[int]) -> Rule:
    """The rule of a pin whose ops are known. `numbers` are the devices that go by that name."""
    return Rule("pin", f"pin {selector}={device}", f"on the {device}", frozenset(numbers), ops)


def _of_type(name: str, flow: Dataflow, where: str) -> list[int]:
    known = {*OP_CODES, *(op.kind for op in flow.ops)}
    wanted = name.upper().removeprefix("CUSTOM:")
    if wanted not in {kind.upper() for kind in known}:
        raise InputError(f"{where}: no op type is called {name!r}; {suggest(name, sorted(known))}")
    return [n for n, op in enumerate(flow.ops) if wanted in (op.type, op.kind.upper())]


def _at_indices(text: str, flow: Dataflow, where: str) -> list[int]:
    """The placed ops that `7`, `7-12` or `2:7` names."""
    found = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if found is None:
        raise InputError(f"{where}: {_USAGE}")
    subgraph, first, last = int(found[1] or 0), int(found[2]), int(found[3] or found[2])
    if subgraph >= len(flow.model.subgraphs):
        raise InputError(f"{where}: the model has subgraphs 0 to {len(flow.model.subgraphs) - 1}")
    count = len(flow.model.subgraphs[subgraph].ops)
    if not first <= last < count:
        raise InputError(
            f"{where}: subgraph {subgraph} has {count} ops, counted from 0, and a range goes "
            "upwards; `tac-opt ops` lists them"
        )
    ops = flow.subgraphs[subgraph]
    start, stop = (
        bisect_left(ops, n, key=lambda op: flow.ops[op].index) for n in (first, last + 1)
    )
    return list(ops[start:stop])


def find_op(flow: Dataflow, text: str) -> int:
    """Finds an op by `7`, `2:7`, its whole name, or a part of just one op's name."""
    where = f"--op {text}"
    if text.replace(":", "", 1).isdecimal():
        found = _at_indices(text, flow, where)
    else:
        found = [number for number, op in enumerate(flow.ops) if op.name == text]
        found = found or [number for number, op in enumerate(flow.ops) if text in op.name]
    if not found:
        raise InputError(f"{where}: no placed op has that index or name; `tac-opt ops` lists them")
    if len(found) > 1:
        some = ", ".join(shorten(flow.describe(number), 70) for number in found[:3])
        raise InputError(f"{where}: matches {len(found):,} ops, such as {some}; give an index")
    return found[0]
