"""What filters and pins have in common: each selects ops, and holds them to some devices."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import re2

from tac_opt.base import Array, InputError
from tac_opt.model import Op
from tac_opt.placement import CPU


@dataclass(frozen=True)
class CustomOptions:
    """What a filter attaches to its ops, for whoever implements their function."""

    type_url: str
    value: bytes

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.type_url.encode() + b"\0" + self.value).hexdigest()[:16]


@dataclass(frozen=True)
class Rule:
    """One filter or pin, with the ops that it selects."""

    kind: Literal["op filter", "skip", "include", "pin"]
    label: str
    effect: str  # in words, such as "on the CPU"
    devices: frozenset[int]  # where its ops may run
    selected: list[int]
    overruled: list[int] = field(default_factory=list)  # selected, but another filter wins
    joined: list[int] = field(default_factory=list)  # matched inside a name joined with ";"
    custom_options: CustomOptions | None = None

    @property
    def held(self) -> list[int]:
        """The ops that it binds."""
        overruled = set(self.overruled)
        return [op for op in self.selected if op not in overruled]


def settle(rules: Sequence[Rule]) -> list[Rule]:
    """Works out which filter wins: INCLUDE undoes SKIP, and the CPU beats an accelerator."""

    def overruled(rule: Rule, ops: Collection[int]) -> Rule:
        return replace(rule, overruled=[op for op in rule.selected if op in ops])

    included = {op for rule in rules if rule.kind == "include" for op in rule.selected}
    rules = [overruled(rule, included if rule.kind == "skip" else ()) for rule in rules]
    on_cpu = {op for r in rules if r.kind != "pin" and r.devices == {CPU} for op in r.held}
    return [overruled(r, on_cpu) if r.kind != "pin" and CPU not in r.devices else r for r in rules]


def allowed_devices(rules: Sequence[Rule], op_count: int, device_count: int) -> Array:
    """[op, device]"""
    allowed = np.ones((op_count, device_count), bool)
    for rule in rules:
        allowed[rule.held] &= [device in rule.devices for device in range(device_count)]
    return allowed


def rules_by_op(rules: Sequence[Rule]) -> dict[int, list[Rule]]:
    """The rules that bind each op, for the ops that have any."""
    holding: dict[int, list[Rule]] = {}
    for rule in rules:
        for op in rule.held:
            holding.setdefault(op, []).append(rule)
    return holding


def matcher(pattern: str, where: str) -> Callable[[str], bool]:
    """Searches names for a pattern, in time linear in the name whatever the pattern."""
    options = re2.Options()
    options.log_errors = False
    options.dot_nl = True
    try:
        search = re2.compile(pattern.encode(errors="replace"), options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise InputError(
            f"{where}: bad pattern {pattern!r}: {cause}; patterns are regular expressions, "
            "so write .* for any text, and [(] for a literal bracket"
        ) from None
    return lambda name: search(name.encode()) is not None


def match_names(ops: Sequence[Op], matches: Callable[[str], bool]) -> tuple[list[int], list[int]]:
    """The ops whose names match, and those among them where only a part of a joined name does."""
    matched = [number for number, op in enumerate(ops) if matches(op.name)]
    joined = [
        n for n in matched if ";" in ops[n].name and not all(map(matches, ops[n].name.split(";")))
    ]
    return matched, joined
