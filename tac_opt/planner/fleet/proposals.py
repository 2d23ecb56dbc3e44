"""Finds good files for a fleet, by solving for one phone that stands for all.

That needs a guess at what each member will ask for. The first is what it asks of its own file, and
each appraisal corrects it. A further guess is tried only while it promises a real gain.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress, product
from typing import NamedTuple

from tac_opt.base import Clock, InfeasibleError, TimeLimitError
from tac_opt.formulation.fleet import roles
from tac_opt.formulation.members import Wish, eager_for, shared_request
from tac_opt.formulation.request import Request
from tac_opt.hardwares.spec import HOST
from tac_opt.planner.fleet.appraisal import ROUNDING, Appraisal, Standing, weighted_mean
from tac_opt.planner.growth import within_growth
from tac_opt.planner.precision import allowed_precisions
from tac_opt.planner.resizing import frozen_sizes, search_resizable, sized
from tac_opt.planner.search import Found, search
from tac_opt.schemas.precision import GpuPrecision
from tac_opt.transforms.passes.tokens import PAD_TOKENS

_NEAR = 1.02  # a mean this near another is no reason for a further search
_WORTH_OF_WHOLE = 1.05
_CPU_LEEWAY = 1.05  # for a CPU that is only the fallback; a repair for float16 costs a little
_WORTH_FIXING = 1.5  # times faster, on the mean
_MOST_FAVOUR, _FAVOURED_TRIES = 12, 5  # the first as a power of 2
_TOKEN_WEIGHT = 1e-3  # of an accelerator that a member is not expected to ask for

Asks = tuple[tuple[str, ...], ...]  # by member


class _Guess(NamedTuple):
    asks: Asks
    precision: GpuPrecision
    is_eager: bool = False  # the GPU gets all that it can, which seldom takes a mark
    for_classic: bool = False  # the GPU gets only what the classic delegate takes too
    options: frozenset[str] = frozenset()  # the optional passes, which some members pay for
    favours: tuple[float, ...] = ()  # by member, a factor on its weight
    # What the file does without, since that would add ops which slow a member:
    lacks_npu: bool = False  # the repair for an NPU's float16, so that no phone may ask for it
    lacks_classic: bool = False  # the forms for the classic delegate
    keeps_sizes: bool = False  # the copies that freeze an input's sizes
    fixes_sizes: bool = False  # all of them, for the forms that need that
    is_input: bool = False  # every change


class Proposals:
    def __init__(self, common: Request, standings: Sequence[Standing], clock: Clock) -> None:
        assert common.fleet is not None
        self._common, self._standings, self._clock = common, standings, clock
        self._is_built_in = common.fleet.is_built_in
        self._own_asks = tuple(_asked(standing.own) for standing in standings)
        self._tried: dict[_Guess, Appraisal | None] = {}
        self.too_large: list[Appraisal] = []

    @property
    def appraisals(self) -> list[Appraisal]:
        return [*filter(None, self._tried.values())]

    @property
    def best(self) -> Appraisal | None:
        return min(self.appraisals, key=lambda appraisal: appraisal.rank, default=None)

    def preferred_to(self, best: Appraisal) -> Appraisal:
        """The built-in mix also stands for phones whose GPUs are better than its own. So it pays
        a little for a file that every GPU takes."""
        eager = (each for guess, each in self._tried.items() if each and guess.is_eager)
        near = (each for each in eager if each.rank <= (False, best.mean * _WORTH_OF_WHOLE))
        return next(near, best) if self._is_built_in else best

    def search(self) -> None:
        """Ends with the input itself, if every other file slows a member."""
        asks, precisions = self._own_asks, allowed_precisions(self._common)
        has_npu = any("NPU" in asked for asked in asks)
        # Marks would divide the NPUs' file. A model that no phone accelerates is left alone.
        is_eager = any(asks) if self._is_built_in else has_npu and ("GPU",) in asks
        for precision in precisions:
            if not self._tried or self._may_beat(1):
                self._concede(_Guess(asks, precision, is_eager))
        first = min(self._tried, key=self._rank)
        for guess, hoped in self._others(first):
            if self._may_beat(hoped):
                self._try(guess)
        for options in dict.fromkeys(s.own.instance.options for s in self._standings):
            if options and self._may_beat(1):
                self._favour_the_slowed(first._replace(options=options))
        if (wished := tuple(_asked(s.unlimited) for s in self._standings)) != asks:
            self._try(first._replace(asks=wished))  # which tells what a larger file would gain
        as_it_is = weighted_mean([(standing, standing.as_it_is) for standing in self._standings])
        self._try_fixed_sizes(first, as_it_is)
        for is_input, precision in product([False, True], precisions):
            if self.best is None or self.best.rank > (False, as_it_is + ROUNDING):
                self._try(_Guess(((),) * len(asks), precision, is_input=is_input))

    def _try_fixed_sizes(self, first: _Guess, as_it_is: float) -> None:
        """If every file slows a member, and one would serve the others far better."""
        hoped, asks = self._tried[first], tuple(asked * ("NPU" in asked) for asked in first.asks)
        if not (hoped and hoped.found.instance.request.forms.sizing and any(asks)):
            return
        is_stuck = all(self._rank(guess)[0] for guess in self._tried)
        if is_stuck and hoped.mean * _WORTH_FIXING < as_it_is and not self._clock.expired:
            self._favour_the_slowed(_Guess(asks, first.precision, fixes_sizes=True))

    def _rank(self, guess: _Guess) -> tuple[bool, float]:
        appraisal = self._tried[guess]
        return appraisal.rank if appraisal else (True, math.inf)

    def _may_beat(self, mean: float) -> bool:
        """Whether a file with that mean would be worth another search."""
        if self._clock.expired:
            return False
        return self.best is None or self.best.rank > (False, mean * _NEAR)

    def _favour_the_slowed(self, guess: _Guess) -> Appraisal | None:
        """A form that one member pays for may serve another. So the weights of those that a file
        slows are raised, by bisection, to the least that spares them. Returns the first file."""
        first = self._try(guess)
        if not (first and first.rank[0] and _has_chosen_forms(first.found)):
            return first
        slowed, too_low, enough = [each.is_slower for each in first.served], 0.0, math.inf
        exponent, hoped = float(_MOST_FAVOUR), first.mean
        for _ in range(_FAVOURED_TRIES):
            if not self._may_beat(hoped):
                break
            latest = self._try(guess._replace(favours=tuple(2 ** (exponent * s) for s in slowed)))
            if latest and not any(each.is_slower for each in compress(latest.served, slowed)):
                enough = exponent
            elif latest and enough < math.inf:
                too_low, hoped = exponent, latest.mean
            else:
                break  # the forms are not to blame
            exponent = (too_low + enough) / 2
        return first

    def _concede(self, guess: _Guess) -> None:
        """Gives up more and more, while the file slows a member."""
        full = self._favour_the_slowed(guess)
        if full is None or not full.rank[0] or full.mean == math.inf:
            return
        is_mended = full.found.instance.request.forms.survey is not None
        has_classic = any(standing.member.runtime.classic_gpu for standing in self._standings)
        choices = product([False, *[True] * has_classic], [False, *[True] * is_mended])
        for lacks_classic, lacks_npu in choices:
            conceded = guess._replace(lacks_npu=lacks_npu, lacks_classic=lacks_classic)
            if self._may_beat(_hoped(full, self._asks(conceded))):
                self._try(conceded)
        if frozen_sizes(full.found.instance) and self._may_beat(_hoped(full, guess.asks)):
            self._try(guess._replace(keeps_sizes=True, is_eager=False, lacks_classic=True))

    def _asks(self, guess: _Guess) -> Asks:
        """Without what the file lacks."""
        asks = []
        for standing, asked in zip(self._standings, guess.asks, strict=True):
            if guess.lacks_npu and "NPU" in asked:
                asked = ("GPU",) * _may_have_gpu(standing, guess)
            asks.append(asked if "GPU" not in asked or _may_have_gpu(standing, guess) else ())
        return tuple(asks)

    def _others(self, guess: _Guess) -> Iterator[tuple[_Guess, float]]:
        """Those that might mend what that guess's file does badly, each with its hoped-for mean."""
        appraisal = self._tried[guess]
        if appraisal is None or appraisal.mean == math.inf:  # pins may need the GPU everywhere
            asks = tuple(("GPU",) * ("GPU" in asked) for asked in guess.asks)
            yield _Guess(asks, guess.precision, for_classic=True), 1
            return
        asks = tuple(each.uses[0].accelerators for each in appraisal.served)
        yield (free := guess._replace(asks=asks, is_eager=False)), _hoped(appraisal, asks)
        on_gpu = (s for s, asked in zip(self._standings, guess.asks, strict=True) if "GPU" in asked)
        if len({standing.member.runtime.classic_gpu for standing in on_gpu}) > 1:
            yield free._replace(asks=guess.asks, for_classic=True), 1
        # A file for the NPUs alone leaves the others the CPU, which may be worth it.
        asks = tuple(asked * ("NPU" in asked) for asked in self._own_asks)
        if self._common.precision:  # a GPU runs what is narrowed for those too
            yield _Guess(asks, guess.precision), 1
        elif any(asks):
            yield _Guess(asks, guess.precision), _hoped(appraisal, asks)

    def _request(self, guess: _Guess) -> Request:
        common, wishes = replace(self._common, gpu_precision=guess.precision), []
        unit = self._standings[0].best or 1  # so that prices stay near the phones' own
        favours = guess.favours or [1] * len(self._standings)
        for standing, wished, asked, favour in zip(
            self._standings, guess.asks, self._asks(guess), favours, strict=True
        ):
            request = replace(standing.request, gpu_precision=guess.precision)
            weight = standing.member.weight * unit / (standing.best or 1)
            wishes.append(Wish(standing.member, request, asked, weight * favour))
            # A file that is whole there serves the phones that have no profile.
            token = partial(Wish, standing.member, request, weight=weight * _TOKEN_WEIGHT)
            if asked and self._is_built_in:  # every app falls back to the CPU
                wishes.append(token(()))
            if guess.is_eager and asked != ("GPU",) and _may_have_gpu(standing, guess):
                wishes.append(token(("GPU",)))
            if guess.is_eager and "NPU" in wished and "NPU" not in asked:
                wishes.append(token(("NPU",), is_mended=False))
        asks = {wish.accelerators for wish in wishes if wish.is_mended}
        # Marks for an NPU would hide ops from a GPU that has no NPU beside it.
        steered = {"GPU"} if ("GPU",) in asks else {role for asked in asks for role in asked}
        request = shared_request(common, wishes, guess.for_classic, steered)
        request = replace(
            request, forms=replace(request.forms, offered=frozenset(), taken=guess.options)
        )
        if guess.is_input:
            return replace(request, rewrites=None, keep_types=True)
        return eager_for("GPU", request) if guess.is_eager and steered == {"GPU"} else request

    def _try(self, guess: _Guess) -> Appraisal | None:
        if guess in self._tried:
            return self._tried[guess]
        self._tried[guess] = None
        self._clock.report("Looking for one file that suits every phone")
        # The built-in mix also stands for phones that have only their CPU.
        leeway = 1 if PAD_TOKENS in guess.options else _CPU_LEEWAY
        leeway = leeway if self._is_built_in else math.inf
        with suppress(InfeasibleError, TimeLimitError):
            found, unlimited = within_growth(self._request(guess), partial(self._search, guess))
            if unlimited:
                self.too_large.append(Appraisal.of(unlimited, self._standings, leeway))
            appraisal = Appraisal.of(found, self._standings, leeway)
            is_wasted = not any(use.accelerators for s in appraisal.served for use in s.uses[:1])
            # An input's size is given up only for some phone's gain.
            if not (is_wasted and found.best.partitions and frozen_sizes(found.instance)):
                self._tried[guess] = appraisal
        return self._tried[guess]

    def _search(self, guess: _Guess, request: Request) -> Found:
        """The prices do not tell which sizes an accelerator needs fixed, but its own plan does."""
        clock, pairs = self._clock.share(0.6), zip(self._standings, self._asks(guess), strict=True)
        sizings = (s.own.instance.request.forms.sizing for s, asked in pairs if asked)
        frozen = max(filter(None, sizings), key=lambda sizing: len(sizing.axes), default=None)
        if guess.keeps_sizes:
            return search(sized(request, request.forms.resizes.sizings[0]), clock)
        if guess.fixes_sizes:
            frozen = request.forms.resizes.sizings[-1]
        if frozen and frozen.axes and request.rewrites is not None:
            return search(sized(request, frozen), clock)
        return search_resizable(request, clock)


def _hoped(appraisal: Appraisal, asks: Asks) -> float:
    """The mean if each member that gets the accelerator of its own plan reaches its best, and the
    others do as they could with the appraised file, or with the input."""
    totals = []
    for (standing, uses, _), asked in zip(appraisal.served, asks, strict=True):
        spare = next((use.total for use in uses if {*use.accelerators} <= {*asked}), math.inf)
        is_granted = {*_asked(standing.own)} <= {*asked}
        totals.append((standing, standing.best if is_granted else min(spare, standing.as_it_is)))
    return weighted_mean(totals)


def _has_chosen_forms(found: Found) -> bool:
    """Whether any op is rewritten only because that is cheaper."""
    chosen = found.instance.candidates.chosen(found.best.sites)
    return any(each.recipe and each.plain_cost < math.inf for each in chosen)


def _may_have_gpu(standing: Standing, guess: _Guess) -> bool:
    gpu = roles(standing.member.devices).get("GPU")
    is_given_up = guess.lacks_classic and standing.member.runtime.classic_gpu
    return gpu is not None and gpu not in standing.request.failures and not is_given_up


def _asked(found: Found) -> tuple[str, ...]:
    assert found.marked is not None
    return tuple(role for role in found.marked.file.asked_for if role != HOST)
