"""From a case to its best placement: baselines, the optimizer, and the error budget."""

from dataclasses import dataclass

import numpy as np

from tac_opt.baselines import score_baselines
from tac_opt.errors import InfeasibleError, TimeLimitError
from tac_opt.formulation.case import Case
from tac_opt.plan import Accuracy
from tac_opt.planning.conflicts import describe_conflict
from tac_opt.problem import CPU, Score, score
from tac_opt.solver.clock import Clock
from tac_opt.solver.optimize import Solution, optimize


@dataclass(frozen=True)
class Found:
    case: Case  # with the bound on errors, if one was needed
    solution: Solution
    baselines: dict[str, Score]
    accuracy: Accuracy | None = None

    @property
    def best(self) -> Score:
        assert self.solution.best is not None
        return self.solution.best


def search(case: Case, clock: Clock, measure_error: bool = True) -> Found:
    baselines = score_baselines(case.stored)
    known = [on_folded_model(case, baseline) for baseline in baselines.values()]
    solution = optimize(case.problem, known, clock)
    if solution.best is None:
        if solution.proved:
            raise InfeasibleError(describe_conflict(case, clock))
        raise TimeLimitError(
            "the search stopped before it found a placement that meets the constraints; "
            "allow a longer --time-limit"
        )
    if case.calibration is None or not measure_error:
        return Found(case, solution, baselines)
    from tac_opt.planning.accuracy import within_budget

    case, solution, accuracy = within_budget(case, solution, known, clock)
    if accuracy.binding and case.folded is None:
        baselines = score_baselines(case)
    return Found(case, solution, baselines, accuracy)


def on_folded_model(case: Case, baseline: Score) -> Score:
    """A placement of the stored model, carried over to the ops that folding left."""
    if case.unfolded is None:
        return baseline
    stored = dict(zip(case.unfolded.flow.places(), baseline.sites.tolist(), strict=True))
    numbers = {site: number for number, site in enumerate(case.options.sites)}
    sites = (case.unfolded.options.sites[stored[place]] for place in case.flow.places())
    return score(case.problem, np.array([numbers.get(site, CPU) for site in sites], np.int64))
