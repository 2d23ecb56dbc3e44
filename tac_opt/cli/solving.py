"""`tac-opt solve`, `explain` and `tune`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote

import click

from tac_opt.base import InputError, PathLike, check_outputs, printable, reporting, write_bytes
from tac_opt.base.errors import GateError, TargetError
from tac_opt.base.files import real_path
from tac_opt.base.text import percent
from tac_opt.cli import flags, terminal
from tac_opt.cli.flags import opt_out, option
from tac_opt.schemas.settings import (
    DEFAULT_RUN_SECONDS,
    DEFAULT_TRIALS,
    Settings,
    TuneSettings,
    input_files,
    tuning_files,
)

if TYPE_CHECKING:
    from rich.console import Console

    from tac_opt.planner.pipeline import Outcome
    from tac_opt.schemas.plan import Plan
    from tac_opt.several import Task

_EXPLORER_VIEWS = ("device", "cost")


class _Outputs(NamedTuple):
    """The values of the flags that are no settings."""

    language: str | None
    verbose: bool
    json_path: str | None
    html: str | None
    model_explorer: str | None
    output: str | None
    fail_above_total: float | None
    fail_above_partitions: int | None
    fail_below_accelerated: float | None

    @property
    def explorer_files(self) -> dict[str, str]:
        views = _EXPLORER_VIEWS if self.model_explorer is not None else ()
        return {view: f"{self.model_explorer}.{view}.json" for view in views}

    @property
    def paths(self) -> list[str | None]:
        return [self.json_path, self.html, self.output, *self.explorer_files.values()]

    def for_one_of_several(self, name: str) -> _Outputs:
        """Pages and exports go into a folder. A member's name may hold a path."""
        own = quote(name, safe=" +,=@")
        return self._replace(
            json_path=None,
            html=self.html and str(Path(self.html, f"{own}.html")),
            model_explorer=self.model_explorer and f"{self.model_explorer}.{own}",
            output=self.output and str(Path(self.output, f"{own}.plan")),
        )


@click.command(cls=flags.Command)
@click.argument("model", metavar="MODEL...", nargs=-1, required=True)
@flags.solving
def solve(model: tuple[str, ...], **options: Any) -> None:
    """Rewrite a model, place its ops, and write the file to ship.

    \b
      tac-opt solve model.tflite --deploy fast.tflite
      tac-opt solve bundle.task --deploy fast.task
      tac-opt solve a.tflite b.tflite --deploy folder
    """
    from tac_opt.several import list_tasks

    tasks = list_tasks(model, cast(Settings, options))
    if len(tasks) > 1 or tasks[0].members:
        _solve_several(tasks, options)
    else:
        _solve_and_report(model[0], options, None)


@click.command(cls=flags.Command)
@click.argument("model")
@flags.task("Explain", option("--op NAME_OR_INDEX", "Price moving this op.", "ops", multiple=True))
@flags.solving
def explain(model: str, ops: tuple[str, ...], **options: Any) -> None:
    """Say why ops are where they are, and what would help most."""
    _solve_and_report(model, options, ops)


@click.command(cls=flags.Command)
@click.argument("model")
@flags.task("Deploy", flags.deploy)
@flags.task(
    "Run on a device",
    flags.target,
    flags.tolerance,
    flags.threads,
    flags.seed,
    option(
        "--max-trials N", "Right files to time.", type=click.IntRange(1), default=DEFAULT_TRIALS
    ),
    opt_out("--no-timing", "Trust the prices, and keep the cheapest plan that is right.", "timing"),
    option("--save-costs FILE", "For the corrected prices; else beside the deployed file."),
    option(
        "--run-time-limit SECONDS",
        "Give up on a file that runs longer.",
        type=float,
        default=DEFAULT_RUN_SECONDS,
    ),
)
@flags.report
@flags.task("Describe the device", flags.devices, flags.prices)
@flags.constraints
@flags.changes
@flags.task("Export separate files", flags.export)
@flags.gates
@flags.search
def tune(model: str, **options: Any) -> None:
    """Try the best plans on a real device, and deploy the fastest one that is right."""
    from tac_opt.api import tune_outcome

    settings = cast(TuneSettings, options)
    costs_file, fault_files = tuning_files(settings)
    kept = [costs_file, *chain(*fault_files)] if settings.get("deploy") else []
    outputs = _checked_outputs(model, options, kept)
    with terminal.steps("Tuning", has_bar=False) as settings["progress"]:
        outcome = tune_outcome(model, settings, outputs.output)
    _report(model, outcome, outputs)


