"""A plan's file on its NPU's compiler and in its emulator, where this machine has those."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tac_opt.backends.compiler import Compiler, Toolchain
from tac_opt.backends.registry import backend_of
from tac_opt.base import Clock, InputError, TimeLimitError, plural
from tac_opt.base.errors import MismatchError, TargetError
from tac_opt.base.isolation import NativeError
from tac_opt.checking.accelerators import (
    DEVICE_SECONDS,
    NO_FEEDS,
    Feeds,
    Tested,
    ToolTarget,
    bans_of,
    file_check,
    patience_for,
)
from tac_opt.checking.deviation import deviation
from tac_opt.checking.emulation import EmulatorTarget
from tac_opt.checking.faults import Ban, subject_of
from tac_opt.checking.target_check import Checker, Finding, Subject
from tac_opt.export.deployment import deployed_model, open_compiler
from tac_opt.graph.state import stateful_subgraphs
from tac_opt.hardwares.hardware import Hardware
from tac_opt.planner.pipeline import Outcome
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import Feed, Job, Outputs, make_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Patience, Target
from tac_opt.schemas.plan import FileCheck
from tac_opt.schemas.precision import ROUNDED_TOLERANCE
from tac_opt.tflite.reader import parse_model

_QUICK_SECONDS = 5  # by the estimate, for one pass
_RANDOM_SECONDS = 15  # in all, without samples: for a pass, and one in stages if it differs
_SAMPLE_SECONDS = 15  # for as many samples as fit
_LONGEST_SECONDS = 4 * DEVICE_SECONDS  # in all, with samples
_BY_VERIFY = "`tac-opt verify --on-devices` runs it"


def on_compiler(
    outcome: Outcome,
    device: Hardware,
    toolchain: Toolchain,
    feeds: Feeds,
    has_samples: bool,
    clock: Clock,
) -> Iterator[Tested]:
    """Whether the NPU's compiler takes just the planned ops, and then what its emulator gives."""
    backend, file = backend_of(device), replace(outcome.file, model=deployed_model(outcome))
    result = partial(FileCheck, backend.runtimes[0].name, backend.accelerator)
    with tempfile.TemporaryDirectory() as folder, LocalTarget(patience_for()) as host:
        compiled = Path(folder, "compiled.tflite")
        try:
            compiler = open_compiler(outcome, device, toolchain, DEVICE_SECONDS / 3)
            clock.report(f"Checking the file with {compiler.name}")
            only_divides = compiler.is_slow_on(file.model)
            compiler.compile_plan(file, device.name, compiled, only_divides)
        except (InputError, TimeLimitError) as lack:
            yield Tested(result(None, detail=str(lack).replace("--compile needs", "that needs")))
            return
        except (MismatchError, NativeError) as error:
            finding = Finding("failure", f"fails: {error}")
            subject = replace(_on_npu(outcome, feeds()), on_gpu=())
            host.patience = patience_for()
            checker = Checker(CompilerTarget(compiler, patience_for()), host)
            diagnose = partial(bans_of, checker, outcome, subject, finding, clock)
            yield Tested(result(False, detail=finding.detail), diagnose)
            return
        verb = (
            "divides it as planned, in a quick pass" if only_divides else "compiles it as planned"
        )
        try:
            emulator = compiler.emulator()
        except InputError as lack:
            yield Tested(result(True, detail=f"{compiler.name} {verb}"))
            yield Tested(result(None, detail=str(lack)))
            return
        no_outputs = "; that gives no outputs" * (emulator is None)
        yield Tested(result(True, detail=f"{compiler.name} {verb}{no_outputs}"))
        if emulator is None:
            return
        host.patience = patience_for(_LONGEST_SECONDS if has_samples else _RANDOM_SECONDS)
        emulation = _Emulation(
            EmulatorTarget(emulator, host.patience), host, outcome, result, clock
        )
        try:
            yield emulation.tested(feeds, has_samples, None if only_divides else compiled)
        except TimeLimitError:
            yield Tested(result(None, detail=f"{emulator.name} did not end in time; {_BY_VERIFY}"))
        except TargetError as error:
            yield Tested(result(None, detail=str(error)))
        except JOB_FAILURES as error:
            yield Tested(result(None, detail=f"the CPU gave nothing to compare with: {error}"))


