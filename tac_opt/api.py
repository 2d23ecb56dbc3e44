"""The functions behind the commands."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

from tac_opt.base import Clock, InputError, PathLike, check_outputs
from tac_opt.base.errors import TargetError
from tac_opt.base.files import check_writable
from tac_opt.formulation.constraints.pins import find_op
from tac_opt.formulation.load import load_request
from tac_opt.formulation.loaders import named_runtimes
from tac_opt.formulation.request import Request
from tac_opt.planner.pipeline import Outcome, make_plan
from tac_opt.planner.precision import at_one_precision
from tac_opt.planner.search import cost_of_one_file
from tac_opt.schemas.plan import Plan
from tac_opt.schemas.settings import (
    DEFAULT_RUN_SECONDS,
    DEFAULT_TRIALS,
    VERIFIED_ERROR,
    Settings,
    TuneSettings,
    asked_precision,
    asked_threads,
    checked_error,
    device_names,
    input_files,
    profile_name,
    tuning_files,
)

if TYPE_CHECKING:
    from tac_opt.checking.tally import Verification
    from tac_opt.checking.target_check import Checker
    from tac_opt.runtime.targets.target import Patience

_NOT_FOR_TUNE = {"fleet": "--fleet", "max_growth": "--max-growth", "max_slowdown": "--max-slowdown"}
_OWN_FILE = "The explanation is of the best file for {} alone, and not of the fleet's."


def solve(model: PathLike, *, output: PathLike | None = None, **settings: Unpack[Settings]) -> Plan:
    """Places the ops of a `.tflite` file at the least cost, as `tac-opt solve` does.

    With `output`, also exports the plan to that folder. With `deploy`, writes that one file.
    Raises InputError, InfeasibleError or TimeLimitError; or MismatchError if no file is right.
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
    """Like `solve`, but returns what `render_html` and `node_data` take. Its `plan` is the plan."""
    clock, file = _clock(settings), settings.get("deploy")
    if settings.get("compile") and file is None:
        raise InputError("--compile needs --deploy FILE.tflite, the file to write")
    request = load_request(model, settings, clock)
    if file is not None:
        from tac_opt.export.deployment import check_deployable

        check_outputs([file, output], [model, *input_files(settings)])
        check_deployable(request, file, output)
    asked_about = [find_op(request.flow, text) for text in explained_ops or ()]
    if file is None:
        outcome = make_plan(request, clock)
    else:
        outcome = _deployed(request, model, file, settings, clock)
    if explained_ops is not None:
        from tac_opt.planner.whatif import gather

        shared = outcome.found.shared
        own = make_plan(shared.own.instance.request, clock).found if shared else outcome.found
        outcome.plan.explanation = gather(own, asked_about, clock)
        outcome.plan.notes += [_OWN_FILE.format(outcome.plan.profile)] * bool(shared)
    _export(outcome, output, [model, *input_files(settings)], clock)
    return outcome


def _deployed(
    request: Request, model: PathLike, file: PathLike, settings: Settings, clock: Clock
) -> Outcome:
    """Plans, checks and writes. The time limit is for each search, and not for the check."""
    from tac_opt.checking.inspection import Inspector
    from tac_opt.checking.repair import right_outcome
    from tac_opt.export.deployment import deploy
    from tac_opt.export.next_step import next_step

    def plan_again(simpler: Request) -> Outcome:
        return make_plan(simpler, _clock(settings))

    with tempfile.TemporaryDirectory() as folder:
        inspector = None
        if settings.get("check", True):
            inspector = Inspector(request, model, settings.get("inputs"), Path(folder), clock)
        first = make_plan(request, clock)
        outcome, inspection, repairs = right_outcome(request, first, plan_again, inspector)
        extra_cost = cost_of_one_file(outcome.found, _clock(settings))
        clock.report("Compiling" if (compiled := bool(settings.get("compile"))) else "Deploying")
        deployment = deploy(outcome, file, compiled, extra_cost, inspection.file)
    deployment.checks, deployment.repairs = inspection.checks, repairs
    deployment.next_step = next_step(outcome.plan, model)
    return outcome


def tune(
    model: PathLike, *, output: PathLike | None = None, **settings: Unpack[TuneSettings]
) -> Plan:
    """Writes to `deploy` the file that ran fastest and right on a target, as `tac-opt tune` does.

    Raises like `solve`, or TargetError: after writing the best file so far, if there is one.
    """
    plan = tune_outcome(model, settings, output).plan
    if plan.tuning and plan.tuning.error:
        raise TargetError(plan.tuning.error)
    return plan