def _solve_and_report(model: str, options: dict[str, Any], explain: Sequence[str] | None) -> None:
    from tac_opt.api import solve_outcome

    outputs, settings = _checked_outputs(model, options, []), cast(Settings, options)
    with terminal.live_status(logs_slow_steps=bool(settings.get("deploy"))) as settings["progress"]:
        outcome = solve_outcome(model, settings, outputs.output, explain)
    _report(model, outcome, outputs)


def _solve_several(tasks: list[Task], options: dict[str, Any]) -> None:
    from tac_opt.export.folder import export
    from tac_opt.report.several import print_several
    from tac_opt.several import solve_tasks

    outputs, settings = _taken_outputs(options), cast(Settings, options)
    sources = [*(task.path for task in tasks), *input_files(settings)]
    names = [name for task in tasks for name in task.members or [Path(task.path).name]]
    own = [path for name in names for path in outputs.for_one_of_several(name).paths]
    check_outputs([outputs.json_path, *own, *(task.deploy for task in tasks)], sources)
    details = terminal.console()
    details.begin_capture()  # so that they do not run into the progress

    def seen(name: str, outcome: Outcome) -> None:
        its = outputs.for_one_of_several(name)
        terminal.warn(f"{name}: {warning}" for warning in outcome.plan.warnings)
        if its.output is not None:
            export(outcome, its.output, sources)
        if its.html:
            with reporting(its.html, "write"):
                Path(its.html).parent.mkdir(parents=True, exist_ok=True)
        _write_views(outcome, its)
        if outputs.verbose:
            _print_details(outcome, details)
            details.print()

    with terminal.live_status(logs_slow_steps=bool(settings.get("deploy"))) as settings["progress"]:
        results = solve_tasks(tasks, settings, seen)
    captured = details.end_capture()
    if terminal.write_json(outputs.json_path, {"format": 1, "models": results}):
        click.echo(captured, nl=False)
        print_several(results, outputs.language, terminal.console())
    if failed := [result for result in results if result.error]:
        for result in failed:
            is_named = result.model in str(result.error)
            click.echo(
                printable(f"error: {f'{result.model}: ' * (not is_named)}{result.error}"), err=True
            )
        click.get_current_context().exit(failed[0].exit_code)
    for result in results:
        assert result.plan is not None
        _check_gates(result.plan, outputs, f"{result.model}: ")


def _checked_outputs(model: str, options: dict[str, Any], others: list[Path]) -> _Outputs:
    outputs, settings = _taken_outputs(options), cast(Settings, options)
    check_outputs(
        [*outputs.paths, settings.get("deploy"), *others], [model, *input_files(settings)]
    )
    _spare_the_export(outputs)
    return outputs


def _taken_outputs(options: dict[str, Any]) -> _Outputs:
    """Takes them out of the `options`."""
    outputs = _Outputs(*(options.pop(name) for name in _Outputs._fields))
    if outputs.language is not None and options["deploy"] is None:
        raise InputError("--language needs --deploy FILE.tflite, the file that the app loads")
    if outputs.fail_above_total is not None and not outputs.fail_above_total >= 0:
        raise InputError(f"--fail-above-total: {outputs.fail_above_total} is not a cost from 0 up")
    if (least := outputs.fail_below_accelerated) is not None and not 0 <= least <= 100:
        raise InputError(f"--fail-below-accelerated: {least} is not a percentage from 0 to 100")
    return outputs


