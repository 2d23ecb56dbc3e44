"""`tac-opt run`: times each function of an exported plan."""

import time
from dataclasses import dataclass
from itertools import repeat as repeated
from statistics import median

import numpy as np

from tac_opt.base import Array, PathLike
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.samples import make_inputs

_STREAMED_INPUTS = 50


@dataclass(frozen=True)
class FunctionTime:
    """One function's median time, beside the plan's prediction."""

    name: str
    device: str  # where it really ran
    predicted: float  # its ops, transfers, conversions and launch
    measured_us: float
    fallback: str | None


@dataclass(frozen=True)
class StreamTime:
    """The time between results while the pipeline is full."""

    inputs: int  # that were timed
    predicted_period: float | None  # None for a plan that was not made for a stream
    measured_period_us: float
    predicted_inputs_per_second: float | None  # None also if the plan's unit is no time
    inputs_per_second: float


@dataclass(frozen=True)
class TimedRun:
    """What `tac-opt run` reports."""

    signature: str
    unit: str  # of the predictions
    functions: list[FunctionTime]
    outputs: dict[str, Array]  # of the first call
    stream: StreamTime | None = None


def time_plan(
    folder: PathLike,
    inputs: PathLike | None = None,
    signature: str | None = None,
    seed: int = 0,
    repeat: int = 10,
    fallback_cpu: bool = False,
    threads: int = 1,
    stream: int | None = None,
) -> TimedRun:
    """Without a number of inputs to `stream`, only a plan for throughput is run as a stream."""
    runner = Runner(folder, fallback_cpu=fallback_cpu, threads=threads)
    entry = runner.signature(signature)
    arrays = make_inputs(entry.inputs, inputs, np.random.default_rng(seed))
    outputs = runner(arrays, entry.key)  # also loads, compiles and warms up
    samples = []
    for _ in range(repeat):
        runner(arrays, entry.key)
        samples.append(runner.timings)
    functions = [
        FunctionTime(
            function.name,
            "CPU" if function.interface_name in runner.fallbacks else function.device,
            function.cost + function.overhead,
            median(sample[function.interface_name] for sample in samples),
            runner.fallbacks.get(function.interface_name),
        )
        for function in runner.plan.functions
        if function.interface_name in samples[0]
    ]
    if stream is None:
        stream = _STREAMED_INPUTS * (runner.plan.period is not None)
    streamed = time_stream(runner, arrays, entry.key, stream) if stream else None
    return TimedRun(entry.key, runner.plan.unit, functions, outputs, streamed)


def time_stream(runner: Runner, arrays: dict[str, Array], key: str, count: int) -> StreamTime:
    """Further inputs before and after those keep the pipeline full while it is timed."""
    plan, margin = runner.plan, 2 * len(runner.plan.devices) + 1
    ends = [time.perf_counter() for _ in runner.stream(repeated(arrays, count + 2 * margin), key)]
    measured = (ends[margin + count] - ends[margin]) / count
    period = plan.period if len(plan.signatures) == 1 else None
    predicted = 1e6 / period if period and plan.unit == "us" else None
    return StreamTime(count, period, measured * 1e6, predicted, 1 / measured)
