"""`tac-opt ops`, `tac-opt profiles` and `tac-opt diff`."""

from typing import Unpack

import click

from tac_opt.base import check_outputs
from tac_opt.cli import flags, terminal
from tac_opt.schemas.settings import Settings, device_names, profile_name


@click.command()
@click.argument("model")
@flags.rules
@flags.devices
def ops(model: str, **settings: Unpack[Settings]) -> None:
    """List the ops, to write filters and pins from, and what each rule selects."""
    from tac_opt.formulation.constraints.loading import read_rules, rule_warnings
    from tac_opt.graph.dataflow import trace
    from tac_opt.hardwares.profile import load_profile
    from tac_opt.report.listing import op_lines
    from tac_opt.tflite.reader import read_model

    flow = trace(read_model(model))
    names = device_names(settings)
    devices = load_profile(profile_name(settings), wanted=names or ()).select(names)
    rules = read_rules(flow, devices, settings)
    click.echo("\n".join(op_lines(flow, rules)))
    terminal.warn(rule_warnings(rules, flow))


@click.command()
@click.argument("name", required=False)
def profiles(name: str | None) -> None:
    """List the built-in profiles, or print one as a file to edit."""
    from tac_opt.hardwares.profile import built_in_profiles, load_profile, profile_text
    from tac_opt.report.style import table

    if name is not None:
        click.echo(profile_text(name), nl=False)
        return
    rows = table("profile", "devices", "unit", "description")
    for profile in map(load_profile, built_in_profiles()):
        rows.add_row(profile.name, ",".join(profile.devices), profile.unit, profile.description)
    terminal.console().print(rows)


@click.command()
@click.argument("before")
@click.argument("after")
@flags.json_output
def diff(before: str, after: str, json_path: str | None) -> None:
    """Say what changed between two plans, each a JSON file or an exported folder."""
    from tac_opt.report.difference import print_difference
    from tac_opt.schemas.difference import diff as compare
    from tac_opt.schemas.plan import plan_file

    check_outputs([json_path], [plan_file(before), plan_file(after)])
    difference = compare(before, after)
    if terminal.write_json(json_path, difference):
        print_difference(difference, terminal.console())
