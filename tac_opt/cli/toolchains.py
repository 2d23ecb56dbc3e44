"""`tac-opt toolchain`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from tac_opt.base import InputError, printable, suggest
from tac_opt.cli import terminal
from tac_opt.cli.flags import option

if TYPE_CHECKING:
    from tac_opt.backends.qualcomm.toolchain import Installation

_CHECK_SECONDS = 60
_LICENCE = """\
Qualcomm's compiler is not part of tac-opt. Its libraries come from Qualcomm's own package
{project} {release}, under Qualcomm's AI Stack License. In short, and in tac-opt's words:

  - You may use them to develop your applications, and for benchmarking.
  - You may not distribute them on their own, or reverse engineer them.
  - Some uses are forbidden, such as social scoring and predictive policing.
  - Downloading or using them binds you to the full text, which comes with them.

The download is 120 MB, and as much stays in {folder}.
"""


@click.group()
def toolchain() -> None:
    """Fetch and list the vendors' compilers that `measure` asks."""


@toolchain.command("list")
def _list() -> None:
    """Say which compilers are installed."""
    from tac_opt.backends.ethos_u import compiler as vela
    from tac_opt.backends.qualcomm import toolchain as qualcomm

    cached, release = qualcomm.cached_toolchain(), vela.installed_version()
    states = {
        "qualcomm": f"installed: {cached.describe()}, in {cached.folder}"
        if cached.is_complete
        else f"not installed: {qualcomm.HOW_TO_INSTALL}",
        "vela": f"installed: Vela {release}"
        if release
        else f"not installed: {vela.HOW_TO_INSTALL}",
    }
    for name, state in states.items():
        click.echo(printable(f"{name:<9} {state}"))


@toolchain.command("install")
@click.argument("name")
@click.option(
    "--accept-licence", "--accept-license", is_flag=True, help="Accept without being asked."
)
@option("--sdk DIR", "Use your own Qualcomm AI Runtime SDK, and download nothing of Qualcomm's.")
def _install(name: str, accept_licence: bool, sdk: str | None) -> None:
    """Install the compiler NAME, which is qualcomm, into your cache."""
    from tac_opt.backends.ethos_u import compiler as vela
    from tac_opt.backends.qualcomm import toolchain as tools
    from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm
    from tac_opt.base.isolation import NativeError

    if name.lower() == "vela":
        raise InputError(f"Vela is a Python package; {vela.HOW_TO_INSTALL}")
    if name.lower() != "qualcomm":
        raise InputError(f"no toolchain is called {name!r}; {suggest(name, ['qualcomm'])}")
    tools.require_platform()
    cached, libraries = tools.cached_toolchain(), None if sdk is None else tools.sdk_libraries(sdk)
    if libraries is None and cached.is_complete and not cached.libraries.is_symlink():
        try:
            Qualcomm(cached, DEFAULT_CHIP, _CHECK_SECONDS).check()
        except NativeError as error:
            terminal.warn([f"{error}; installing it again"])
        else:
            click.echo(printable(f"Already installed: {cached.describe()}, in {cached.folder}"))
            return
    with tools.installation() as installation:
        if libraries is None:
            click.echo(_LICENCE.format(**tools.QNN._asdict(), folder=printable(str(cached.folder))))
            if not accept_licence:
                _ask(installation)
        with terminal.steps("Starting") as progress:
            installation.unpack(libraries, progress)
            progress("Trying the compiler", 0, 1)
            Qualcomm(installation.staged, DEFAULT_CHIP, _CHECK_SECONDS).check()
        installation.finish()
    click.echo(printable(f"Installed {cached.describe()} in {cached.folder}"))
    if libraries is None:
        click.echo(printable(f"The licence is {cached.licence}"))
    click.echo("Ask it about a model with: tac-opt measure MODEL --qualcomm -o costs.json")


def _ask(installation: Installation) -> None:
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
            text = installation.licence_text(progress)
        click.echo_via_pager("\n".join(map(printable, text.splitlines())))
