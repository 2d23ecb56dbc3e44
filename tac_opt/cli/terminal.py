"""Results go to standard output; progress and warnings go to standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from tac_opt.base.files import write_bytes
from tac_opt.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console


def console(stderr: bool = False) -> Console:
    from rich.console import Console

    # Rich alone would keep bold and dim under NO_COLOR, and those are escape codes too.
    colours = None if os.environ.get("NO_COLOR") else "auto"
    return Console(stderr=stderr, color_system=colours, markup=False, highlight=False, emoji=False)  # type: ignore[arg-type]


def is_animated() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


@contextmanager
def live_status(first: str = "") -> Iterator[Callable[[str], None] | None]:
    """A spinner with the latest message and the time so far, on a terminal only."""
    if not is_animated():
        yield None
        return
    from rich import progress as columns

    text = columns.TextColumn("{task.description}", markup=False)
    parts = (columns.SpinnerColumn(), text, columns.TimeElapsedColumn())
    with columns.Progress(*parts, console=console(stderr=True), transient=True) as progress:
        task = progress.add_task(first)
        yield lambda message: progress.update(task, description=printable(message))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)


def write_json(path: str | None, document: object) -> bool:
    """Writes the result where `--json` asks. Returns whether standard output is still free."""
    from tac_opt.schemas.json_files import to_json

    if path == "-":
        click.echo(to_json(document).encode(), nl=False)
    elif path is not None:
        write_bytes(path, to_json(document).encode())
    return path != "-"
