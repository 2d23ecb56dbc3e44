"""`tac-opt solve`, `explain` and `tune`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import click

from tac_opt.base import InputError, check_outputs, printable, write_bytes
from tac_opt.base.errors import GateError, TargetError
from tac_opt.base.files import real_path, split_at_file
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
    from tac_opt.planner.pipeline import Outcome
    from tac_opt.schemas.plan import Plan

_EXPLORER_VIEWS = ("device", "cost")


class _Outputs(NamedTuple):
    """The values of `flags.outputs`, but for those that are settings too."""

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


@click.command()
@click.argument("model")
@flags.solving
@flags.outputs
@flags.without_a_target
def solve(model: str, **options: Any) -> None:
    """Place the ops, and compare with the baselines."""
    _solve_and_report(model, options, None)


@click.command()
@click.argument("model")
@option("--op NAME_OR_INDEX", "Price moving this op.", "ops", multiple=True)
@flags.solving
@flags.outputs
@flags.without_a_target
def explain(model: str, ops: tuple[str, ...], **options: Any) -> None:
    """Say why ops are where they are, and what would help most."""
    _solve_and_report(model, options, ops)


@click.command()
@click.argument("model")
@flags.target
@flags.tolerance
@flags.threads
@flags.seed
@option("--max-trials N", "Right files to time.", type=click.IntRange(1), default=DEFAULT_TRIALS)
@opt_out("--no-timing", "Trust the prices, and keep the cheapest plan that is right.", "timing")
@option("--save-costs FILE", "For the corrected prices; else beside the deployed file.")
@option(
    "--run-time-limit SECONDS",
    "Give up on a file that runs longer.",
    type=float,
    default=DEFAULT_RUN_SECONDS,
)
@flags.solving
@flags.outputs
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


def _checked_outputs(model: str, options: dict[str, Any], others: list[Path]) -> _Outputs:
    """Takes them out of the `options`."""
    outputs = _Outputs(*(options.pop(name) for name in _Outputs._fields))
    settings = cast(Settings, options)
    if outputs.fail_above_total is not None and not outputs.fail_above_total >= 0:
        raise InputError(f"--fail-above-total: {outputs.fail_above_total} is not a cost from 0 up")
    if (least := outputs.fail_below_accelerated) is not None and not 0 <= least <= 100:
        raise InputError(f"--fail-below-accelerated: {least} is not a percentage from 0 to 100")
    paths = [outputs.json_path, outputs.html, outputs.output, *outputs.explorer_files.values()]
    check_outputs([*paths, settings.get("deploy"), *others], [model, *input_files(settings)])
    _spare_the_export(outputs)
    return outputs


def _report(model: str, outcome: Outcome, outputs: _Outputs) -> None:
    tuning = outcome.plan.tuning
    terminal.warn(outcome.plan.warnings)
    _write_views(outcome, outputs)
    if terminal.write_json(outputs.json_path, outcome.plan):
        from tac_opt.report.comparison import describe_export
        from tac_opt.report.deployment import print_deployment
        from tac_opt.report.findings import print_findings
        from tac_opt.report.summary import print_headline, print_summary
        from tac_opt.report.tuning import print_tuning

        if tuning is not None:
            print_tuning(outcome.plan, tuning, terminal.console())
        elif outcome.plan.explanation is None:
            print_summary(outcome, terminal.console())
        else:
            print_headline(outcome.plan, terminal.console())
            print_findings(outcome.plan, outcome.plan.explanation, terminal.console())
        if (folder := outputs.output) is not None:
            click.echo(describe_export(outcome.plan))
            _advise_verify(model, folder)
        print_deployment(outcome.plan, terminal.console())
        if (deployed := outcome.plan.deploy) and not deployed.compilation and not tuning:
            is_bare = deployed.file.lower().endswith(".tflite")
            file = Path(deployed.file, "" if is_bare else split_at_file(model)[1])
            _advise_verify(model, str(file))
    if tuning and tuning.error:
        raise TargetError(f"{tuning.error}; the best file so far was deployed")
    _check_gates(outcome.plan, outputs)


def _advise_verify(model: str, result: str) -> None:
    paths = (f"./{path}" if path.startswith("-") else path for path in (model, result))
    click.echo(printable(f"Check it with: {shlex.join(['tac-opt', 'verify', *paths])}"))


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


def _check_gates(plan: Plan, outputs: _Outputs) -> None:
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
        raise GateError("; ".join(passed))
