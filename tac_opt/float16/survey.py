"""All that is known of one model in float16. Every solve of a request shares it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import NamedTuple

from tac_opt.base import MIB, Clock, TacOptError
from tac_opt.base.isolation import Worker
from tac_opt.float16 import generated
from tac_opt.float16.algebra import terms_of
from tac_opt.float16.bounds import computes_floats, is_bounded
from tac_opt.float16.constants import Constants
from tac_opt.float16.digits import cancelling, coordinates, grid_sums
from tac_opt.float16.emulation import Emulated, emulate, sum_noises
from tac_opt.float16.repair import Repair, Risk, Tools, unbounded_tensors
from tac_opt.float16.staging import STAGED_PRODUCT, choose_stages, staged_product
from tac_opt.graph.dataflow import Dataflow
from tac_opt.graph.extraction import weight_bytes
from tac_opt.graph.op_types import PRODUCTS
from tac_opt.model import Op, Tensor
from tac_opt.runtime.ranges import Range, fill_in, measure_ranges
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.precision import Agreement
from tac_opt.solver.exponents import choose_exponents
from tac_opt.transforms.cleanup import Form, prepare
from tac_opt.transforms.passes.constants import Evaluate
from tac_opt.transforms.passes.draft import Draft, Pass

TOLERANCE = 0.03  # of the worst sample
# Above each error, products are divided for up to that share of the ops' price. That leaves room
# for other inputs, and costs less than float32.
_ROUNDS = ((0.02, 0.05), (TOLERANCE, 0.15))
_AIM = 0.01  # for the error that products cause
_MOST_UNEXPLAINED = 16  # times their squared error; beyond it, the cause lies elsewhere
_ENOUGH_SAMPLES, _MARGINS, _BLIND_MARGINS = 16, (2.0, 4.0), (4.0, 16.0)
_GENERATED, _MOST_EMULATED, _GLANCE = 4, 32, 4  # samples
_SECONDS, _BYTES_A_SECOND = 15, 4 * MIB  # for one sample, and more for large weights
_CANCELLATIONS = (256, 16)
_Key = tuple[int, int, str, int]  # of a tensor in any form: subgraph, op, name and index


class Found(NamedTuple):
    """A risk, with the input's ops that make or read its tensor, by number."""

    risk: Risk
    ops: list[int]


class Verdict(NamedTuple):
    """On the graph, repaired or not."""

    form: Form
    found: list[Found]
    unsafe: list[Found]  # those that must not be in float16
    agreement: Agreement | None = None  # with all else in emulated float16

    @property
    def error(self) -> float:
        return self.agreement.error if self.agreement else 0.0

    @property
    def fails(self) -> bool:
        return self.error > TOLERANCE

    @property
    def matters(self) -> bool:
        """Whether a plan must heed anything."""
        return bool(self.unsafe or self.fails or any(each.risk.remedy for each in self.found))


