"""From a file that failed to its faults, and to what the solver must avoid from then on."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tac_opt.checking.culprits import Culprit, find_culprits
from tac_opt.checking.deviation import in_words
from tac_opt.checking.pieces import Piece
from tac_opt.checking.target_check import Checker, Finding, Subject
from tac_opt.export.deployment import deployed_model
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.recipes import best_recipe
from tac_opt.formulation.request import Request
from tac_opt.graph.op_signature import form_key
from tac_opt.graph.use_def import UseDef
from tac_opt.hardwares.hardware import Hardware, estimate
from tac_opt.model import Op
from tac_opt.placement import CPU
from tac_opt.planner.lowering.ops import traced_model
from tac_opt.planner.pipeline import Outcome
from tac_opt.planner.search import Found
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.costs import UNSCALED, OpFault
from tac_opt.schemas.tuning import Fault, FaultyOp
from tac_opt.transforms.passes.norms import SAFE_NORM, find_norms
from tac_opt.transforms.rewrite import Rewrite

ON_CPU = "CPU"
_MOST_FORMS = 4  # for each op
_MOST_OPS = 8  # more at once are errors that add up, which no other form of one op will mend
_MOST_KINDS, _MOST_KINDS_NAMED = 8, 2  # each takes a search
Ban = tuple[str, OpFault]  # with its device


class Remedy(NamedTuple):
    """What mends a culprit, as forms that the solver must avoid."""

    name: str  # rewrites joined by +, or ON_CPU
    banned: dict[int, set[str | None]]  # by position in the culprit, the forms that it may not take

    def applied_to(self, culprit: Culprit, device: Hardware) -> "Remedy":
        """Ops of like form may still differ in the subgraph that they call."""
        banned = {n: forms | {_form(culprit.ops[n], device)} for n, forms in self.banned.items()}
        return Remedy(self.name, banned)


class Diagnosis(NamedTuple):
    fault: Fault
    accelerators: tuple[str, ...]
    piece: Piece | None  # that shows it
    bans: list[Ban]


def subject_of(outcome: Outcome, feeds: Sequence[Feed], is_stock: bool = False) -> Subject:
    """The plan's file, to be checked. A stock file is the input, as a runtime divides it itself."""
    instance, sites = outcome.instance, outcome.found.best.sites
    if is_stock:
        plain, placed = instance.model, {op: n for n, op in enumerate(instance.flow.ops)}
    else:
        plain, placed = traced_model(instance, sites)
    homes, kinds = instance.problem.site_devices[sites].tolist(), outcome.file.accelerators
    accelerated = {op for op, number in placed.items() if homes[number] != CPU}
    on_gpu = {op for op in accelerated if kinds.get(homes[placed[op]]) == "GPU"}
    file, asked = deployed_model(outcome), tuple(outcome.file.asked_for)
    return Subject(file, asked, plain, accelerated, on_gpu, feeds, placed)


