"""Targets that only tell whether a file works: a vendor's compiler, and TFLite Micro."""

from collections.abc import Sequence

from tac_opt.backends.compiler import Compiler
from tac_opt.base import Array
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import run_isolated
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.micro import run_on_micro
from tac_opt.runtime.targets.job import Job
from tac_opt.runtime.targets.target import Pace, Patience, Target
from tac_opt.tflite.reader import parse_model


class _Tool(Target):
    def close(self) -> None:
        """Each job has a process of its own."""

    @property
    def system(self) -> str:
        return self.name

    def time(self, jobs: Sequence[Job], pace: Pace) -> list[list[float]]:
        raise TargetError(f"{self.name} gives no times")


class CompilerTarget(_Tool):
    """A job passes if the compiler takes every op of it."""

    returns_outputs = False

    def __init__(self, compiler: Compiler, patience: Patience) -> None:
        super().__init__(compiler.name, patience)
        self._compiler = compiler

    def run(self, job: Job) -> list[list[Array]]:
        if self.patience.clock is not None:
            self.patience.clock.check()
        model = parse_model(memoryview(job.content), "the model")
        for op, verdict in zip(model.subgraphs[0].ops, self._compiler.judge(model), strict=True):
            if verdict.refusal and not op.is_weight_op:
                raise RuntimeFailure(verdict.refusal)
        return []


class MicroTarget(_Tool):
    """It can call only the first subgraph."""

    fuses_ops = False

    def __init__(self, patience: Patience) -> None:
        super().__init__("TFLite Micro", patience)

    def run(self, job: Job) -> list[list[Array]]:
        calls = [call.inputs for call in job.calls]
        return run_isolated(
            run_on_micro, job.content, calls, seconds=self.patience.left, what=self.name
        )
