"""A deployed file, as `verify` tests it. It comes without its plan.

Where types or forms have changed, the outputs may not be those of the original. Then each op is
judged on the original's tensors, which the file's tensors are matched to by their names.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tac_opt.base import Array, InputError, PathLike, shorten
from tac_opt.checking.checks import Check, Tally
from tac_opt.checking.probes import Probe
from tac_opt.checking.reference import Result
from tac_opt.checking.spill_store import SpillStore
from tac_opt.graph.calls import MARK_NAME, without_cpu_calls
from tac_opt.graph.extraction import extract
from tac_opt.graph.state import in_file_order, stateful_subgraphs
from tac_opt.model import Model, Op, Tensor
from tac_opt.runtime.deployed import DeployedFile
from tac_opt.runtime.difference import difference
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.execution import Tapped, within
from tac_opt.runtime.repeatable import repeatable
from tac_opt.transforms.rewrite import Rewrite
from tac_opt.transforms.rewrites.weights import WeightsToFloat, WeightsToFloat16, quantized_source

_COPY_SUFFIXES = ("_float32", "_int8", "_int16")


class TestedFile:
    def __init__(self, path: PathLike, stored: Model, label: str, room: int) -> None:
        self._file, self._stored, self._room = DeployedFile(path), stored, room
        _check_ports(stored, self._file.model, f"{path} was not deployed from {label}")
        self._inlined, self._is_probed = without_cpu_calls(self._file.model), False
        self.signatures = self._file.plan.signatures  # at the sizes that it was solved for
        self.accepted_error = 0.0  # a file does not record its budget
        self.retyped = _retyped_ops(stored, self._inlined)

    def probes(self, original: Model, outputs_agree: bool) -> list[Probe]:
        """None unless the outputs differ, and other types or forms may be why."""
        keys = list(dict.fromkeys(own.key for own in self.signatures))
        # Probes of several entry points would not share their state.
        self._is_probed = not (
            outputs_agree
            or _kinds_of_ops(self._inlined) == _kinds_of_ops(self._stored)
            or (len(keys) > 1 and stateful_subgraphs(original))
        )
        label = self._file.label
        return [_probe(key, self._inlined, original, label) for key in keys if self._is_probed]

    def initial_state(self) -> dict[int, Array]:
        return {}

    def outputs(self, results: list[Result], shelf: SpillStore) -> list[Mapping[str, Array]]:
        return self._outputs_of(self._file.model, results, shelf)

    def judge_whole(
        self, results: list[Result], actual: list[Mapping[str, Array]], shelf: SpillStore
    ) -> list[Check]:
        """The file against the form that was probed, which has no `odml.cpu_call`."""
        tally = Tally(infinity_counts=False)
        if self._is_probed and self._inlined is not self._file.model:
            inlined = self._outputs_of(self._inlined, results, shelf)
            for result, expected, given in zip(results, inlined, actual, strict=True):
                for name, tensor in result.call.entry.outputs.items():
                    found = difference(tensor, expected[name], tensor, given[name], True)
                    tally.add(self._file.plan.model, found, tensor, name)
        return tally.checks()

    def _outputs_of(
        self, form: Model, results: list[Result], shelf: SpillStore
    ) -> list[Mapping[str, Array]]:
        file, model = self._file, repeatable(in_file_order(form))
        tapped = Tapped(model, [], file.source if model is file.model else None, file.label)
        entries, outputs = model.entries_by_key(), []
        with within(self._room, [tapped.execution]):
            for call in (result.call for result in results):
                values = tapped(call.entry.key, call.inputs)
                named = entries[call.entry.key].outputs.items()
                outputs.append(shelf.keep((name, values[tensor]) for name, tensor in named))
        # An app does not start again without XNNPACK, as the interpreter here does.
        if (cause := tapped.execution.xnnpack_failure) and all(r.used_xnnpack for r in results):
            raise RuntimeFailure(f"LiteRT cannot run {file.label} with XNNPACK: {cause}")
        return outputs


def _kinds_of_ops(model: Model) -> Counter[tuple[str, str, str]]:
    """Equal for two models if no op was rewritten or retyped."""
    ops = (op for _, op in model.all_ops() if not op.name.startswith(MARK_NAME))
    return Counter((op.type, op.name, op.inference_type) for op in ops if not op.is_weight_op)


def _check_ports(stored: Model, deployed: Model, mismatch: str) -> None:
    def are_alike(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> bool:
        """A file may record no shape for a tensor, which the deployed one then has."""
        return ours.keys() == theirs.keys() and all(
            t.dtype == ours[name].dtype and len(t.shape) in (0, len(ours[name].shape))
            for name, t in theirs.items()
        )

    entries = stored.entries_by_key()
    for key, entry in deployed.entries_by_key().items():
        if (its := entries.get(key)) is None:
            raise InputError(f"{mismatch}: that has no signature {shorten(key)!r}")
        if not (are_alike(entry.inputs, its.inputs) and are_alike(entry.outputs, its.outputs)):
            raise InputError(f"{mismatch}: the inputs or outputs differ")


def _retyped_ops(stored: Model, deployed: Model) -> dict[Op, Rewrite]:
    """The ops whose quantized weights the file has in float, with the rewrite that does that."""
    constants = {(t.name, t.dtype) for _, op in deployed.all_ops() for t in op.operands if t.data}
    makers = {op.name: op for _, op in deployed.all_ops()}
    halving, widening = WeightsToFloat16(), WeightsToFloat()
    retyped: dict[Op, Rewrite] = {}
    for _, op in stored.all_ops():
        if op.type not in widening.op_types or not op.outputs or widening.mismatch(op):
            continue
        sources = [own for tensor in op.operands if (own := quantized_source(tensor))]
        if (maker := makers.get(op.name)) and any(map(quantized_source, maker.operands)):
            continue
        if any((f"{own.name}_float16", "float16") in constants for own in sources):
            retyped[op] = halving
        elif not all((own.name, own.dtype) in constants for own in sources):
            retyped[op] = widening
    return retyped


def _probe(key: str, deployed: Model, model: Model, label: str) -> Probe:
    entry, its = (next(e for e in own.entries() if e.key == key) for own in (deployed, model))
    graph, original = deployed.subgraphs[entry.subgraph], model.subgraphs[its.subgraph]
    made = [t for op in original.ops if not op.is_weight_op for t in op.outputs]
    made = [t for t in (*original.inputs, *made) if t.dtype != "resource"]
    counts = Counter(tensor.name for tensor in made)
    by_name = {tensor.name: tensor for tensor in made if counts[tensor.name] == 1}
    by_place = {(tensor.name, tensor.index): tensor for tensor in made}
    origins: dict[Tensor, Tensor] = {}
    for tensor in (t for op in graph.ops if not op.is_weight_op for t in op.outputs):
        origin = by_place.get((tensor.name, tensor.index)) or by_name.get(tensor.name)
        stems = (tensor.name.removesuffix(s) for s in _COPY_SUFFIXES if tensor.name.endswith(s))
        origin = origin or by_name.get(next(stems, None) or "\0")
        if origin is not None and len(origin.shape) in (0, len(tensor.shape)):
            origins[tensor] = origin
    for own, theirs in ((entry.inputs, its.inputs), (entry.outputs, its.outputs)):
        origins |= {tensor: theirs[name] for name, tensor in own.items()}
    ops = [op for op in graph.ops if not op.is_weight_op]
    piece = repeatable(in_file_order(extract(deployed, ops, entry.outputs, entry.inputs)))
    return Probe(
        key, replace(piece, signatures=[]), None, label, origins, model, its.subgraph, True
    )
