"""The command line. Commands import their work only when they run, to keep `--help` instant."""

import gc
import io
import signal
import sys
from typing import Any

import click

from tac_opt.base import TacOptError, printable
from tac_opt.cli import inspecting, measuring, phones, running, solving, translating

_STYLE = {"help_option_names": ["-h", "--help"], "show_default": True}


_FIRST = ("solve", "explain", "verify", "tune")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_FIRST, *(name for name in super().list_commands(ctx) if name not in _FIRST)]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TacOptError as error:
            message = "\n".join(map(printable, error.lines))
            click.echo(f"error: {message}", err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings=_STYLE)
@click.version_option(package_name="tac-opt", prog_name="tac-opt")
def cli() -> None:
    """Make a .tflite model right and fast on phones and boards.

    \b
    Start with: tac-opt solve model.tflite --deploy fast.tflite
    """


for _module in (inspecting, measuring, phones, running, solving, translating):
    for _name, _command in vars(_module).items():
        if isinstance(_command, click.Command) and not _name.startswith("_"):
            cli.add_command(_command)


def main() -> None:
    # A graph is millions of long-lived objects and no garbage; rescanning them doubles the time.
    gc.set_threshold(2_000_000)
    # Unwind on SIGTERM as on Ctrl-C, so that no scratch file or child process outlives us.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for terminals that lack µ, or a name's script
    cli(prog_name="tac-opt")
