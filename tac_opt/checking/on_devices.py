"""`tac-opt verify --on-devices`: a deployed file or an export on a target's accelerators."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tac_opt.backends.compiler import Emulator
from tac_opt.backends.registry import backend_of
from tac_opt.base import InputError, PathLike, first_few
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import run_isolated
from tac_opt.checking.accelerators import DEVICE_SECONDS
from tac_opt.checking.emulation import EmulatorTarget
from tac_opt.checking.feeds import at_stored_sizes, function_inputs
from tac_opt.checking.tally import Check, DeviceVerification, Verification
from tac_opt.checking.target_check import Checker, Finding, Subject
from tac_opt.hardwares.profile import find_device, load_profile
from tac_opt.planner.prediction import predict
from tac_opt.runtime.deployed import DeployedFile, is_deployed_file
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import ON_CPU, ON_GPU_ALONE, Feed, feed_of
from tac_opt.schemas.plan import MODEL_FILE
from tac_opt.schemas.settings import DEFAULT_PROFILE
from tac_opt.tflite.reader import read_model

Draw: TypeAlias = Callable[[Path | bytes, str], list[Feed]]  # from a model and its label
Devices: TypeAlias = Sequence[str] | None
_ACCELERATORS = ("NPU", "GPU", "CPU")


class _Checkers:
    """The target's, and where that is this machine, one that emulates the NPU."""

    def __init__(self, checker: Checker) -> None:
        self.own = checker
        self.emulator: EmulatorTarget | None = None

    def lacks(self, accelerator: str, profile: str = DEFAULT_PROFILE) -> str | None:
        """As the target, unless it can open the emulator of the profile's NPU."""
        lack = (target := self.own.target).lacks(accelerator)
        if accelerator != "NPU" or type(target) is not LocalTarget:
            return lack
        try:
            if emulator := _emulator_of(profile):
                self.emulator = EmulatorTarget(emulator, target.patience)
        except InputError as error:
            return f"{lack}, and none to emulate: {error}"
        return None if self.emulator else lack

    def check(self, subject: Subject) -> Finding:
        if (emulator := self.emulator) is None or "NPU" not in subject.accelerators:
            return self.own.check(subject)
        # It is far slower than a CPU, so the limit is for each call, on top of its usual time.
        if (limit := (patience := self.own.target.patience).seconds) is not None:
            seconds = (limit + 2 * emulator.seconds(subject.accelerated)) * len(subject.feeds)
            emulator.patience = replace(patience, seconds=seconds)
        return replace(self.own, target=emulator, float16=True).check(subject)


def _emulator_of(profile: str) -> Emulator | None:
    """A plan only names its profile, and the user's own may not be at hand."""
    devices = load_profile(DEFAULT_PROFILE).devices
    with suppress(InputError):
        devices = load_profile(profile).devices
    for device in (device for device in devices.values() if device.kind == "NPU"):
        if (toolchain := backend_of(device).toolchain) and toolchain.compiles_for(device):
            return toolchain.compiler(device.spec.chip, DEVICE_SECONDS, "--on-devices").emulator()
    return None


def with_devices(
    on_cpu: Verification, path: PathLike, checker: Checker, devices: Devices, draw: Draw
) -> Verification:
    """`devices` take the place of those that a deployed file names."""
    notes, target, checkers = list(on_cpu.notes), checker.target, _Checkers(checker)
    if is_deployed_file(path):
        subjects = dict(_whole_file(path, checkers, devices, draw, notes))
    elif devices is not None:
        raise InputError("--devices is for one file; an exported folder names its own")
    else:
        subjects = dict(_functions(path, checkers, draw, notes))
    findings = {name: checkers.check(subject) for name, subject in subjects.items()}
    outputs = [check for item in findings.items() for check in _checks(*item, len(findings) > 1)]
    asked = {kind for subject in subjects.values() for kind in subject.accelerators}
    if any(finding.in_stages for finding in findings.values()):
        notes.append(
            "The model amplifies rounding, as a choice or an 8-bit layer does. So where an "
            "output has no tolerance, the ops before it were judged in stages, on the CPU's values."
        )
    notes += [f"{caveat[0].upper()}{caveat[1:]}." for caveat in checker.caveats]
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
        checkers.emulator.name if checkers.emulator and "NPU" in asked else None,
    )
    return replace(on_cpu, notes=notes, on_devices=result)


