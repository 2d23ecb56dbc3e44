"""An exported folder, as `verify` tests it: its chained functions, each alone, and its model."""

from collections.abc import Mapping
from pathlib import Path

from tac_opt.base import Array, InputError, PathLike, shorten
from tac_opt.checking.checks import Check, Tally
from tac_opt.checking.probes import FunctionProbe, Probe
from tac_opt.checking.reference import Result
from tac_opt.checking.spill_store import SpillStore
from tac_opt.graph.entry_points import signature_ports
from tac_opt.model import Model, Op, Signature
from tac_opt.runtime.difference import difference
from tac_opt.runtime.execution import Tapped, within
from tac_opt.runtime.repeatable import open_repeatable
from tac_opt.runtime.runner import Runner
from tac_opt.runtime.samples import load_array
from tac_opt.schemas.plan import MODEL_FILE, PlacedOp, Plan, PlannedSignature
from tac_opt.transforms.cleanup import LOWEST_VERSION
from tac_opt.transforms.rewrite import Rewrite
from tac_opt.transforms.rewrites import BUILT_IN


class TestedFolder:
    """Its plan says what became of each op."""

    def __init__(self, folder: PathLike, stored: Model, label: str, room: int) -> None:
        self._runner, self._whole, self._room = Runner(folder), Path(folder, MODEL_FILE), room
        plan = self._runner.plan
        self._changed = _changed_functions(stored, plan, f"{folder} was not exported from {label}")
        self._probes: list[FunctionProbe] = []
        self.signatures = plan.signatures
        self.accepted_error = (plan.accuracy and plan.accuracy.max_error) or 0.0
        kinds = {(op.subgraph, op.index): kind for op in plan.ops if (kind := _retyping(op))}
        rewrites = {kind: kind() for kind in kinds.values()}
        self.retyped: dict[Op, Rewrite] = {
            op: rewrites[kinds[n, op.index]] for n, op in stored.all_ops() if (n, op.index) in kinds
        }

    def probes(self, original: Model, outputs_agree: bool) -> list[Probe]:
        """Every function is judged, since an app may call any of them alone."""
        self._probes = [
            FunctionProbe(f, self._runner.path_of(f), original, f.name in self._changed)
            for f in self._runner.plan.functions
            if f.file is not None
        ]
        return [*self._probes]

    def initial_state(self) -> dict[int, Array]:
        runner = self._runner
        return {stored.id: load_array(runner.path_of(stored)) for stored in runner.plan.state}

    def outputs(self, results: list[Result], shelf: SpillStore) -> list[Mapping[str, Array]]:
        """Of the chained functions, after `probes`."""
        runner, calls = self._runner, (result.call for result in results)
        by_file = {runner.path_of(probe.function): probe for probe in self._probes}
        for device in runner.plan.devices:
            runner.register(device, lambda _, path: by_file[path].run)
        with within(self._room, [probe.as_exported for probe in self._probes]):
            return [shelf.keep(runner(dict(c.inputs), c.entry.key).items()) for c in calls]

    def judge_whole(
        self, results: list[Result], chained: list[Mapping[str, Array]], shelf: SpillStore
    ) -> list[Check]:
        """`model.tflite` against the chained functions."""
        model, source = open_repeatable(self._whole)
        file, tally = Tapped(model, [], source, str(self._whole)), Tally(infinity_counts=False)
        is_changed = bool(self._changed)
        with within(self._room, [file.execution]):
            for result, expected in zip(results, chained, strict=True):
                entry = result.call.entry
                own = _counterpart(entry, model)
                actual = file(own.key, result.call.inputs)
                for name, tensor in entry.outputs.items():
                    given = actual[own.outputs[name]]
                    found = difference(tensor, expected[name], tensor, given, is_changed)
                    tally.add(MODEL_FILE, found, tensor, name)
                del actual
        return tally.checks() or [Check(MODEL_FILE, "", 0, "absolute", 0)]


def _counterpart(entry: Signature, whole: Model) -> Signature:
    for own in whole.entries():
        if (own.key, {*own.inputs}, {*own.outputs}) == (
            entry.key,
            {*entry.inputs},
            {*entry.outputs},
        ):
            return own
    raise InputError(f"{MODEL_FILE} lacks the signature {shorten(entry.key)!r}; export again")


def _retyping(op: PlacedOp) -> type[Rewrite] | None:
    own = (BUILT_IN.get(name) for name in (op.rewrite or "").split("+"))
    return next((rewrite for rewrite in own if rewrite and rewrite.retypes), None)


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
