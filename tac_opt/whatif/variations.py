"""Solves the same request again with one thing changed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tac_opt.base import Clock, InfeasibleError, TimeLimitError, plural
from tac_opt.constraints.pins import pinned
from tac_opt.constraints.rules import settle
from tac_opt.formulation.memory import memory_name
from tac_opt.formulation.request import Request
from tac_opt.hardwares.conditions import Refusal
from tac_opt.planner.document import tidy
from tac_opt.planner.search import Found, search
from tac_opt.schemas.explanation import Blocker, ConstraintPrice, Move, Place


@dataclass(frozen=True)
class WhatIf:
    """Each method raises TimeLimitError at the first variation that it cannot prove."""

    base: Found
    clock: Clock

    @property
    def request(self) -> Request:
        return self.base.instance.request

    def blockers(self) -> Iterator[Blocker]:
        instance, places = self.base.instance, self.base.instance.flow.places()
        groups: dict[tuple[int, str], list[tuple[Place, Refusal]]] = {}
        for op, candidates in enumerate(instance.candidates.by_op):
            kind = instance.flow.ops[op].profile_name
            if candidates.is_fixed or kind.startswith("BUILTIN_"):
                continue  # no profile can offer these
            for device, refusal in candidates.refusals.items():
                if instance.problem.allowed[op, device]:
                    groups.setdefault((device, kind), []).append((places[op], refusal))
        for (device, kind), refused in groups.items():
            name, spec = instance.devices[device].name, instance.devices[device].spec
            self.clock.report(f"If the {name} ran {kind}")
            assumed = [*spec.assume_supported, kind]
            total = tidy(self._solve(self._with(device, assume_supported=assumed), kind).best.total)
            refusals = [refusal for _, refusal in refused]
            commonest = max(dict.fromkeys(refusals), key=refusals.count)
            ops = [place for place, _ in refused]
            flags = ["--set", f"{name}.assume_supported={json.dumps(assumed)}"]
            saving = self._below(total)
            yield Blocker(name, kind, ops, commonest.reason, commonest.hint, total, saving, flags)

    def prices(self) -> Iterator[ConstraintPrice]:
        for constraint, request in self._relaxations():
            self.clock.report(f"Without {constraint}")
            total = tidy(self._solve(request).best.total)
            yield ConstraintPrice(constraint, total, self._below(total))

    def _relaxations(self) -> Iterator[tuple[str, Request]]:
        request = self.request
        for rule in request.rules:
            others = [other for other in request.rules if other is not rule]
            yield rule.label, replace(request, rules=settle(others))
        for number, device in enumerate(request.devices):
            if (cap := device.spec.max_partitions) is not None:
                label = f"the {device.name} cap of {plural(cap, 'partition')}"
                yield label, self._with(number, max_partitions=None)
        for number, device in enumerate(request.devices):
            if device.spec.weight_memory is not None:
                yield memory_name(device), self._with(number, weight_memory=None)
        if (precision := request.precision) and precision.max_error is not None:
            unbounded = replace(request, precision=replace(precision, max_error=None))
            yield f"the error budget of {precision.max_error:g}", unbounded

    def moves(self, op: int) -> Iterator[Move]:
        """`op` is one of the request's."""
        request, now = self.request, self.base.devices
        names, places = [device.name for device in request.devices], request.flow.places()
        subgraph, index = places[op]
        for name in (name for name in [*names[1:], names[0]] if name != names[now[op]]):
            self.clock.report(f"With op {index} on the {name}")
            selector = f"index:{subgraph}:{index}"
            rules = [*request.rules, pinned(selector, name, names, [op])]
            flags = ["--pin", f"{selector}={name}"]
            try:
                found = self._solve(replace(request, rules=rules))
            except InfeasibleError as error:
                obstacle = "; ".join(error.conflict) or str(error)
                yield Move(places[op], name, None, None, [], obstacle, flags)
                continue
            then, total = found.devices, tidy(found.best.total)
            running = found.instance.op_map.origins
            moved = [places[n] for n in running if n != op and then[n] != now[n]]
            yield Move(places[op], name, total, -self._below(total) + 0.0, moved, None, flags)

    def _with(self, device: int, **changes: object) -> Request:
        devices = list(self.request.devices)
        devices[device] = devices[device].with_spec(**changes)
        return replace(self.request, devices=devices)

    def _solve(self, request: Request, kind: str = "") -> Found:
        """The request may alter the support for one kind of op, and no other op's candidates."""
        if not self.clock.expired:
            known = {
                op: candidates
                for instance in (self.base.instance, self.base.stored)
                for op, candidates in zip(instance.flow.ops, instance.candidates.by_op, strict=True)
                if op.profile_name != kind
            }
            has_budget = request.precision is not None and request.precision.max_error is not None
            found = search(request, self.clock, known, measure_error=has_budget)
            if found.solution.proved_by:
                return found
        raise TimeLimitError

    def _below(self, total: float) -> float:
        return round(tidy(self.base.best.total) - total, 9)
