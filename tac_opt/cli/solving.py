"""`tac-opt solve`."""

from typing import Unpack

import click

from tac_opt.cli import flags, terminal
from tac_opt.files import check_outputs
from tac_opt.settings import Settings, input_files
from tac_opt.text import printable


@click.command()
@click.argument("model")
@flags.solving
@flags.json_output
@click.option("-o", "--output", metavar="DIR", help="Export the plan as files that run.")
def solve(
    model: str, json_path: str | None, output: str | None, **settings: Unpack[Settings]
) -> None:
    """Place the ops, and compare with the baselines."""
    from tac_opt.api import solve_outcome

    check_outputs([json_path, output], [model, *input_files(settings)])
    with terminal.live_status() as settings["progress"]:
        outcome = solve_outcome(model, settings, output)
    terminal.warn(outcome.plan.warnings)
    if terminal.write_json(json_path, outcome.plan):
        from tac_opt.report.summary import print_summary

        print_summary(outcome, terminal.console())
        if output is not None:
            click.echo(
                printable(f"Exported to {output}; check it with: tac-opt verify {model} {output}")
            )
