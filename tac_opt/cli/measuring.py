"""`tac-opt measure`, and `tac-opt toolchain` for the compilers that it asks."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tac_opt.base import InputError, amount, check_outputs, plural, printable, reporting, suggest
from tac_opt.base.clock import Progress
from tac_opt.cli import flags, terminal
from tac_opt.cli.flags import option

if TYPE_CHECKING:
    from tac_opt.measure.measurement import Measurement
    from tac_opt.model import Model, Shape
    from tac_opt.schemas.costs import Costs, DeviceCosts


def _device_names(text: str) -> list[str]:
    names = [name.strip().upper() for name in text.split(",")]
    if not all(name.isidentifier() for name in names):
        raise InputError(f"--devices {text}: expected names with commas between, as in CPU,GPU")
    return list(dict.fromkeys(names))


def _number(usage: str, meaning: str, within: click.FloatRange, default: float) -> flags.Decorator:
    def checked(_: click.Context, flag: click.Parameter, value: float) -> float:
        if math.isnan(value):  # which passes any range check
            raise InputError(f"{flag.opts[0]}: nan is not a number")
        return value

    return option(usage, meaning, type=within, default=default, callback=checked)


_SECONDS = click.FloatRange(0, 1e6, min_open=True)


@click.command()
@click.argument("model")
@option("--output FILE", "The cost file to write.", "-o", required=True)
@option(
    "--devices CPU,GPU",
    "Devices to time; by default, those present. With --import, the one profiled.",
    "named",
)
@option("--merge", "Keep the other devices of the existing cost file.", is_flag=True)
@flags.input_shapes
@flags.target
@flags.gpu_precision("What the GPU computes in.", "float32")
@flags.threads
@_number("--op-time-limit SECONDS", "Give up on an op that takes longer to measure.", _SECONDS, 30)
@option("--import FILE", "A benchmark_model op profile: text, CSV or proto.", "profile")
@option("--vela", "Take the device NPU from the estimates of Arm's Ethos-U compiler.", is_flag=True)
@option("--accelerator-config NAME", "With --vela: the NPU.", default="ethos-u55-128")
@_number("--clock-mhz MHZ", "With --vela: the NPU's clock.", click.FloatRange(1, 1e5), 500)
@option("--qualcomm", "Take the NPU's op support from Qualcomm's compiler.", is_flag=True)
@option("--chip NAME", "With --qualcomm: the Snapdragon's number.", default="SM8750")
def measure(model: str, output: str, named: str | None, merge: bool, **options: Any) -> None:
    """Time each op, import a phone's times, or ask an NPU's compiler, for solve --costs."""
    from tac_opt.runtime.true_shapes import read_sized_model

    devices, shapes = None if named is None else _device_names(named), options["input_shapes"]
    _check_flags(devices)
    _check_output(output, [model, options["profile"]])
    graph = read_sized_model(model, shapes)
    costs = _starting_costs(model, shapes, output if merge else None)
    with terminal.live_status("Reading", has_bar=True) as shown:
        measurement = _measured(graph, devices, options, shown or (lambda *_: None))
    terminal.warn(measurement.warnings)
    costs.devices |= measurement.devices
    if terminal.write_json(output, costs):
        for name, device in costs.devices.items():
            click.echo(printable(f"{name}: {_summary(device)}"))
        click.echo(printable(f"Wrote {output}"))


def _measured(
    model: Model, devices: list[str] | None, options: dict[str, Any], progress: Progress
) -> Measurement:
    """From the source that the `options` name."""
    if (profile := options["profile"]) is not None:
        from tac_opt.measure.importer.imported import import_profile

        return import_profile(model, profile, devices[0] if devices else "CPU")
    seconds = options["op_time_limit"]
    if options["vela"] or options["qualcomm"]:
        from tac_opt.backends.registry import toolchains
        from tac_opt.measure.compiled import ask_compiler

        name, chip = ("vela", "accelerator_config") if options["vela"] else ("qualcomm", "chip")
        tools, megahertz = toolchains()[name], options["clock_mhz"]
        compiler = tools.compiler(options[chip], seconds, f"--{name}", megahertz=megahertz)
        return ask_compiler(model, compiler, progress)
    from tac_opt.measure.stopwatch import Stopwatch
    from tac_opt.measure.timed import measure_on
    from tac_opt.runtime.targets.opening import open_target
    from tac_opt.runtime.targets.target import Patience

    patience = Patience(seconds, "see --op-time-limit")
    with open_target(
        options["target"], options["remote_python"], patience, ["compiled-model"]
    ) as machine:
        stopwatch = Stopwatch(machine, options["threads"], options["gpu_precision"] == "float16")
        return measure_on(stopwatch, model, devices, progress)


def _check_flags(devices: list[str] | None) -> None:
    given = flags.is_given
    sources = {"--import": "profile", "--vela": "vela", "--qualcomm": "qualcomm"}
    source, *others = [flag for flag, name in sources.items() if given(name)] or [""]
    if others:
        raise InputError(f"{source} and {others[0]} are two sources; run each alone, with --merge")
    if source == "--import" and devices and len(devices) > 1:
        raise InputError("a profile is of one device; name only that one with --devices")
    if source in ("--vela", "--qualcomm") and devices not in (None, ["NPU"]):
        raise InputError(f"{source} gives only the device NPU; leave --devices out")
    if source != "--qualcomm" and given("chip"):
        raise InputError("--chip needs --qualcomm")
    if source != "--vela" and (given("accelerator_config") or given("clock_mhz")):
        raise InputError("--accelerator-config and --clock-mhz need --vela")
    for name in ("threads", "target", "remote_python", "gpu_precision"):
        if source and given(name):
            raise InputError(f"--{name.replace('_', '-')} is for timing on a machine; leave it out")


def _check_output(output: str, inputs: list[str | None]) -> None:
    """Before minutes of measuring, not after."""
    with reporting(output, "write"):
        check_outputs([output], inputs)
        if Path(output).is_dir() or not Path(output).parent.is_dir():
            raise InputError(f"{output}: cannot write; name a file in a folder that exists")


def _starting_costs(model: str, input_shapes: dict[str, Shape], existing: str | None) -> Costs:
    from tac_opt.formulation.cost_file import file_sha256, load_costs
    from tac_opt.schemas.costs import Costs

    shapes = {name: list(shape) for name, shape in input_shapes.items()}
    if existing is None:
        name, digest = printable(Path(model).name), file_sha256(model)
        return Costs(model=name, model_sha256=digest, input_shapes=shapes, devices={})
    costs = load_costs(existing, model)
    if costs.input_shapes != shapes:
        raise InputError(
            f"{existing}: measured with the input shapes {costs.input_shapes or 'as stored'}; "
            "give the same --input-shape to --merge"
        )
    return costs


def _summary(device: DeviceCosts) -> str:
    from tac_opt.backends.registry import toolchain_behind

    times = [op.us for op in device.ops if op.us is not None]
    refused = sum(op.refusal is not None for op in device.ops)
    blank = sum(op.us is None and op.refusal is None for op in device.ops)
    parts = [f"{plural(len(times), 'op')} in {amount(sum(times))} us"]
    if (tools := toolchain_behind(device)) and tools.gives_times:
        parts[0] += " by the compiler's estimates"
    elif tools:
        parts, blank = [f"{plural(blank, 'op')} taken"], 0
    parts += [f"{refused:,} refused"] * bool(refused) + [f"{blank:,} with no figure"] * bool(blank)
    if device.forms:
        taken = sum(form.refusal is None for form in device.forms.values())
        parts.append(f"{taken:,} of {plural(len(device.forms), 'rewritten or retyped form')} taken")
    return f"{', '.join(parts)} ({device.source})"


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
    from tac_opt.backends.compiler import Dialog
    from tac_opt.backends.registry import toolchains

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
