"""`tac-opt verify --on-devices`: a deployed file or an export on a target's accelerators."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tac_opt.base import InputError, PathLike, first_few
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import run_isolated
from tac_opt.checking.feeds import at_stored_sizes, function_inputs
from tac_opt.checking.tally import Check, DeviceVerification, Verification
from tac_opt.checking.target_check import Checker, Finding, Subject
from tac_opt.hardwares.profile import find_device
from tac_opt.planner.prediction import predict
from tac_opt.runtime.deployed import DeployedFile, is_deployed_file
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.targets.job import ON_CPU, ON_GPU_ALONE, Feed, feed_of
from tac_opt.schemas.plan import MODEL_FILE
from tac_opt.tflite.reader import read_model

Draw: TypeAlias = Callable[[Path | bytes, str], list[Feed]]  # from a model and its label
Devices: TypeAlias = Sequence[str] | None
_ACCELERATORS = ("NPU", "GPU", "CPU")


def with_devices(
    on_cpu: Verification, path: PathLike, checker: Checker, devices: Devices, draw: Draw
) -> Verification:
    """`devices` take the place of those that a deployed file names."""
    notes, target = list(on_cpu.notes), checker.target
    if is_deployed_file(path):
        subjects = {Path(path).name: _whole_file(path, checker, devices, draw)}
    elif devices is not None:
        raise InputError("--devices is for one file; an exported folder names its own")
    else:
        subjects = dict(_functions(path, checker, draw, notes))
    findings = {name: checker.check(subject) for name, subject in subjects.items()}
    outputs = [check for item in findings.items() for check in _checks(*item, len(findings) > 1)]
    asked = {kind for subject in subjects.values() for kind in subject.accelerators}
    if any(finding.in_stages for finding in findings.values()):
        notes.append(
            "The model amplifies rounding, as a choice or an 8-bit layer does. So where an "
            "output has no tolerance, the ops before it were judged in stages, on the CPU's values."
        )
    problems = (f"{name} {result.detail}" for name, result in findings.items() if result.fault)
    result = DeviceVerification(
        target.name,
        target.system,
        [kind for kind in _ACCELERATORS if kind in asked],
        "float16" if checker.float16 else "float32",
        "GPU" in asked and checker.emulates_float16,
        target.returns_outputs,
        outputs,
        next(problems, None),
    )
    return replace(on_cpu, notes=notes, on_devices=result)


def _checks(name: str, finding: Finding, is_one_of_many: bool) -> list[Check]:
    if not finding.runs:
        return [Check(name, "", math.inf, "relative", 0)]
    return [replace(c, name=f"{name}: " * is_one_of_many + c.name) for c in finding.outputs]


def _whole_file(path: PathLike, checker: Checker, devices: Devices, draw: Draw) -> Subject:
    file = DeployedFile(path)
    named = [find_device(name, _ACCELERATORS, "--devices") for name in devices or ()]
    asked = tuple(kind for kind in _ACCELERATORS if kind in (named or file.plan.devices) + ["CPU"])
    for lack in filter(None, map(checker.target.lacks, asked)):
        raise TargetError(f"--on-devices: {lack}; choose another --target")
    stored, _, homes, _ = predict(file.model, {"devices": asked})
    feeds, plain = draw(file.source, file.label), stored.model
    if asked != ON_CPU:
        feeds = at_stored_sizes(plain, feeds, "--inputs")
    # A cost file may have shown that the NPU takes more than its rules know.
    shown = {op for _, op in file.model.all_ops()} if "NPU" in asked else set()
    on_npu = shown.intersection(op for _, op in plain.all_ops())
    placed = zip(stored.flow.ops, homes, strict=True)
    on_gpu = {op for op, home in placed if stored.devices[home].name == "GPU"} - on_npu
    return Subject(file.model, asked, plain, on_gpu | on_npu, on_gpu, feeds)


def _functions(
    folder: PathLike, checker: Checker, draw: Draw, notes: list[str]
) -> Iterator[tuple[str, Subject]]:
    """Each on what it reads on the CPU. Adds to `notes`."""
    runner, target = Runner(folder), checker.target
    functions = [function for function in runner.plan.functions if function.file]
    kinds = {function.name: runner.plan.kind_of(function.device) for function in functions}
    away = dict.fromkeys(kind for kind in kinds.values() if kind != "CPU")
    lacks = {
        kind: target.lacks(kind) if kind in _ACCELERATORS else f"no target runs the {kind}"
        for kind in away
    }
    if away and all(lacks.values()):
        raise TargetError(f"--on-devices: {next(iter(lacks.values()))}; choose another --target")
    for device, lack in (item for item in lacks.items() if item[1]):
        names = first_few([name for name, kind in kinds.items() if kind == device])
        notes.append(f"Checked on the CPU only, since {lack}: {names}.")
    whole = Path(folder, MODEL_FILE)
    feeds = draw(whole, str(whole))
    inputs = run_isolated(function_inputs, folder, feeds, seconds=target.patience.seconds)
    for function in (f for f in functions if f.name in inputs and not lacks.get(kinds[f.name])):
        if (kind := kinds[function.name]) == "CPU" and away:
            continue
        model = read_model(runner.path_of(function))
        ops = set(model.subgraphs[0].ops if away else ())
        asked = ON_GPU_ALONE if kind == "GPU" else ("NPU", "CPU") if away else ON_CPU
        calls = [feed_of(model, values) for values in inputs[function.name]]
        yield function.name, Subject(model, asked, model, ops, ops if kind == "GPU" else (), calls)
