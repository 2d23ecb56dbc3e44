"""`tac-opt ops` and `tac-opt profiles`."""

from typing import Unpack

import click

from tac_opt.cli import flags, terminal
from tac_opt.schemas.settings import Settings, device_names


@click.command()
@click.argument("model")
@flags.selection
def ops(model: str, **settings: Unpack[Settings]) -> None:
    """List the ops, to write filters and pins from, and what each rule selects."""
    from tac_opt.constraints.loading import read_rules, rule_warnings
    from tac_opt.graph.dataflow import trace
    from tac_opt.hardwares.profile import load_profile
    from tac_opt.report.listing import op_lines
    from tac_opt.tflite.reader import read_model

    flow = trace(read_model(model))
    names = device_names(settings)
    devices = load_profile(settings["profile"], wanted=names or ()).select(names)
    rules = read_rules(flow, [device.name for device in devices], settings)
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
