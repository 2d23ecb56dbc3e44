"""Keeps the outputs' error on the calibration data within the user's budget.

Each retyped op adds noise. Independent noises add in power, so the solver bounds the sum of the
ops' squared errors. That sum only approximates the real error, so every candidate is also run.
"""

import math
import sys
from dataclasses import replace

import numpy as np

from tac_opt.base import Array, Clock, InfeasibleError
from tac_opt.formulation.boundaries import STORED
from tac_opt.formulation.instance import Instance
from tac_opt.lowering.ops import lowered_model
from tac_opt.placement import CPU, Budget, Score, score
from tac_opt.schemas.plan import Accuracy, AccuracyTrial
from tac_opt.solver.optimize import Solution, optimize
from tac_opt.tflite.writer import model_bytes

_SENSITIVITY_SAMPLES = 16
_ROUNDS = 7
_BATCH_BYTES = 1 << 28
_UNITS = 10_000  # whole units in a squared error of the budget's size
_ROUNDING_NOISE = 1e-5  # what float rewrites alone can cause; it counts as no error


def within_budget(
    instance: Instance, free: Solution, known: list[Score], clock: Clock
) -> tuple[Instance, Solution, Accuracy]:
    """`free` is the optimum with no budget. Returns the instance with the bound that was needed."""
    precision, presolve = instance.request.precision, instance.request.presolve
    assert free.best is not None and precision is not None  # noqa: PT018
    budget = None if precision.max_error is None else float(precision.max_error)
    trials = [_trial(instance, free.best, clock)]
    if budget is None or trials[0].error <= max(budget, _ROUNDING_NOISE):
        return instance, free, Accuracy(budget, trials[0].error, False, trials)

    noise = _sensitivities(instance, budget, clock)
    passing, failing = 0, noise.used(free.best.sites)
    limit = int(failing * (budget / trials[0].error) ** 2)
    chosen: tuple[Instance, Solution, AccuracyTrial] | None = None
    for round_number in range(1, _ROUNDS + 1):
        if chosen is None and (round_number == _ROUNDS or clock.expired):
            limit = 0
        problem = instance.problem.adding(replace(noise, most=limit))
        solution = optimize(problem, [score(problem, s.sites) for s in known], clock, presolve)
        if solution.best is None:
            passing = limit  # too tight for the other constraints
        else:
            trials.append(_trial(instance, solution.best, clock))
            if trials[-1].error > max(budget, _ROUNDING_NOISE):
                failing = noise.used(solution.best.sites)
            else:
                chosen, passing = (replace(instance, problem=problem), solution, trials[-1]), limit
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


def _trial(instance: Instance, placed: Score, clock: Clock) -> AccuracyTrial:
    clock.report("Measuring the plan's error")
    retyped = sum(instance.candidates.sites[site].dtype != STORED for site in placed.sites.tolist())
    (error,) = _errors(instance, [placed.sites], clock)
    return AccuracyTrial(round(placed.total, 3), min(error, sys.float_info.max), retyped)


def _sensitivities(instance: Instance, budget: float, clock: Clock) -> Budget:
    """The outputs' squared error with one op at a time in another type, in whole units."""
    uses: dict[tuple[int, str], list[tuple[int, int]]] = {}
    for op, site in np.argwhere(instance.problem.usable).tolist():
        if (dtype := instance.candidates.sites[site].dtype) != STORED:
            uses.setdefault((op, dtype), []).append((op, site))
    placements = np.full((len(uses), instance.problem.op_count), CPU, np.int8)
    for placement, ((op, site), *_) in zip(placements, uses.values(), strict=True):
        placement[op] = site
    errors = _errors(instance, list(placements), clock, _SENSITIVITY_SAMPLES)
    scale = max(budget, _ROUNDING_NOISE)
    sizes = [1 + int(min(error / scale, 1000) ** 2 * _UNITS) for error in errors]
    return Budget("the error budget", None, 0, list(zip(sizes, uses.values(), strict=True)))


def _errors(
    instance: Instance, placements: list[Array], clock: Clock, *sample_limit: int
) -> list[float]:
    assert instance.request.precision is not None
    errors: list[float] = []
    while len(errors) < len(placements):
        if len(placements) > 1:
            clock.report(f"Measuring sensitivities: {len(errors):,} of {len(placements):,}")
        batch: list[bytes] = []
        for sites in placements[len(errors) :]:
            batch.append(model_bytes(lowered_model(instance, sites)))
            if len(batch[-1]) * len(batch) > _BATCH_BYTES:
                break
        errors += instance.request.precision.calibration.errors(batch, *sample_limit)
    return errors
