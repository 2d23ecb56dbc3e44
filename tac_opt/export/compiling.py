"""`--compile`: runs the NPU's compiler on a deployed model, and holds it to the plan."""

from dataclasses import replace
from pathlib import Path

from tac_opt.backends.compiler import CompileError, Compiler
from tac_opt.backends.registry import backend_of
from tac_opt.backends.toolchain import Toolchain
from tac_opt.base import InputError
from tac_opt.base.errors import MismatchError
from tac_opt.base.isolation import NativeError
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Model
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import Compilation

_SECONDS = 180  # each compiler scales that to its work


def compiled_device(outcome: Outcome) -> tuple[Hardware, Toolchain] | None:
    """The accelerator in the plan's file that has a compiler, if one has."""
    for device in (outcome.instance.devices[number] for number in outcome.file.accelerators):
        if toolchain := backend_of(device).toolchain:
            return device, toolchain
    return None


def open_compiler(
    outcome: Outcome, device: Hardware, toolchain: Toolchain, seconds: float = _SECONDS
) -> Compiler:
    """For the device's chip. Raises InputError if this machine lacks it."""
    if not toolchain.compiles_for(device):
        raise InputError(
            f"tac-opt runs no compiler for the {device.name}; "
            "give the file, without --compile, to that NPU's compiler"
        )
    measured = outcome.instance.request.measured
    costs = measured.file.devices.get(device.name) if measured else None
    return toolchain.compiler(
        device.spec.chip or (costs.chip if costs else None), seconds, "--compile"
    )


def compile_file(outcome: Outcome, model: Model, target: Path) -> Compilation | None:
    """`model` is the plan's deployed one. None if no device of the plan has a compiler."""
    if (found := compiled_device(outcome)) is None:
        return None
    (device, toolchain), compiler = found, open_compiler(outcome, *found)
    remedy = (
        f"solve with the cost file of `tac-opt measure --{toolchain.name}`, "
        "or pin the ops at fault to the CPU"
    )
    try:
        return compiler.compile_plan(replace(outcome.file, model=model), device.name, target)
    except CompileError as error:
        raise NativeError(f"--compile: the compiler fails: {error}; {remedy}") from None
    except MismatchError as error:
        raise MismatchError(f"--compile: {error}; {remedy}") from None
