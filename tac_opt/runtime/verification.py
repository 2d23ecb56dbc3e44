"""`tac-opt verify`: the original model against an exported plan, on the CPU interpreter.

The original, the chained functions, `model.tflite` and the probes each make all of their calls in
turn, so that only one of them holds weights at a time. Their results wait on a shelf.
"""

from collections.abc import Mapping
from pathlib import Path

from tac_opt.base import Array, InputError, PathLike, shorten
from tac_opt.graph.ports import signature_ports
from tac_opt.graph.shapes import mark_dynamic
from tac_opt.graph.state_order import in_file_order
from tac_opt.model import Model, Op, Signature
from tac_opt.runtime.checks import Check, Tally, Verification
from tac_opt.runtime.difference import difference
from tac_opt.runtime.execution import room_for, within
from tac_opt.runtime.litert import read_source
from tac_opt.runtime.probes import FunctionProbe, Tapped
from tac_opt.runtime.reference import Reference, Result, failed, judge_outputs, reference_notes
from tac_opt.runtime.repeatable import open_repeatable, repeatable
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.samples import load_array
from tac_opt.runtime.shelf import Shelf
from tac_opt.schemas.plan import MODEL_FILE, PlacedOp, Plan, PlannedSignature
from tac_opt.tflite.container import model_source
from tac_opt.transforms.cleanup import LOWEST_VERSION
from tac_opt.transforms.rewrite import Rewrite, rewritten
from tac_opt.transforms.rewrites import BUILT_IN

__all__ = ["Check", "Verification", "compare"]


def compare(
    model_path: PathLike,
    folder: PathLike,
    inputs: PathLike | None,
    signature: str | None,
    seed: int,
    calls: int,
) -> Verification:
    """Runs in a child process, since a bad export can crash LiteRT."""
    source = model_source(model_path)
    stored, runner = read_source(source, str(model_path)), Runner(folder)
    mark_dynamic(stored)
    plan, room = runner.plan, room_for(stored, source)
    changed = _changed_functions(stored, plan, f"{folder} was not exported from {model_path}")
    model = repeatable(in_file_order(_with_float_weights(stored, plan)))
    probes = [
        FunctionProbe(f, runner.path_of(f), model, f.name in changed)
        for f in plan.functions
        if f.file is not None
    ]
    whole, whole_source = open_repeatable(Path(folder, MODEL_FILE))
    needs = [tensor for probe in probes for tensor in probe.needs]
    reference = Reference(model, source if model is stored else None, str(model_path), room)

    with Shelf() as shelf:
        results = reference.results(needs, plan.signatures, signature, inputs, seed, calls, shelf)
        chained = _run_chain(runner, probes, results, shelf, room)
        outputs = judge_outputs(results, chained)
        in_one_file = Tapped(whole, [], whole_source, str(Path(folder, MODEL_FILE)))
        file = _judge_file(in_one_file, whole, results, chained, bool(changed), room)
        functions = _judge_functions(runner, probes, results, room)
    checks = outputs.checks(judged=not changed), functions.checks(), file.checks()
    if not any(check.compared for check in checks[0]):
        checks = (
            failed(checks[0]),
            checks[1],
            failed(checks[2] or [Check(MODEL_FILE, "", 0, "absolute", 0)]),
        )
    held = {own.key for own in plan.signatures}
    retyped = sum(1 for op in plan.ops if _retyping(op))
    return Verification(*checks, reference_notes(stored, held, retyped, checks[0]))


def _run_chain(
    runner: Runner, probes: list[FunctionProbe], results: list[Result], shelf: Shelf, room: int
) -> list[Mapping[str, Array]]:
    by_file = {runner.path_of(probe.function): probe for probe in probes}
    for device in runner.plan.devices:
        runner.register(device, lambda _, path: by_file[path].run)
    with within(room, [probe.as_exported for probe in probes]):
        return [shelf.keep(runner(dict(r.call.inputs), r.call.entry.key).items()) for r in results]


