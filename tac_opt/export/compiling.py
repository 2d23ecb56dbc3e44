"""`--compile`: runs the NPU's compiler on a deployed model, and holds it to the plan."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tac_opt.base import InputError, first_few, plural, shorten
from tac_opt.base.errors import MismatchError
from tac_opt.base.isolation import NativeError
from tac_opt.compilers.compiler import CompileError, Compiler
from tac_opt.compilers.qualcomm import DEFAULT_CHIP, Qualcomm, ops_by_subgraph
from tac_opt.compilers.toolchain import installed_toolchain
from tac_opt.compilers.vela import DEFAULT_ACCELERATOR, Vela
from tac_opt.export.ethos_u import NPU_OP, Disguise
from tac_opt.hardwares.hardware import Hardware
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import Compilation
from tac_opt.steering.one_file import OneFile
from tac_opt.tflite import dispatch
from tac_opt.tflite.archive import append_archive
from tac_opt.tflite.writer import write_model

_SECONDS = 180  # Qualcomm's compiler gets 20 times that, and Vela that for each op


def compile_for_npu(outcome: Outcome, marked: OneFile, target: Path) -> Compilation:
    """Writes the compiled model to `target`, in a folder that it may fill."""
    instance = outcome.instance
    is_vela = "vela" in marked.devices
    npu = instance.devices[marked.devices["vela" if is_vela else "plugin"]]
    costs = instance.request.measured.file.devices if instance.request.measured else {}
    chip = npu.spec.chip or (costs[npu.name].chip if npu.name in costs else None)
    if not is_vela and (npu.spec.rule_set or "").lower() != "hexagon":
        raise InputError(
            f"--compile runs Qualcomm's compiler or Vela, and the {npu.name} is for neither; "
            "leave it out, and give the deployed file to that NPU's compiler"
        )
    try:
        if is_vela:
            vela = Vela(chip or DEFAULT_ACCELERATOR, 500, _SECONDS, "--compile")
            return _with_vela(vela, npu, marked, target)
        qualcomm = Qualcomm(installed_toolchain(), chip or DEFAULT_CHIP, _SECONDS)
        return _with_qualcomm(qualcomm, npu, marked, target)
    except CompileError as error:
        raise NativeError(f"--compile: the compiler fails: {error}; {_remedy(is_vela)}") from None


def partition_count(marked: OneFile, device: str) -> int:
    return sum(stage.device == device for stages in marked.stages for stage in stages)


def _with_qualcomm(qualcomm: Qualcomm, npu: Hardware, marked: OneFile, target: Path) -> Compilation:
    """The compiler drops the files that are zipped to a model's end, so they go on afterwards."""
    compiled = qualcomm.compile(replace(marked.model, archive=None), target.parent)
    found = ops_by_subgraph(compiled)
    for stages, ops in zip(marked.stages, [*found, *[[]] * len(marked.stages)], strict=False):
        stays = [op for stage in stages if stage.device != npu.name for op in stage.ops]
        left = [name for code, name in ops if code != dispatch.CUSTOM_CODE]
        planned = sum(stage.device == npu.name for stage in stages)
        _check(qualcomm, [op.name for op in stays], left, planned, len(ops) - len(left))
    shutil.move(compiled, target)
    if marked.model.archive is not None:
        with target.open("r+b") as file:
            file.seek(0, 2)
            append_archive(marked.model.archive, file)
    return Compilation(qualcomm.source, partition_count(marked, npu.name))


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
        raise MismatchError(
            f"--compile: {compiler.name} does not follow the plan: {', and '.join(faults)}; "
            f"{_remedy(isinstance(compiler, Vela))}"
        )


def _remedy(is_vela: bool) -> str:
    flag = "--vela" if is_vela else "--qualcomm"
    return (
        f"solve with the cost file of `tac-opt measure {flag}`, or pin the ops at fault to the CPU"
    )
