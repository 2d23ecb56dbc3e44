"""Keeps the outputs' error on the calibration data within the user's budget.

Each retyped op adds noise. Independent noises add in power, so the solver bounds the sum of the
ops' squared errors. That sum only approximates the real error, so every candidate is also run.
"""

import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from tac_opt.errors import InfeasibleError
from tac_opt.formulation.boundaries import STORED
from tac_opt.formulation.case import Case
from tac_opt.model import Array
from tac_opt.plan import Accuracy, Trial
from tac_opt.planning.lowering import lowered_model
from tac_opt.problem import CPU, Budget, Score, score
from tac_opt.solver.clock import Clock
from tac_opt.solver.optimize import Solution, optimize
from tac_opt.tflite.writer import write_model

_SENSITIVITY_SAMPLES = 16
_ROUNDS = 7
_BATCH_BYTES = 1 << 28
_UNITS = 10_000  # whole units in a squared error of the budget's size
_ROUNDING_NOISE = 1e-5  # what float rewrites alone can cause; it counts as no error


def within_budget(
    case: Case, free: Solution, known: list[Score], clock: Clock
) -> tuple[Case, Solution, Accuracy]:
    """`free` is the optimum with no budget. Returns the case with the bound that was needed."""
    assert free.best is not None
    budget = None if case.max_error is None else float(case.max_error)
    trials = [_trial(case, free.best, clock)]
    if budget is None or trials[0].error <= max(budget, _ROUNDING_NOISE):
        return case, free, Accuracy(budget, trials[0].error, False, trials)

    noise = _sensitivities(case, budget, clock)
    passing, failing = 0, noise.used(free.best.sites)
    limit = int(failing * (budget / trials[0].error) ** 2)
    chosen: tuple[Case, Solution, Trial] | None = None
    for round_number in range(1, _ROUNDS + 1):
        if chosen is None and (round_number == _ROUNDS or clock.expired):
            limit = 0
        problem = replace(
            case.problem, budgets=(*case.problem.budgets, replace(noise, limit=limit))
        )
        solution = optimize(problem, [score(problem, start.sites) for start in known], clock)
        if solution.best is None:
            passing = limit  # too tight for the other constraints
        else:
            trials.append(_trial(case, solution.best, clock))
            if trials[-1].error > max(budget, _ROUNDING_NOISE):
                failing = noise.used(solution.best.sites)
            else:
                chosen, passing = (replace(case, problem=problem), solution, trials[-1]), limit
                known = [*known, solution.best]
        if not limit and (chosen is None or not budget):
            break  # nothing is tighter, and with no budget nothing looser can pass
        limit = int(math.sqrt(passing * failing)) if passing else failing // 3
        if chosen is not None and (limit <= passing or clock.expired):
            break
    if chosen is None:
        raise InfeasibleError(
            f"no placement was found within --max-error {budget:g}; the least error was "
            f"{min(trial.error for trial in trials):.3g}. Raise it, or drop the pins, filters or "
            "lossy rewrites that force ops to change"
        )
    distinct = {(trial.total, trial.error): trial for trial in trials}
    ordered = [distinct[key] for key in sorted(distinct)]
    return chosen[0], chosen[1], Accuracy(budget, chosen[2].error, True, ordered)


def _trial(case: Case, placed: Score, clock: Clock) -> Trial:
    clock.report("Measuring the plan's error")
    retyped = sum(case.options.sites[site].form != STORED for site in placed.sites.tolist())
    return Trial(
        round(placed.total, 3),
        min(_errors(case, [placed.sites], clock)[0], sys.float_info.max),
        retyped,
    )


def _sensitivities(case: Case, budget: float, clock: Clock) -> Budget:
    """The outputs' squared error with one op at a time in another type, in whole units."""
    uses: dict[tuple[int, str], list[tuple[int, int]]] = {}
    for op, site in np.argwhere(case.problem.usable).tolist():
        if (form := case.options.sites[site].form) != STORED:
            uses.setdefault((op, form), []).append((op, site))
    placements = np.full((len(uses), case.problem.op_count), CPU, np.int8)
    for placement, ((op, site), *_) in zip(placements, uses.values(), strict=True):
        placement[op] = site
    errors = _errors(case, list(placements), clock, _SENSITIVITY_SAMPLES)
    scale = max(budget, _ROUNDING_NOISE)
    sizes = [1 + int(min(error / scale, 1000) ** 2 * _UNITS) for error in errors]
    return Budget("the error budget", 0, list(zip(sizes, uses.values(), strict=True)))


def _errors(case: Case, placements: list[Array], clock: Clock, *sample_limit: int) -> list[float]:
    assert case.calibration is not None
    errors: list[float] = []
    while len(errors) < len(placements):
        if len(placements) > 1:
            clock.report(f"Measuring sensitivities: {len(errors):,} of {len(placements):,}")
        with tempfile.TemporaryDirectory() as folder:
            paths: list[Path] = []
            for sites in placements[len(errors) :]:
                paths.append(Path(folder, f"{len(paths)}.tflite"))
                with paths[-1].open("wb") as file:
                    write_model(lowered_model(case, sites), file)
                    if file.tell() * len(paths) > _BATCH_BYTES:
                        break
            errors += case.calibration.errors(paths, *sample_limit)
    return errors