def tune_outcome(
    model: PathLike, settings: TuneSettings, output: PathLike | None = None
) -> Outcome:
    """Like `tune`, but returns what `render_html` takes, also if the target was lost midway."""
    from tac_opt.export.deployment import check_deployable
    from tac_opt.export.next_step import next_step
    from tac_opt.measure.tuning.session import tune_on
    from tac_opt.measure.tuning.tuner import Order
    from tac_opt.runtime.targets.target import Patience

    if (file := settings.get("deploy")) is None:
        raise InputError("tune needs --deploy FILE.tflite, the file to write")
    if (trials := settings.get("max_trials", DEFAULT_TRIALS)) < 1:
        raise InputError(f"--max-trials: {trials} would try nothing; ask for 1 or more")
    clock, (costs_file, fault_files) = _clock(settings), tuning_files(settings)
    seconds = _seconds(settings.get("run_time_limit", DEFAULT_RUN_SECONDS), "--run-time-limit")
    tuning_keys = TuneSettings.__optional_keys__ - Settings.__optional_keys__
    solving = cast(Settings, {k: v for k, v in settings.items() if k not in tuning_keys})
    for flag in (flag for key, flag in _NOT_FOR_TUNE.items() if settings.get(key) is not None):
        raise InputError(f"tune times files on one device, and has no {flag}; use `tac-opt solve`")
    solving |= Settings(profile=profile_name(solving))  # and not the built-in fleet
    solving.pop("threads", None)  # they are the target's, whose times correct any profile
    sources = [model, *input_files(settings)]
    check_outputs([file, output, costs_file, *chain(*fault_files)], sources)
    check_writable(file)
    check_writable(costs_file)
    asked = settings.get("inputs"), settings.get("seed", 0), trials, settings.get("timing", True)
    order = Order(model, file, costs_file, fault_files, *asked)
    with _checker(settings, Patience(seconds, "see --run-time-limit", clock)) as checker:
        if checker.target.runtime == "interpreter" and not settings.get("runtime"):
            solving["runtime"] = checker.target.runtime  # the only one that the phone can check
        request = replace(load_request(model, solving, clock), threads_are_fixed=True)
        check_deployable(request, file, output)
        request = at_one_precision(request, clock)
        checker.float16 = (asked_precision(settings) or request.gpu_precision) == "float16"
        outcome = tune_on(checker, request, solving, order, clock)
    assert outcome.plan.deploy is not None
    outcome.plan.warnings += checker.caveats
    outcome.plan.deploy.next_step = next_step(outcome.plan, model)
    _export(outcome, output, sources, clock)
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
    max_error: float = VERIFIED_ERROR,
    on_devices: bool = False,
    devices: Sequence[str] | str | None = None,
    target: str = "local",
    remote_python: str | None = None,
    gpu_precision: str = "auto",
    tolerance: float | None = None,
    runtime: str | None = None,
) -> "Verification":
    """Runs a model and its export or deployed file on the same inputs, as `tac-opt verify` does.

    That is on the CPU. With `on_devices`, the plan also runs on the target's accelerators.
    """
    from tac_opt.base.isolation import run_isolated
    from tac_opt.checking.cpu_check import compare

    is_chosen = target != "local" or any(x is not None for x in (devices, remote_python, tolerance))
    if is_chosen and not on_devices:
        raise InputError("--devices, --target, --remote-python and --tolerance need --on-devices")
    if runtime is not None and not target.strip().lower().startswith("adb"):
        raise InputError("--runtime needs --on-devices --target adb")
    isolated = partial(run_isolated, seconds=time_limit, what=f"running {model}")
    asked = (inputs, signature, seed, calls)
    checked_error(max_error)

    def on_cpu() -> "Verification":
        return isolated(compare, model, folder, *asked, max_error)

    if not on_devices:
        return on_cpu()
    from tac_opt.checking.feeds import draw_feeds
    from tac_opt.checking.on_devices import with_devices
    from tac_opt.runtime.deployed import stored_precision
    from tac_opt.runtime.targets.target import Patience

    where = TuneSettings(
        target=target, remote_python=remote_python, gpu_precision=gpu_precision, tolerance=tolerance
    )
    precision, where["runtime"] = asked_precision(where) or stored_precision(folder), runtime
    with _checker(where, Patience(time_limit, "allow a longer --time-limit")) as checker:
        checker.float16 = precision == "float16"
        names = device_names({"devices": devices})
        return with_devices(
            on_cpu(), folder, checker, names, lambda *source: isolated(draw_feeds, *source, *asked)
        )


@contextmanager
def _checker(settings: TuneSettings, patience: "Patience") -> Iterator["Checker"]:
    from tac_opt.checking.target_check import Checker
    from tac_opt.runtime.targets.hosted import LocalTarget
    from tac_opt.runtime.targets.opening import open_target

    threads = asked_threads(settings) or 1
    if (tolerance := settings.get("tolerance")) is not None and not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance: {tolerance} is not a relative error above 0, such as 0.1")
    address, python = settings.get("target", "local"), settings.get("remote_python")
    runtimes = [runtime.name for runtime in named_runtimes(settings.get("runtime") or ())]
    with open_target(address, python, patience, runtimes) as target, LocalTarget(patience) as host:
        yield Checker(target, host, threads, tolerance=tolerance)


def _clock(settings: Settings) -> Clock:
    return Clock(_seconds(settings.get("time_limit"), "--time-limit"), settings.get("progress"))


def _seconds(seconds: float | None, flag: str) -> float | None:
    if seconds is not None and not seconds >= 0:
        raise InputError(f"{flag}: {seconds} is not a number of seconds from 0 up")
    return seconds


def _export(
    outcome: Outcome, output: PathLike | None, sources: list[PathLike | None], clock: Clock
) -> None:
    if output is not None:
        from tac_opt.export.folder import export

        clock.report("Exporting")
        export(outcome, output, sources)