def _judge_file(
    file: Tapped,
    whole: Model,
    results: list[Result],
    chained: list[Mapping[str, Array]],
    changed: bool,
    room: int,
) -> Tally:
    tally = Tally(infinity_counts=False)
    with within(room, [file.execution]):
        for result, expected in zip(results, chained, strict=True):
            entry = result.call.entry
            own = _counterpart(entry, whole)
            actual = file(own.key, result.call.inputs)
            for name, tensor in entry.outputs.items():
                found = difference(
                    tensor, expected[name], tensor, actual[own.outputs[name]], changed
                )
                tally.add(MODEL_FILE, found, tensor, name)
            del actual
    return tally


def _counterpart(entry: Signature, whole: Model) -> Signature:
    for own in whole.entries():
        if (own.key, {*own.inputs}, {*own.outputs}) == (
            entry.key,
            {*entry.inputs},
            {*entry.outputs},
        ):
            return own
    raise InputError(f"{MODEL_FILE} lacks the signature {shorten(entry.key)!r}; export again")


def _judge_functions(
    runner: Runner, probes: list[FunctionProbe], results: list[Result], room: int
) -> Tally:
    # Inside a model, a tensor of infinities may be a mask that later ops need exactly so.
    tally = Tally(infinity_counts=True)
    state = {stored.id: load_array(runner.path_of(stored)) for stored in runner.plan.state}
    with within(room, [execution for probe in probes for execution in probe.executions]):
        for result in results:
            for probe in (p for p in probes if p.function.subgraph == result.call.entry.subgraph):
                tally.add_in_order(probe.function.name, probe.judge(result.values, state))
    return tally


def _retyping(op: PlacedOp) -> type[Rewrite] | None:
    own = (BUILT_IN.get(name) for name in (op.rewrite or "").split("+"))
    return next((rewrite for rewrite in own if rewrite and rewrite.retypes), None)


def _with_float_weights(model: Model, plan: Plan) -> Model:
    """With quantized weights, a CPU kernel also rounds its input, which would hide small faults."""
    kinds = {(op.subgraph, op.index): kind for op in plan.ops if (kind := _retyping(op))}
    rewrites = {kind: kind() for kind in kinds.values()}
    chosen = {place: rewrites[kind] for place, kind in kinds.items()}
    return rewritten(model, lambda number, op: chosen.get((number, op.index))) if kinds else model


def _is_altered(op: PlacedOp, stored: Op) -> bool:
    return op.rewrite not in (None, LOWEST_VERSION) or op.inference_type != stored.inference_type


def _changed_functions(model: Model, plan: Plan, mismatch: str) -> set[str]:
    """The functions that hold or call an op whose type or form is not the stored one."""

    def interface(signatures: list[PlannedSignature]) -> list[object]:
        return [
            (s.key, [(p.name, p.id, p.dtype) for p in s.inputs + s.outputs]) for s in signatures
        ]

    # A plan may hold only some of the signatures, and then only the subgraphs that they need.
    listed = {signature.key for signature in plan.signatures}
    ports = [signature for signature in signature_ports(model) if signature.key in listed]
    held = {signature.subgraph for signature in ports}
    held.update(model.called_by(op for index in list(held) for op in model.subgraphs[index].ops))
    held.update(op.subgraph for op in plan.ops)
    ops = {(n, op.index): op for n, op in model.all_ops() if n in held and not op.is_weight_op}
    planned = {(op.subgraph, op.index): op.type for op in plan.ops}
    if planned != {place: op.type for place, op in ops.items()}:
        raise InputError(f"{mismatch}: the ops differ")
    if not all(0 <= function.subgraph < len(model.subgraphs) for function in plan.functions):
        raise InputError(f"{mismatch}: the subgraphs differ")
    if interface(plan.signatures) != interface(ports):
        raise InputError(f"{mismatch}: the inputs or outputs differ")
    pairs = [(op, ops[op.subgraph, op.index]) for op in plan.ops]
    altered = [op for op, own in pairs if _is_altered(op, own)]
    subgraphs = {op.subgraph for op in altered}
    callers = [op for op, own in pairs if subgraphs.intersection(model.called_by([own]))]
    return {op.function for op in altered + callers}
