"""The functions behind the commands."""

from pathlib import Path
from typing import Unpack

from tac_opt.case import prepare
from tac_opt.errors import InputError
from tac_opt.files import PathLike
from tac_opt.outcome import Outcome, decide
from tac_opt.plan import Plan
from tac_opt.settings import Settings
from tac_opt.solver.clock import Clock
from tac_opt.tflite.reader import read_model


def solve(model: PathLike, **settings: Unpack[Settings]) -> Plan:
    """Places the ops of a `.tflite` file at the least cost, as `tac-opt solve` does.

    Raises InputError, InfeasibleError or TimeLimitError.
    """
    return solve_outcome(model, settings).plan


def solve_outcome(model: PathLike, settings: Settings) -> Outcome:
    clock = start_clock(settings)
    clock.report("Reading the model")
    return decide(prepare(read_model(model), settings), Path(model).name, clock)


def start_clock(settings: Settings) -> Clock:
    seconds = settings.get("time_limit")
    if seconds is not None and not seconds >= 0:
        raise InputError(f"--time-limit: {seconds} is not a number of seconds from 0 up")
    return Clock(seconds, settings.get("progress"))
