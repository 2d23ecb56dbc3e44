"""An NPU's emulator as a target."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tac_opt.backends.compiler import CompileError, Emulator
from tac_opt.base import InputError, TimeLimitError
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import NativeTimeoutError, run_isolated
from tac_opt.checking.accelerators import ToolTarget
from tac_opt.model import Op
from tac_opt.runtime.dispatching import run_compiled
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.targets.job import Job, Outputs
from tac_opt.runtime.targets.target import JOB_FAILURES, Patience
from tac_opt.tflite.reader import parse_model


class EmulatorTarget(ToolTarget):
    """A job's file is compiled, and what the compiler leaves runs on the CPU.

    Only a file that does not compile fails its job. If the emulator fails or is too slow, that
    says nothing of the file, and it raises TargetError or TimeLimitError.
    """

    has_float16 = True
    fuses_ops = False  # its 8-bit kernels round in their own way, so a stage ends at each

    def __init__(self, emulator: Emulator, patience: Patience) -> None:
        super().__init__(emulator.name, patience)
        self._emulator = emulator
        self._ahead: tuple[Job, Outputs] | None = None

    def seconds(self, ops: Iterable[Op]) -> float:
        """An estimate for running each once."""
        return sum(self._emulator.seconds(op) for op in ops if not op.is_weight_op)

    def run(self, job: Job) -> Outputs:
        if self._ahead and self._ahead[0] is job:
            return self._ahead[1]
        return self._run(job, math.inf, None)

    def run_ahead(self, job: Job, seconds: float, compiled: Path | None) -> Job:
        """The job, cut to the passes that fit in that time, or to one. `run` then has its outputs
        at once. `compiled` is the job's file from the compiler, if that is at hand."""
        outputs = self._run(job, seconds, compiled)
        self._ahead = replace(job, calls=job.calls[: len(outputs)]), outputs
        return self._ahead[0]

    def _run(self, job: Job, seconds: float, compiled: Path | None) -> Outputs:
        if self.patience.clock is not None:
            self.patience.clock.check()
        model, emulator = parse_model(memoryview(job.content), "the model"), self._emulator
        try:
            with tempfile.TemporaryDirectory() as folder:
                file = emulator.compile(model, Path(folder), compiled)
                asked = emulator.dispatcher, file, job.calls, job.timed, seconds
                return run_isolated(run_compiled, *asked, seconds=self.patience.left, what="it")
        except CompileError as error:
            raise RuntimeFailure(f"it does not compile: {error}") from None
        except NativeTimeoutError:
            late = f"{self.name} did not end in time"
            raise TimeLimitError("; ".join(filter(None, [late, self.patience.remedy]))) from None
        except (InputError, OSError, *JOB_FAILURES) as error:
            raise TargetError(f"{self.name} fails: {error}") from None
