"""Times each distinct op on a target's CPU and GPU."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict

from tac_opt.base import InputError, TacOptError, first_few, plural, suggest
from tac_opt.base.clock import Progress
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.op_signature import op_signature
from tac_opt.measure.measurement import Measurement, op_costs
from tac_opt.measure.overheads import GpuOverheads, fit_cpu_conversion, fit_gpu, smallest_workload
from tac_opt.measure.stopwatch import OpWorkloads, Stopwatch
from tac_opt.model import Model, Op
from tac_opt.runtime.engines import DeviceUnavailable
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.target import JOB_FAILURES, Patience
from tac_opt.schemas.costs import DeviceCosts, Verdict
from tac_opt.transforms.precision.widen import can_widen

TIMED_DEVICES = ("CPU", "GPU")
_CPU_ROUNDS = 3  # far apart in time, so that a busy spell spoils only one
_SHORT_US = 10.0
_MAX_COPIES = 16
_FITTING = Patience(120, "measure when the machine is idle")
_MAX_CAUSES = 3


def measure_on(
    stopwatch: Stopwatch, model: Model, devices: Sequence[str] | None, progress: Progress
) -> Measurement:
    """With `devices` None, measures those that the target has."""
    target = stopwatch.target
    for name in devices or ():
        if name not in TIMED_DEVICES:
            raise InputError(
                f"--devices: cannot time {name} on {target.name}; {suggest(name, TIMED_DEVICES)} "
                "(--import, --qualcomm and --vela supply other devices)"
            )
    source = f"timed on {target.system}"
    found: dict[str, DeviceCosts] = {}
    warnings, overheads = [], None
    if devices is None or "GPU" in devices:
        progress("Fitting the GPU's overheads", 0, 1)
        try:
            with target.allowing(_FITTING):
                overheads = fit_gpu(stopwatch)
                precision = "float16" if stopwatch.float16 and target.has_float16 else "float32"
        except JOB_FAILURES as error:
            cause = target.in_its_name(error)
            if devices is not None:
                raise InputError(f"--devices GPU: {cause}; leave it out, or use --import") from None
            warnings.append(f"the GPU is not measured: {cause}")
    bench = _Bench(model, stopwatch, progress)
    if devices is None or "CPU" in devices:
        with target.allowing(_FITTING):
            conversion = fit_cpu_conversion(stopwatch)
        costs, threads = op_costs(model, bench.on_cpu()), stopwatch.threads
        how = f"{source}, {plural(threads, 'thread')}"
        found["CPU"] = DeviceCosts(how, costs, conversion_per_element=conversion, threads=threads)
    if overheads is not None:
        costs, fitted = op_costs(model, bench.on_gpu(overheads)), asdict(overheads)
        if not target.times_copies:
            fitted = {"launch_cost": overheads.launch_cost}
            warnings.append(f"{target.name} times no transfers, so the profile's prices will hold")
        found["GPU"] = DeviceCosts(f"{source}, {precision}", costs, **fitted)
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
    def __init__(self, model: Model, stopwatch: Stopwatch, progress: Progress) -> None:
        self._stopwatch, self._progress = stopwatch, progress
        self._subgraphs = {op: index for index, op in model.all_ops() if not op.is_weight_op}
        groups: dict[Hashable, list[Op]] = {}
        for op in self._subgraphs:
            groups.setdefault(op_signature(op), []).append(op)
        self._alike = {group[0]: group for group in groups.values()}
        self._idle = smallest_workload()
        self._workloads = OpWorkloads(model)
        progress("Running the model", 0, 1)
        with LocalTarget(stopwatch.target.patience) as host:
            self._workloads.record(self._alike, host)
        self.failures: dict[str, dict[str, list[str]]] = {}  # ops by outcome, and by cause

    def on_cpu(self) -> dict[Op, Verdict]:
        times: dict[Op, list[float]] = {op: [] for op in self._alike}
        schedule = [*self._alike] * _CPU_ROUNDS
        for done, op in enumerate(schedule):
            self._progress(f"CPU: {op.kind}", done, len(schedule))
            if op in times:
                try:
                    times[op].append(self._cpu_us(op))
                except JOB_FAILURES as error:
                    del times[op]
                    self._note(op, "no CPU figure", error)
        least = {op: min(us) for op, us in times.items()}
        return {alike: Verdict(least.get(op)) for op in self._alike for alike in self._alike[op]}

    def _cpu_us(self, op: Op) -> float:
        one = self._workloads.stored(op)
        idle, alone = self._stopwatch.on_cpu([self._idle, one])
        if alone >= _SHORT_US:
            return alone - idle
        # The call costs as much as the op here, so see what further copies add to one call.
        more = min(_MAX_COPIES, math.ceil(2 * _SHORT_US / alone))
        many = self._workloads.stored(op, 1 + more)
        alone, together = self._stopwatch.on_cpu([one, many])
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
            (us,) = self._stopwatch.on_gpu([workload])
        except DeviceUnavailable as error:
            return Verdict(refusal=" ".join(str(error).split()), widened=widened)
        except JOB_FAILURES as error:
            self._note(op, "kept off the GPU", error)
            return Verdict(refusal=str(error), widened=widened)
        uploads = [value.nbytes for value in workload.inputs]
        downloads = [4 * t.elements if widened and t.is_quantized else t.nbytes for t in op.outputs]
        return Verdict(us - overheads.of_call(uploads, downloads), widened=widened)

    def _note(self, op: Op, outcome: str, error: TacOptError) -> None:
        described = [alike.describe(self._subgraphs[alike]) for alike in self._alike[op]]
        self.failures.setdefault(outcome, {}).setdefault(str(error), []).extend(described)