def _checks(name: str, finding: Finding, is_one_of_many: bool) -> list[Check]:
    if not finding.runs:
        return [Check(name, "", math.inf, "relative", 0)]
    return [replace(c, name=f"{name}: " * is_one_of_many + c.name) for c in finding.outputs]


def _whole_file(
    path: PathLike, checkers: _Checkers, devices: Devices, draw: Draw, notes: list[str]
) -> Iterator[tuple[str, Subject]]:
    """Adds to `notes`."""
    file = DeployedFile(path)
    named = [find_device(name, _ACCELERATORS, "--devices") for name in devices or ()]
    asked = tuple(kind for kind in _ACCELERATORS if kind in (named or file.plan.devices) + ["CPU"])
    for kind in asked:
        if (lack := checkers.lacks(kind)) and not checkers.emulator:
            raise TargetError(f"--on-devices: {lack}; choose another --target")
    stored, _, homes, _ = predict(file.model, {"devices": asked})
    feeds, plain = draw(file.source, file.label), stored.model
    if asked != ON_CPU:
        feeds = at_stored_sizes(plain, feeds, "--inputs")
    # A cost file may have shown that the NPU takes more than its rules know.
    shown = {op for _, op in file.model.all_ops()} if "NPU" in asked else set()
    on_npu = shown.intersection(op for _, op in plain.all_ops())
    placed = {
        op: stored.devices[home].name for op, home in zip(stored.flow.ops, homes, strict=True)
    }
    to_npu, to_gpu = ({op for op in placed if placed[op] == kind} for kind in ("NPU", "GPU"))
    whole = Subject(file.model, asked, plain, to_gpu | on_npu, to_gpu - on_npu, feeds)
    if not checkers.emulator:
        yield Path(path).name, whole
        return
    # The emulator leaves the GPU's ops to the CPU, and this machine's GPU would take the NPU's.
    emulated = replace(whole, accelerators=("NPU", "CPU"), accelerated=on_npu, on_gpu=to_npu)
    yield Path(path).name, emulated
    if to_gpu and (lack := checkers.lacks("GPU")):
        notes.append(f"The GPU's ops were checked on the CPU only, since {lack}.")
    elif to_gpu:
        yield from _gpu_parts(checkers.own, replace(whole, on_gpu=to_gpu))


def _gpu_parts(checker: Checker, whole: Subject) -> Iterator[tuple[str, Subject]]:
    """The GPU's ops of each subgraph as a model of their own, on what they read on the CPU."""
    parts = checker.pieces(whole, whole.on_gpu, for_any_piece=False)
    for number, (model, feeds) in enumerate(filter(None, (p.cut(p.ops) for p in parts)), 1):
        ops = set(model.subgraphs[0].ops)
        yield f"GPU part {number}", Subject(model, ("GPU", "CPU"), model, ops, ops, feeds)


def _functions(
    folder: PathLike, checkers: _Checkers, draw: Draw, notes: list[str]
) -> Iterator[tuple[str, Subject]]:
    """Each on what it reads on the CPU. Adds to `notes`."""
    runner, target = Runner(folder), checkers.own.target
    functions = [function for function in runner.plan.functions if function.file]
    kinds = {function.name: runner.plan.kind_of(function.device) for function in functions}
    away = dict.fromkeys(kind for kind in kinds.values() if kind != "CPU")
    lacks = {
        kind: checkers.lacks(kind, runner.plan.profile)
        if kind in _ACCELERATORS
        else f"no target runs the {kind}"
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
        unpacks = kind == "GPU" or checkers.emulator  # its weights, where a CPU rounds its inputs
        yield function.name, Subject(model, asked, model, ops, ops if unpacks else (), calls)
