"""From a request to its best placement: baselines, the optimizer, and the error budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Clock, TimeLimitError
from tac_opt.formulation.instance import NOTHING_KNOWN, Instance, Known, form_that_allows
from tac_opt.formulation.request import Request
from tac_opt.placement import CPU, Score, score
from tac_opt.planner.baselines import score_baselines
from tac_opt.planner.baselines.streams import StreamBaselines
from tac_opt.planner.conflicts import infeasibility
from tac_opt.planner.lowering.footprints import with_footprints
from tac_opt.planner.one_file import (
    baselines_with_marks,
    cheapest_marked,
    easier_to_mark,
    marked_solution,
    with_marks,
)
from tac_opt.planner.variants import GraphVariants, candidates_by_op
from tac_opt.schemas.plan import Accuracy
from tac_opt.solver.optimize import optimize
from tac_opt.solver.state import Solution

_SHARE = 0.9  # of the time left, so that the forms after this one get a bound too


@dataclass(frozen=True)
class Found:
    """A search's result. It always has a feasible placement."""

    instance: Instance  # with the bound on errors, if one was needed
    solution: Solution  # of that instance
    lower_bound: float  # on every plan that meets the request; a bound on errors is only a guess
    variants: GraphVariants
    baselines: dict[str, Score]
    accuracy: Accuracy | None = None
    streams: StreamBaselines | None = None  # with the objective `throughput`

    @property
    def stored(self) -> Instance:
        """The instance that the baselines place."""
        return self.variants.stored

    @property
    def best(self) -> Score:
        assert self.solution.best is not None
        return self.solution.best

    @property
    def devices(self) -> list[int]:
        """By op of the request."""
        return _devices(self.instance, self.solution)

    @property
    def is_optimal(self) -> bool:
        return bool(self.solution.proved_by) and self.lower_bound >= self.best.objective


def search(
    request: Request, clock: Clock, known: Known = NOTHING_KNOWN, measure_error: bool = True
) -> Found:
    """Raises InfeasibleError or TimeLimitError if it has no placement to return."""
    found = _cheapest_form(request, clock, known)
    if request.precision is not None:
        attempts = _with_fallbacks(found, clock) if request.one_file else [found]
        for attempt in attempts:
            found = _within_error_budget(attempt, clock) if measure_error else attempt
            # Each further placement must be run on the calibration data, so the first will do.
            marked = with_marks(found.instance, found.best) if request.one_file else found.best
            if marked.feasible:
                break
        if request.one_file:
            solution = marked_solution(marked, found.solution.lower_bound, found.solution)
            found = replace(found, solution=solution)
    if not request.one_file:
        return found
    return replace(found, baselines=baselines_with_marks(found.stored, found.baselines))


def _with_fallbacks(found: Found, clock: Clock) -> Iterator[Found]:
    yield found
    for problem in easier_to_mark(found.instance):
        solution = optimize(problem, [], clock, found.instance.request.presolve)
        if solution.best:
            yield replace(
                found, instance=replace(found.instance, problem=problem), solution=solution
            )


def cost_of_one_file(found: Found, clock: Clock) -> float | None:
    """What its plan costs above the best one for separate files; None if time runs out."""
    clock.report("Comparing with separate files")
    request = replace(found.instance.request, one_file=False)
    known = {**candidates_by_op(found.stored), **candidates_by_op(found.instance)}
    try:
        separate = search(request, clock, NOTHING_KNOWN if request.precision else known)
    except TimeLimitError:
        return None
    if clock.expired and not separate.is_optimal:
        return None
    return max(0.0, round(found.best.total - separate.best.total, 9))


def _within_error_budget(found: Found, clock: Clock) -> Found:
    from tac_opt.planner.accuracy import judged, within_budget

    baselines = judged(found.stored, found.baselines, clock)
    starts = [
        carried_over(b, found.stored, found.instance) for b in baselines.values() if b.feasible
    ]
    streams = found.streams and found.streams.judged(
        lambda instance, placed: judged(instance, {"": placed}, clock)[""]
    )
    starts += [own for own in streams.placing(found.instance) if own.feasible] if streams else []
    instance, solution, accuracy = within_budget(found.instance, found.solution, starts, clock)
    # Without ranges, no narrowed candidate was priced.
    precision = found.instance.request.precision
    bound = found.lower_bound if precision and precision.spans is not None else 0.0
    return Found(instance, solution, bound, found.variants, baselines, accuracy, streams)


