"""From a request to its best placement: baselines, the optimizer, and the error budget."""

from dataclasses import dataclass, replace

import numpy as np

from tac_opt.base import Clock, TimeLimitError
from tac_opt.formulation.instance import (
    NOTHING_KNOWN,
    Instance,
    Known,
    form_that_allows,
    formulate,
    formulate_as_stored,
    rival_forms,
)
from tac_opt.formulation.request import Request
from tac_opt.placement import CPU, Score, score
from tac_opt.planner.baselines import score_baselines
from tac_opt.planner.conflicts import infeasibility
from tac_opt.schemas.plan import Accuracy
from tac_opt.solver.optimize import Solution, optimize


@dataclass(frozen=True)
class Found:
    """A search's result. It always has a feasible placement."""

    instance: Instance  # with the bound on errors, if one was needed
    solution: Solution  # of that instance
    lower_bound: float  # on every plan that meets the request; a bound on errors is only a guess
    stored: Instance  # which the baselines place
    baselines: dict[str, Score]
    accuracy: Accuracy | None = None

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
        return bool(self.solution.proved_by) and self.lower_bound >= self.best.total


def search(
    request: Request, clock: Clock, known: Known = NOTHING_KNOWN, measure_error: bool = True
) -> Found:
    """Raises InfeasibleError or TimeLimitError if it has no placement to return."""
    found = _cheapest_form(request, clock, known)
    if request.precision is None or not measure_error:
        return found
    from tac_opt.planner.accuracy import judged, within_budget

    baselines = judged(found.stored, found.baselines, clock)
    starts = [
        carried_over(b, found.stored, found.instance) for b in baselines.values() if b.feasible
    ]
    instance, solution, accuracy = within_budget(found.instance, found.solution, starts, clock)
    # Without ranges, no narrowed candidate was priced.
    bound = 0.0 if request.precision.spans is None else found.lower_bound
    return Found(instance, solution, bound, found.stored, baselines, accuracy)


def _cheapest_form(request: Request, clock: Clock, known: Known) -> Found:
    """The clean-up wins a tie."""
    clean = formulate(request, known)
    stored = formulate_as_stored(request, known) if clean.op_map.changes else clean
    baselines = score_baselines(stored)
    tried: list[tuple[Instance, Solution]] = []
    forms = [clean, *rival_forms(clean, stored, known)]
    while forms:
        for instance in forms:
            starts = [carried_over(baseline, stored, instance) for baseline in baselines.values()]
            tried.append((instance, optimize(instance.problem, starts, clock, request.presolve)))
        placed = [(own.best.total, number) for number, (_, own) in enumerate(tried) if own.best]
        forms = []
        if placed and (winner := tried[min(placed)[1]])[0] is not clean and not clock.expired:
            # Ops that ended up beside the op that they feed can be folded after all.
            on_own_device = np.eye(len(request.devices), dtype=bool)[_devices(*winner)]
            form = form_that_allows(clean, on_own_device, known)
            forms = [form] * all(form.op_map.removed != own.op_map.removed for own, _ in tried)
    if not placed and all(solution.proved_by for _, solution in tried):
        # The stored form has refusals that folding would lift, so they are not to blame.
        raise infeasibility(
            [own for own, _ in tried if own is clean or own is not stored][-1], clock
        )
    if not placed:
        raise TimeLimitError(
            "the search stopped before it found a placement that meets the constraints; "
            "allow a longer --time-limit"
        )
    (total, number), bound = min(placed), min(solution.lower_bound for _, solution in tried)
    instance, solution = tried[number]
    if bound < total:
        solution = replace(solution, lower_bound=bound, proved_by=None)
    return Found(instance, solution, bound, stored, baselines)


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
