"""Keeps the outputs' error on the calibration data within the user's budget.

Predicted noise only approximates the real error. So each placement that it suggests is run, the
prediction is scaled by what that shows, and the best that passed is not known to be the best plan
within the budget.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array, Clock, InfeasibleError, TimeLimitError
from tac_opt.formulation.boundaries import STORED
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.narrowing import Precision
from tac_opt.model import INT8, INT16, UINT8
from tac_opt.placement import Score, score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.document.advice import arithmetic_shares
from tac_opt.planner.frontier import Frontier
from tac_opt.planner.lowering.ops import traced_model
from tac_opt.planner.noise import BUDGET_NAME, lossy_candidates, predict_noise, without
from tac_opt.runtime.calibration import Measured
from tac_opt.schemas.plan import Accuracy, AccuracyTrial
from tac_opt.schemas.precision import Agreement
from tac_opt.solver.optimize import optimize
from tac_opt.solver.state import Solution

_ROUNDS, _ROUNDS_ONCE_PASSED = 6, 3
_AIM = 0.95  # of the budget
_WORTH_A_RUN = 0.01  # as a share of the total
_ROUNDING_NOISE = 1e-5  # what float rewrites alone can cause; it counts as no error
_ARITHMETIC = {INT8: "int8", UINT8: "int8", INT16: "int16"}
Known = Callable[
    [Instance], list[Score]
]  # the baselines within the budget, as placements of a form


def held_to_budget(instance: Instance, placed: Score, clock: Clock) -> Score:
    """Runs a baseline that loses accuracy, and flags it if it is beyond the budget."""
    if not any(candidate.is_lossy for candidate in instance.candidates.chosen(placed.sites)):
        return placed
    broken = f"{BUDGET_NAME}, perhaps: it was not run"
    with clock.stoppable():
        if _measure(instance, placed, clock).error <= _tolerance(instance):
            return placed
        broken = BUDGET_NAME
    return replace(placed, violations=[*placed.violations, Violation(broken)])


def within_budget(
    forms: Sequence[Instance], free: Solution, known: Known, clock: Clock
) -> tuple[Instance, Solution, Accuracy]:
    """`free` is the optimum with no budget, of the first of the `forms`.

    Returns the plan's form, with the bound that was needed.
    """
    budget, search = _precision(forms[0]).max_error, _Search(forms[0], known, clock)
    with clock.stoppable():
        search.run(free, forms)
    if search.chosen is None and clock.expired:
        search.keep_the_model_as_it_is()
    if search.chosen is None and clock.expired:
        raise TimeLimitError(
            f"the search stopped before it found a placement within --max-error {budget:g}; "
            "allow a longer --time-limit"
        )
    if search.chosen is None:
        ports = ", --io-type" * _precision(forms[0]).has_new_ports
        raise InfeasibleError(
            f"no placement was found within --max-error {budget:g}; the least error was "
            f"{min(trial.error for trial in search.trials):.3g}. Raise it, or drop the pins, "
            f"filters{ports} or lossy rewrites that force ops to change"
        )
    (instance, solution), (error, agreement) = search.chosen
    distinct = {(tried.total, tried.error): tried for tried in search.trials}
    trials = [distinct[key] for key in sorted(distinct)]
    assert solution.best is not None
    shares = _arithmetic(instance, solution.best)
    return (
        instance,
        solution,
        Accuracy(budget, error, solution is not free, trials, agreement, shares),
    )


class _Solved(NamedTuple):
    instance: Instance
    solution: Solution

    @property
    def rank(self) -> tuple[float, float]:
        return self.solution.best.rank if self.solution.best else (math.inf, math.inf)


@dataclass
class _Search:
    """Tries placements. Whenever it is stopped, `chosen` is the cheapest one that passed."""

    instance: Instance
    known: Known
    clock: Clock
    trials: list[AccuracyTrial] = field(default_factory=list)
    chosen: tuple[_Solved, Measured] | None = None

    def run(self, free: Solution, forms: Sequence[Instance]) -> None:
        if self._try(_Solved(self.instance, free)) <= _tolerance(self.instance):
            return
        # The best form in integers may leave its float ops no accelerator.
        exact = [(form, self._solve(form, lossy_candidates(form))) for form in forms]
        self.instance, lossless = min(exact, key=lambda pair: pair[1].rank)
        if self.instance is not forms[0]:
            free = self._solve(self.instance, np.zeros_like(self.instance.problem.allowed)).solution
        if _precision(self.instance).max_error and free.best:
            self._close_in(free.best, lossless.solution.best)
        bound, baselines = free.lower_bound, [b for b in self.known(self.instance) if b.feasible]
        others = [lossless, *(_Solved(self.instance, Solution(b, bound, None)) for b in baselines)]
        for other in sorted(others, key=lambda solved: solved.rank):
            if other.rank < self._rank:
                self._try(other)

    def keep_the_model_as_it_is(self) -> None:
        """Such a plan needs no run to show that it has no error, unless its ports are new."""
        solved = self._solve(self.instance, self.instance.problem.changed)
        if solved.solution.best and not _precision(self.instance).has_new_ports:
            self.trials.append(AccuracyTrial(round(solved.solution.best.objective, 3), 0.0, 0))
            self.chosen = solved, Measured(0.0, Agreement(0.0, 1.0, None))

    @property
    def _rank(self) -> tuple[float, float]:
        return self.chosen[0].rank if self.chosen else (math.inf, math.inf)

    def _close_in(self, free: Score, lossless: Score | None) -> None:
        instance, first, budget = self.instance, self.trials[0], _tolerance(self.instance)
        noise = predict_noise(instance, first.error**2 / max(first.retyped_ops, 1), self.clock)
        known = [free, *filter(None, [lossless])]
        frontier = Frontier(instance.problem, noise, known, instance.request.presolve, self.clock)
        # Predicted noise: the most that passed, and the least that failed.
        passed, failed, most = 0.0, noise.of(free.sites), (_AIM * budget) ** 2
        if first.error < 3 * budget:  # a larger error says little of small ones
            most = failed * (_AIM * budget / first.error) ** 2
        for rounds in range(_ROUNDS):
            if self.chosen and rounds >= _ROUNDS_ONCE_PASSED:
                return
            if not passed < most < failed:
                most = math.sqrt(passed * failed) or failed / 2
            if (placed := frontier.cheapest(most)) is None:
                passed, most = most, 4 * most  # too tight for the other constraints
                continue
            if placed.objective > self._rank[0] * (1 - _WORTH_A_RUN):
                return
            solved = self._solve(instance, _unused(instance, placed), placed)
            error, predicted = self._try(solved), noise.of(placed.sites)
            if error <= budget:
                passed = max(predicted, most * (predicted == 0))
            else:
                failed = predicted
            if not failed:
                return
            # Each failure lowers the aim, since some of the error may not shrink with the noise.
            aim = _AIM if error <= budget else _AIM ** (1 + rounds)
            most = (predicted or most) * np.clip((aim * budget / (error or 1e-9)) ** 2, 1 / 16, 16)

    def _solve(self, form: Instance, banned: Array, *starts: Score) -> _Solved:
        """The presolve does more with candidates that are absent than with a budget on them."""
        problem = replace(form.problem, allowed=form.problem.allowed & ~banned)
        known = [score(problem, p.sites, p.schedules) for p in (*starts, *self.known(form))]
        solution = optimize(problem, known, self.clock, form.request.presolve)
        return _Solved(replace(form, problem=without(form.problem, banned)), solution)

    def _try(self, solved: _Solved) -> float:
        """Its error."""
        instance, placed = solved.instance, solved.solution.best
        assert placed is not None
        measured = _measure(instance, placed, self.clock)
        retyped = sum(c.site.dtype != STORED for c in instance.candidates.chosen(placed.sites))
        self.trials.append(AccuracyTrial(round(placed.objective, 3), measured.error, retyped))
        if measured.error <= _tolerance(instance) and solved.rank <= self._rank:
            self.chosen = solved, measured
        return measured.error


def _unused(instance: Instance, placed: Score) -> Array:
    """The lossy candidates that it does not take."""
    unused = lossy_candidates(instance)
    unused[np.arange(len(unused)), placed.sites] = False
    return unused


def _precision(instance: Instance) -> Precision:
    assert instance.request.precision is not None
    return instance.request.precision


def _tolerance(instance: Instance) -> float:
    return max(_precision(instance).max_error, _ROUNDING_NOISE)


def _measure(instance: Instance, placed: Score, clock: Clock) -> Measured:
    """Several searches of a request may arrive at one placement."""
    precision, budget = _precision(instance), _tolerance(instance)
    chosen = instance.candidates.chosen(placed.sites)
    ways = tuple((c.written_site, c.recipe and tuple(c.recipe.names)) for c in chosen)
    if (key := (instance.model, ways, budget)) not in precision.known:
        clock.check()
        clock.report("Measuring the plan's error")
        model = traced_model(instance, placed.sites)[0]
        precision.known[key] = precision.calibration.measure(model, budget, clock)
    return Measured(*precision.known[key])


def _arithmetic(instance: Instance, placed: Score) -> dict[str, float]:
    shares = arithmetic_shares(instance.flow.ops, instance.flow.by_op(instance.runs))
    chosen = instance.candidates.chosen(placed.sites)
    kinds = np.array([_ARITHMETIC.get(c.inference_type, "float") for c in chosen], str)
    return {k: round(float(shares[kinds == k].sum()), 4) for k in ("int8", "int16", "float")}
