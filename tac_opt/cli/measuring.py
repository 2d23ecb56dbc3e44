"""`tac-opt measure`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from tac_opt.base.errors import InputError
from tac_opt.base.files import check_outputs, reporting, write_bytes
from tac_opt.base.text import amount, plural, printable
from tac_opt.cli import flags, terminal

if TYPE_CHECKING:
    from tac_opt.measure.verdicts import Progress
    from tac_opt.schemas.costs import Costs, DeviceCosts


def _device_names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = [name.strip().upper() for name in text.split(",")]
    if not all(name.isidentifier() for name in names):
        raise InputError(f"--devices {text}: expected names with commas between, as in CPU,GPU")
    return list(dict.fromkeys(names))


def _number(_: click.Context, option: click.Parameter, value: float) -> float:
    if math.isnan(value):  # which passes any range check
        raise InputError(f"{option.opts[0]}: nan is not a number")
    return value


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FILE", help="The cost file to write.")
@click.option(
    "--devices",
    callback=_device_names,
    metavar="CPU,GPU",
    help="Devices to time; by default, those present. With --import, the one profiled.",
)
@click.option("--merge", is_flag=True, help="Keep the other devices of the existing cost file.")
@flags.input_shapes
@click.option(
    "--threads", type=click.IntRange(1, 256), default=1, help="CPU threads.  [default: 1]"
)
@click.option(
    "--op-time-limit",
    type=click.FloatRange(0, 1e6, min_open=True),
    callback=_number,
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="Give up on an op that takes longer to measure.",
)
@click.option(
    "--import", "profile", metavar="FILE", help="A benchmark_model op profile: text, CSV or proto."
)
@click.option("--vela", is_flag=True, help="Take the device NPU from Arm's Ethos-U compiler.")
@click.option(
    "--accelerator-config",
    default="ethos-u55-128",
    show_default=True,
    metavar="NAME",
    help="With --vela: the NPU.",
)
@click.option(
    "--clock-mhz",
    type=click.FloatRange(1, 1e5),
    callback=_number,
    default=500,
    show_default=True,
    metavar="MHZ",
    help="With --vela: the NPU's clock.",
)
def measure(
    model: str,
    output: str,
    devices: list[str] | None,
    merge: bool,
    input_shapes: dict[str, tuple[int, ...]],
    threads: int,
    op_time_limit: float,
    profile: str | None,
    vela: bool,
    accelerator_config: str,
    clock_mhz: float,
) -> None:
    """Time each op on this machine, or import a phone's or Vela's figures, for solve --costs."""
    from tac_opt.runtime.resizing import read_sized_model
    from tac_opt.schemas.json_files import to_json

    _check_flags(devices, profile is not None, vela)
    _check_output(output, [model, profile])
    graph = read_sized_model(model, input_shapes)
    costs = _starting_costs(model, input_shapes, output if merge else None)
    with _progress_bar() as progress:
        if profile is not None:
            from tac_opt.measure.imported import import_profile

            measurement = import_profile(graph, profile, devices[0] if devices else "CPU")
        elif vela:
            from tac_opt.measure.vela import ask_vela

            measurement = ask_vela(graph, accelerator_config, clock_mhz, op_time_limit, progress)
        else:
            from tac_opt.measure.local import measure_here

            measurement = measure_here(graph, devices, threads, op_time_limit, progress)
    terminal.warn(measurement.warnings)
    costs.devices |= measurement.devices
    if output == "-":
        terminal.write_json(output, costs)
        return
    write_bytes(output, to_json(costs).encode())
    for name, device in costs.devices.items():
        click.echo(printable(f"{name}: {_summary(device)}"))
    click.echo(printable(f"Wrote {output}"))


def _check_flags(devices: list[str] | None, imports: bool, vela: bool) -> None:
    def given(name: str) -> bool:
        return click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT

    if imports and vela:
        raise InputError("--import and --vela are two sources; run each alone, then with --merge")
    if imports and devices and len(devices) > 1:
        raise InputError("a profile is of one device; name only that one with --devices")
    if vela and devices not in (None, ["NPU"]):
        raise InputError("--vela gives only the device NPU; leave --devices out")
    if not vela and (given("accelerator_config") or given("clock_mhz")):
        raise InputError("--accelerator-config and --clock-mhz need --vela")
    if (imports or vela) and given("threads"):
        raise InputError("--threads is for timing on this machine; leave it out")


def _check_output(output: str, inputs: list[str | None]) -> None:
    """Before minutes of measuring, not after."""
    with reporting(output, "write"):
        check_outputs([output], inputs)
        if Path(output).is_dir() or not Path(output).parent.is_dir():
            raise InputError(f"{output}: cannot write; name a file in a folder that exists")


def _starting_costs(
    model: str, input_shapes: dict[str, tuple[int, ...]], existing: str | None
) -> Costs:
    from tac_opt.schemas.costs import Costs, file_sha256, load_costs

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
    times = [op.us for op in device.ops if op.us is not None]
    refused = sum(op.refusal is not None for op in device.ops)
    blank = sum(op.us is None and op.refusal is None for op in device.ops)
    parts = [f"{plural(len(times), 'op')} in {amount(sum(times))} us"]
    parts += [f"{refused:,} refused"] * bool(refused) + [f"{blank:,} with no figure"] * bool(blank)
    return f"{', '.join(parts)} ({device.source})"


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    if not terminal.is_animated():
        yield lambda *_: None
        return
    from rich import progress as columns

    parts = (
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.TimeElapsedColumn(),
        columns.TextColumn("{task.description}", markup=False),
    )
    with columns.Progress(*parts, console=terminal.console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda what, done, total: bar.update(
            task, description=printable(what), completed=done, total=total
        )
