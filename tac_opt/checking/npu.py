"""A plan's file on its NPU's compiler, where this machine has that."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tac_opt.backends.compiler import Compiler, Toolchain
from tac_opt.backends.registry import backend_of
from tac_opt.base import Clock, InputError, TimeLimitError
from tac_opt.base.errors import MismatchError
from tac_opt.base.isolation import NativeError
from tac_opt.checking.accelerators import (
    DEVICE_SECONDS,
    Feeds,
    Tested,
    ToolTarget,
    bans_of,
    patience_for,
)
from tac_opt.checking.faults import subject_of
from tac_opt.checking.target_check import Checker, Finding
from tac_opt.export.deployment import deployed_model, open_compiler
from tac_opt.hardwares.hardware import Hardware
from tac_opt.planner.pipeline import Outcome
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import Job, Outputs
from tac_opt.runtime.targets.target import Patience
from tac_opt.schemas.plan import FileCheck
from tac_opt.tflite.reader import parse_model


def on_compiler(
    outcome: Outcome,
    device: Hardware,
    toolchain: Toolchain,
    feeds: Feeds,
    has_samples: bool,
    clock: Clock,
) -> Iterator[Tested]:
    """Whether the NPU's compiler takes just the planned ops. It computes no outputs."""
    backend, file = backend_of(device), replace(outcome.file, model=deployed_model(outcome))
    result = partial(FileCheck, backend.runtimes[0].name, backend.accelerator)
    try:
        compiler = open_compiler(outcome, device, toolchain, DEVICE_SECONDS / 3)
        clock.report(f"Checking the file with {compiler.name}")
        only_divides = compiler.is_slow_on(file.model)
        with tempfile.TemporaryDirectory() as folder:
            compiler.compile_plan(file, device.name, Path(folder, "compiled.tflite"), only_divides)
    except (InputError, TimeLimitError) as lack:
        yield Tested(result(None, detail=str(lack).replace("--compile needs", "that needs")))
        return
    except (MismatchError, NativeError) as error:
        finding = Finding("failure", f"fails: {error}")
        subject = subject_of(outcome, feeds())
        on_npu = set(subject.accelerated).difference(subject.on_gpu)
        subject = replace(subject, accelerators=("NPU",), accelerated=on_npu, on_gpu=())
        with LocalTarget(patience_for()) as host:
            checker = Checker(CompilerTarget(compiler, patience_for()), host)
            diagnose = partial(bans_of, checker, outcome, subject, finding, clock)
            yield Tested(result(False, detail=finding.detail), diagnose)
        return
    verb = "divides it as planned, in a quick pass" if only_divides else "compiles it as planned"
    yield Tested(result(True, detail=f"{compiler.name} {verb}; that gives no outputs"))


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
