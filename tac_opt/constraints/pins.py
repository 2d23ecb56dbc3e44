"""`--pin SELECTOR=DEVICE`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tac_opt.base import InputError, shorten, suggest
from tac_opt.constraints.rules import Rule, match_names, matcher
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.profile import find_device
from tac_opt.tflite.schema import OP_CODES

_USAGE = "write type:SUM=CPU, name:REGEX=GPU, index:7=CPU, index:7-12=CPU or index:2:7=CPU"


def pin_rule(pin: str, flow: Dataflow, devices: Sequence[str]) -> Rule:
    where = f"--pin {pin}"
    selector, equals, device = pin.rpartition("=")
    kind, colon, argument = selector.partition(":")
    kind = kind.strip().lower()
    if not (equals and colon and kind in ("type", "name", "index")):
        raise InputError(f"{where}: {_USAGE}")
    device = find_device(device, devices, where)
    joined: list[int] = []
    if kind == "name":
        selected, joined = match_names(flow.ops, matcher(argument, where))
    elif kind == "type":
        selected = _of_type(argument.strip(), flow, where)
    else:
        selected = _at_indices(argument.strip(), flow, where)
    return replace(pinned(selector, device, devices, selected), joined=joined)


def pinned(selector: str, device: str, devices: Sequence[str], ops: list[int]) -> Rule:
    """The rule of a pin whose ops are known."""
    only = frozenset({devices.index(device)})
    return Rule("pin", f"pin {selector}={device}", f"on the {device}", only, ops)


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
    return [n for n in flow.subgraphs[subgraph] if first <= flow.ops[n].index <= last]


def find_op(flow: Dataflow, text: str) -> int:
    """`7`, `2:7`, an op's whole name, or a part of just one op's name."""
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
