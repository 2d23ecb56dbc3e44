"""The flags that several commands share. Their values are the keys of `Settings`."""

import re
import tomllib
from collections.abc import Callable
from typing import Any

import click

from tac_opt.base.errors import InputError
from tac_opt.schemas.settings import DEFAULT_PROFILE, SOLVERS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _overrides(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, object]:
    overrides = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--set {text}: expected DEVICE.KEY=VALUE, as in GPU.launch_cost=500")
        try:
            overrides[key] = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            overrides[key] = value  # a bare word, which the shell has stripped of its quotes
    return overrides


def _caps(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    caps = {}
    for text in texts:
        device, _equals, number = text.rpartition("=")
        if not number.strip().isdecimal():
            raise InputError(f"--max-partitions {text}: expected N or DEVICE=N, with N from 0 up")
        caps[device or "*"] = int(number[:18])
    return caps


def _shapes(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        if (
            found := re.fullmatch(r"(.+)=\s*([0-9]{1,18}(\s*[,x]\s*[0-9]{1,18})*)\s*", text)
        ) is None:
            raise InputError(f"--input-shape {text}: expected NAME=SIZES, as in image=1,224,224,3")
        shapes[found[1]] = tuple(map(int, re.split("[,x]", found[2])))
    return shapes


input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    callback=_shapes,
    metavar="NAME=1,224,224,3",
    help="Size a dynamic input.",
)
devices = click.option(
    "--devices", metavar="GPU,CPU", help="Devices to use, in greedy's order of preference."
)
profile = click.option(
    "--profile",
    default=DEFAULT_PROFILE,
    show_default=True,
    metavar="NAME_OR_FILE",
    help="Devices, op support and prices.",
)
selection = _together(
    click.option("--filters", metavar="FILE", help="TacFilters, as text or binary protobuf."),
    click.option(
        "--descriptor-set", metavar="FILE", help="Message types of text-form custom_options."
    ),
    click.option(
        "--pin",
        "pins",
        multiple=True,
        metavar="SELECTOR=DEVICE",
        help="Hold ops to a device: type:SUM, name:REGEX, index:7, index:7-12 or index:2:7.",
    ),
    profile,
    devices,
)
solving = _together(
    selection,
    click.option(
        "--set",
        "overrides",
        multiple=True,
        callback=_overrides,
        metavar="DEVICE.KEY=VALUE",
        help="Override one profile value.",
    ),
    click.option(
        "--max-partitions",
        multiple=True,
        callback=_caps,
        metavar="[DEVICE=]N",
        help="Cap the partitions of every accelerator, or of one, in each subgraph.",
    ),
    click.option(
        "--io-device",
        default="CPU",
        metavar="DEVICE",
        help="Where inputs and outputs live; 'free' ignores them.  [default: CPU]",
    ),
    click.option("--costs", metavar="FILE", help="Output of `measure`; overrides the estimates."),
    input_shapes,
    click.option("--keep-types", is_flag=True, help="Every op keeps its stored inference type."),
    click.option(
        "--no-rewrites", "rewrites", flag_value=False, default=True, help="Every op keeps its form."
    ),
    click.option("--lossy-rewrites", is_flag=True, help="Also allow rewrites that lose accuracy."),
    click.option("--calibration", metavar="FILE.npz", help="Sample inputs; lets float ops narrow."),
    click.option(
        "--max-error", type=float, metavar="X", help="Bound the outputs' relative RMS error."
    ),
    click.option(
        "--solver",
        type=click.Choice(SOLVERS, case_sensitive=False),
        default="auto",
        help="CP-SAT after the exact presolve, or alone.  [default: auto]",
    ),
    click.option(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="Then return the best placement so far, with its gap.",
    ),
)
json_output = click.option(
    "--json", "json_path", metavar="FILE", help="Write the result as JSON; - is standard output."
)
outputs = _together(
    json_output,
    click.option("--html", metavar="FILE", help="Write the report as one self-contained page."),
    click.option("--model-explorer", metavar="PREFIX", help="Write node data for Model Explorer."),
    click.option("-o", "--output", metavar="DIR", help="Export the plan as files that run."),
    click.option("--fail-above-total", type=float, metavar="COST", help="Then exit with code 5."),
    click.option(
        "--fail-above-partitions",
        type=click.IntRange(0),
        metavar="N",
        help="Then exit with code 5.",
    ),
)
