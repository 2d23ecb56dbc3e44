"""Runs the NPU's compiler on a deployed model, and holds it to the plan."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tac_opt.backends.compiler import CompileError, Compiler
from tac_opt.backends.ethos_u.compiler import DEFAULT_ACCELERATOR, Vela
from tac_opt.backends.ethos_u.disguise import NPU_OP, Disguise
from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm, ops_by_subgraph
from tac_opt.backends.qualcomm.toolchain import installed_toolchain
from tac_opt.base import InputError, first_few, plural, shorten
from tac_opt.base.errors import MismatchError
from tac_opt.base.isolation import NativeError
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import COMPOSITE, Model
from tac_opt.planner.marking import OneFile
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import Compilation
from tac_opt.tflite import dispatch
from tac_opt.tflite.archive import append_archive
from tac_opt.tflite.writer import write_model

_SECONDS = 180  # Qualcomm's compiler gets 20 times that, and Vela that for each op


def npu_compiler(outcome: Outcome, seconds: float = _SECONDS) -> Qualcomm | Vela:
    """For the NPU that the plan uses. Raises InputError if this machine lacks it."""
    npu, measured = _npu_of(outcome), outcome.instance.request.measured
    costs = measured.file.devices if measured else {}
    chip = npu.spec.chip or (costs[npu.name].chip if npu.name in costs else None)
    if outcome.one_file and "vela" in outcome.one_file.devices:
        return Vela(chip or DEFAULT_ACCELERATOR, 500, seconds, "--compile")
    if (npu.spec.rule_set or "").lower() != "hexagon":
        raise InputError(
            f"tac-opt runs Qualcomm's compiler or Vela, and the {npu.name} is for neither; "
            "give the file, without --compile, to that NPU's compiler"
        )
    return Qualcomm(installed_toolchain(), chip or DEFAULT_CHIP, seconds)


def compile_for_npu(outcome: Outcome, model: Model, target: Path) -> Compilation:
    """`--compile`. `model` is the plan's deployed one."""
    compiler = npu_compiler(outcome)
    measure = "tac-opt measure " + ("--vela" if isinstance(compiler, Vela) else "--qualcomm")
    remedy = f"solve with the cost file of `{measure}`, or pin the ops at fault to the CPU"
    try:
        return follow_plan(compiler, outcome, model, target)
    except CompileError as error:
        raise NativeError(f"--compile: the compiler fails: {error}; {remedy}") from None
    except MismatchError as error:
        raise MismatchError(f"--compile: {error}; {remedy}") from None


def follow_plan(
    compiler: Qualcomm | Vela, outcome: Outcome, model: Model, target: Path, step: str = "apply"
) -> Compilation:
    """Writes the compiled model to `target`, in a folder that it may fill. Raises MismatchError
    if its partitions are not the plan's. Qualcomm's step `partition` compiles none of them."""
    assert outcome.one_file is not None
    npu, marked = _npu_of(outcome), replace(outcome.one_file, model=model)
    if isinstance(compiler, Vela):
        return _with_vela(compiler, npu, marked, target)
    return _with_qualcomm(compiler, npu, marked, target, step)


def _npu_of(outcome: Outcome) -> Hardware:
    assert outcome.one_file is not None
    used = outcome.one_file.devices
    return outcome.instance.devices[used["vela" if "vela" in used else "plugin"]]


def partition_count(marked: OneFile, device: str) -> int:
    return sum(stage.device == device for stages in marked.stages for stage in stages)


def _with_qualcomm(
    qualcomm: Qualcomm, npu: Hardware, marked: OneFile, target: Path, step: str
) -> Compilation:
    """The compiler drops the files that are zipped to a model's end, so they go on afterwards."""
    compiled = qualcomm.compile(replace(marked.model, archive=None), target.parent, step)
    # The plug-in may inline a composite, which renumbers subgraphs, so all count together.
    found = [op for ops in ops_by_subgraph(compiled) for op in ops]
    left = [name for code, name in found if code != dispatch.CUSTOM_CODE]
    stays = [op for own in marked.stages for device, ops in own if device != npu.name for op in ops]
    inlined = Counter(op.name for op in stays if op.type == COMPOSITE)
    names = Counter(op.name for op in stays)
    names -= inlined & (names - Counter(left))
    planned = partition_count(marked, npu.name)
    _check(qualcomm, [*names.elements()], left, planned, len(found) - len(left))
    shutil.move(compiled, target)
    if marked.model.archive is not None:
        with target.open("r+b") as file:
            file.seek(0, 2)
            append_archive(marked.model.archive, file)
    return Compilation(qualcomm.source, planned)


def _with_vela(vela: Vela, npu: Hardware, marked: OneFile, target: Path) -> Compilation:
    if any(op.custom_code == NPU_OP for _, op in marked.model.all_ops()):
        raise InputError(
            "--compile: Vela has compiled this model already; solve it as it was before"
        )
    disguise = Disguise(marked.model, marked.stages[0], npu.name)
    compiled = vela.compile(disguise.model, target.parent)
    planned = partition_count(marked, npu.name)
    left, partitions = disguise.leftovers(compiled.model)
    _check(vela, [], left, planned, partitions)
    with target.open("wb") as file:
        write_model(disguise.restored(compiled.model), file)
    source = f"Vela {vela.release} for {vela.chip}"
    return Compilation(source, planned, compiled.sram_bytes, compiled.flash_bytes)


def _check(
    compiler: Compiler, stays: list[str], left: list[str], planned: int, partitions: int
) -> None:
    """`stays` and `left` name the ops outside the NPU, by the plan and by the compiler."""
    differences = {
        "refuses": Counter(left) - Counter(stays),
        "takes or drops": Counter(stays) - Counter(left),
    }
    faults = []
    for verb, names in differences.items():
        if listed := [repr(shorten(name)) for name in names]:
            faults.append(f"it {verb} {plural(names.total(), 'op')} ({first_few(listed, 3)})")
    if partitions != planned:
        faults.append(f"it makes {plural(partitions, 'partition')}, not {planned}")
    if faults:
        raise MismatchError(f"{compiler.name} does not follow the plan: {', and '.join(faults)}")
