"""`tac-opt toolchain`."""

import sys
from collections.abc import Callable

import click

from tac_opt.base import InputError, printable, suggest
from tac_opt.base.clock import Progress
from tac_opt.cli import terminal
from tac_opt.cli.flags import option


@click.group()
def toolchain() -> None:
    """Fetch and list the vendors' compilers that `measure` asks."""


@toolchain.command("list")
def _list() -> None:
    """Say which compilers are installed."""
    from tac_opt.backends.registry import toolchains

    for name, tools in toolchains().items():
        click.echo(printable(f"{name:<9} {tools.state()}"))


@toolchain.command("install")
@click.argument("name")
@click.option(
    "--accept-licence", "--accept-license", is_flag=True, help="Accept without being asked."
)
@option("--sdk DIR", "Use your own Qualcomm AI Runtime SDK, and download nothing of Qualcomm's.")
def _install(name: str, accept_licence: bool, sdk: str | None) -> None:
    """Install the compiler NAME, which is qualcomm, into your cache."""
    from tac_opt.backends.registry import toolchains
    from tac_opt.backends.toolchain import Dialog

    if name.lower() not in (known := toolchains()):
        raise InputError(f"no toolchain is called {name!r}; {suggest(name, known)}")
    dialog = Dialog(
        say=lambda line: click.echo(printable(line)),
        warn=lambda line: terminal.warn([line]),
        steps=lambda: terminal.steps("Starting"),
        accept=(lambda _: None) if accept_licence else _ask,
    )
    known[name.lower()].install(dialog, sdk)


def _ask(licence_text: Callable[[Progress], str]) -> None:
    """Returns only if the user accepts."""
    while True:
        click.echo("Accept the licence? [y]es, [N]o, or download it to [r]ead first: ", nl=False)
        if (answer := sys.stdin.readline()).strip().lower() in ("y", "yes"):
            return
        if answer.strip().lower() not in ("r", "read"):
            click.echo(nl=not answer)
            raise InputError(
                "the licence was not accepted, so nothing is installed; "
                "a script can pass --accept-licence"
            )
        with terminal.steps("Starting") as progress:
            text = licence_text(progress)
        click.echo_via_pager("\n".join(map(printable, text.splitlines())))
