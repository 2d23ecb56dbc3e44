"""When each stage of a pipeline would run, for a few inputs in a row."""

import math
from dataclasses import dataclass

from tac_opt.schemas.plan import Plan, PlannedFunction

_MOST_BARS = 400


@dataclass(frozen=True)
class Bar:
    """One stage at work on one input."""

    function: PlannedFunction
    input: int  # counted from 1
    start: float
    time: float


@dataclass(frozen=True)
class Timeline:
    """The bars of a few inputs, until the last one is done."""

    bars: dict[str, list[Bar]]  # by device that has a stage
    inputs: int
    end: float


def stage_times(plan: Plan) -> list[float]:
    """By function. Those of a device add up to its load, whose transfers count at both ends."""
    times = [function.cost for function in plan.functions]
    for device, load in plan.loads.items():
        stages = [n for n, function in enumerate(plan.functions) if function.device == device]
        rest = load - math.fsum(times[number] for number in stages)
        shares = [plan.functions[number].overhead or 1e-9 for number in stages]
        for number, share in zip(stages, shares, strict=True):
            times[number] += max(rest, 0) * share / sum(shares)
    return times


def timeline(plan: Plan) -> Timeline | None:
    """Inputs come a period apart, and each stage starts as soon as its device is free."""
    functions, times = plan.functions, stage_times(plan)
    if not (plan.period and functions) or len(functions) > _MOST_BARS:
        return None
    devices = dict.fromkeys(function.device for function in functions)
    inputs = max(1, min(len(devices) + 3, _MOST_BARS // len(functions)))
    bars: dict[str, list[Bar]] = {device: [] for device in devices}
    free = dict.fromkeys(devices, 0.0)
    waiting = {number: (number * plan.period, 0) for number in range(inputs)}  # since, and for what
    while waiting:
        starts = {n: max(since, free[functions[at].device]) for n, (since, at) in waiting.items()}
        number = min(starts, key=starts.__getitem__)
        function, time = functions[stage := waiting[number][1]], times[waiting[number][1]]
        bars[function.device].append(Bar(function, number + 1, starts[number], time))
        free[function.device] = starts[number] + time
        waiting[number] = free[function.device], stage + 1
        if stage + 1 == len(functions):
            del waiting[number]
    return Timeline(bars, inputs, max(free.values()))
