"""Solves the same request again with one thing changed."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from tac_opt.base import Clock, InfeasibleError, TimeLimitError, amount, first_few, plural
from tac_opt.formulation.capacities import memory_name, size_name
from tac_opt.formulation.constraints.pins import pinned
from tac_opt.formulation.constraints.rules import settle
from tac_opt.formulation.request import Request
from tac_opt.hardwares.spec import size_keys
from tac_opt.placement.problem import Throughput
from tac_opt.planner.document import tidy
from tac_opt.planner.document.blockers import cause_of, commonest, grouped, places_of
from tac_opt.planner.search import Found, search
from tac_opt.schemas.explanation import Blocker, Cause, ConstraintPrice, Move


@dataclass(frozen=True)
class WhatIf:
    """Each method raises TimeLimitError at the first variation that it cannot prove."""

    base: Found
    clock: Clock
    _totals: dict[tuple[int, tuple[str, ...]], float] = field(default_factory=dict)

    @property
    def request(self) -> Request:
        return self.base.instance.request

    def blockers(self) -> Iterator[Blocker]:
        for (device, kind), refused in grouped(self.base, lambda op: op.kind).items():
            usual, ops = commonest(refused), places_of(refused)
            name, priced = self.request.devices[device].kind, self._if_it_ran(device, (kind,))
            yield Blocker(name, kind, ops, usual.reason, usual.hint, *priced)

    def causes(self) -> Iterator[Cause]:
        groups = grouped(self.base, cause_of)
        for (device, cause), refused in groups.items():
            kinds = list(dict.fromkeys(op.kind for op in refused))
            name, priced = self.request.devices[device].kind, self._if_it_ran(device, (*kinds,))
            yield Cause(name, cause, kinds, places_of(refused), commonest(refused).hint, *priced)

    def _if_it_ran(self, device: int, kinds: tuple[str, ...]) -> tuple[float, float, list[str]]:
        """The total, the saving, and the flags with which `solve` gives them."""
        hardware = self.request.devices[device]
        assumed = [*hardware.spec.assume_supported, *kinds]
        if (device, kinds) not in self._totals:
            self.clock.report(f"If the {hardware.kind} ran {first_few(kinds)}")
            found = self._solve(self._with(device, assume_supported=assumed), kinds)
            self._totals[device, kinds] = tidy(found.best.objective)
        total = self._totals[device, kinds]
        setting = f"{hardware.kind}.assume_supported={json.dumps(assumed)}"
        return total, self._below(total), ["--set", setting]

    def prices(self) -> Iterator[ConstraintPrice]:
        for constraint, request in self._relaxations():
            self.clock.report(f"Without {constraint}")
            total = tidy(self._solve(request).best.objective)
            yield ConstraintPrice(constraint, total, self._below(total))

    def _relaxations(self) -> Iterator[tuple[str, Request]]:
        request = self.request
        for rule in request.rules:
            others = [other for other in request.rules if other is not rule]
            yield rule.label, replace(request, rules=settle(others))
        kinds = {n: d for n, d in enumerate(request.devices) if request.first_of_its_kind(n) == n}
        # In a stream, a device with no cap has one partition.
        for number, device in kinds.items() if request.throughput is None else ():
            if (cap := device.spec.max_partitions) is not None:
                label = f"the {device.kind} cap of {plural(cap, 'partition')}"
                yield label, self._with(number, max_partitions=None)
        for number, device in kinds.items():
            if device.spec.weight_memory is not None:
                yield memory_name(device), self._with(number, weight_memory=None)
            for key in size_keys(device.spec):
                yield size_name(device, key), self._with(number, **{key: None})
        if request.throughput and (most := request.throughput.max_latency) is not None:
            yield f"the latency limit of {amount(most)}", replace(request, throughput=Throughput())
        if (precision := request.precision) is not None:
            unbounded = replace(request, precision=replace(precision, max_error=math.inf))
            yield f"the error budget of {precision.max_error:g}", unbounded

    def moves(self, op: int) -> Iterator[Move]:
        """`op` is one of the request's."""
        request, now = self.request, self.base.devices
        names, places = [device.name for device in request.devices], request.flow.places()
        subgraph, index = places[op]
        for name in (name for name in [*names[1:], names[0]] if name != names[now[op]]):
            self.clock.report(f"With op {index} on the {name}")
            selector = f"index:{subgraph}:{index}"
            rules = [*request.rules, pinned(selector, name, [names.index(name)], [op])]
            flags = ["--pin", f"{selector}={name}"]
            try:
                found = self._solve(replace(request, rules=rules))
            except InfeasibleError as error:
                obstacle = "; ".join(error.conflict) or str(error)
                yield Move(places[op], name, None, None, [], obstacle, flags)
                continue
            then, total = found.devices, tidy(found.best.objective)
            running = dict.fromkeys(found.instance.op_map.origins)
            moved = [places[n] for n in running if n != op and then[n] != now[n]]
            yield Move(places[op], name, total, -self._below(total) + 0.0, moved, None, flags)

    def _with(self, device: int, **changes: object) -> Request:
        """The change is to every device of that one's kind, as with `--set`."""
        kind = self.request.devices[device].kind
        devices = [d.with_spec(**changes) if d.kind == kind else d for d in self.request.devices]
        return replace(self.request, devices=devices)

    def _solve(self, request: Request, kinds: Collection[str] = ()) -> Found:
        """The request may alter the support for some kinds of op, and no other op's candidates."""
        if not self.clock.expired:
            variants = self.base.variants
            forms = (variants.stored, variants.clean, *variants.fitted.values())
            offers = (offer for form in forms for offer in form.offers())
            known = {op: offered for op, offered in offers if op.profile_name not in kinds}
            found = search(request, self.clock, known)
            if found.solution.proved_by:
                return found
        raise TimeLimitError

    def _below(self, total: float) -> float:
        return round(tidy(self.base.best.objective) - total, 9)
