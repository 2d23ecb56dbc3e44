"""Asks Vela, Arm's compiler, which ops an Ethos-U runs and in how many cycles."""

import csv
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from tac_opt.base import InputError, suggest
from tac_opt.base.isolation import NativeError, NativeTimeoutError
from tac_opt.base.text import ranges
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.extraction import extract, interfaces
from tac_opt.measure.verdicts import Measurement, Progress, Verdict, op_costs
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.schemas.costs import DeviceCosts
from tac_opt.tflite.writer import model_bytes

NPU = "NPU"
_REFUSAL = re.compile(r"^Warning \(.*ofm: 't(\d+)'\nReason: (.+)", re.MULTILINE)
_FATAL = re.compile(r"Error: \S+ 't(\d+)' .*\n - (.+)")
_TENSOR_MENTION = re.compile(r" ?\(t\d+[^)]*\)")


def ask_vela(
    model: Model, accelerator: str, megahertz: float, seconds: float, progress: Progress
) -> Measurement:
    """`seconds` is the limit for each op, which the ops of a subgraph pool."""
    accelerator = _known_accelerator(accelerator)
    verdicts: dict[Op, Verdict] = {}
    split: set[int] = set()
    for index, graph in enumerate(model.subgraphs):
        progress("Compiling with Vela", index, len(model.subgraphs))
        placed = [op for op in graph.ops if not op.is_weight_op]
        verdicts |= {op: Verdict(refusal=why) for op in placed if (why := host_only_reason(op))}
        pending = [placed]
        while pending:
            if not (ops := [op for op in pending.pop() if op not in verdicts]):
                continue
            found = _judge(_alone(model, graph, ops), accelerator, megahertz, seconds)
            verdicts |= found
            if found:
                pending.append(ops)
            else:  # halve until the op that stops the compiler is alone
                pending += [ops[len(ops) // 2 :], ops[: len(ops) // 2]]
                split.add(index)
    source = f"Vela {version('ethos-u-vela')} estimates for {accelerator} at {megahertz:g} MHz"
    failed = f"subgraph{'s' * (len(split) > 1)} {ranges(split)}"
    warnings = [f"Vela fails on {failed}, which it compiled in parts"] if split else []
    return Measurement({NPU: DeviceCosts(source, op_costs(model, verdicts))}, warnings)


def _known_accelerator(name: str) -> str:
    if importlib.util.find_spec("ethosu") is None:
        raise InputError("--vela needs Arm's compiler; in a clone, pip install '.[vela]'")
    features = importlib.import_module("ethosu.vela.architecture_features")
    known = features.Accelerator.member_list()
    if name.lower() not in known:
        raise InputError(f"--accelerator-config: Vela has no {name}; {suggest(name, known)}")
    return name.lower()


def _alone(model: Model, graph: Subgraph, ops: list[Op]) -> Model:
    """Vela's tables do not tell subgraphs apart, so each is compiled alone, without host ops."""
    (interface,) = interfaces(graph, [ops])
    read = {tensor for op in ops for tensor in op.operands}.difference(interface.outputs)
    # Unread results are outputs too, or Vela would drop their ops.
    return extract(model, ops, [t for op in ops for t in op.outputs if t not in read])


def _judge(model: Model, accelerator: str, megahertz: float, seconds: float) -> dict[Op, Verdict]:
    """A verdict on every op; if the compiler stops, on the op at fault, where that is known."""
    ops = model.subgraphs[0].ops
    log, tables = _compile(_numbered(model), accelerator, seconds * len(ops))
    if not tables:
        return _blame(ops, log)

    reasons = {int(number): _TENSOR_MENTION.sub("", why) for number, why in _REFUSAL.findall(log)}
    cycles: Counter[int] = Counter()
    try:
        positions = {row["id"]: int(row["ext_key"]) for row in tables["source"]}
        for row in tables["perf"]:
            position = positions[row["source_id"]]
            cycles[position] += int(row["op_cycles"])
            if row["operator"] == "Passthrough":
                reasons.setdefault(position, "it stays on the CPU")
    except (KeyError, ValueError, TypeError) as error:
        raise NativeError(f"cannot read Vela's tables ({error!r}); use Vela 5.2") from None
    return {
        op: Verdict(refusal=f"Vela: {reasons[position]}")
        if position in reasons
        else Verdict(cycles[position] / megahertz)
        for position, op in enumerate(ops)
    }


def _blame(ops: list[Op], log: str) -> dict[Op, Verdict]:
    placed = [op for op in ops if not op.is_weight_op]
    fatal = _FATAL.search(log)
    if fatal and int(fatal[1]) < len(ops) and (culprit := ops[int(fatal[1])]) in placed:
        return {culprit: Verdict(refusal=f"Vela: {fatal[2]}")}
    if len(placed) > 1:
        return {}
    errors = re.findall(r"Error: (.+)", log) or ["it crashes"]
    return {placed[0]: Verdict(refusal=f"Vela cannot compile it: {errors[-1]}")}


def _numbered(model: Model) -> Model:
    """Names each result after its op's position: Vela cites names, and stored ones may repeat."""
    graph = model.subgraphs[0]
    made = {tensor: position for position, op in enumerate(graph.ops) for tensor in op.outputs}
    others = dict.fromkeys(t for op in graph.ops for t in op.operands if t not in made)
    numbers = made | {tensor: number for number, tensor in enumerate(others, len(graph.ops))}
    new: dict[Tensor, Tensor] = {t: replace(t, name=f"t{number}") for t, number in numbers.items()}
    ops = [op.with_tensors(new) for op in graph.ops]
    inputs, outputs = ([new[t] for t in side] for side in (graph.inputs, graph.outputs))
    return replace(model, subgraphs=[Subgraph("main", ops, inputs, outputs)], signatures=[])


def _compile(
    model: Model, accelerator: str, seconds: float
) -> tuple[str, dict[str, list[dict[str, str]]]]:
    """Vela's log, and the tables of its debug database, which it writes only if it succeeds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(model_bytes(model))
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir", "."]
        command += ["--accelerator-config", accelerator]
        command += ["--enable-debug-db", "--verbose-performance"]
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=min(seconds, 1e6),
            )
        except subprocess.TimeoutExpired:
            raise NativeTimeoutError(
                f"Vela did not finish in {seconds:g} s; raise --op-time-limit"
            ) from None
        log = done.stdout.decode(errors="replace")
        try:
            database = ElementTree.parse(Path(folder, "model_debug.xml")).getroot()
        except (OSError, ElementTree.ParseError):
            return log, {}
    return log, {
        table.get("name", ""): list(csv.DictReader((table.text or "").strip().splitlines()))
        for table in database
    }
