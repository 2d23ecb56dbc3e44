"""`tac-opt setup-phone`."""

import click

from tac_opt.base import InputError, printable
from tac_opt.cli.flags import option


@click.command("setup-phone")
@option("--target adb[:SERIAL]", "The phone.", default="adb")
@option("--from DIR", "Also push your own run_model, NPU libraries or other builds.", "folder")
def setup_phone(target: str, folder: str | None) -> None:
    """Fetch the programs that an Android phone lacks for verify and tune, and push them."""
    from tac_opt.runtime.targets.adb import Phone
    from tac_opt.runtime.targets.android_tools import set_up

    scheme, _, serial = target.strip().partition(":")
    if scheme.lower() != "adb":
        raise InputError(f"--target {target}: expected adb or adb:SERIAL")
    set_up(Phone(serial), folder, lambda line: click.echo(printable(line)))
