"""Small models that run one op, and their times on a target, as closely as its clock allows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tac_opt.base import Array
from tac_opt.graph.extraction import extract, free_inputs, handle_makers, is_fed
from tac_opt.model import Model, Op, Tensor
from tac_opt.runtime.samples import known_or_random
from tac_opt.runtime.targets.job import ON_CPU, ON_GPU_ALONE, Job, feed_of, make_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Pace, Target
from tac_opt.transforms.precision.widen import as_float, dequantized, widen


class Workload(NamedTuple):
    """A model and its inputs."""

    piece: Model
    inputs: list[Array]

    def job(self, accelerators: Sequence[str], threads: int = 1, float16: bool = False) -> Job:
        feeds = [feed_of(self.piece, self.inputs)]
        return make_job(self.piece, feeds, accelerators, threads, float16)


def workload_of(
    model: Model, ops: list[Op], outputs: Iterable[Tensor], values: Mapping[Tensor, Array]
) -> Workload:
    """Inputs that `values` lacks are made up."""
    piece = extract(model, ops, outputs)
    return Workload(piece, known_or_random(piece.subgraphs[0].inputs, values))


class OpWorkloads:
    """Makes workloads of a model's ops, on the values that they meet when the model runs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._values: dict[Tensor, Array] = {}
        ops = [op for _, op in model.all_ops()]
        self._makers = handle_makers(ops)
        self._initializers = [op for op in ops if op.type == "CALL_ONCE"]

    def record(self, ops: Iterable[Op], host: Target) -> None:
        """Runs each subgraph once, a callee on its caller's operands, to see what `ops` read."""
        model = self._model
        callers = [op for _, op in model.all_ops() if op.called_subgraphs]
        wanted = {tensor for op in [*ops, *callers] for tensor in op.operands if is_fed(tensor)}
        entries = [entry.subgraph for entry in model.entries()]
        callees = model.called_by(op for index in entries for op in model.subgraphs[index].ops)
        for index in dict.fromkeys([*entries, *callees]):
            body = [op for op in model.subgraphs[index].ops if not op.is_weight_op]
            if taps := [tensor for op in body for tensor in op.outputs if tensor in wanted]:
                # Where the subgraph cannot run, its ops are tried on made-up values.
                with suppress(*JOB_FAILURES):
                    workload = workload_of(model, body, taps, self._values)
                    (results,) = host.run(workload.job(ON_CPU))
                    self._values.update(zip(taps, results, strict=True))
                    self._values.update(zip(free_inputs(body), workload.inputs, strict=True))
            for op in body:
                self._pass_operands(op)

    def _pass_operands(self, caller: Op) -> None:
        for index in caller.called_subgraphs:
            # From the end, because an IF's first operand is its condition.
            inputs = self._model.subgraphs[index].inputs
            for operand, parameter in zip(caller.operands[::-1], inputs[::-1], strict=False):
                value = operand.values() if operand.is_readable else self._values.get(operand)
                if value is not None and operand.dtype == parameter.dtype:
                    self._values.setdefault(parameter, value)

    def stored(self, op: Op, copies: int = 1) -> Workload:
        """Each copy has its own activations, so that no optimizer can merge them."""
        setup = [self._makers[tensor] for tensor in op.operands if tensor in self._makers]
        if setup or op.called_subgraphs:
            setup = [*(other for other in self._initializers if other is not op), *setup]
        ops = []
        values: dict[Tensor, Array] = {}
        for _ in range(copies):
            apart = {t: replace(t) for t in [*filter(is_fed, op.operands), *op.outputs]}
            values |= {copy: self._values[t] for t, copy in apart.items() if t in self._values}
            ops.append(op.with_tensors(apart))
        outputs = [tensor for copy in ops for tensor in copy.outputs if is_fed(tensor)]
        return workload_of(self._model, [*setup, *ops], outputs, values)

    def widened(self, op: Op) -> Workload:
        floats = {t: as_float(t) for t in op.operands if t.is_quantized and is_fed(t)}
        values = {t: self._values[t] for t in op.operands if t in self._values}
        values |= {wide: dequantized(t, values[t]) for t, wide in floats.items() if t in values}
        wide = widen(op, lambda tensor: floats.get(tensor) or as_float(tensor))
        return workload_of(self._model, [wide], wide.outputs, values)


_BATCH_SECONDS = 50e-6  # long enough for the clock, and too short for most interruptions
_MIN_BATCHES = 3
_CPU_SECONDS = 0.004
_GPU_SECONDS = 0.03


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
