"""The flags that several commands share. Their values are the keys of `Settings`."""

import re
import tomllib
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from tac_opt.base import InputError
from tac_opt.schemas.settings import (
    DEFAULT_MAX_ERROR,
    DEFAULT_PROFILE,
    GPU_PRECISIONS,
    LANGUAGES,
    MAX_THREADS,
)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
Texts = tuple[str, ...]


class Command(click.Command):
    """Its help lists the flags by task."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (record := flag.get_help_record(ctx)):
                sections.setdefault(getattr(flag, "task", "Other"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def task(title: str, *decorators: Decorator) -> Decorator:
    """Flags that stand under one heading of a `Command`'s help."""

    def apply(command: Any) -> Callable[..., Any]:
        earlier = len(getattr(command, "__click_params__", ()))
        command = _together(*decorators)(command)
        for flag in command.__click_params__[earlier:]:
            flag.task = title
        return command  # type: ignore[no-any-return]

    return apply


def option(usage: str, meaning: str, *names: str, **settings: Any) -> Decorator:
    """`usage` is the flag and its placeholder, as `--help` shows them."""
    flag, _, metavar = usage.partition(" ")
    return click.option(flag, *names, metavar=metavar or None, help=meaning, **settings)


def opt_out(flag: str, meaning: str, name: str) -> Decorator:
    """A flag that turns off the setting `name`."""
    return option(flag, meaning, name, flag_value=False, default=True, show_default=False)


def _repeated(usage: str, meaning: str, name: str, parse: Callable[[Texts], object]) -> Decorator:
    return option(usage, meaning, name, multiple=True, callback=lambda _, __, texts: parse(texts))


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _overrides(texts: Texts) -> dict[str, object]:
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


def _caps(texts: Texts) -> dict[str, int]:
    caps = {}
    for text in texts:
        device, _equals, number = text.rpartition("=")
        if not number.strip().isdecimal():
            raise InputError(f"--max-partitions {text}: expected N or DEVICE=N, with N from 0 up")
        caps[device or "*"] = int(number[:18])
    return caps


def _shapes(texts: Texts) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        found = re.fullmatch(r"(.+)=\s*([0-9]{1,18}(\s*[,x]\s*[0-9]{1,18})*)\s*", text)
        if found is None:
            raise InputError(f"--input-shape {text}: expected NAME=SIZES, as in image=1,224,224,3")
        shapes[found[1]] = tuple(map(int, re.split("[,x]", found[2])))
    return shapes


input_shapes = _repeated(
    "--input-shape NAME=1,224,224,3", "Size a dynamic input.", "input_shapes", _shapes
)
filters = option("--filters FILE", "TacFilters, as text or binary protobuf.")
threads = option("--threads N", "CPU threads.", type=click.IntRange(1, MAX_THREADS), default=1)
json_output = option("--json FILE", "Write the result as JSON; - is standard output.", "json_path")
inputs = option("--inputs FILE.npz", "Real samples, by input name; else random ones.")
seed = option("--seed N", "For random inputs.", type=click.IntRange(0), default=0)
tolerance = option(
    "--tolerance X", "The relative error allowed on a device; else by its precision.", type=float
)


target = _together(
    option("--target local|ssh:HOST|adb[:SERIAL]", "The machine to run on.", default="local"),
    option("--remote-python PATH", "With ssh: the Python that has LiteRT; else python3."),
)


def gpu_precision(meaning: str, default: str = "auto") -> Decorator:
    names = [*dict.fromkeys([default, *GPU_PRECISIONS])]
    choice = click.Choice(names, case_sensitive=False)
    return option(f"--gpu-precision {'|'.join(names)}", meaning, type=choice, default=default)


def is_given(name: str) -> bool:
    """Whether the running command got that flag."""
    return click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT


