"""The original model against a deployed file or an exported folder, on the CPU interpreter.

The original and each thing that is tested make all of their calls in turn, so that only one of
them holds weights at a time. Their results wait on a shelf.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array, PathLike
from tac_opt.checking.checks import Check, Tally, Verification
from tac_opt.checking.deployed import TestedFile
from tac_opt.checking.deviation import deviation
from tac_opt.checking.exported import TestedFolder
from tac_opt.checking.probes import Probe
from tac_opt.checking.reference import Reference, Result, failed, judge_outputs, reference_notes
from tac_opt.checking.spill_store import SpillStore
from tac_opt.checking.stimuli import Call, Range
from tac_opt.model import HYBRID, Model, Tensor
from tac_opt.runtime.deployed import is_deployed_file
from tac_opt.runtime.engines import builtin_kernels_only
from tac_opt.runtime.execution import room_for, within
from tac_opt.runtime.litert import read_source
from tac_opt.schemas.plan import PlannedSignature
from tac_opt.schemas.settings import VERIFIED_ERROR
from tac_opt.tflite.source import model_source
from tac_opt.transforms.rewrite import rewritten

_OTHER_KERNEL = (
    "Another CPU kernel runs some ops with quantized weights, and rounds their inputs otherwise. "
    "So both sides were judged without XNNPACK."
)


class _Asked(NamedTuple):
    inputs: PathLike | None
    signature: str | None
    seed: int
    calls: int
    max_error: float
    signatures: Sequence[PlannedSignature] | None


def compare(
    model_path: PathLike,
    path: PathLike,
    inputs: PathLike | None,
    signature: str | None,
    seed: int,
    calls: int,
    max_error: float = VERIFIED_ERROR,
    signatures: Sequence[PlannedSignature] | None = None,
) -> Verification:
    """Call it in a child process, since a bad file can crash LiteRT.

    `max_error` bounds what narrowing may do to the outputs. `signatures` are those to call,
    at their sizes, in place of the plan's.
    """
    source, label = model_source(model_path), str(model_path)
    stored = read_source(source, label)
    asked = _Asked(inputs, signature, seed, calls, max_error, signatures)
    usual = _compare(stored, source, label, path, asked)
    is_hybrid = any(op.inference_type == HYBRID for _, op in stored.all_ops())
    if not (is_hybrid and usual.fault and usual.fault.differs):
        return usual
    # XNNPACK rounds the input of such an op otherwise than the builtin kernel does, and a mark or
    # a recorded shape may hand the op from one to the other.
    with builtin_kernels_only():
        alike = _compare(stored, source, label, path, asked)
    if not alike.ok or any(check.error > VERIFIED_ERROR for check in usual.outputs):
        return usual
    outputs = [replace(check, tolerance=None) for check in usual.outputs]
    return replace(alike, outputs=outputs, notes=[*alike.notes, _OTHER_KERNEL])


def _compare(
    stored: Model, source: Path | bytes, label: str, path: PathLike, asked: _Asked
) -> Verification:
    inputs, signature, seed, calls, max_error, signatures = asked
    room = room_for(stored, source)
    as_stored = Reference.of(stored, source, label, room)
    tested = (TestedFile if is_deployed_file(path) else TestedFolder)(path, stored, label, room)
    # With quantized weights, a CPU kernel also rounds its input, which would hide small faults.
    retyped, reference = tested.retyped, as_stored
    if retyped:
        reference = Reference.of(
            rewritten(stored, lambda _, op: retyped.get(op)), None, label, room
        )
    signatures = signatures or tested.signatures

    with SpillStore() as shelf:
        probes = tested.probes(reference.model, outputs_agree=True)
        results = reference.results(
            _needs(probes), signatures, signature, inputs, seed, calls, shelf
        )
        actual = tested.outputs(results, shelf)
        outputs, made = judge_outputs(results, actual), [result.call for result in results]
        if not probes and not all(check.ok for check in outputs.checks()):
            probes = tested.probes(reference.model, outputs_agree=False)
            results = reference.replay(made, _needs(probes), shelf) if probes else results
        whole = tested.judge_whole(results, actual, shelf)
        functions = _judge_probes(probes, results, tested.initial_state(), room).checks()

        is_narrowed, end_to_end = any(probe.narrows for probe in probes), []
        tolerance = max(max_error, tested.accepted_error) if is_narrowed else None
        if is_narrowed and inputs is None:
            # Inputs unlike the calibration data say nothing of what narrowing does to real ones.
            ranges = {tensor: span for probe in probes for tensor, span in probe.ranges.items()}
            if (spanning := _within(ranges, made, seed)) is None:
                tolerance = None
            else:
                results = reference.replay(made := spanning, [], shelf)
                actual = tested.outputs(results, shelf)
        if retyped or is_narrowed:
            originals = as_stored.replay(made, [], shelf) if retyped else results
            end_to_end = list(_end_to_end(originals, actual, tolerance))

    checks = outputs.checks(judged=not any(probe.is_changed for probe in probes))
    if not any(check.compared for check in checks):
        checks, whole = failed(checks), failed(whole)
    notes = reference_notes(stored, {own.key for own in tested.signatures}, len(retyped), checks)
    return Verification(checks, functions, whole, notes, end_to_end=end_to_end)


def _needs(probes: list[Probe]) -> list[Tensor]:
    return [tensor for probe in probes for tensor in probe.needs]


def _judge_probes(
    probes: list[Probe], results: list[Result], state: dict[int, Array], room: int
) -> Tally:
    # Inside a model, a tensor of infinities may be a mask that later ops need exactly so.
    tally = Tally(infinity_counts=True)
    with within(room, [execution for probe in probes for execution in probe.executions]):
        for result in results:
            for probe in (p for p in probes if p.subgraph == result.call.entry.subgraph):
                tally.add_in_order(probe.name, probe.judge(result.values, state))
    return tally


def _within(ranges: Mapping[Tensor, Range], calls: list[Call], seed: int) -> list[Call] | None:
    """The calls, with each float input drawn from its range. None if one has no range."""
    random, drawn = np.random.default_rng(seed), []
    for call in calls:
        inputs = dict(call.inputs)
        for name, tensor in call.entry.inputs.items():
            if tensor in ranges:
                inputs[name] = random.uniform(*ranges[tensor], inputs[name].shape).astype(
                    np.float32
                )
            elif tensor.dtype == "float32":
                return None
        drawn.append(Call(call.entry, inputs))
    return drawn


def _end_to_end(
    originals: list[Result], actual: list[Mapping[str, Array]], tolerance: float | None
) -> Iterator[Check]:
    """The worst call's relative RMS error in each output of real numbers."""
    entries = {result.call.entry.key: result.call.entry for result in originals}
    for key, entry in entries.items():
        calls = [n for n, result in enumerate(originals) if result.call.entry.key == key]
        for name, tensor in entry.outputs.items():
            if tensor.dtype.startswith("float") or tensor.is_quantized:
                sides = (
                    [originals[n].values[tensor] for n in calls],
                    [actual[n][name] for n in calls],
                )
                error, compared, skipped = deviation(tensor, *sides, float16=False, peak_weight=0)
                label = f"{key}: {name}" if len(entries) > 1 else name
                yield Check(label, name, error, "relative RMS", tolerance, compared, skipped)
