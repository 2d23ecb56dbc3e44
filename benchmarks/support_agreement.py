"""Compares the built-in rules with LiteRT's GPU accelerator and with Vela, op by op.

Usage: python -m benchmarks.support_agreement [FOLDER OF MODELS]
Set TAC_OPT_VERDICTS to a folder to keep the real tools' answers between runs.
"""

import contextlib
import hashlib
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import print_table, real_models
from tac_opt.base.errors import InputError
from tac_opt.export.pieces import standalone
from tac_opt.transforms.precision.widen import can_widen, widen
from tac_opt.formulation.candidates import likeness
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.runtime.resizing import read_sized_model
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import load_profile
from tac_opt.model import Model, Op
from tac_opt.base.isolation import NativeError, native_log, run_isolated
from tac_opt.runtime.litert import NO_GPU, DeviceUnavailable, GpuModel
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes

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
                samples.setdefault(likeness(op), Sample(path.stem, model, op)).count += 1
    return list(samples.values())


def one_op_model(model: Model, op: Op) -> bytes:
    fed = dict.fromkeys(t for t in op.operands if not (t.is_constant or t.is_variable))
    inputs = {f"input{position}": tensor for position, tensor in enumerate(fed)}
    outputs = {f"output{position}": tensor for position, tensor in enumerate(op.outputs)}
    return model_bytes(standalone(model, "main", [op], inputs, outputs))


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
            content = one_op_model(sample.model, sample.op)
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


def device_with(rule_set: str) -> Hardware:
    return load_profile("tac", {"NNAPI.rule_set": rule_set}).devices["NNAPI"]


def rules_verdict(device: Hardware, op: Op) -> str:
    """An op counts as supported if the device takes it as stored or widened."""
    if reason := host_only_reason(op):
        return reason
    refusal = device.refusal(op)
    if refusal and device.widens(op) and can_widen(op):
        refusal = device.refusal(widen(op))
    return refusal.reason if refusal else ACCEPTED


def _compare(rule_set: str, samples: list[Sample], real: list[str]) -> list[object]:
    """Prints the disagreements, and returns a row of the summary."""
    device = device_with(rule_set)
    disagreements: Counter[tuple[str, ...]] = Counter()
    wrong = []
    for sample, theirs in zip(samples, real, strict=True):
        ours = rules_verdict(device, sample.op)
        if (ours == ACCEPTED) != (theirs == ACCEPTED):
            wrong.append((sample.count, ours == ACCEPTED))
            operands = " ".join(tensor.describe() for tensor in sample.op.operands[:3])
            key = (sample.source, sample.op.kind, operands, ours, " ".join(theirs.split())[:120])
            disagreements[key] += sample.count
    print(f"Disagreements of {rule_set}:\n")
    header = ["Model", "Op", "Inputs", "Rules", "Real tool", "Ops"]
    print_table(header, [[*key, count] for key, count in disagreements.items()])
    total = sum(sample.count for sample in samples)
    return [
        rule_set,
        len(samples),
        real.count(ACCEPTED),
        f"{1 - len(wrong) / len(samples):.2%}",
        sum(accepted for _, accepted in wrong),
        sum(not accepted for _, accepted in wrong),
        total,
        f"{1 - sum(count for count, _ in wrong) / total:.2%}",
    ]


def main() -> None:
    samples = distinct_ops(real_models())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("TAC_OPT_VERDICTS", scratch))
        folder.mkdir(parents=True, exist_ok=True)
        rows = [
            _compare(rule_set, samples, real_verdicts(judge, samples, folder))
            for rule_set, judge in (("gpu-accelerator", ask_gpu), ("ethos-u55", ask_vela))
        ]
    header = ["Rule set", "Distinct ops", "Real tool takes", "Agreement", "Wrongly taken"]
    print_table([*header, "Wrongly refused", "All ops", "Agreement over all"], rows)


if __name__ == "__main__":
    # Child processes find functions by module name, which `__main__` would hide.
    from benchmarks import support_agreement

    support_agreement.main()