class Failure:
    """Of one file, whose `subject` is as `subject_of` gives it."""

    def __init__(
        self, name: str, found: Found, is_stock: bool, subject: Subject, finding: Finding
    ) -> None:
        self.name, self._subject, self._finding = name, subject, finding
        self._instance, self._is_stock, self._placed = found.instance, is_stock, subject.placed
        self._homes = found.instance.problem.site_devices[found.best.sites].tolist()

    def diagnose(self, checker: Checker, remedy_for: Instance | None) -> Iterator[Diagnosis]:
        """`remedy_for` has the rewrites to try. Without it, the faults are only named."""
        subject, finding = self._subject, self._finding
        if subject.accelerators == ("CPU",):
            return
        culprits: list[Culprit] = []
        most = _MOST_KINDS if remedy_for else _MOST_KINDS_NAMED
        if finding.fault != "timeout":  # for which each test would take as long again
            culprits = find_culprits(checker, subject, finding, subject.accelerated, most)
            if not culprits and self._is_stock and subject.accelerated:
                # The runtime may have taken ops that the rules keep from it.
                culprits = find_culprits(checker, subject, finding, (), most)
        kinds: dict[tuple[str, ...], list[Culprit]] = {}
        for culprit in culprits:
            kinds.setdefault(culprit.forms, []).append(culprit)
        for alike in kinds.values():
            yield self._diagnosis(alike, remedy_for)
        if not kinds and subject.accelerated:
            yield self.unexplained(remedy_for is not None)

    def unexplained(self, is_remedied: bool) -> Diagnosis:
        """Blames all that it gave to accelerators."""
        ops, finding = [op for op in self._placed if op in self._subject.accelerated], self._finding
        assert finding.fault is not None
        fault = Fault(
            trial=self.name,
            kind=finding.fault,
            detail=finding.detail,
            forms=[],
            places=[self._input_ops(ops)],
            remedy=ON_CPU if is_remedied else None,
        )
        cause = f"in a real run, a partition with it {finding.detail}"
        bans = [ban for op in ops if is_remedied for ban in self._bans(op, {None}, cause)]
        return Diagnosis(fault, self._subject.accelerators, None, bans)

    def _diagnosis(self, alike: list[Culprit], remedy_for: Instance | None) -> Diagnosis:
        first, bans, remedies = alike[0], [], []
        assert first.finding.fault is not None
        detail = _verb(first.finding)
        if remedy_for is not None:
            remedies = self._remedies(alike, remedy_for.request)
            for culprit, remedy in zip(alike, remedies, strict=True):
                for position, forms in remedy.banned.items():
                    bans += self._bans(culprit.ops[position], forms, f"in a real run, it {detail}")
        fault = Fault(
            trial=self.name,
            kind=first.finding.fault,
            detail=detail,
            forms=list(first.forms),
            places=[self._input_ops(culprit.ops) for culprit in alike],
            remedy=" or ".join(dict.fromkeys(mending.name for mending in remedies)) or None,
        )
        return Diagnosis(fault, self._subject.accelerators, first.test.pieces.cut(first.ops), bans)

    def _remedies(self, alike: list[Culprit], request: Request) -> list[Remedy]:
        """What mends one is taken to mend its like. The next trial will tell."""
        number = max(self._homes[self._placed[op]] for op in alike[0].ops)
        device, offered = self._instance.devices[number], (request.rewrites or {}).get(number, [])
        usual = cache(lambda: _find_remedy(alike[0], device, offered))
        in_norms = _unscaled_norm_ops(self._instance) if request.rewrites is not None else set()
        return [
            _rescaling(culprit)
            if culprit.finding.fault == "overflow"
            and in_norms.issuperset(self._placed[op] for op in culprit.ops)
            else usual().applied_to(culprit, device)
            for culprit in alike
        ]

    def _bans(self, op: Op, forms: set[str | None], cause: str) -> list[Ban]:
        if (home := self._homes[self._placed[op]]) == CPU:
            return []
        (faulty,), device = self._input_ops([op]), self._instance.devices[home].name
        ordered = sorted(forms, key=str)
        return [(device, OpFault(faulty.subgraph, faulty.index, cause, form)) for form in ordered]

    def _input_ops(self, ops: Sequence[Op]) -> list[FaultyOp]:
        flow, origins = self._instance.request.flow, self._instance.op_map.origins
        numbers, places = dict.fromkeys(origins[self._placed[op]] for op in ops), flow.places()
        return [FaultyOp(*places[n], flow.ops[n].kind, flow.ops[n].name) for n in numbers]


def _unscaled_norm_ops(instance: Instance) -> set[int]:
    """The ops that `_rescaling` can help."""
    numbers, op_map = {op: n for n, op in enumerate(instance.flow.ops)}, instance.op_map
    chains = (
        n.chain for g in instance.model.subgraphs for n in find_norms(UseDef(g.ops, g.outputs))
    )
    ops = (numbers[op] for chain in chains for op in chain if op in numbers)
    return {op for op in ops if SAFE_NORM not in op_map.changes.get(op_map.origins[op], ())}


def _rescaling(culprit: Culprit) -> Remedy:
    """For a norm that overflows float16."""
    return Remedy(SAFE_NORM, {position: {UNSCALED} for position in range(len(culprit.ops))})


def _find_remedy(culprit: Culprit, device: Hardware, rewrites: Sequence[Rewrite]) -> Remedy:
    """Tries forms in the order in which the solver would choose them, on the culprit alone."""
    ops = culprit.ops
    if len(ops) > _MOST_OPS or culprit.finding.loses_infinity:
        return Remedy(ON_CPU, {position: {None} for position in range(len(ops))})
    banned: dict[int, set[str | None]] = {}
    for position, op in enumerate(ops):
        tried = banned[position] = {_form(op, device)}

        def price(part: Op, tried: set[str | None] = tried) -> float:
            computed = device.as_computed(part)
            is_out = form_key(computed) in tried or device.refusal(computed)
            return math.inf if is_out else estimate(computed, device)

        for _ in range(_MOST_FORMS):
            exact = best_recipe(op, price, [each for each in rewrites if not each.retypes])
            if (recipe := exact or best_recipe(op, price, rewrites)) is None:
                break
            parts = recipe.apply(op)
            if culprit.test.passes([*ops[:position], *parts, *ops[position + 1 :]]):
                return Remedy("+".join(recipe.names), {position: tried})
            alone = [part for part in parts if not culprit.test.passes([part])]
            working = [part for part in parts if part.type != "RESHAPE"]
            tried.update(_form(part, device) for part in alone or working or parts)
    return Remedy(ON_CPU, banned)


def _form(op: Op, device: Hardware) -> str:
    return form_key(device.as_computed(op))


def _verb(finding: Finding) -> str:
    """A piece's outputs have no names that the user knows."""
    if finding.fault == "overflow":
        return "overflows float16" + ", as emulated on the CPU" * finding.is_emulated
    if finding.fault == "wrong":
        wrong = in_words(max(check.error for check in finding.outputs))
        return wrong + ", in emulated float16" * finding.is_emulated
    return finding.detail
