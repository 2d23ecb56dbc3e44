"""What filters and pins have in common: each selects ops, and holds them to some devices."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tac_opt.base import Array, Clock, TimeLimitError
from tac_opt.placement import CPU

# In steps of a pattern over a byte, at their worst. So many are always allowed, so that a time
# limit of 0 still gives a plan for everyday filters.
FREE_STEPS = 250_000_000
STEPS_PER_ITEM = 10  # what Python spends on one entry of a list


class Effort:
    """Lets a time limit stop the selection of ops, however many rules and ops there are."""

    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock
        self._steps = 0

    def spend(self, steps: int) -> None:
        """Call it before the work. Raises TimeLimitError once the time is up."""
        self._steps += steps
        if self._steps > FREE_STEPS and self._clock is not None and self._clock.expired:
            raise TimeLimitError(
                "stopped while matching the filters and pins, which every plan must obey; "
                "allow a longer --time-limit, or use fewer or simpler patterns"
            )

    def visit(self, items: int) -> None:
        self.spend(items * STEPS_PER_ITEM)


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
    warning: str | None = None  # about how its pattern is written

    @property
    def held(self) -> list[int]:
        """The ops that it binds."""
        overruled = set(self.overruled)
        return [op for op in self.selected if op not in overruled] if overruled else self.selected


def settle(rules: Sequence[Rule], effort: Effort | None = None) -> list[Rule]:
    """Works out which filter wins: INCLUDE undoes SKIP, and the CPU beats an accelerator."""
    visit = (effort or Effort()).visit

    def overruled(rule: Rule, ops: Collection[int]) -> Rule:
        visit(len(rule.selected))
        return replace(rule, overruled=[op for op in rule.selected if op in ops] if ops else [])

    def held_by(some: Iterable[Rule]) -> set[int]:
        ops: set[int] = set()
        for rule in some:
            visit(len(rule.selected))
            ops.update(rule.held)
        return ops

    included = held_by(rule for rule in rules if rule.kind == "include")
    rules = [overruled(rule, included if rule.kind == "skip" else ()) for rule in rules]
    on_cpu = held_by(r for r in rules if r.kind in ("op filter", "skip") and CPU in r.devices)
    return [overruled(r, on_cpu) if r.kind != "pin" and CPU not in r.devices else r for r in rules]


def allowed_devices(rules: Sequence[Rule], op_count: int, device_count: int) -> Array:
    """[op, device]: whether every rule lets the op run there."""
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
