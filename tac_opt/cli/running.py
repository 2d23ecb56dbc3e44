"""`tac-opt run` and `tac-opt verify`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from tac_opt.base import InputError, check_outputs, shorten
from tac_opt.base.files import atomic_file
from tac_opt.cli import flags, terminal
from tac_opt.cli.flags import option
from tac_opt.schemas.settings import VERIFIED_ERROR

_signature = option("--signature KEY", "The entry point to call.")
_SECONDS = click.FloatRange(0, 1e6)


@click.command()
@click.argument("folder", metavar="DIR_OR_FILE")
@flags.inputs
@_signature
@flags.seed
@option("--repeat N", "Timed calls.", type=click.IntRange(1), default=10)
@option(
    "--stream N",
    "Also time N inputs with all devices at work at once; 50 for a plan for throughput.",
    type=click.IntRange(0, 10**6),
)
@flags.threads
@option("--fallback-cpu", "Use the CPU where a device is absent or refuses.", is_flag=True)
@option("--outputs FILE.npz", "Save the outputs of the first call.")
@option("--time-limit SECONDS", "Stop a model that never ends.", type=_SECONDS, default=300)
@flags.json_output
def run(
    folder: str, outputs: str | None, time_limit: float, json_path: str | None, **options: Any
) -> None:
    """Execute an exported plan or a deployed file on this machine's devices, and time it."""
    from tac_opt.base.isolation import run_isolated
    from tac_opt.report.running import print_run
    from tac_opt.runtime.samples import array_names, save_arrays
    from tac_opt.runtime.timing import time_plan

    check_outputs([outputs, json_path], [options["inputs"], *_plan_files(folder)])
    timing = partial(time_plan, folder, **options)
    with terminal.live_status("Running the plan"):
        timed = run_isolated(timing, seconds=time_limit, what="the plan")
    terminal.warn(f"{f.name} ran on the CPU: {f.fallback}" for f in timed.functions if f.fallback)
    if outputs is not None:
        with atomic_file(outputs) as file:
            save_arrays(timed.outputs, file)
        terminal.warn(
            f"output {shorten(name)!r} is saved as {shorten(saved)!r}, which is safe as a file name"
            for name, saved in array_names(timed.outputs).items()
            if saved != name
        )
    document = {"signature": timed.signature, "unit": timed.unit, "functions": timed.functions}
    if terminal.write_json(json_path, {**document, "stream": timed.stream}):
        print_run(timed, terminal.console())


@click.command()
@click.argument("model")
@click.argument("folder", metavar="DIR_OR_FILE")
@flags.inputs
@_signature
@flags.seed
@option("--calls N", "Calls in a row.", type=click.IntRange(1), default=3)
@option("--time-limit SECONDS", "Stop a model that never ends.", type=_SECONDS, default=60)
@option(
    "--max-error X", "Bound what narrowing does to an output.", type=float, default=VERIFIED_ERROR
)
@option("--on-devices", "Also compare the real accelerators' outputs with the CPU's.", is_flag=True)
@option("--devices GPU", "With --on-devices: accelerators to ask for, in place of the file's own.")
@flags.target
@option(
    "--runtime compiled-model|interpreter",
    "With --target adb: what loads the file; else one that returns outputs there.",
    type=click.Choice(["compiled-model", "interpreter"], case_sensitive=False),
)
@flags.gpu_precision("With --on-devices: what the GPU computes in; auto is what the file asks for.")
@flags.tolerance
@flags.json_output
def verify(model: str, folder: str, json_path: str | None, **options: Any) -> None:
    """Run the original and its export or deployed file on the same inputs, and compare."""
    from tac_opt import api
    from tac_opt.report.running import print_verification

    if flags.is_given("gpu_precision") and not options["on_devices"]:
        raise InputError("--gpu-precision needs --on-devices")
    check_outputs([json_path], [model, options["inputs"], *_plan_files(folder)])
    with terminal.live_status("Running the model and the plan"):
        result = api.verify(model, folder, **options)
    if terminal.write_json(json_path, {"ok": result.ok, "fault": result.fault, **vars(result)}):
        print_verification(result, terminal.console())
    click.get_current_context().exit(0 if result.ok else 1)


def _plan_files(folder: str) -> list[Path]:
    from tac_opt.runtime.deployed import is_deployed_file
    from tac_opt.schemas.plan import PLAN_FILE, Plan

    if is_deployed_file(folder):
        return [Path(folder)]
    return [Path(folder, name) for name in Plan.load(Path(folder, PLAN_FILE)).exported_files()]
