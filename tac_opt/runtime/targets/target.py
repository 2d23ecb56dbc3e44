"""The interface of a machine that runs and times files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tac_opt.base import Clock
from tac_opt.base.isolation import NativeError, NativeTimeoutError
from tac_opt.model import Op, Tensor
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.targets.job import ON_GPU_ALONE, Job, Outputs, one_op_job

JOB_FAILURES = (RuntimeFailure, NativeError)  # after which a target takes the next job
_BEYOND_FLOAT16 = 300.0  # when squared


@dataclass(frozen=True)
class Pace:
    """Jobs take turns, a batch of passes each, for at least these `rounds` and `seconds`."""

    batch_seconds: float
    rounds: int = 1
    seconds: float = 0.0
    copies: bool = True  # whether a pass on the CPU sets the inputs and reads the outputs


@dataclass(frozen=True)
class Patience:
    """How long one job may take."""

    seconds: float | None
    remedy: str  # for a job that takes longer
    clock: Clock | None = None  # whose end ends a job too

    @property
    def left(self) -> float | None:
        limits = [self.seconds, self.clock.remaining if self.clock else None]
        return min((limit for limit in limits if limit is not None and limit < 1e6), default=None)

    def exceeded(self) -> NativeTimeoutError:
        """Raises TimeLimitError instead if the clock is to blame."""
        if self.clock is not None:
            self.clock.check()
        return NativeTimeoutError(
            f"LiteRT did not finish in {self.seconds or 0:g} s; {self.remedy}"
        )


class Target(ABC):
    """Its methods raise one of `JOB_FAILURES` if a job fails, and TargetError if it is gone."""

    returns_outputs = True
    lost_dtypes = frozenset[str]()  # of outputs that it does not return all the same
    keeps_state = True  # from one call of a job to the next
    runtime: str | None = None  # as `--runtime` spells it, if it has a choice
    fuses_ops = True  # if not, each op can be judged on its own
    times_copies = True  # whether a GPU's time includes moving inputs and outputs

    def __init__(self, name: str, patience: Patience) -> None:
        self.name, self.patience = name, patience
        self.flags: list[str] = []  # that choose it on the command line

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Leaves nothing behind."""

    @property
    @abstractmethod
    def system(self) -> str:
        """Its processor and runtime, in words."""

    @abstractmethod
    def run(self, job: Job) -> Outputs:
        """The outputs of each call, from a fresh start; none unless it `returns_outputs`."""

    @abstractmethod
    def time(self, jobs: Sequence[Job], pace: Pace) -> list[list[float]]:
        """By job and round, the microseconds of one pass, after warming up."""

    def lacks(self, accelerator: str) -> str | None:
        """Why it cannot use one of LiteRT's accelerators, or None if it can."""
        if accelerator == "GPU":
            return self._squared if isinstance(self._squared, str) else None
        return None if accelerator == "CPU" else f"{self.name} has no NPU that LiteRT can use"

    @property
    def has_float16(self) -> bool:
        """A GPU without it silently uses float32. One that returns no outputs is believed."""
        squared = self._squared
        return not isinstance(squared, str) and all(np.isinf(call[0]).all() for call in squared)

    @contextmanager
    def allowing(self, patience: Patience) -> Iterator[None]:
        usual, self.patience = self.patience, patience
        try:
            yield
        finally:
            self.patience = usual

    def in_its_name(self, failure: Exception) -> str:
        """The agent does not know what its machine is called."""
        return str(failure).replace("this machine", self.name)

    @cached_property
    def _squared(self) -> Outputs | str:
        """What the GPU makes of one op, or why it fails."""
        x, y = (Tensor(name, "float32", (1, 4)) for name in "xy")
        square, value = Op("SQUARE", (x,), (y,)), np.full(x.shape, _BEYOND_FLOAT16, np.float32)
        try:
            return self.run(one_op_job(square, value, ON_GPU_ALONE, float16=True))
        except JOB_FAILURES as error:
            return self.in_its_name(error)
