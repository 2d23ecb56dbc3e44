"""A plan's file on the real GPU or TFLite Micro, where this machine has it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from tac_opt.backends.registry import backend_of
from tac_opt.backends.runtimes import COMPILED_MODEL, MICRO
from tac_opt.base import Clock, TimeLimitError
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import run_isolated
from tac_opt.checking.deviation import in_words
from tac_opt.checking.faults import Ban, Failure, subject_of
from tac_opt.checking.target_check import UNTESTABLE, Checker, Finding, Subject
from tac_opt.float16.emulation import judged_tensors
from tac_opt.float16.verdict import TOLERANCE
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Op
from tac_opt.planner.pipeline import Outcome
from tac_opt.runtime import micro
from tac_opt.runtime.engines import WHOLE, RuntimeFailure
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import Feed, Job, Outputs
from tac_opt.runtime.targets.target import JOB_FAILURES, Pace, Patience, Target
from tac_opt.schemas.plan import FileCheck
from tac_opt.schemas.precision import GpuPrecision

DEVICE_SECONDS = 45  # for one sample
_DIAGNOSIS_SECONDS = 180
_FLOAT32_SAMPLES = 2
NO_FEEDS = "the input gave no results on the CPU to compare with"

Feeds = Callable[[], list[Feed]]  # drawn only if they are needed; empty if the input does not run


class Tested(NamedTuple):
    """One check of a file, and the way to its cause if it failed."""

    check: FileCheck
    diagnose: Callable[[], list[Ban]] = list  # finds what the next plan must avoid, which is slow


def on_gpu(
    outcome: Outcome, device: Hardware, feeds: Feeds, has_samples: bool, clock: Clock
) -> Iterator[Tested]:
    """In float32, which shows faults best. If the app is to use float16, then real samples run in
    that; random ones say nothing of overflow."""
    result = partial(FileCheck, COMPILED_MODEL.name, "GPU")
    with LocalTarget(patience_for()) as gpu, LocalTarget(patience_for()) as host:
        lack = backend_of(device).not_run(device) or gpu.lacks("GPU")
        if lack or not (drawn := feeds()):
            yield Tested(result(None, detail=lack or NO_FEEDS))
            return
        subject = subject_of(outcome, drawn)
        subject = replace(subject, accelerators=("GPU", "CPU"), accelerated=subject.on_gpu)
        passes = {False: drawn}
        if has_samples and outcome.gpu_precision == "float16":
            passes = {False: drawn[:_FLOAT32_SAMPLES], True: drawn}
        for float16, calls in passes.items():
            subject, rounds = replace(subject, feeds=calls), len(calls) if has_samples else 1
            checker = Checker(gpu, host, float16=float16)
            precision = "float16" if float16 else "float32"
            precision = "emulated " * checker.emulates_float16 + precision
            clock.report(f"Checking the file on the GPU, in {precision}")
            gpu.patience = host.patience = patience_for(DEVICE_SECONDS * rounds)
            try:
                tested, finding = _gpu_finding(checker, gpu, outcome, device, subject)
            except TimeLimitError:
                waited = f"a run in {precision} did not end within {DEVICE_SECONDS * rounds} s"
                yield Tested(result(None, detail=waited))
                return
            except JOB_FAILURES as error:
                yield Tested(result(None, detail=f"the CPU gave nothing to compare with: {error}"))
                return
            finding = held_to_tolerance(outcome, subject, finding) if float16 else finding
            check = file_check(
                COMPILED_MODEL.name,
                "GPU",
                finding,
                f"in {precision}",
                "float16" if float16 else "float32",
            )
            yield Tested(check, partial(bans_of, checker, outcome, tested, finding, clock))


def held_to_tolerance(outcome: Outcome, subject: Subject, finding: Finding) -> Finding:
    """Where the tool itself chose float16 for a float model, right layers are not enough."""
    float16, graphs = outcome.instance.request.float16, subject.plain.subgraphs
    is_rounded = any(t.is_quantized for _, op in subject.plain.all_ops() for t in op.outputs)
    if finding.fault or is_rounded or float16 is None or float16.asked:
        return finding
    judged = {tensor.name for graph in graphs for tensor in judged_tensors(graph)}
    errors = (c.agreement.error for c in finding.outputs if c.agreement and c.tensor in judged)
    if (error := max(errors, default=0)) <= TOLERANCE:
        return finding
    return replace(finding, fault="wrong", detail=in_words(error), in_stages=False)


def _gpu_finding(
    checker: Checker, gpu: LocalTarget, outcome: Outcome, device: Hardware, subject: Subject
) -> tuple[Subject, Finding]:
    """Also the subject whose pieces would show the fault."""
    if len(outcome.file.accelerators) > 1:
        # Here the GPU would take the NPU's ops too, so it gets its own as a model of their own.
        alone = replace(subject, accelerators=("GPU",))
        parts = checker.pieces(alone, alone.on_gpu, for_any_piece=False)
        findings = [checker.check_piece(alone, pieces, pieces.ops) for pieces in parts]
        if any(finding is UNTESTABLE for finding in findings):
            raise RuntimeFailure("the GPU's ops do not run on their own")
        return alone, next((found for found in findings if found.fault), findings[0])
    job = checker.job(subject.file, subject.accelerators, subject.feeds)
    if (finding := checker.check(subject, job)).fault:
        return subject, finding
    taken = sorted(gpu.gpu_division(job), reverse=True)
    planned = sorted(_division(outcome, device.name), reverse=True)
    # A GPU that takes more than the rules know does no harm, unless the user held ops back.
    takes_no_less = all(a >= b for a, b in zip_longest(taken, planned, fillvalue=0))
    if taken == planned or (takes_no_less and not outcome.instance.rules):
        return subject, finding
    detail = f"has {'more' if takes_no_less else 'fewer'} ops there than planned"
    return replace(subject, accelerators=("GPU",)), Finding("failure", detail)


def _division(outcome: Outcome, name: str) -> list[int]:
    """As `gpu_division` has it, by the plan."""
    counts = []
    for stages in outcome.file.stages:
        homes = [device for device, ops in stages for op in ops if not _is_half(op)]
        if count := homes.count(name):
            counts.append(WHOLE if count == len(homes) else count)
    return counts


def _is_half(op: Op) -> bool:
    """The GPU reads float16 weights itself, and does not count their DEQUANTIZE."""
    return op.is_weight_op and op.type == "DEQUANTIZE" and op.operands[0].dtype == "float16"


def on_micro(outcome: Outcome, feeds: Feeds, clock: Clock) -> Tested:
    """For a file that needs no NPU."""
    result, model = partial(FileCheck, MICRO.name, "CPU"), outcome.instance.model
    if not micro.is_installed():
        return Tested(result(None, detail=f"it is not installed: {micro.HOW_TO_INSTALL}"))
    if outcome.instance.candidates.without_kernel:
        return Tested(result(None, detail="it has ops that the app must register itself"))
    entries = model.entries_by_key()
    if not (drawn := [feed for feed in feeds() if entries[feed.key].subgraph == 0]):
        return Tested(result(None, detail=NO_FEEDS))
    clock.report("Checking the file on TFLite Micro")
    patience = patience_for(DEVICE_SECONDS * len(drawn))
    with LocalTarget(patience) as host:
        checker = Checker(MicroTarget("TFLite Micro", patience), host)
        try:
            finding = checker.check(subject_of(outcome, drawn))
        except (TimeLimitError, *JOB_FAILURES) as error:
            return Tested(result(None, detail=str(error)))
    if finding.fault == "timeout":
        return Tested(result(None, detail=finding.detail))
    return Tested(file_check(MICRO.name, "CPU", finding, "on the same inputs"))


def file_check(
    runtime: str, device: str, finding: Finding, how: str, precision: GpuPrecision | None = None
) -> FileCheck:
    """Of a file that ran."""
    error = max((check.error for check in finding.outputs), default=None)
    words = [finding.detail, how, "layer by layer, since it amplifies rounding" * finding.in_stages]
    agreements = (check.agreement for check in finding.outputs if check.agreement and precision)
    worst = max(agreements, key=lambda agreement: agreement.error, default=None)
    detail = ", ".join(filter(None, words))
    return FileCheck(runtime, device, finding.fault is None, error, detail, precision, worst)


def bans_of(
    checker: Checker, outcome: Outcome, subject: Subject, finding: Finding, clock: Clock
) -> list[Ban]:
    """The forms of ops to avoid, as `tune` finds them. None if no few ops fail on their own."""
    bans: list[Ban] = []
    clock.report(f"The file {finding.detail}. Finding the ops at fault")
    checker.target.patience = checker.host.patience = patience_for(_DIAGNOSIS_SECONDS)
    failure = Failure("the check", outcome.found, False, subject, finding)
    with suppress(TimeLimitError, *JOB_FAILURES):
        for diagnosis in failure.diagnose(checker, outcome.instance):
            bans += diagnosis.bans if diagnosis.fault.forms else []
    return bans


def patience_for(seconds: float = DEVICE_SECONDS) -> Patience:
    """For all jobs together, from now on."""
    return Patience(None, "", Clock(seconds))


class ToolTarget(Target):
    def close(self) -> None:
        """Each job has a process of its own."""

    @property
    def system(self) -> str:
        return self.name

    def time(self, jobs: Sequence[Job], pace: Pace) -> list[list[float]]:
        raise TargetError(f"{self.name} gives no times")


class MicroTarget(ToolTarget):
    """It can call only the first subgraph."""

    fuses_ops = False

    def run(self, job: Job) -> Outputs:
        calls, seconds = [call.inputs for call in job.calls], self.patience.left
        return run_isolated(micro.run_on_micro, job.content, calls, seconds=seconds, what=self.name)
