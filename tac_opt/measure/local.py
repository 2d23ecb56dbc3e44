"""Times each distinct op on this machine's CPU and GPU."""

import math
import platform
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from importlib.metadata import version

from tac_opt.base import InputError, TacOptError, first_few, plural, suggest
from tac_opt.base.clock import Progress
from tac_opt.base.isolation import NativeError, Worker
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.op_signature import op_signature
from tac_opt.measure.overheads import GpuOverheads, fit_cpu_conversion, fit_gpu, smallest_workload
from tac_opt.measure.stopwatch import time_on_cpu, time_on_gpu
from tac_opt.measure.verdicts import Measurement, op_costs
from tac_opt.measure.workloads import OpWorkloads
from tac_opt.model import Model, Op
from tac_opt.runtime.litert import DeviceUnavailable
from tac_opt.schemas.costs import DeviceCosts, Verdict
from tac_opt.transforms.precision.widen import can_widen

LOCAL_DEVICES = ("CPU", "GPU")
_CPU_ROUNDS = 3  # far apart in time, so that a busy spell spoils only one
_SHORT_US = 10.0
_MAX_COPIES = 16
_FIT_SECONDS = 120
_MAX_CAUSES = 3
_BUSY = "measure when the machine is idle"


def measure_here(
    model: Model, devices: Sequence[str] | None, threads: int, seconds: float, progress: Progress
) -> Measurement:
    """With `devices` None, measures those that this machine has."""
    for name in devices or ():
        if name not in LOCAL_DEVICES:
            raise InputError(
                f"--devices: cannot time {name} on this machine; {suggest(name, LOCAL_DEVICES)} "
                "(--import, --qualcomm and --vela supply other devices)"
            )
    found: dict[str, DeviceCosts] = {}
    warnings, overheads = [], None
    if devices is None or "GPU" in devices:
        progress("Fitting the GPU's overheads", 0, 1)
        try:
            with Worker(_FIT_SECONDS, remedy=_BUSY) as worker:
                overheads = fit_gpu(worker)
        except (DeviceUnavailable, NativeError) as error:
            if devices is not None:
                raise InputError(f"--devices GPU: {error}; leave it out, or use --import") from None
            warnings.append(f"the GPU is not measured: {error}")
    source = f"timed on {platform.machine()} with LiteRT {version('ai-edge-litert')}"
    with Worker(seconds, remedy="see --op-time-limit") as worker:
        bench = _Bench(model, worker, progress)
        if devices is None or "CPU" in devices:
            with Worker(_FIT_SECONDS, remedy=_BUSY) as fitter:
                conversion = fit_cpu_conversion(fitter, threads)
            costs, how = op_costs(model, bench.on_cpu(threads)), plural(threads, "thread")
            found["CPU"] = DeviceCosts(
                f"{source}, {how}", costs, conversion_per_element=conversion, threads=threads
            )
        if overheads is not None:
            costs = op_costs(model, bench.on_gpu(overheads))
            found["GPU"] = DeviceCosts(f"{source}, float32", costs, **asdict(overheads))
    for outcome, causes in bench.failures.items():
        warnings += _failure_warnings(outcome, causes)
    return Measurement(found, warnings)


def _failure_warnings(outcome: str, causes: dict[str, list[str]]) -> list[str]:
    """A cause may name its op, so there can be as many causes as ops."""
    warnings = [f"{outcome} ({cause}): {first_few(ops)}" for cause, ops in causes.items()]
    if len(causes) <= _MAX_CAUSES:
        return warnings
    rest = [op for ops in list(causes.values())[1:] for op in ops]
    return [f"{warnings[0]}; likewise, for {len(causes) - 1:,} other causes: {first_few(rest)}"]


class _Bench:
    def __init__(self, model: Model, worker: Worker, progress: Progress) -> None:
        self._worker, self._progress = worker, progress
        self._subgraphs = {op: index for index, op in model.all_ops() if not op.is_weight_op}
        groups: dict[Hashable, list[Op]] = {}
        for op in self._subgraphs:
            groups.setdefault(op_signature(op), []).append(op)
        self._alike = {group[0]: group for group in groups.values()}
        self._idle = smallest_workload()
        self._workloads = OpWorkloads(model)
        progress("Running the model", 0, 1)
        self._workloads.record(self._alike, worker)
        self.failures: dict[str, dict[str, list[str]]] = {}  # ops by outcome, and by cause

    def on_cpu(self, threads: int) -> dict[Op, Verdict]:
        times: dict[Op, list[float]] = {op: [] for op in self._alike}
        schedule = [*self._alike] * _CPU_ROUNDS
        for done, op in enumerate(schedule):
            self._progress(f"CPU: {op.kind}", done, len(schedule))
            if op in times:
                try:
                    times[op].append(self._cpu_us(op, threads))
                except TacOptError as error:
                    del times[op]
                    self._note(op, "no CPU figure", error)
        return {
            alike: Verdict(min(times[op]) if op in times else None)
            for op, group in self._alike.items()
            for alike in group
        }

    def _cpu_us(self, op: Op, threads: int) -> float:
        one = self._workloads.stored(op)
        idle, alone = self._worker.call(time_on_cpu, [self._idle, one], threads)
        if alone >= _SHORT_US:
            return alone - idle
        # The call costs as much as the op here, so see what further copies add to one call.
        more = min(_MAX_COPIES, math.ceil(2 * _SHORT_US / alone))
        many = self._workloads.stored(op, 1 + more)
        alone, together = self._worker.call(time_on_cpu, [one, many], threads)
        return min((together - alone) / more, alone)  # copies of large weights crowd the cache

    def on_gpu(self, overheads: GpuOverheads) -> dict[Op, Verdict]:
        verdicts: dict[Op, Verdict] = {}
        for done, (op, group) in enumerate(self._alike.items()):
            self._progress(f"GPU: {op.kind}", done, len(self._alike))
            verdicts |= dict.fromkeys(group, self._gpu_verdict(op, overheads))
        return verdicts

    def _gpu_verdict(self, op: Op, overheads: GpuOverheads) -> Verdict:
        if reason := host_only_reason(op):
            return Verdict(refusal=reason)
        widened = can_widen(op)
        try:
            workload = self._workloads.widened(op) if widened else self._workloads.stored(op)
            (us,) = self._worker.call(time_on_gpu, [workload])
        except DeviceUnavailable as error:
            return Verdict(refusal=" ".join(str(error).split()), widened=widened)
        except TacOptError as error:
            self._note(op, "kept off the GPU", error)
            return Verdict(refusal=str(error), widened=widened)
        uploads = [value.nbytes for value in workload.inputs]
        downloads = [4 * t.elements if widened and t.is_quantized else t.nbytes for t in op.outputs]
        return Verdict(us - overheads.of_call(uploads, downloads), widened=widened)

    def _note(self, op: Op, outcome: str, error: TacOptError) -> None:
        described = [alike.describe(self._subgraphs[alike]) for alike in self._alike[op]]
        self.failures.setdefault(outcome, {}).setdefault(str(error), []).extend(described)
