"""What the worker does: runs and times models that arrive as bytes."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tac_opt.base import Array
from tac_opt.runtime.litert import CpuModel, GpuModel

_BATCH_SECONDS = 50e-6  # long enough for the clock, and too short for most interruptions
_MIN_BATCHES = 3
_CPU_SECONDS = 0.004
_GPU_SECONDS = 0.03


class Workload(NamedTuple):
    """A model and its inputs."""

    content: bytes
    inputs: list[Array]


def least_us(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Each call's time in its fastest batch: other work on the machine only ever adds time.

    The calls take turns, so a slow spell cannot distort the differences between them.
    """
    sizes = [math.ceil(_BATCH_SECONDS / max(_batch(call, 1), 1e-7)) for call in calls]
    least = [math.inf] * len(calls)
    end, batches = time.perf_counter() + seconds, 0
    while batches < _MIN_BATCHES or time.perf_counter() < end:
        least = list(map(min, least, map(_batch, calls, sizes)))
        batches += 1
    return [value * 1e6 for value in least]


def _batch(call: Callable[[], object], size: int) -> float:
    start = time.perf_counter()
    for _ in range(size):
        call()
    return (time.perf_counter() - start) / size


def cpu_outputs(workload: Workload) -> list[Array]:
    return CpuModel(workload.content)(workload.inputs)


def time_on_cpu(
    workloads: list[Workload], threads: int, seconds: float = _CPU_SECONDS
) -> list[float]:
    """Without copying inputs and outputs, which ops inside a model do not do either."""
    calls = [CpuModel(content, threads).repeater(inputs) for content, inputs in workloads]
    return least_us(calls, seconds)


def time_on_gpu(workloads: list[Workload], seconds: float = _GPU_SECONDS) -> list[float]:
    """With uploads and downloads: only reading a result proves that the GPU has finished."""
    calls = [partial(GpuModel(workload.content), workload.inputs) for workload in workloads]
    for call in calls:
        call()
    return least_us(calls, seconds)
