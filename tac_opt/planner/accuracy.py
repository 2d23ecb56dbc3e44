"""Keeps the outputs' error on the calibration data within the user's budget.

Each retyped op adds noise. Independent noises add in power, so the solver bounds the sum of the
ops' squared errors. That sum only approximates the real error, so every candidate is also run, and
the best of them is not known to be the best plan within the budget.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tac_opt.base import Array, Clock, InfeasibleError, TimeLimitError
from tac_opt.formulation.boundaries import STORED
from tac_opt.formulation.instance import Instance
from tac_opt.placement import Budget, Problem, Score, score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.lowering.ops import traced_model
from tac_opt.schemas.plan import Accuracy, AccuracyTrial
from tac_opt.solver.optimize import optimize
from tac_opt.solver.state import Solution
from tac_opt.tflite.writer import model_bytes

BUDGET_NAME = "the error budget"
_SENSITIVITY_SAMPLES = 16
_SENSITIVITY_SHARE = 0.5  # of the time left; the rest is for trying plans
_ROUNDS = 7
_BATCH_BYTES = 1 << 28
_TIMED_BATCH = 8  # models; what a time limit cuts off is lost
_UNITS = 10_000  # whole units in a squared error of the budget's size
_ROUNDING_NOISE = 1e-5  # what float rewrites alone can cause; it counts as no error


def held_to_budget(instance: Instance, placed: Score, clock: Clock) -> Score:
    """Runs a baseline that loses accuracy, and flags it if it is beyond the budget."""
    if not any(candidate.is_lossy for candidate in instance.candidates.chosen(placed.sites)):
        return placed
    broken = f"{BUDGET_NAME}, perhaps: it was not run"
    with clock.stoppable():
        if _passes(_trial(instance, placed, clock), _budget(instance)):
            return placed
        broken = BUDGET_NAME
    return replace(placed, violations=[*placed.violations, Violation(broken)])


def within_budget(
    instance: Instance, free: Solution, passing: list[Score], clock: Clock
) -> tuple[Instance, Solution, Accuracy]:
    """`free` is the optimum with no budget, and `passing` are baselines within it.

    Returns the instance with the bound that was needed.
    """
    budget = _budget(instance)
    search = _Search(instance, budget, passing, [], clock)
    with clock.stoppable():
        search.run(free)
    if search.chosen is None and clock.expired:
        search.keep_the_model_as_it_is()
    if search.chosen is None and clock.expired:
        raise TimeLimitError(
            f"the search stopped before it found a placement within --max-error {budget:g}; "
            "allow a longer --time-limit"
        )
    if search.chosen is None:
        raise InfeasibleError(
            f"no placement was found within --max-error {budget:g}; the least error was "
            f"{min(trial.error for trial in search.trials):.3g}. Raise it, or drop the pins, "
            "filters or lossy rewrites that force ops to change"
        )
    problem, solution, trial = search.chosen
    distinct = {(tried.total, tried.error): tried for tried in search.trials}
    ordered = [distinct[key] for key in sorted(distinct)]
    accuracy = Accuracy(budget, trial.error, solution is not free, ordered)
    return replace(instance, problem=problem), solution, accuracy


@dataclass
class _Search:
    """Tries placements. Whenever it is stopped, `chosen` is the cheapest one that passed."""

    instance: Instance
    budget: float
    known: list[Score]
    trials: list[AccuracyTrial]
    clock: Clock
    chosen: tuple[Problem, Solution, AccuracyTrial] | None = None

    def run(self, free: Solution) -> None:
        assert free.best is not None
        if self._try(self.instance.problem, free):
            return
        uses, error = _lossy_uses(self.instance), self.trials[0].error
        # The lossless plan comes first, so that there is one to return if time runs out.
        self._try(*self._solve(Budget(BUDGET_NAME, None, 0, [(1, group) for group in uses])))
        if budget := self.budget:
            # An op that there was no time for is taken to add its share of the whole error.
            typical = error / math.sqrt(max(self.trials[0].retyped_ops, 1))
            errors = [*_sensitivities(self.instance, uses, self.clock), *[typical] * len(uses)]
            scale = max(budget, _ROUNDING_NOISE)
            sizes = [1 + int(min(added / scale, 1000) ** 2 * _UNITS) for added in errors]
            noise = Budget(BUDGET_NAME, None, 0, list(zip(sizes, uses, strict=False)))
            self._bisect(noise, noise.used(free.best.sites), (budget / error) ** 2)
        for baseline in sorted(self.known, key=lambda placed: placed.rank):
            if baseline.feasible and baseline.rank < self._rank:
                self._try(self.instance.problem, Solution(baseline, free.lower_bound, None))

    def keep_the_model_as_it_is(self) -> None:
        """Such a plan has no error, and needs no run to show that."""
        changed = [(op, site) for op, site in np.argwhere(self.instance.problem.changed).tolist()]
        problem, solution = self._solve(Budget(BUDGET_NAME, None, 0, [(1, changed)]))
        if solution.best is not None:
            self.trials.append(AccuracyTrial(round(solution.best.objective, 3), 0.0, 0))
            self.chosen = problem, solution, self.trials[-1]

    @property
    def _rank(self) -> tuple[float, float]:
        best = self.chosen[1].best if self.chosen else None
        return best.rank if best else (math.inf, math.inf)

    def _bisect(self, noise: Budget, failing: int, first_share: float) -> None:
        passing, limit = 0, int(failing * first_share)
        for _ in range(_ROUNDS):
            self.clock.check()
            problem, solution = self._solve(replace(noise, most=limit))
            if solution.best is None or self._try(problem, solution):
                passing = limit  # or too tight for the other constraints
            else:
                failing = noise.used(solution.best.sites)
            limit = int(math.sqrt(passing * failing)) if passing else failing // 3
            if limit <= passing:
                return

    def _solve(self, noise: Budget) -> tuple[Problem, Solution]:
        problem, presolve = self.instance.problem.adding(noise), self.instance.request.presolve
        starts = [score(problem, placed.sites, placed.schedules) for placed in self.known]
        return problem, optimize(problem, starts, self.clock, presolve)

    def _try(self, problem: Problem, solution: Solution) -> bool:
        if solution.best is None:
            return False
        self.trials.append(trial := _trial(self.instance, solution.best, self.clock))
        if _passes(trial, self.budget) and solution.best.rank <= self._rank:
            self.chosen, self.known = (problem, solution, trial), [*self.known, solution.best]
        return _passes(trial, self.budget)


def _budget(instance: Instance) -> float:
    assert instance.request.precision is not None
    return float(instance.request.precision.max_error)


def _passes(trial: AccuracyTrial, budget: float) -> bool:
    return trial.error <= max(budget, _ROUNDING_NOISE)


def _trial(instance: Instance, placed: Score, clock: Clock) -> AccuracyTrial:
    clock.report("Measuring the plan's error")
    retyped = sum(instance.candidates.sites[site].dtype != STORED for site in placed.sites.tolist())
    (error,) = _errors(instance, [placed.sites], clock, 1)
    return AccuracyTrial(round(placed.objective, 3), error, retyped)


def _lossy_uses(instance: Instance) -> list[list[tuple[int, int]]]:
    """The (op, site) pairs that add noise, grouped where they add the same."""
    uses: dict[object, list[tuple[int, int]]] = {}
    for op, site in np.argwhere(instance.problem.usable).tolist():
        if (candidate := instance.candidates.at(op, site)).is_lossy:
            is_rewritten = bool(candidate.recipe and candidate.recipe.changes_numbers)
            uses.setdefault((op, candidate.site.dtype, is_rewritten), []).append((op, site))
    return list(uses.values())


def _sensitivities(
    instance: Instance, uses: list[list[tuple[int, int]]], clock: Clock
) -> list[float]:
    """The outputs' error with one op changed at a time, for as many as its share of time allows."""
    placements = np.tile(instance.problem.host_sites.astype(np.int8), (len(uses), 1))
    for placement, ((op, site), *_) in zip(placements, uses, strict=True):
        placement[op] = site
    share, errors = clock.share(_SENSITIVITY_SHARE), []
    batch = len(uses) if math.isinf(clock.remaining) else _TIMED_BATCH
    with share.stoppable():
        clock.report(f"Measuring the sensitivities of {len(uses):,} ops")
        for error in _errors(instance, list(placements), share, batch, _SENSITIVITY_SAMPLES):
            errors.append(error)
            clock.report(f"Measuring sensitivities: {len(errors):,} of {len(uses):,}")
    return errors


def _errors(
    instance: Instance, placements: list[Array], clock: Clock, batch_size: int, *sample_limit: int
) -> Iterator[float]:
    assert instance.request.precision is not None
    calibration, batch = instance.request.precision.calibration, []
    for count, sites in enumerate(placements, 1):
        clock.check()
        batch.append(model_bytes(traced_model(instance, sites)[0]))
        is_full = len(batch) == batch_size or len(batch[-1]) * len(batch) > _BATCH_BYTES
        if is_full or count == len(placements):
            yield from calibration.errors(batch, clock, *sample_limit)
            batch = []
