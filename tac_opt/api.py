"""The functions behind the commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from tac_opt.base import Clock, InputError, PathLike, check_outputs
from tac_opt.constraints.pins import find_op
from tac_opt.formulation.request import load_request
from tac_opt.planner.pipeline import Outcome, make_plan
from tac_opt.planner.search import cost_of_one_file
from tac_opt.schemas.plan import Plan
from tac_opt.schemas.settings import Settings, input_files

if TYPE_CHECKING:
    from tac_opt.runtime.verification import Verification


def solve(model: PathLike, *, output: PathLike | None = None, **settings: Unpack[Settings]) -> Plan:
    """Places the ops of a `.tflite` file at the least cost, as `tac-opt solve` does.

    With `output`, also exports the plan to that folder. With `deploy`, writes that one file.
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
    """Like `solve`, but returns what `render_html` and `node_data` take. Its `plan` is the plan."""
    if (seconds := settings.get("time_limit")) is not None and not seconds >= 0:
        raise InputError(f"--time-limit: {seconds} is not a number of seconds from 0 up")
    clock = Clock(seconds, settings.get("progress"))
    clock.report("Reading the model")
    file = settings.get("deploy")
    if settings.get("compile") and file is None:
        raise InputError("--compile needs --deploy FILE.tflite, the file to write")
    request = load_request(model, settings, clock)
    if file is not None:
        from tac_opt.export.deployment import check_deployable, deploy

        check_outputs([file, output], [model, *input_files(settings)])
        check_deployable(request, model, file, output)
    asked_about = [find_op(request.flow, text) for text in explained_ops or ()]
    outcome = make_plan(request, clock)
    if explained_ops is not None:
        from tac_opt.whatif import gather

        outcome.plan.explanation = gather(outcome.found, asked_about, clock)
    if file is not None:
        extra_cost, compiled = cost_of_one_file(outcome.found, clock), bool(settings.get("compile"))
        clock.report("Compiling" if compiled else "Deploying")
        deploy(outcome, model, file, compiled, extra_cost)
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
    """Runs a model and its export or deployed file on the same inputs, as `tac-opt verify` does."""
    from tac_opt.base.isolation import run_isolated
    from tac_opt.runtime.deployed import is_deployed_file
    from tac_opt.runtime.file_verification import compare_file
    from tac_opt.runtime.verification import compare

    arguments = (model, folder, inputs, signature, seed, calls)
    check = compare_file if is_deployed_file(folder) else compare
    return run_isolated(check, *arguments, seconds=time_limit, what=f"running {model}")