def _on_npu(outcome: Outcome, feeds: Sequence[Feed]) -> Subject:
    """The NPU's ops compute as a GPU's would, in float16 and on unpacked weights. The GPU's own
    are left to the CPU."""
    subject = subject_of(outcome, feeds)
    ops = set(subject.accelerated).difference(subject.on_gpu)
    return replace(subject, accelerators=("NPU",), accelerated=ops, on_gpu=ops)


@dataclass
class _Emulation:
    target: EmulatorTarget
    host: Target
    outcome: Outcome
    result: Callable[..., FileCheck]
    clock: Clock

    def tested(self, feeds: Feeds, has_samples: bool, compiled: Path | None) -> Tested:
        """Raises as the target does."""
        target, subject = self.target, _on_npu(self.outcome, [])
        seconds = target.seconds(subject.accelerated)
        is_quick = compiled is not None and seconds <= _QUICK_SECONDS
        if not (seconds < _LONGEST_SECONDS if has_samples else is_quick):
            return self._unchecked(f"{target.name} is skipped, as it is slow here; {_BY_VERIFY}")
        if not (drawn := feeds()):
            return self._unchecked(NO_FEEDS)
        self.clock.report(f"Checking the file in {target.name}")
        checker = Checker(target, self.host, float16=True)
        job = checker.job(subject.file, subject.accelerators, drawn)
        # Where the job's random numbers are fixed, its file is not the compiled one.
        compiled = None if stateful_subgraphs(subject.file) else compiled
        try:
            job = target.run_ahead(job, _SAMPLE_SECONDS if has_samples else math.inf, compiled)
        except RuntimeFailure as error:
            return Tested(self.result(False, detail=checker.failure(error).detail))
        subject = replace(subject, feeds=drawn[: len(job.calls)], keeps_infinities=has_samples)
        finding = checker.check(subject, job)
        if finding.fault and not has_samples and _suffers_in_float16(subject, self.host):
            return self._unchecked(
                f"these random inputs do not suit float16, so {target.name} says nothing; "
                "pass --inputs"
            )
        samples = plural(len(drawn) // job.timed, "sample")
        fed = f"{len(job.calls) // job.timed} of " * (len(job.calls) < len(drawn)) + samples
        how = f"in {target.name}, on {fed if has_samples else 'random inputs'}"
        names = self.result(None)
        check = file_check(names.runtime, names.device, finding, how, "float16")
        return Tested(check, partial(self._bans, checker, subject, finding) if is_quick else list)

    def _unchecked(self, cause: str) -> Tested:
        return Tested(self.result(None, detail=cause))

    def _bans(self, checker: Checker, subject: Subject, finding: Finding) -> list[Ban]:
        with suppress(TargetError):
            return bans_of(checker, self.outcome, subject, finding, self.clock)
        return []


def _suffers_in_float16(subject: Subject, host: Target) -> bool:
    """Whether rounding the NPU's tensors on the CPU already uses up much of the tolerance."""
    jobs = [make_job(subject.reference(float16), subject.feeds) for float16 in (False, True)]
    entries = subject.plain.entries_by_key()
    for feed, exact, rounded in zip(subject.feeds, *map(host.run, jobs), strict=True):
        tensors = subject.plain.subgraphs[entries[feed.key].subgraph].outputs
        for tensor, wanted, got in zip(tensors, exact, rounded, strict=True):
            if deviation(tensor, [wanted], [got], float16=True).error > ROUNDED_TOLERANCE / 4:
                return True
    return False


class CompilerTarget(ToolTarget):
    """A job passes if the compiler takes every op of it."""

    returns_outputs = False

    def __init__(self, compiler: Compiler, patience: Patience) -> None:
        super().__init__(compiler.name, patience)
        self._compiler = compiler

    def run(self, job: Job) -> Outputs:
        if self.patience.clock is not None:
            self.patience.clock.check()
        model = parse_model(memoryview(job.content), "the model")
        for op, verdict in zip(model.subgraphs[0].ops, self._compiler.judge(model), strict=True):
            if verdict.refusal and not op.is_weight_op:
                raise RuntimeFailure(verdict.refusal)
        return []
