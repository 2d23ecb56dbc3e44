"""`tac-opt verify`: the original model against an exported plan, on the CPU interpreter."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tac_opt.base import InputError, PathLike
from tac_opt.graph.ports import signature_ports
from tac_opt.model import Model
from tac_opt.runtime.difference import Difference, difference
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.probes import FunctionProbe, Tapped
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.samples import load_array, make_inputs
from tac_opt.schemas.plan import MODEL_FILE, Plan, PlannedSignature
from tac_opt.tflite.reader import read_model


@dataclass(frozen=True)
class Check:
    """The largest error of one thing that was compared."""

    name: str  # of an output, a function or a file
    tensor: str  # where its error is largest
    error: float
    unit: str
    tolerance: float | None  # None if the error is only reported

    @property
    def ok(self) -> bool:
        return self.tolerance is None or self.error <= self.tolerance


@dataclass(frozen=True)
class Verification:
    outputs: list[Check]  # the chained functions against the original
    functions: list[Check]  # each on the original's intermediate tensors, in execution order
    whole: list[Check]  # model.tflite against the chained functions

    @property
    def fault(self) -> Check | None:
        """The first function at fault, or else any other check that failed."""
        return next((c for c in self.functions + self.outputs + self.whole if not c.ok), None)

    @property
    def ok(self) -> bool:
        return self.fault is None


class _Worst(dict[str, tuple[Difference, str]]):
    """The largest difference seen under each name."""

    def add(self, name: str, found: Difference, tensor: str) -> None:
        if name not in self or found.severity > self[name][0].severity:
            self[name] = (found, tensor)

    def checks(self, judged: bool = True) -> list[Check]:
        return [
            Check(name, tensor, found.error, found.unit, found.tolerance if judged else None)
            for name, (found, tensor) in self.items()
        ]


def compare(
    model_path: PathLike,
    folder: PathLike,
    inputs: PathLike | None,
    signature: str | None,
    seed: int,
    calls: int,
) -> Verification:
    """Runs in a child process, since a bad export can crash LiteRT."""
    model, runner = read_model(model_path), Runner(folder)
    plan = runner.plan
    changed = _changed_functions(model, plan, f"{folder} was not exported from {model_path}")
    for device in plan.devices:
        runner.register(device, lambda _, path: CpuModel(path))
    probes = [
        FunctionProbe(f, runner.path_of(f), model, f.name in changed)
        for f in plan.functions
        if f.file is not None
    ]
    original, whole = CpuModel(Path(model_path)), CpuModel(Path(folder, MODEL_FILE))
    tapped = Tapped(model, (tensor for probe in probes for tensor in probe.needs))
    state = {stored.id: load_array(runner.path_of(stored)) for stored in plan.state}
    keys = [runner.signature(signature).key] if signature or inputs else None
    entries = [entry for entry in model.entries() if keys is None or entry.key in keys]
    random = np.random.default_rng(seed)

    outputs, functions, file = _Worst(), _Worst(), _Worst()
    for entry in entries * calls:
        arrays = make_inputs(runner.signature(entry.key).inputs, inputs, random)
        expected, chained = original.call(entry, arrays), runner(arrays, entry.key)
        in_one_file = whole.call(entry, arrays)
        for name, tensor in entry.outputs.items():
            label = name if len(entries) == 1 else f"{entry.key}: {name}"
            found = difference(tensor, expected[name], tensor, chained[name], False)
            outputs.add(label, found, name)
            found = difference(tensor, chained[name], tensor, in_one_file[name], bool(changed))
            file.add(MODEL_FILE, found, name)
        reference = tapped(entry.key, arrays)
        for probe in (probe for probe in probes if probe.function.subgraph == entry.subgraph):
            findings = probe.judge(reference, state)
            # Within a function, too, the first fault is the cause and the rest may be effects.
            for found, origin in [f for f in findings if not f[0].ok][:1] or findings:
                functions.add(probe.function.name, found, origin.name)
    return Verification(outputs.checks(judged=not changed), functions.checks(), file.checks())


def _changed_functions(model: Model, plan: Plan, mismatch: str) -> set[str]:
    """The functions that hold or call an op whose type or form is not the stored one."""

    def interface(signatures: list[PlannedSignature]) -> list[object]:
        return [
            (s.key, [(p.name, p.id, p.dtype) for p in s.inputs + s.outputs]) for s in signatures
        ]

    ops = {(subgraph, op.index): op for subgraph, op in model.all_ops() if not op.is_weight_op}
    planned = {(op.subgraph, op.index): op.type for op in plan.ops}
    if planned != {place: op.type for place, op in ops.items()}:
        raise InputError(f"{mismatch}: the ops differ")
    if not all(0 <= function.subgraph < len(model.subgraphs) for function in plan.functions):
        raise InputError(f"{mismatch}: the subgraphs differ")
    if interface(plan.signatures) != interface(signature_ports(model)):
        raise InputError(f"{mismatch}: the inputs or outputs differ")
    pairs = [(op, ops[op.subgraph, op.index]) for op in plan.ops]
    altered = [op for op, own in pairs if op.rewrite or op.inference_type != own.inference_type]
    subgraphs = {op.subgraph for op in altered}
    callers = [op for op, own in pairs if subgraphs.intersection(model.called_by([own]))]
    return {op.function for op in altered + callers}
