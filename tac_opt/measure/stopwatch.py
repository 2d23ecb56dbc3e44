"""Times small models on a target, as closely as its clock allows."""

from collections.abc import Sequence
from typing import NamedTuple

from tac_opt.base import Array
from tac_opt.model import Model
from tac_opt.runtime.targets.job import ON_CPU, ON_GPU_ALONE, Job, feed_of, make_job
from tac_opt.runtime.targets.target import Pace, Target

_BATCH_SECONDS = 50e-6  # long enough for the clock, and too short for most interruptions
_MIN_BATCHES = 3
_CPU_SECONDS = 0.004
_GPU_SECONDS = 0.03


class Workload(NamedTuple):
    """A model and its inputs."""

    piece: Model
    inputs: list[Array]

    def job(self, accelerators: Sequence[str], threads: int = 1, float16: bool = False) -> Job:
        feeds = [feed_of(self.piece, self.inputs)]
        return make_job(self.piece, feeds, accelerators, threads, float16)


class Stopwatch(NamedTuple):
    """Gives each workload's fastest batch, since other work on the machine only ever adds time.

    The workloads take turns, so a slow spell cannot distort the differences between them.
    """

    target: Target
    threads: int = 1
    float16: bool = False

    def on_cpu(self, workloads: Sequence[Workload], seconds: float = _CPU_SECONDS) -> list[float]:
        """Without copying inputs and outputs, which ops inside a model do not do either."""
        return self._least_us(workloads, ON_CPU, seconds)

    def on_gpu(self, workloads: Sequence[Workload], seconds: float = _GPU_SECONDS) -> list[float]:
        """With uploads and downloads: only reading a result proves that the GPU has finished."""
        return self._least_us(workloads, ON_GPU_ALONE, seconds)

    def _least_us(
        self, workloads: Sequence[Workload], accelerators: Sequence[str], seconds: float
    ) -> list[float]:
        jobs = [workload.job(accelerators, self.threads, self.float16) for workload in workloads]
        pace = Pace(_BATCH_SECONDS, _MIN_BATCHES, seconds, copies=False)
        return [min(times) for times in self.target.time(jobs, pace)]
