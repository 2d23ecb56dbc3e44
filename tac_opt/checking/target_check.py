"""Runs a file on a target, and compares its outputs with those of this machine's CPU."""

import math
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from tac_opt.base import Array, shorten
from tac_opt.base.isolation import NativeError, NativeTimeoutError
from tac_opt.checking.deviation import (
    agreement,
    deviation,
    exceeds_float16,
    in_words,
    with_infinities,
)
from tac_opt.checking.pieces import Pieces, behind, chosen_values, stage_ends
from tac_opt.checking.reference_forms import repeatable, steady
from tac_opt.checking.tally import Check, named_outputs
from tac_opt.float16.rounding import as_on_gpu
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.runtime.execution import ModelFile
from tac_opt.runtime.targets.job import ON_CPU, Feed, Job, Outputs, make_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Target
from tac_opt.schemas.precision import FLOAT32_TOLERANCE, ROUNDED_TOLERANCE
from tac_opt.schemas.tuning import FaultKind

_LONGEST_CAUSE = 120


@dataclass(frozen=True)
class Subject:
    """What is checked."""

    file: Model
    accelerators: tuple[str, ...]
    plain: Model  # computes the same, in ops that can be told apart
    accelerated: Collection[Op]  # of those, the ones that are not for the CPU
    on_gpu: Collection[Op]
    feeds: Sequence[Feed]
    placed: dict[Op, int] = field(default_factory=dict)  # the instance's op that each runs for
    # A lost infinity may do no harm inside a model, so a piece must keep them only if the whole
    # has lost one.
    keeps_infinities: bool = True

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.is_quantized for _, op in self.plain.all_ops() for tensor in op.tensors)

    def reference(self, float16: bool) -> Model:
        """A model in which the CPU computes what right accelerators would."""
        return steady(ModelFile(as_on_gpu(self.plain, self.on_gpu, float16))).model


@dataclass(frozen=True)
class Finding:
    """What a run on a target showed."""

    fault: FaultKind | None = None
    detail: str = ""  # completes "the file ..."
    outputs: list[Check] = field(default_factory=list)
    is_emulated: bool = False  # the fault is that of float16 as the CPU imitates it
    real_outputs: list[Check] = field(default_factory=list)  # if so, the target's own
    in_stages: bool = False  # some outputs differ, but only because the model amplifies rounding
    loses_infinity: bool = False  # it gives something else where the CPU gives an infinity

    @property
    def runs(self) -> bool:
        return self.fault in (None, "wrong", "overflow")


UNTESTABLE = Finding()  # of a piece that the CPU cannot run either