deploy = _together(
    option(
        "--deploy FILE.tflite",
        "Write one file that makes the stock runtime follow the plan. A container is written back "
        "under a name such as fast.task.",
    ),
    inputs,
    option(
        "--runtime NAME",
        "What will load the file: compiled-model, interpreter, mediapipe, litert-lm, web or "
        "micro; else as the input implies. Repeatable.",
        multiple=True,
    ),
    option(
        "--language NAME",
        f"Of the lines for the app: {', '.join(LANGUAGES)}; else by the platform.",
        type=click.Choice([*LANGUAGES], case_sensitive=False),
    ),
    gpu_precision("What the GPU computes in; auto takes float16 only where that is shown safe."),
    input_shapes,
    option("--signature KEY", "Plan and export only this signature."),
    option("--compile", "With --deploy: run Qualcomm's compiler or Vela on it.", is_flag=True),
)
limits_of_the_file = _together(
    option(
        "--max-growth FACTOR",
        "The most that the file may grow, such as 1.5; for a fleet, 1.25 and 1 MB by default.",
        type=float,
    ),
    opt_out("--no-check", "Deploy without running the file.", "check"),
)
report = task(
    "Report",
    option("--verbose", "With --deploy: print all the details.", "-v", is_flag=True),
    option("--html FILE", "Write the report as one self-contained page."),
    json_output,
    option("--model-explorer PREFIX", "Write node data for Model Explorer."),
)
fleet = _together(
    option(
        "--fleet NAME[:WEIGHT],...",
        "Profiles that one file must serve. --deploy has a built-in mix, unless other flags "
        "describe one phone.",
    ),
    option(
        "--max-slowdown FACTOR",
        "How much slower than with the input a phone of the fleet may be, such as 1.01.",
        type=float,
    ),
    option(
        "--threads N",
        "The app's CPU threads; else the profile's, or in a fleet the better of 1 and 4.",
        type=click.IntRange(1, MAX_THREADS),
    ),
)
devices = _together(
    option(
        "--profile NAME_OR_FILE", f"Devices, op support and prices; {DEFAULT_PROFILE} by default."
    ),
    option("--devices GPU,CPU", "Devices to use, in greedy's order of preference."),
)
prices = _together(
    _repeated("--set DEVICE.KEY=VALUE", "Override one profile value.", "overrides", _overrides),
    option("--costs FILE", "Output of `measure`; overrides the estimates."),
    option(
        "--io-device DEVICE", "Where inputs and outputs live; 'free' ignores them.", default="CPU"
    ),
)
rules = _together(
    filters,
    option("--descriptor-set FILE", "Message types of text-form custom_options."),
    _repeated(
        "--pin SELECTOR=DEVICE",
        "Hold ops to a device: type:SUM, name:REGEX, index:7, index:7-12 or index:2:7.",
        "pins",
        tuple,
    ),
)
constraints = task(
    "Hold ops to devices",
    rules,
    _repeated(
        "--max-partitions [DEVICE=]N",
        "Cap the partitions of every accelerator, or of one, in each subgraph.",
        "max_partitions",
        _caps,
    ),
)
changes = task(
    "Allow or forbid changes",
    opt_out("--no-rewrites", "Every op keeps its form.", "rewrites"),
    option("--keep-types", "Every op keeps its stored inference type.", is_flag=True),
    option("--lossy-rewrites", "Also allow rewrites that lose accuracy.", is_flag=True),
    option("--calibration FILE.npz", "Sample inputs; lets float ops narrow."),
    option(
        "--max-error X",
        f"With it: bound the outputs' relative RMS error; {DEFAULT_MAX_ERROR} by default.",
        type=float,
    ),
    option("--io-type int8|uint8|int16", "With it: quantize the float inputs and outputs."),
)
export = option("--output DIR", "Export the plan as a file for each function.", "-o")
streams = _together(
    option(
        "--objective latency|throughput",
        "The time of one input, or the rate of a stream on all devices at once.",
        default="latency",
    ),
    option("--max-latency COST", "With throughput: the most that one input may take.", type=float),
)
gates = task(
    "Guard a build",
    option("--fail-above-total COST", "Then exit with code 5.", type=float),
    option("--fail-above-partitions N", "Then exit with code 5.", type=click.IntRange(0)),
    option(
        "--fail-below-accelerated PERCENT",
        "Exit with code 5 if less of the arithmetic is on accelerators.",
        type=float,
    ),
)
search = task(
    "Steer the search",
    option("--time-limit SECONDS", "Then return the best placement, with its gap.", type=float),
    option("--solver auto|cp-sat", "CP-SAT after the exact presolve, or alone.", default="auto"),
)
solving = _together(
    task("Deploy", deploy, limits_of_the_file),
    report,
    task("Choose the phones", fleet, devices, prices),
    constraints,
    changes,
    task("Export separate files", export, streams),
    gates,
    search,
)
