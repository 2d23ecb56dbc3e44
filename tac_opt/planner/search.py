"""From an instance to its best placement: baselines, the optimizer, and the error budget."""

from dataclasses import dataclass

import numpy as np

from tac_opt.base import Clock, TimeLimitError
from tac_opt.formulation.instance import NOTHING_KNOWN, Instance, Known, formulate_as_stored
from tac_opt.placement import CPU, Score, score
from tac_opt.planner.baselines import score_baselines
from tac_opt.planner.conflicts import infeasibility
from tac_opt.schemas.plan import Accuracy
from tac_opt.solver.optimize import Solution, optimize


@dataclass(frozen=True)
class Found:
    """A search's result. It always has a feasible placement."""

    instance: Instance  # with the bound on errors, if one was needed
    solution: Solution
    stored: Instance  # which the baselines place; `instance` itself if nothing was cleaned up
    baselines: dict[str, Score]
    accuracy: Accuracy | None

    @property
    def best(self) -> Score:
        assert self.solution.best is not None
        return self.solution.best


def search(
    instance: Instance, clock: Clock, known: Known = NOTHING_KNOWN, measure_error: bool = True
) -> Found:
    """Raises InfeasibleError or TimeLimitError if it has no placement to return."""
    request, accuracy = instance.request, None
    stored = formulate_as_stored(request, known) if instance.op_map.changes else instance
    baselines = score_baselines(stored)
    starts = [carried_over(baseline, stored, instance) for baseline in baselines.values()]
    solution = optimize(instance.problem, starts, clock, request.presolve)
    if solution.best is None:
        if solution.proved_by:
            raise infeasibility(instance, clock)
        raise TimeLimitError(
            "the search stopped before it found a placement that meets the constraints; "
            "allow a longer --time-limit"
        )
    if request.precision is not None and measure_error:
        from tac_opt.planner.accuracy import within_budget

        instance, solution, accuracy = within_budget(instance, solution, starts, clock)
        if accuracy.binding and not instance.op_map.changes:
            stored, baselines = instance, score_baselines(instance)
    return Found(instance, solution, stored, baselines, accuracy)


def carried_over(baseline: Score, stored: Instance, instance: Instance) -> Score:
    """A placement of the stored graph, as the solver's instance would run and price it."""
    if instance is stored:
        return score(instance.problem, baseline.sites, baseline.schedules)
    numbers = {site: number for number, site in enumerate(instance.candidates.sites)}
    same_sites = np.array([numbers.get(site, CPU) for site in stored.candidates.sites])
    return score(instance.problem, same_sites[baseline.sites[list(instance.op_map.origins)]])
