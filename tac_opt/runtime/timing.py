"""`tac-opt run`: times each function of an exported plan."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from tac_opt.base import Array, PathLike
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.samples import make_inputs


@dataclass(frozen=True)
class FunctionTime:
    name: str
    device: str  # where it really ran
    predicted: float  # its ops, transfers, conversions and launch
    measured_us: float
    fallback: str | None


@dataclass(frozen=True)
class TimedRun:
    signature: str
    unit: str  # of the predictions
    functions: list[FunctionTime]
    outputs: dict[str, Array]  # of the first call


def time_plan(
    folder: PathLike,
    inputs: PathLike | None = None,
    signature: str | None = None,
    seed: int = 0,
    repeat: int = 10,
    fallback_cpu: bool = False,
    threads: int = 1,
) -> TimedRun:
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
    return TimedRun(entry.key, runner.plan.unit, functions, outputs)
