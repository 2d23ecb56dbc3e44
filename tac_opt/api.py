"""The functions behind the commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tac_opt.errors import InputError
from tac_opt.files import PathLike
from tac_opt.formulation.case import load_inputs, prepare
from tac_opt.plan import Plan
from tac_opt.planning.outcome import Outcome, decide
from tac_opt.settings import Settings, input_files
from tac_opt.solver.clock import Clock

if TYPE_CHECKING:
    from tac_opt.runtime.verification import Verification


def solve(model: PathLike, *, output: PathLike | None = None, **settings: Unpack[Settings]) -> Plan:
    """Places the ops of a `.tflite` file at the least cost, as `tac-opt solve` does.

    With `output`, also exports the plan to that folder.
    Raises InputError, InfeasibleError or TimeLimitError.
    """
    return solve_outcome(model, settings, output).plan


def explain(
    model: PathLike, *, ops: Sequence[str | int] = (), **settings: Unpack[Settings]
) -> Plan:
    """Like `solve`, and fills in the plan's `explanation`, as `tac-opt explain` does."""
    return solve_outcome(model, settings, None, [str(op) for op in ops]).plan


def solve_outcome(
    model: PathLike,
    settings: Settings,
    output: PathLike | None = None,
    explained_ops: Sequence[str] | None = None,
) -> Outcome:
    clock = start_clock(settings)
    clock.report("Reading the model" if not settings.get("calibration") else "Calibrating")
    inputs = load_inputs(model, settings)
    case = prepare(inputs, settings)
    if explained_ops is None:
        outcome = decide(case, Path(model).name, clock)
    else:
        from tac_opt.explaining.findings import gather
        from tac_opt.explaining.what_if import WhatIf, find_op

        places = [find_op(case, text) for text in explained_ops]
        outcome = decide(case, Path(model).name, clock)
        outcome.plan.explanation = gather(WhatIf(inputs, settings, outcome, clock), places)
    if output is not None:
        from tac_opt.export.folder import export

        clock.report("Exporting")
        export(outcome, output, [model, *input_files(settings)])
    return outcome


def verify(
    model: PathLike,
    folder: PathLike,
    *,
    inputs: PathLike | None = None,
    signature: str | None = None,
    seed: int = 0,
    calls: int = 3,
    time_limit: float | None = 60,
) -> "Verification":
    """Runs a model and the plan exported from it on the same inputs, as `tac-opt verify` does."""
    from tac_opt.runtime.isolation import run_isolated
    from tac_opt.runtime.verification import compare

    arguments = (model, folder, inputs, signature, seed, calls)
    return run_isolated(compare, *arguments, seconds=time_limit, what=f"running {model}")


def start_clock(settings: Settings) -> Clock:
    seconds = settings.get("time_limit")
    if seconds is not None and not seconds >= 0:
        raise InputError(f"--time-limit: {seconds} is not a number of seconds from 0 up")
    return Clock(seconds, settings.get("progress"))