class Survey:
    """It runs the model only when it is first asked, and outside the time limit."""

    def __init__(
        self,
        flow: Dataflow,
        samples: Sequence[Feed],
        kept: Collection[int],
        evaluate: Evaluate,
        price: Callable[[Op], float],
        clock: Clock,
        obstacle: str | None,
    ) -> None:
        """`kept` ops stay as they are. `obstacle` says why the model must not be run."""
        self._flow, self.samples, self._clock = flow, samples, clock
        self._prepare = partial(prepare, flow, kept, evaluate)
        self.obstacle = obstacle
        margins = _MARGINS if len(samples) >= _ENOUGH_SAMPLES else _BLIND_MARGINS
        solve = cache(partial(choose_exponents, clock=Clock()))
        self._tools = Tools(Constants(), price, solve, margins)
        self._stages: dict[int, int] = {}  # by op, into how many parts it is divided
        self._verdicts: dict[tuple[bool, bool], Verdict] = {}

    @cached_property
    def unsampled(self) -> list[str]:
        """The entry points that the samples do not call."""
        entries = self._flow.model.entries_by_key()
        fed = {entries[feed.key].subgraph for feed in self.samples}
        return [key for key, entry in entries.items() if entry.subgraph not in fed]

    @cached_property
    def is_bounded(self) -> bool:
        """Whatever its inputs."""
        return is_bounded(self._flow.model, self._tools.constants)

    @property
    def has_evidence(self) -> bool:
        """On which a verdict may call float16 safe."""
        if self.unsampled and not self.is_bounded:
            return False
        with self._clock.paused():
            return self._is_plainly_safe or bool(self._ranges)

    def verdict(self, is_repaired: bool, sums_in_float16: bool) -> Verdict:
        """For a device that does, or does not, add the terms of a product in float16."""
        if (key := (is_repaired, sums_in_float16)) not in self._verdicts:
            harsher = self._verdicts.get((is_repaired, True))
            holds = harsher and not (harsher.fails or self._stages)
            with self._clock.paused():
                self._verdicts[key] = harsher if harsher and holds else self._judge(*key)
        return self._verdicts[key]

    def input_ranges(self, subgraph: int) -> dict[Tensor, Range]:
        """Of the tensors that the input itself has there."""
        with self._clock.paused():
            seen = {key[2:]: found for key, found in self._ranges.items() if key[0] == subgraph}
        tensors = self._flow.model.subgraphs[subgraph].tensors
        return {t: seen[t.name, t.index] for t in tensors if (t.name, t.index) in seen}

    @cached_property
    def as_stored(self) -> Agreement | None:
        """The input, wholly in emulated float16, on the samples that strain it most."""
        if not (self.samples and (found := self._repaired[1])):
            return None
        ranges = (self._seen.get(each.risk.tensor) for each in found)
        worst = Counter(seen.worst_sample for seen in ranges if seen)
        numbers = dict.fromkeys([*dict(worst.most_common()), *range(len(self._feeds))])
        with self._clock.paused():
            emulated = self._emulated(
                self._plain, (), [self._feeds[n] for n in [*numbers][:_GLANCE]]
            )
        return emulated.agreement if emulated else None

    @property
    def fails_as_stored(self) -> bool:
        return self.as_stored is not None and self.as_stored.error > TOLERANCE

    def repair(self, draft: Draft) -> None:
        """A pass, for any form of the graph."""
        if self._repaired[1] and not self._is_inlined(draft):
            self._mend(draft)

    def repair_and_stage(self, draft: Draft) -> None:
        """The same, for a device that sums in float16."""
        self.repair(draft)
        places = self._flow.places()
        counts = {places[number]: count for number, count in self._stages.items()}
        graphs = draft.context.model.subgraphs
        homes = {op: number for number, graph in enumerate(graphs) for op in graph.ops}

        def staged(op: Op) -> list[Op] | None:
            source = draft.sources(op)[0]
            count = counts.get((homes[source], source.index))
            return staged_product(op, count) if count else None

        draft.run(Pass(STAGED_PRODUCT, lambda _: draft.replace_each(PRODUCTS, staged)))

    @property
    def _computes_floats(self) -> bool:
        return any(map(computes_floats, self._flow.ops))

    @cached_property
    def _plain(self) -> Form:
        return self._prepare(None)

    @cached_property
    def _feeds(self) -> list[Feed]:
        model = self._flow.model
        entries = (model.entries_by_key()[key] for key in self.unsampled)
        made_up = (generated.generated_feeds(model, entry, _GENERATED) for entry in entries)
        return [*self.samples, *(feed for feeds in made_up for feed in feeds)]

    @cached_property
    def _is_plainly_safe(self) -> bool:
        """Then made-up inputs would show nothing, and need not be run."""
        if self.is_bounded:
            return not self._computes_floats
        if self.samples or any(grid_sums(self._flow.ops)):
            return False
        return is_bounded(self._flow.model, self._tools.constants, generated.PEAK * _MARGINS[1])

    def _worker(self, count: int) -> Worker:
        weights = weight_bytes(op for _, op in self._flow.model.all_ops())
        return Worker((_SECONDS + weights / _BYTES_A_SECOND) * count, "the model", "it may loop")

    @cached_property
    def _ranges(self) -> dict[_Key, Range]:
        """Empty if the model does not run."""
        if self.obstacle:
            return {}
        self._clock.report("Measuring the tensors' ranges")
        form = self._plain
        try:
            with self._worker(len(self._feeds)) as worker:
                feeds, quiet = self._feeds, generated.silence(self._feeds[0])
                ranges = measure_ranges(form.flow.model, feeds, worker, quiet)
        except TacOptError as error:
            self.obstacle = str(error)
            return {}
        places, keys = self._flow.places(), dict[Tensor, _Key]()
        for op, host in zip(form.flow.ops, form.op_map.hosts, strict=True):
            subgraph, index = places[host]
            keys |= {t: (subgraph, index, t.name, t.index) for t in op.outputs}
            keys |= {t: (subgraph, -1, t.name, t.index) for t in op.operands if t not in keys}
        counts = Counter(keys.values())
        return {keys[t]: seen for t, seen in ranges.items() if t in keys and counts[keys[t]] == 1}

    def _ranges_in(self, draft: Draft) -> dict[Tensor, Range]:
        index, keys = draft.index, dict[Tensor, _Key]()
        for op in draft.ops:
            keys |= {t: (index, draft.sources(op)[-1].index, t.name, t.index) for t in op.outputs}
            keys |= {t: (index, -1, t.name, t.index) for t in op.operands if t not in keys}
        ranges = {t: self._ranges[key] for t, key in keys.items() if key in self._ranges}
        fill_in(draft.ops, ranges)
        return ranges

    def _is_inlined(self, draft: Draft) -> bool:
        return self._plain.flow.model.subgraphs[draft.index].is_empty

    def _mend(self, draft: Draft) -> tuple[Repair, list[Risk]]:
        ranges = self._ranges_in(draft)
        is_sampled = draft.index not in {
            self._flow.model.entries_by_key()[key].subgraph for key in self.unsampled
        }
        repair = Repair(draft, ranges, unbounded_tensors(draft, ranges, is_sampled), self._tools)
        return repair, repair.run()

    @cached_property
    def _repaired(self) -> tuple[Form, list[Found]]:
        """Also fills in `_seen` and `_suspects`."""
        self._seen: dict[Tensor, Range] = {}
        self._suspects: dict[int, list[Found]] = {ratio: [] for ratio in _CANCELLATIONS}
        if self._is_plainly_safe:
            return self._plain, []
        found, numbers = list[Found](), {op: n for n, op in enumerate(self._flow.ops)}

        def mend(draft: Draft) -> None:
            if self._is_inlined(draft):
                return
            uses, ranges = draft.uses, self._ranges_in(draft)

            def placed(risks: Iterable[Risk]) -> Iterable[Found]:
                for risk in risks:
                    makers = [*filter(None, [uses.producer(risk.tensor)])]
                    readers = () if risk.kind == "running sum" else uses.readers(risk.tensor)
                    ops = [risk.only] if risk.only else [*makers, *readers]
                    yield Found(risk, [numbers[draft.sources(op)[0]] for op in ops])

            def digits(tensors: list[Tensor]) -> Iterable[Found]:
                return placed(
                    Risk(t, "digits", ranges[t].peak, True) for t in tensors if t in ranges
                )

            repair, risks = self._mend(draft)
            found.extend([*placed(risks), *digits(coordinates(uses.ops, ranges))])
            self._seen |= ranges
            for ratio, suspects in self._suspects.items():
                suspects += digits(cancelling(ranges, repair.levels, ratio))

        self._clock.report("Fitting the model into float16")
        return self._prepare(mend), found

    def _judge(self, is_repaired: bool, is_noisy: bool) -> Verdict:
        form, found = self._repaired
        if not is_repaired:
            form = self._plain
            found = [Found(each.risk._replace(remedy=None), each.ops) for each in found]
        unsafe = [each for each in found if each.risk.is_certain and each.risk.remedy is None]
        verdict = Verdict(form, found, unsafe)
        if self._is_plainly_safe or not ((self.samples or self.is_bounded) and self._ranges):
            return verdict
        real = self.samples or self._feeds
        feeds = real[:: -(-len(real) // _MOST_EMULATED)]
        noises: dict[Op, float] = {}
        for enough, allowance in _ROUNDS if is_repaired and is_noisy else ():
            emulated = self._emulated(verdict.form, unsafe, feeds, enough)
            if emulated is None or emulated.agreement.error <= enough:
                return verdict._replace(agreement=emulated.agreement if emulated else None)
            for op, noise in self._noises(form, unsafe, emulated.worst).items():
                noises[op] = max(noise, noises.get(op, 0))
            if sum(noises.values()) < emulated.agreement.error**2 / _MOST_UNEXPLAINED:
                noises = {}
                break
            verdict = self._with_stages(Verdict(form, found, unsafe), noises, allowance)
        emulated = self._emulated(verdict.form, unsafe, feeds, TOLERANCE, is_noisy)
        verdict = verdict._replace(agreement=emulated.agreement if emulated else None)
        return (
            self._sparing_digits(verdict, feeds, is_noisy)
            if verdict.fails and not noises
            else verdict
        )

    def _noises(self, form: Form, unsafe: list[Found], feed: Feed) -> dict[Op, float]:
        self._clock.report("Finding the layers that float16 hurts most")
        with suppress(TacOptError), self._worker(_MOST_EMULATED) as worker:
            return sum_noises(form.flow.model, _halved(form, unsafe), feed, worker)
        return {}

    def _with_stages(self, verdict: Verdict, noises: dict[Op, float], allowance: float) -> Verdict:
        """Divides the products that cause the most error, while the whole repair adds at most that
        share to the price of the ops."""
        form, price = verdict.form, self._tools.price
        before, now = (sum(map(price, each.flow.ops)) for each in (self._plain, form))
        excess = sum(noises.values()) - _AIM**2
        stages = choose_stages(noises, excess, before * (1 + allowance) - now, price)
        origins, found = (
            dict(zip(form.flow.ops, form.op_map.origins, strict=True)),
            [*verdict.found],
        )
        self._stages = {origins[op]: count for op, count in stages.items()}
        for op in stages:
            risk = Risk(op.outputs[0], "rounding", terms_of(op), False, STAGED_PRODUCT)
            found.append(Found(risk, [origins[op]]))
        return Verdict(self._prepare(self.repair_and_stage), found, verdict.unsafe)

    def _sparing_digits(self, verdict: Verdict, feeds: Sequence[Feed], is_noisy: bool) -> Verdict:
        """A few ops in float32 may be enough, if they are not the layers themselves."""
        layers = {n for n, op in enumerate(self._flow.ops) if op.type in PRODUCTS}
        for more in {len(each): each for each in self._suspects.values() if each}.values():
            if len(layers.intersection(n for each in more for n in each.ops)) > len(layers) / 2:
                break
            emulated = self._emulated(
                verdict.form, verdict.unsafe + more, feeds, TOLERANCE, is_noisy
            )
            if emulated and emulated.agreement.error <= TOLERANCE:
                found, unsafe = verdict.found + more, verdict.unsafe + more
                return Verdict(verdict.form, found, unsafe, emulated.agreement)
        return verdict

    def _emulated(
        self,
        form: Form,
        unsafe: Iterable[Found],
        feeds: Sequence[Feed],
        enough: float = math.inf,
        is_noisy: bool = True,
    ) -> Emulated | None:
        self._clock.report("Emulating float16")
        try:
            with self._worker(len(feeds)) as worker:
                return emulate(
                    form.flow.model, _halved(form, unsafe), feeds, worker, enough, is_noisy
                )
        except TacOptError as error:
            self.obstacle = str(error)
            return None


def _halved(form: Form, unsafe: Iterable[Found]) -> set[Op]:
    spared = unsafe_parts(form, unsafe)
    return {op for number, op in enumerate(form.flow.ops) if number not in spared}


def unsafe_parts(form: Form, unsafe: Iterable[Found]) -> dict[int, Risk]:
    """By op of the form. Where some parts of an input op have the tensor, only those count."""
    parts: dict[int, Risk] = {}
    for risk, ops in unsafe:
        for whole in map(form.op_map.parts, ops):
            names = {n: [t.name for t in form.flow.ops[n].tensors] for n in whole}
            holding = [n for n in whole if risk.tensor.name in names[n]]
            parts |= dict.fromkeys(holding or whole, risk)
    return parts
