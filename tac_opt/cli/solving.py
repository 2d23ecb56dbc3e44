"""`tac-opt solve`."""

from typing import Unpack

import click

from tac_opt.cli import flags, terminal
from tac_opt.files import check_outputs
from tac_opt.settings import Settings, input_files


@click.command()
@click.argument("model")
@flags.solving
@flags.json_output
def solve(model: str, json_path: str | None, **settings: Unpack[Settings]) -> None:
    """Place the ops, and compare with the baselines."""
    from tac_opt.api import solve_outcome

    check_outputs([json_path], [model, *input_files(settings)])
    with terminal.live_status() as settings["progress"]:
        outcome = solve_outcome(model, settings)
    terminal.warn(outcome.plan.warnings)
    if json_path is not None:
        terminal.write_output(json_path, outcome.plan.to_json())
    if json_path != "-":
        from tac_opt.report.summary import print_summary

        print_summary(outcome, terminal.console())