def _report(model: str, outcome: Outcome, outputs: _Outputs) -> None:
    from tac_opt.backends.app_code import chosen_language
    from tac_opt.export.next_step import deployed_member, verify_command
    from tac_opt.report.brief import print_brief
    from tac_opt.report.comparison import describe_export

    plan, console = outcome.plan, terminal.console()
    terminal.warn(plan.warnings)
    written = plan.deploy.snippets if plan.deploy else {}
    if outputs.language and not chosen_language(written, outputs.language, ()):
        others = f", only in {', '.join(written)}" * bool(written)
        terminal.warn([f"this file has no lines in {outputs.language}{others}; see --runtime"])
    _write_views(outcome, outputs)
    if terminal.write_json(outputs.json_path, plan):
        is_brief = plan.deploy is not None and not (outputs.verbose or plan.explanation)
        if is_brief:
            print_brief(plan, outputs.language, console)
        else:
            _print_details(outcome, console)
        results: list[PathLike] = [*filter(None, [outputs.output])]
        if results:
            click.echo(describe_export(plan))
        if plan.deploy and not (is_brief or plan.deploy.compilation or plan.tuning):
            results.append(deployed_member(plan.deploy, model))
        for result in results:
            click.echo(printable(f"Check it with: {verify_command(model, result)}"))
    if plan.tuning and plan.tuning.error:
        raise TargetError(f"{plan.tuning.error}; the best file so far was deployed")
    _check_gates(plan, outputs)


def _print_details(outcome: Outcome, console: Console) -> None:
    from tac_opt.report.deployment import print_deployment
    from tac_opt.report.findings import print_findings
    from tac_opt.report.summary import print_headline, print_summary
    from tac_opt.report.tuning import print_tuning

    plan = outcome.plan
    if plan.tuning is not None:
        print_tuning(plan, plan.tuning, console)
    elif plan.explanation is None:
        print_summary(outcome, console)
    else:
        print_headline(plan, console)
        print_findings(plan, plan.explanation, console)
    print_deployment(plan, console)


def _spare_the_export(outputs: _Outputs) -> None:
    """Refuses a report that would replace a file of the export, or the folder that holds it."""
    if outputs.output is None:
        return
    from tac_opt.schemas.plan import PLAN_FILE, is_export_name

    folder = real_path(outputs.output)
    for name in filter(None, [outputs.json_path, outputs.html, *outputs.explorer_files.values()]):
        path = real_path(name)
        is_the_plan = name == outputs.json_path and path.name == PLAN_FILE  # the same bytes
        is_inside = path.parent == folder and is_export_name(path.name) and not is_the_plan
        if name != "-" and (is_inside or path in folder.parents):
            raise InputError(
                f"{name} is a part of the export to {outputs.output}; choose another name"
            )


def _write_views(outcome: Outcome, outputs: _Outputs) -> None:
    if outputs.html is not None:
        from tac_opt.report.html import render_html

        write_bytes(outputs.html, render_html(outcome).encode())
    if outputs.explorer_files:
        from tac_opt.report.explorer import node_data

        for view, document in node_data(outcome).items():
            terminal.write_json(outputs.explorer_files[view], document)


def _check_gates(plan: Plan, outputs: _Outputs, label: str = "") -> None:
    gates = [
        ("the total", plan.cost.total, outputs.fail_above_total),
        ("the partition count", sum(plan.partitions.values()), outputs.fail_above_partitions),
    ]
    passed = [
        f"{what}, {value:.15g}, is above the bound of {bound:.15g}"
        for what, value, bound in gates
        if bound is not None and value > bound
    ]
    share, least = 100 * (plan.accelerated or 0), outputs.fail_below_accelerated
    if least is not None and round(share, 9) < least:
        passed.append(
            f"the accelerated share of the arithmetic, {percent(share / 100)}, "
            f"is below the bound of {least:g}%"
        )
    if passed:
        raise GateError(label + "; ".join(passed))
