"""Asks LiteRT's GPU accelerator, the vendors' compilers and the built-in rules about ops."""

import contextlib
import hashlib
import io
import re
import tempfile
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm
from tac_opt.backends.qualcomm.installation import installed_toolchain
from tac_opt.base import InputError
from tac_opt.base.isolation import NativeError, run_isolated
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.extraction import extract
from tac_opt.graph.op_signature import op_signature
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import load_profile
from tac_opt.model import Model, Op
from tac_opt.runtime.engines import NO_GPU, DeviceUnavailable, GpuModel, native_log
from tac_opt.runtime.true_shapes import read_sized_model
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.precision.widen import can_widen, widen

ACCEPTED = "accepted"
_BATCH = 100  # models for each child process
_BATCH_SECONDS = 600

Judge = Callable[[Path], str]


@dataclass
class Sample:
    """One distinct op, and how often it occurs."""

    source: str
    model: Model
    op: Op
    count: int = 0


def distinct_ops(paths: Sequence[Path]) -> list[Sample]:
    samples: dict[Hashable, Sample] = {}
    for path in paths:
        model = read_sized_model(path)
        for _, op in model.all_ops():
            if not op.is_weight_op:
                samples.setdefault(op_signature(op), Sample(path.stem, model, op)).count += 1
    return list(samples.values())


def ask_gpu(path: Path) -> str:
    try:
        GpuModel(path)
    except DeviceUnavailable as error:
        if str(error) == NO_GPU:
            raise
        return str(error).removeprefix("the GPU accelerator ")
    return ACCEPTED


def ask_vela(path: Path) -> str:
    """Vela takes an op if nothing but its own custom op is left in the compiled model."""
    from ethosu.vela import vela

    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, native_log() as log:
        flags = ["--accelerator-config", "ethos-u55-128", "--output-dir", folder]
        try:
            with contextlib.redirect_stdout(printed):
                vela.main([str(path), *flags])
            compiled = [read_model(file) for file in Path(folder).glob("*.tflite")]
        except (RuntimeError, SystemExit, InputError) as error:
            return f"fails: {error}"
        if {op.kind for model in compiled for _, op in model.all_ops()} == {"ethos-u"}:
            return ACCEPTED
        reason = re.search(r"Reason: (.+)", printed.getvalue() + log())
        return reason[1] if reason else "left on the CPU"


def _judge_files(judge: Judge, paths: list[Path]) -> None:
    for path in paths:
        path.with_suffix(".verdict").write_text(judge(path))


def real_verdicts(judge: Judge, samples: Sequence[Sample], folder: Path) -> list[str]:
    """Asks in child processes, so that a crash counts as the refusal of one op."""
    verdicts = []
    for start in range(0, len(samples), _BATCH):
        paths = []
        for sample in samples[start : start + _BATCH]:
            content = model_bytes(extract(sample.model, [sample.op], sample.op.outputs))
            paths.append(folder / f"{judge.__name__}_{hashlib.sha256(content).hexdigest()}.tflite")
            paths[-1].write_bytes(content)
        while waiting := _unjudged(paths):
            try:
                run_isolated(_judge_files, judge, waiting, seconds=_BATCH_SECONDS, what="it")
            except NativeError as error:
                for culprit in _unjudged(waiting)[:1]:
                    culprit.with_suffix(".verdict").write_text(str(error))
        for path in paths:
            verdicts.append(path.with_suffix(".verdict").read_text())
            path.unlink(missing_ok=True)
    return verdicts


def _unjudged(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not path.with_suffix(".verdict").exists()]


def ask_qualcomm(model: Model, chip: str = DEFAULT_CHIP) -> dict[Op, bool]:
    """Whether it takes each placed op, where it stands in its whole subgraph."""
    compiler = Qualcomm(installed_toolchain(), chip, _BATCH_SECONDS)
    taken = {op: False for _, op in model.all_ops() if not op.is_weight_op}
    for graph in model.subgraphs if compiler.model_failure(model) is None else ():
        piece = extract(model, graph.ops, graph.outputs)
        left = compiler.convert(piece, "partition").left if graph.ops else set()
        names = {op.outputs: f"t{n}" for n, op in enumerate(piece.subgraphs[0].ops)}
        taken |= {op: names[op.outputs] not in left for op in graph.ops if op in taken}
    return taken


def device_with(rule_set: str, chip: str | None = None) -> Hardware:
    return load_profile("tac", {"NNAPI.rule_set": rule_set, "NNAPI.chip": chip}).devices["NNAPI"]


def rules_verdict(device: Hardware, op: Op) -> str:
    """An op counts as supported if the device takes it as stored or widened, right or wrong."""
    if reason := host_only_reason(op):
        return reason
    refusal = device.refusal(op)
    if refusal and device.widens(op) and can_widen(op):
        refusal = device.refusal(widen(op))
    return refusal.reason if refusal and not refusal.is_fault else ACCEPTED
