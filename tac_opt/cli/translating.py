"""`tac-opt translate`, which takes the flags of upstream's `tac-translate`."""

from collections import deque
from typing import Any

import click

from tac_opt.cli import terminal
from tac_opt.cli.flags import Decorator, filters, option


class _LlvmStyleCommand(click.Command):
    """Respells flags for click: here they take one dash or two, and a bare boolean is true."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            spelling.lstrip("-"): flag
            for flag in self.params
            if isinstance(flag, click.Option)
            for spelling in flag.opts
        }
        waiting, respelt = deque(args), list[str]()
        while waiting and waiting[0] != "--":
            word = waiting.popleft()
            name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
            if not word.startswith("-") or (len(name) < 2 and name not in options):
                respelt.append(word)
            elif name not in options:
                respelt.append(f"--{name}")  # so that click names it whole, and suggests another
            elif equals:
                respelt += [options[name].opts[0], value]
            elif options[name].type is click.BOOL:
                has_value = bool(waiting) and waiting[0].lower() in ("true", "false")
                respelt += [options[name].opts[0], waiting.popleft() if has_value else "true"]
            else:
                respelt += [options[name].opts[0], *([waiting.popleft()] if waiting else [])]
        return super().parse_args(ctx, [*respelt, *waiting])


def _switch(name: str, meaning: str, default: bool = False) -> Decorator:
    return option(f"{name} [=BOOL]", meaning, type=click.BOOL, default=default)


@click.command(cls=_LlvmStyleCommand)
@click.argument("input", default="-")
@option("-o OUTPUT", "Where to write; - is standard output.", "output", default="-")
@option("--device-specs GPU,CPU", "Devices to use.  [default: GPU,CPU]")
@_switch("--input-mlir", "INPUT is MLIR of the TFL dialect.")
@_switch("--output-mlir", "Write MLIR with tac.* attributes.")
@_switch("--inline-subgraphs", "If false, MLIR keeps functions and alternatives.", default=True)
@_switch("--export-runtime-metadata", "Also write OUTPUT with the extension .rtmeta.")
@filters
def translate(**flags: Any) -> None:
    """Stand in for upstream's tac-translate, with the tac profile.

    Flags take one dash or two, and = or a space. INPUT defaults to standard input.
    """
    from tac_opt.export.translate import translation

    terminal.warn(translation.translate(translation.Translation(**flags)).plan.warnings)
