"""Judges a graph in emulated float16, and adds what keeps its rounding within the tolerance."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tac_opt.base import Clock, TacOptError
from tac_opt.base.isolation import Worker
from tac_opt.float16.algebra import floats, terms_of
from tac_opt.float16.emulation import Emulated, Reference, emulate, sum_noises
from tac_opt.float16.repair import Risk
from tac_opt.float16.staging import STAGED_PRODUCT, choose_stages
from tac_opt.graph.op_types import PRODUCTS
from tac_opt.model import Op
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.precision import Agreement
from tac_opt.transforms.cleanup import Form

TOLERANCE = 0.03  # of the worst sample
# Above each error, products are divided for up to that share of the ops' price. That leaves room
# for other inputs, and costs less than float32.
_ROUNDS = ((0.02, 0.05), (TOLERANCE, 0.15), (0.025, 0.3))
_HOPELESS = 4 * TOLERANCE  # from which no division of products would do
_MOST_UNEXPLAINED = 16  # times their squared error; beyond it, the cause lies elsewhere
_MOST_SPARED = 1 / 4  # of the layers
_PROBES = 32


class PlacedRisk(NamedTuple):
    """A risk, with the input's ops that make or read its tensor, by number."""

    risk: Risk
    ops: list[int]


class Verdict(NamedTuple):
    """On the graph, repaired or not."""

    form: Form
    found: list[PlacedRisk]
    unsafe: list[PlacedRisk]  # those that must not be in float16
    stages: dict[int, int]  # by op of the input, into how many parts it is divided
    agreement: Agreement | None = None  # with all else in emulated float16

    @property
    def fails(self) -> bool:
        return self.agreement is not None and self.agreement.error > TOLERANCE

    @property
    def matters(self) -> bool:
        """Whether a plan must heed anything."""
        return bool(self.unsafe or self.fails or any(each.risk.remedy for each in self.found))


@dataclass
class Judge:
    """Its methods raise TacOptError if the model does not run."""

    feeds: Mapping[int, Feed]  # by their numbers in the reference
    reference: Reference
    is_noisy: bool  # the device adds the terms of a product in float16
    worker: Callable[[int], Worker]  # for so many calls
    clock: Clock
    _draws: int = 1
    _seeds: Iterator[int] = field(default_factory=itertools.count)

    def emulated(self, verdict: Verdict, enough: float = math.inf) -> Emulated:
        """Each try has other noise. Once divided products have failed, a pass may be luck, so it
        takes two."""
        self.clock.report("Emulating float16")
        asked = verdict.form.flow.model, _halved(verdict), self.feeds, self.reference
        tries: list[Emulated] = []
        for seed in itertools.islice(self._seeds, self._draws):
            with self.worker(len(self.feeds)) as worker:
                tries.append(emulate(*asked, worker, enough, seed if self.is_noisy else None))
            if tries[-1].agreement.error > enough:
                self._draws = 2 if verdict.stages else self._draws
                break
        return max(tries, key=lambda each: each.agreement.error)

    def staged(
        self, base: Verdict, plain: Form, price: Callable[[Op], float], build: Callable[..., Form]
    ) -> tuple[Verdict, dict[Op, float]]:
        """With the products divided that cause the most error; and what each of them causes, if
        they are to blame. `build` makes the repaired form with some stages."""
        verdict, noises, counts = base, dict[Op, float](), dict[Op, int]()
        before, now = (sum(map(price, form.flow.ops)) for form in (plain, base.form))
        origins = dict(zip(base.form.flow.ops, base.form.op_map.origins, strict=True))
        for enough, allowance in _ROUNDS:
            agreement, worst = self.emulated(verdict, enough)
            if agreement.error <= enough:
                return verdict._replace(agreement=agreement), noises
            for op, noise in self._noises(base, worst).items():
                noises[op] = max(noise, noises.get(op, 0))
            is_explained = sum(noises.values()) >= agreement.error**2 / _MOST_UNEXPLAINED
            if not is_explained or agreement.error > _HOPELESS:
                known = agreement if agreement.error > TOLERANCE else None
                return verdict._replace(agreement=known), noises if is_explained else {}
            spare = before * (1 + allowance) - now
            counts, found = choose_stages(noises, counts, spare, price), [*base.found]
            for op in counts:
                risk = Risk(op.outputs[0], "rounding", terms_of(op), False, STAGED_PRODUCT)
                found.append(PlacedRisk(risk, [origins[op]]))
            stages = {origins[op]: count for op, count in counts.items()}
            verdict = Verdict(build(stages), found, base.unsafe, stages)
        return verdict, noises

    def _noises(self, verdict: Verdict, feed: Feed) -> dict[Op, float]:
        self.clock.report("Finding the layers that float16 hurts most")
        with suppress(TacOptError), self.worker(_PROBES) as worker:
            return sum_noises(verdict.form.flow.model, _halved(verdict), feed, worker)
        return {}

    def concluded(self, verdict: Verdict, suspects: Iterable[list[PlacedRisk]]) -> Verdict:
        """If it fails, a few `suspects` in float32 may be enough."""
        agreement = verdict.agreement or self.emulated(verdict, TOLERANCE).agreement
        verdict, form = verdict._replace(agreement=agreement), verdict.form
        pairs = zip(form.flow.ops, form.op_map.origins, strict=True)
        layers = {origin for op, origin in pairs if op.type in PRODUCTS}
        for more in filter(None, suspects if verdict.fails else ()):
            if len(layers.intersection(op for each in more for op in each.ops)) > len(layers) / 2:
                break
            spared = verdict._replace(found=verdict.found + more, unsafe=verdict.unsafe + more)
            spared = spared._replace(agreement=self.emulated(spared, TOLERANCE).agreement)
            if not spared.fails:
                return spared
        return verdict


def noisy_start(form: Form, noises: dict[Op, float]) -> list[PlacedRisk]:
    """The ops up to where the layers that are left cause little error, if those are few. A first
    attention with huge scores is such a case, and leaves the GPU its one partition."""
    layers, left = [*noises], sum(noises.values())
    for count, layer in enumerate(layers[: int(len(layers) * _MOST_SPARED)], 1):
        if (left := left - noises[layer]) <= (TOLERANCE * 2 / 3) ** 2:
            start = form.flow.ops[: form.flow.ops.index(layers[count])]
            return [
                PlacedRisk(Risk(tensor, "digits", math.inf, True), [origin])
                for op, origin in zip(start, form.op_map.origins, strict=False)
                for tensor in floats(op.outputs)
            ]
    return []


def _halved(verdict: Verdict) -> set[Op]:
    spared = unsafe_parts(verdict.form, verdict.unsafe)
    return {op for number, op in enumerate(verdict.form.flow.ops) if number not in spared}


def unsafe_parts(form: Form, unsafe: Iterable[PlacedRisk]) -> dict[int, Risk]:
    """By op of the form. Where some parts of an input op have the tensor, only those count."""
    parts: dict[int, Risk] = {}
    for risk, ops in unsafe:
        for whole in map(form.op_map.parts, ops):
            names = {n: [t.name for t in form.flow.ops[n].tensors] for n in whole}
            holding = [n for n in whole if risk.tensor.name in names[n]]
            parts |= dict.fromkeys(holding or whole, risk)
    return parts