def _cheapest_form(request: Request, clock: Clock, known: Known) -> Found:
    variants = GraphVariants.of(request, known)
    baselines, contenders = score_baselines(variants.stored), variants.contenders(known)
    streams = StreamBaselines.of(contenders, clock) if request.throughput else None

    tried: list[_Tried] = []

    def solved(instance: Instance, clock: Clock) -> _Tried:
        # Marks may cost one form its lead, so a deployed file needs the optimum of each.
        bests = (own.solution.best for own in tried if not request.one_file)
        cutoff = min((own.objective for own in bests if own), default=math.inf)
        starts = [carried_over(own, variants.stored, instance) for own in baselines.values()]
        starts += streams.placing(instance) if streams else []
        return _Tried(instance, optimize(instance.problem, starts, clock, request.presolve, cutoff))

    for instance in contenders:
        tried.append(solved(instance, clock if instance is contenders[-1] else clock.share(_SHARE)))
    while (winner := min(tried, key=_rank)).solution.best and not clock.expired:
        # Ops that ended up beside the op that they feed can be removed after all.
        target = winner.instance.target
        whole = variants.clean if target is None else variants.fitted[target]
        if winner.instance is whole:
            break
        on_own_device = np.eye(len(request.devices), dtype=bool)[_devices(*winner)]
        form = with_footprints(form_that_allows(whole, on_own_device, known))
        if any(form.op_map.changes == own.instance.op_map.changes for own in tried):
            break
        tried.insert(0, solved(form, clock))
    instance, solution = winner
    if solution.best is None and all(own.solution.proved_by for own in tried):
        raise infeasibility(_nearest_to_feasible([own.instance for own in tried], variants), clock)
    if solution.best is None:
        is_endless = math.isinf(clock.remaining)  # then it stopped at its default effort
        remedy = "raise a limit, or set a long" if is_endless else "allow a longer"
        raise TimeLimitError(
            "the search stopped before it found a placement that meets the constraints; "
            f"{remedy} --time-limit"
        )
    if request.one_file and request.precision is None:
        starts = [carried_over(own, variants.stored, instance) for own in baselines.values()]
        instance, marked = cheapest_marked(sorted(tried, key=_rank), starts, clock)
        return Found(instance, marked, marked.lower_bound, variants, baselines)
    bound = min(own.solution.lower_bound for own in tried)
    if math.isclose(bound, solution.best.objective, rel_tol=1e-14):
        bound = solution.best.objective  # the same number, added up in another order
    # A form with the same period may still have a lower total.
    open_bounds = [own.solution.lower_bound for own in tried if not own.solution.proved_by]
    may_tie = bool(streams) and min(open_bounds, default=math.inf) <= bound * (1 + 1e-14)
    if bound < solution.best.objective or may_tie:
        solution = replace(solution, lower_bound=bound, proved_by=None)
    return Found(instance, solution, bound, variants, baselines, streams=streams)


class _Tried(NamedTuple):
    instance: Instance
    solution: Solution


def _rank(tried: _Tried) -> tuple[float, float, bool]:
    """On a tie, a form that is fitted to an accelerator yields if it uses none."""
    if (best := tried.solution.best) is None:
        return math.inf, math.inf, False
    return *best.rank, tried.instance.target is not None and not best.partitions


def _nearest_to_feasible(forms: list[Instance], variants: GraphVariants) -> Instance:
    """Refusals that a rewrite would lift are not to blame, nor is the removal of a pinned op."""
    changed = [own for own in forms if own is not variants.stored or own is variants.clean]
    return min(reversed(changed), key=lambda own: int((~own.problem.usable.any(axis=1)).sum()))


def _devices(instance: Instance, solution: Solution) -> list[int]:
    assert solution.best is not None
    devices = instance.problem.site_devices[solution.best.sites].tolist()
    return [devices[carrier] for carrier in instance.op_map.carriers]


def carried_over(baseline: Score, stored: Instance, instance: Instance) -> Score:
    """A placement of the stored graph, as the solver's instance would run and price it."""
    if instance is stored:
        return score(instance.problem, baseline.sites, baseline.schedules)
    numbers = {site: number for number, site in enumerate(instance.candidates.sites)}
    same_sites = np.array([numbers.get(site, CPU) for site in stored.candidates.sites])
    return score(instance.problem, same_sites[baseline.sites[list(instance.op_map.origins)]])
