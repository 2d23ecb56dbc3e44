"""Solves the same model again with one setting changed."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tac_opt.constraints.pins import at_indices
from tac_opt.errors import InfeasibleError, InputError, TimeLimitError
from tac_opt.explanation import Blocker, Move, Place, Price
from tac_opt.formulation.case import Case, Inputs, prepare
from tac_opt.hardwares.support import Refusal
from tac_opt.model import Op
from tac_opt.planning.outcome import Outcome, tidy
from tac_opt.planning.search import search
from tac_opt.problem import Score
from tac_opt.settings import Settings
from tac_opt.solver.clock import Clock
from tac_opt.text import plural, shorten


@dataclass(frozen=True)
class WhatIf:
    inputs: Inputs
    settings: Settings
    outcome: Outcome
    clock: Clock

    def blockers(self) -> Iterator[Blocker]:
        case = self.outcome.case
        groups: dict[tuple[int, str], list[tuple[Place, Refusal]]] = {}
        for op, (place, menu) in enumerate(
            zip(case.flow.places(), case.options.menus, strict=True)
        ):
            kind = _kind(case.flow.ops[op])
            for device, refusal in menu.refusals.items():
                if (
                    case.problem.allowed[op, device]
                    and not menu.host_only
                    and "BUILTIN_" not in kind
                ):
                    groups.setdefault((device, kind), []).append((place, refusal))
        for (device, kind), refused in groups.items():
            name, spec = case.devices[device].name, case.devices[device].spec
            self.clock.report(f"If the {name} ran {kind}")
            key, assumed = f"{name}.assume_supported", [*spec.assume_supported, kind]
            total = tidy(self._solve(self._overriding({key: assumed}), kind)[1].total)
            refusals = [refusal for _, refusal in refused]
            commonest = max(dict.fromkeys(refusals), key=refusals.count)
            places, flags = (
                [place for place, _ in refused],
                ["--set", f"{key}={json.dumps(assumed)}"],
            )
            yield Blocker(
                name,
                kind,
                places,
                commonest.reason,
                commonest.hint,
                total,
                self._below(total),
                flags,
            )

    def prices(self) -> Iterator[Price]:
        with tempfile.TemporaryDirectory() as folder:
            for constraint, changes in self._relaxations(Path(folder)):
                self.clock.report(f"Without {constraint}")
                total = tidy(self._solve(changes)[1].total)
                yield Price(constraint, total, self._below(total))

    def _relaxations(self, folder: Path) -> Iterator[tuple[str, Settings]]:
        case, pins = self.outcome.case, list(self.settings.get("pins", ()))
        filter_count = len(case.rules) - len(pins)
        if filter_count and (path := self.settings.get("filters")) is not None:
            from tac_opt.constraints.filter_file import load_filters

            every = load_filters(path, self.settings.get("descriptor_set"))
            for number, rule in enumerate(case.rules[:filter_count]):
                rest = [f for position, f in enumerate(every.tac_filters) if position != number]
                (folder / "rest.pb").write_bytes(type(every)(tac_filters=rest).SerializeToString())
                yield rule.label, {"filters": folder / "rest.pb"}
        for number, rule in enumerate(case.rules[filter_count:]):
            yield rule.label, {"pins": pins[:number] + pins[number + 1 :]}
        caps = {
            d.name: d.max_partitions for d in case.problem.devices if d.max_partitions is not None
        }
        for name, cap in caps.items():
            others = {device: limit for device, limit in caps.items() if device != name}
            changes = self._overriding({f"{name}.max_partitions": None}) | {
                "max_partitions": others
            }
            yield f"the {name} cap of {plural(cap, 'partition')}", changes
        for device in (d for d in case.devices if d.spec.weight_memory is not None):
            label = f"the {device.name} weight memory of {device.spec.weight_memory:,} bytes"
            yield label, self._overriding({f"{device.name}.weight_memory": None})
        if case.max_error is not None:
            yield f"the error budget of {case.max_error:g}", {"max_error": None}

    def moves(self, place: Place) -> Iterator[Move]:
        now = {(op.subgraph, op.index): op.device for op in self.outcome.plan.ops}
        for device in (name for name in self.outcome.plan.devices if name != now[place]):
            self.clock.report(f"With op {place[1]} on the {device}")
            pin = f"index:{place[0]}:{place[1]}={device}"
            try:
                case, best = self._solve({"pins": [*self.settings.get("pins", ()), pin]})
            except InfeasibleError as error:
                obstacle = "; ".join(line.strip() for line in str(error).splitlines()[1:-1])
                yield Move(place, device, None, None, [], obstacle or str(error), ["--pin", pin])
                continue
            then = zip(case.flow.places(), case.problem.site_devices[best.sites], strict=True)
            moved = [p for p, d in then if case.devices[d].name != now[p] and p != place]
            total = tidy(best.total)
            yield Move(place, device, total, -self._below(total) + 0.0, moved, None, ["--pin", pin])

    def _overriding(self, changes: Mapping[str, object]) -> Settings:
        kept = {k: v for k, v in (self.settings.get("overrides") or {}).items() if k not in changes}
        return {"overrides": {**kept, **changes}}

    def _solve(self, changes: Settings, kind: str = "") -> tuple[Case, Score]:
        """The changes may alter the support for one kind of op, and no other op's options."""
        if not self.clock.expired:
            base = self.outcome.case
            pairs = (zip(c.flow.ops, c.options.menus, strict=True) for c in (base, base.stored))
            menus = {op: menu for own in pairs for op, menu in own if _kind(op) != kind}
            case = prepare(replace(self.inputs, menus=menus), self.settings | changes)
            found = search(case, self.clock, measure_error=case.max_error is not None)
            if found.solution.proved:
                return found.case, found.best
        raise TimeLimitError

    def _below(self, total: float) -> float:
        return round(self.outcome.plan.cost.total - total, 9)


def _kind(op: Op) -> str:
    """As a profile spells it."""
    return f"CUSTOM:{op.custom_code}" if op.type == "CUSTOM" and op.custom_code else op.type


def find_op(case: Case, text: str) -> Place:
    """`7`, `2:7`, an op's whole name, or a part of just one op's name."""
    flow, where = case.stored.flow, f"--op {text}"
    if text.replace(":", "", 1).isdecimal():
        found = at_indices(text, case.stored.model, flow, where)
    else:
        found = [number for number, op in enumerate(flow.ops) if op.name == text]
        found = found or [number for number, op in enumerate(flow.ops) if text in op.name]
    if not found:
        raise InputError(f"{where}: no placed op has that index or name; `tac-opt ops` lists them")
    if len(found) > 1:
        some = ", ".join(shorten(flow.describe(number), 70) for number in found[:3])
        raise InputError(f"{where}: matches {len(found):,} ops, such as {some}; give an index")
    return flow.places()[found[0]]
