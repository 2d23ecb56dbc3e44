"""Finds good files for a fleet, by solving for one phone that stands for all.

That needs a guess at what each member will ask for. The first is what it asks of its own file, and
each appraisal corrects it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tac_opt.base import Clock, InfeasibleError, TimeLimitError
from tac_opt.formulation.fleet import roles
from tac_opt.formulation.members import Wish, eager_for, shared_request
from tac_opt.formulation.request import Request
from tac_opt.hardwares.spec import HOST
from tac_opt.placement import CPU
from tac_opt.planner.fleet.appraisal import ROUNDING, Appraisal, Standing, weighted_mean
from tac_opt.planner.growth import within_growth
from tac_opt.planner.precision import allowed_precisions
from tac_opt.planner.resizing import frozen_sizes, search_resizable
from tac_opt.schemas.precision import GpuPrecision

_MOST_GUESSES = 6
_NEAR = 1.02  # a member this near its best is no reason for another guess
_EMPHASIS = 30  # on a member that the file has slowed
_TOKEN_WEIGHT = 1e-3  # of a GPU that a member is not expected to ask for

Asks = tuple[tuple[str, ...], ...]  # by member


class _Guess(NamedTuple):
    asks: Asks
    precision: GpuPrecision
    is_eager: bool = False  # the GPU gets all that it can, which seldom takes a mark
    for_classic: bool = False
    emphasized: frozenset[int] = frozenset()


class Proposals:
    def __init__(self, common: Request, standings: Sequence[Standing], clock: Clock) -> None:
        assert common.fleet is not None
        self._common, self._standings, self._clock = common, standings, clock
        self._is_built_in = common.fleet.is_built_in
        self._fitting: list[Appraisal] = []
        self._eager: list[Appraisal] = []  # some of those
        self.too_large: list[Appraisal] = []

    @property
    def best(self) -> Appraisal | None:
        return min(self._fitting, key=lambda appraisal: appraisal.rank, default=None)

    def preferred_to(self, best: Appraisal) -> Appraisal:
        """The built-in mix also stands for phones whose GPUs are better than its own. So it pays
        a little for a file that any GPU takes."""
        eager = min(self._eager, key=lambda appraisal: appraisal.rank, default=best)
        return eager if self._is_built_in and eager.rank <= (False, best.mean * _NEAR) else best

    def search(self) -> None:
        """Ends with the input itself, if every other file slows a member."""
        own = (standing.own for standing in self._standings)
        asks = tuple(_accelerators(found.marked.file.asked_for) for found in own if found.marked)
        wanted = {role for asked in asks for role in asked}
        is_eager = self._is_built_in or (("GPU",) in asks and "NPU" in wanted)  # marks divide NPUs
        precisions = allowed_precisions(self._common)
        waiting, tried = [_Guess(asks, each, is_eager) for each in precisions], set[_Guess]()
        while waiting and len(tried) < _MOST_GUESSES and not (tried and self._clock.expired):
            tried.add(guess := waiting.pop(0))
            appraisal = self._try(self._request(guess), self._clock.share(0.6))
            self._eager += [appraisal] if appraisal and guess.is_eager else []
            if self.best and self.best.rank <= (False, 1 + ROUNDING):
                break
            waiting = [*dict.fromkeys([*waiting, *self._next(guess, appraisal)])]
            waiting = [guess for guess in waiting if guess not in tried]
        as_it_is = weighted_mean([(standing, standing.most) for standing in self._standings])
        for precision in precisions:
            if self.best is None or self.best.rank > (False, as_it_is):
                bare = self._request(_Guess(((),) * len(asks), precision))
                self._try(replace(bare, rewrites=None, keep_types=True), self._clock)

    def _request(self, guess: _Guess) -> Request:
        common, wishes = replace(self._common, gpu_precision=guess.precision), []
        unit = self._standings[0].best or 1  # so that prices stay near the phones' own
        for number, (standing, asked) in enumerate(zip(self._standings, guess.asks, strict=True)):
            member = standing.member
            request = replace(standing.request, gpu_precision=guess.precision)
            weight = member.weight * unit / (standing.best or 1)
            weight *= _EMPHASIS if number in guess.emphasized else 1
            wishes.append(Wish(member, request, asked, weight))
            has_gpu = roles(member.devices).get("GPU", CPU) not in {CPU, *request.failures}
            if guess.is_eager and has_gpu and asked != ("GPU",):
                wishes.append(Wish(member, request, ("GPU",), weight * _TOKEN_WEIGHT))
        asks = {wish.accelerators for wish in wishes}
        # Marks for an NPU would hide ops from a GPU that has no NPU beside it.
        steered = {"GPU"} if ("GPU",) in asks else {role for asked in asks for role in asked}
        request = shared_request(common, wishes, guess.for_classic, steered)
        return eager_for("GPU", request) if guess.is_eager and steered == {"GPU"} else request

    def _try(self, request: Request, clock: Clock) -> Appraisal | None:
        clock.report("Looking for one file that suits every phone")
        with suppress(InfeasibleError, TimeLimitError):
            found, unlimited = within_growth(request, partial(search_resizable, clock=clock))
            if unlimited:
                self.too_large.append(Appraisal.of(unlimited, self._standings))
            appraisal = Appraisal.of(found, self._standings)
            is_accelerated = any(use.accelerators for s in appraisal.served for use in s.uses[:1])
            if is_accelerated or not (
                request.accelerators_among(found.best.partitions) and frozen_sizes(found.instance)
            ):
                self._fitting.append(appraisal)  # a size is given up only for some phone's gain
                return appraisal
        return None

    def _next(self, guess: _Guess, appraisal: Appraisal | None) -> Iterator[_Guess]:
        """Those that might mend what the file does badly."""
        if appraisal is None or appraisal.mean == math.inf:  # pins may need the GPU everywhere
            asks = tuple(("GPU",) * ("GPU" in asked) for asked in guess.asks)
            yield guess._replace(asks=asks, is_eager=False, for_classic=True)
            return
        served = appraisal.served
        slowed = frozenset(n for n, each in enumerate(served) if each.is_slower)
        poor = slowed | {n for n, s in enumerate(served) if s.standing.ratio(s.total) > _NEAR}
        # A member that no file has helped yet is given up, so that others need not pay for it.
        asks = tuple(each.uses[0].accelerators for each in served)
        if not poor:
            return
        yield guess._replace(asks=asks, is_eager=False)
        if guess.is_eager:
            yield guess._replace(is_eager=False)
            return
        on_gpu = [n for n, asked in enumerate(guess.asks) if "GPU" in asked]
        classic = [n for n in on_gpu if served[n].standing.member.runtime.classic_gpu]
        if len(classic) < len(on_gpu) and poor.intersection(classic):
            yield guess._replace(for_classic=True)
        if slowed:
            yield guess._replace(emphasized=guess.emphasized | slowed)
        if any("NPU" in guess.asks[n] for n in poor) and ("GPU",) in guess.asks:
            yield from _for_npus(guess, appraisal)


def _for_npus(guess: _Guess, appraisal: Appraisal) -> Iterator[_Guess]:
    """A file with marks for NPUs leaves the others the CPU, which may be worth it."""
    asks, totals = tuple(asked * ("NPU" in asked) for asked in guess.asks), []
    for asked, (standing, uses) in zip(asks, appraisal.served, strict=True):
        on_cpu = next((use.total for use in uses if not use.accelerators), math.inf)
        totals.append((standing, standing.best if asked else on_cpu))
    if weighted_mean(totals) < appraisal.mean:
        yield guess._replace(asks=asks)


def _accelerators(asked_for: Sequence[str]) -> tuple[str, ...]:
    return tuple(role for role in asked_for if role != HOST)