@dataclass
class Checker:
    """Runs files and pieces of them on a `target`, and their references on the `host`."""

    target: Target
    host: Target
    threads: int = 1
    float16: bool = False
    tolerance: float | None = None  # without one, it suits the precision
    lost_dtypes: set[str] = field(default_factory=set)  # of outputs that it could not compare

    @property
    def caveats(self) -> list[str]:
        lost = f"{self.target.name} returns no {' or '.join(sorted(self.lost_dtypes))} outputs"
        return [f"{lost}, so those were not compared"] * bool(self.lost_dtypes)

    @property
    def emulates_float16(self) -> bool:
        """Whether the target's outputs cannot show what float16 would do to an app."""
        return self.float16 and not (self.target.returns_outputs and self.target.has_float16)

    def job(self, model: Model, accelerators: Sequence[str], feeds: Sequence[Feed]) -> Job:
        return make_job(repeatable(model), feeds, accelerators, self.threads, self.float16)

    def check(self, subject: Subject, job: Job | None = None) -> Finding:
        """`job` is that of the subject's file. Raises if the CPU cannot run the model."""
        job = job or self.job(subject.file, subject.accelerators, subject.feeds)
        found = self._compared(subject, job)
        if found.fault != "wrong" or not self._is_behind_sensitive_ops(subject, found):
            return found
        subject = replace(subject, keeps_infinities=found.loses_infinity)
        for pieces in self.pieces(subject, subject.accelerated, for_any_piece=False):
            if (staged := self.check_piece(subject, pieces, pieces.ops)) is UNTESTABLE:
                return found
            if staged.fault:
                return replace(found, fault=staged.fault)
        if found.is_emulated:
            return Finding(outputs=found.real_outputs)
        excused = [c if c.ok else replace(c, tolerance=None) for c in found.outputs]
        return Finding(outputs=excused, in_stages=True)

    def pieces(self, subject: Subject, ops: Collection[Op], for_any_piece: bool) -> list[Pieces]:
        """With no `ops`, they are of the whole model."""
        plain, chosen, found = subject.plain, set(ops), []
        reference = subject.reference(float16=False)
        float16 = self.float16 and subject.accelerators != ON_CPU
        for index, graph in enumerate(plain.subgraphs):
            placed = (op for op in graph.ops if not op.is_weight_op)
            if group := [op for op in placed if op in chosen or not ops]:
                ends = self._stage_ends(subject, graph)
                found.append(pieces := Pieces(plain, index, group, subject.feeds, ends))
                pieces.record(reference, self.host, for_any_piece, float16)
        return found

    def check_piece(
        self, subject: Subject, pieces: Pieces, ops: Sequence[Op], only_runs: bool = False
    ) -> Finding:
        if (piece := pieces.cut(ops)) is None:
            return Finding()
        (model, feeds), body = piece, set(piece.model.subgraphs[0].ops)
        on_gpu = body if "GPU" in subject.accelerators else set()
        part = replace(
            subject, file=model, plain=model, accelerated=body, on_gpu=on_gpu, feeds=feeds
        )
        job = self.job(model, subject.accelerators, feeds)
        try:
            return self._compared(part, job, only_runs)
        except JOB_FAILURES:
            return UNTESTABLE

    def _compared(self, subject: Subject, job: Job, only_runs: bool = False) -> Finding:
        try:
            actual = self.target.run(job)
        except JOB_FAILURES as error:
            self._on_cpu(subject, job, float16=False)  # raises if the model itself is to blame
            return self.failure(error)
        if job.stateful and not self.target.keeps_state:  # later calls would start afresh
            subject = replace(subject, feeds=subject.feeds[:1])
        emulates = bool(subject.on_gpu) and self.emulates_float16
        if only_runs or not (actual or emulates):
            return Finding()
        expected = self._expected(subject, job)
        float16 = self.float16 and bool(subject.accelerated) and not emulates
        found = self._judged(subject, expected, actual, float16) if actual else Finding()
        if found.fault or not emulates:
            return found
        halved = self._judged(subject, expected, self._on_cpu(subject, job, float16=True), True)
        if not halved.fault:
            return found
        detail = f"{halved.detail}, in emulated float16"
        return replace(halved, detail=detail, is_emulated=True, real_outputs=found.outputs)

    def _expected(self, subject: Subject, job: Job) -> Outputs:
        """The reference has float weights, and may make NaN where the model makes an infinity."""
        expected = self._on_cpu(subject, job, float16=False)
        is_finite = all(np.isfinite(v).all() for v in chain(*expected) if v.dtype.kind == "f")
        if not is_finite and as_on_gpu(subject.plain, subject.on_gpu, False) is not subject.plain:
            as_stored = self._on_cpu(replace(subject, on_gpu=()), job, float16=False)
            for values, stored in zip(chain(*expected), chain(*as_stored), strict=True):
                if values.dtype.kind == "f" and values.shape == stored.shape:
                    np.copyto(values, stored, where=np.isinf(stored))
        return expected

    def _on_cpu(self, subject: Subject, job: Job, float16: bool) -> Outputs:
        if (model := subject.reference(float16)) is subject.file:  # which saves writing it again
            return self.host.run(replace(job, accelerators=ON_CPU, threads=1))
        return self.host.run(make_job(model, subject.feeds))

    def failure(self, error: Exception) -> Finding:
        cause = textwrap.shorten(self.target.in_its_name(error), _LONGEST_CAUSE, placeholder=" …")
        if isinstance(error, NativeTimeoutError):
            return Finding("timeout", f"does not end: {cause}")
        if isinstance(error, NativeError):
            return Finding("crash", f"kills the process: {cause}")
        return Finding("failure", f"fails: {cause}")

    def _judged(
        self, subject: Subject, expected: Outputs, actual: Outputs, float16: bool
    ) -> Finding:
        is_rounded = float16 or subject.is_quantized
        usual = ROUNDED_TOLERANCE if is_rounded else FLOAT32_TOLERANCE
        tolerance, checks, loses = self.tolerance or usual, [], False
        for name, tensor, position, calls in _outputs(subject):
            if tensor.dtype in self.target.lost_dtypes:
                self.lost_dtypes.add(tensor.dtype)
                checks.append(Check(name, tensor.name, 0, "relative", None))
                continue
            wanted, got = (
                [_comparable(subject, n, tensor, side[n][position]) for n in calls]
                for side in (expected, actual)
            )
            found = finite = deviation(tensor, wanted, got, float16)
            # Not on a CPU alone, where many kernels clamp an infinity to the largest float.
            if subject.accelerated and subject.keeps_infinities:
                found = with_infinities(finite, wanted, got)
            (error, compared, skipped), loses = found, loses or found.error > finite.error
            check = Check(name, tensor.name, error, "relative", tolerance, compared, skipped)
            checks.append(replace(check, agreement=agreement(tensor, wanted, got)))
        worst = max(checks, key=lambda check: check.error, default=None)
        if worst is None or worst.ok:
            return Finding(outputs=checks)
        where = f"in {shorten(worst.name, 40)!r}"
        fed = (value for feed in subject.feeds for value in feed.inputs.values())
        overflows = float16 and any(map(exceeds_float16, chain(fed, *expected)))
        detail = f"{in_words(worst.error)} {where}"
        return Finding("overflow" if overflows else "wrong", detail, checks, loses_infinity=loses)

    def _stage_ends(self, subject: Subject, graph: Subgraph) -> set[Tensor]:
        is_rounded = (self.float16 and bool(subject.accelerated)) or subject.is_quantized
        ops = () if self.target.fuses_ops else graph.ops
        rounded = (t for op in ops for t in op.outputs if t.is_quantized and not t.is_constant)
        return stage_ends(graph, is_rounded).union(rounded)

    def _is_behind_sensitive_ops(self, subject: Subject, found: Finding) -> bool:
        graphs = subject.plain.subgraphs
        sensitive = {t for graph in graphs for t in behind(graph, self._stage_ends(subject, graph))}
        pairs = zip(found.outputs, _outputs(subject), strict=True)
        return all(c.ok or (c.error < math.inf and output[1] in sensitive) for c, output in pairs)


def _outputs(subject: Subject) -> Iterator[tuple[str, Tensor, int, list[int]]]:
    """Each with its label, its position in its subgraph, and the calls that make it."""
    by_key = subject.plain.entries_by_key()
    entries = [by_key[feed.key] for feed in subject.feeds]
    for label, _, tensor, calls in named_outputs(entries):
        if tensor in (returned := subject.plain.subgraphs[entries[calls[0]].subgraph].outputs):
            yield label, tensor, max(n for n, t in enumerate(returned) if t is tensor), calls


def _comparable(subject: Subject, call: int, output: Tensor, values: Array) -> Array:
    """The values, or if they are positions in one of the inputs, what stands there."""
    if output.dtype not in ("int32", "int64") or values.size != output.elements:
        return values
    key, inputs = subject.feeds[call]
    entry = subject.plain.entries_by_key()[key]
    fed = {tensor: inputs[name] for name, tensor in entry.inputs.items()}
    for op in subject.plain.subgraphs[entry.subgraph].ops:
        is_choice = op.type in ("ARG_MAX", "ARG_MIN") and op.outputs[0] is output
        if is_choice and op.operands[0] in fed and op.integers(1) and values.size:
            return chosen_values(op, fed[op.operands[0]], values)
    return values
