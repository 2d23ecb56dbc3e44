"""`tac-opt run` and `tac-opt verify`."""

from pathlib import Path
from typing import Any

import click

from tac_opt.base.files import atomic_file, check_outputs
from tac_opt.cli import flags, terminal

_inputs = click.option("--inputs", metavar="FILE.npz", help="Arrays by input name; else random.")
_seed = click.option("--seed", type=click.IntRange(0), default=0, help="For random inputs.")
_signature = click.option("--signature", metavar="KEY", help="The entry point to call.")


def _time_limit(default: int) -> flags.Decorator:
    return click.option(
        "--time-limit",
        type=click.FloatRange(0, 1e6),
        default=default,
        show_default=True,
        metavar="SECONDS",
        help="Stop a model that never ends.",
    )


@click.command()
@click.argument("folder", metavar="DIR")
@_inputs
@_signature
@_seed
@click.option(
    "--repeat", type=click.IntRange(1), default=10, show_default=True, help="Timed calls."
)
@click.option(
    "--threads", type=click.IntRange(1, 256), default=1, help="CPU threads.  [default: 1]"
)
@click.option(
    "--fallback-cpu", is_flag=True, help="Use the CPU where a device is absent or refuses."
)
@click.option("--outputs", metavar="FILE.npz", help="Save the outputs of the first call.")
@_time_limit(300)
@flags.json_output
def run(
    folder: str, outputs: str | None, time_limit: float, json_path: str | None, **options: Any
) -> None:
    """Execute an exported plan on this machine's devices, and time each function."""
    from functools import partial

    from tac_opt.base.isolation import run_isolated
    from tac_opt.report.running import print_run
    from tac_opt.runtime.samples import save_arrays
    from tac_opt.runtime.timing import time_plan

    check_outputs([outputs, json_path], [options["inputs"], *_plan_files(folder)])
    with terminal.live_status("Running the plan"):
        timed = run_isolated(
            partial(time_plan, folder, **options), seconds=time_limit, what="the plan"
        )
    terminal.warn(f"{f.name} ran on the CPU: {f.fallback}" for f in timed.functions if f.fallback)
    if outputs is not None:
        with atomic_file(outputs) as file:
            save_arrays(timed.outputs, file)
    document = {"signature": timed.signature, "unit": timed.unit, "functions": timed.functions}
    if terminal.write_json(json_path, document):
        print_run(timed, terminal.console())


@click.command()
@click.argument("model")
@click.argument("folder", metavar="DIR")
@_inputs
@_signature
@_seed
@click.option(
    "--calls", type=click.IntRange(1), default=3, show_default=True, help="Calls in a row."
)
@_time_limit(60)
@flags.json_output
def verify(model: str, folder: str, json_path: str | None, **options: Any) -> None:
    """Run the original and the exported plan on the same inputs, and compare."""
    from tac_opt import api
    from tac_opt.report.running import print_verification

    check_outputs([json_path], [model, options["inputs"], *_plan_files(folder)])
    with terminal.live_status("Running the model and the plan"):
        result = api.verify(model, folder, **options)
    if terminal.write_json(json_path, {"ok": result.ok, "fault": result.fault, **vars(result)}):
        print_verification(result, terminal.console())
    click.get_current_context().exit(0 if result.ok else 1)


def _plan_files(folder: str) -> list[Path]:
    from tac_opt.schemas.plan import PLAN_FILE, Plan

    return [Path(folder, name) for name in Plan.load(Path(folder, PLAN_FILE)).exported_files()]
