"""Models that expose or replace intermediate tensors, to judge a plan one op at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from tac_opt.errors import InputError
from tac_opt.forms.widen import dequantized
from tac_opt.model import Array, Model, Signature, Subgraph, Tensor
from tac_opt.plan import PlannedFunction
from tac_opt.runtime.difference import Difference, difference
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes


class Tapped:
    """A model that also returns some of its intermediate tensors."""

    def __init__(self, model: Model, taps: Iterable[Tensor]) -> None:
        wanted = set(taps)
        graphs = list(model.subgraphs)
        self._entries: dict[str, Signature] = {}
        for entry in model.entries():
            graph = graphs[entry.subgraph]
            made = [t for op in graph.ops for t in op.outputs if t in wanted]
            outputs = list(dict.fromkeys([*graph.outputs, *made]))
            graphs[entry.subgraph] = replace(graph, outputs=outputs)
            named = {str(tensor.index): tensor for tensor in outputs}
            self._entries[entry.key] = replace(entry, outputs=named)
        signatures = [self._entries[signature.key] for signature in model.signatures]
        tapped = replace(model, subgraphs=graphs, signatures=signatures, archive=None)
        self._model = CpuModel(model_bytes(tapped))

    def __call__(self, key: str, inputs: Mapping[str, Array]) -> dict[Tensor, Array]:
        entry = self._entries[key]
        outputs = self._model.call(entry, inputs)
        values = {tensor: inputs[name] for name, tensor in entry.inputs.items()}
        return values | {tensor: outputs[name] for name, tensor in entry.outputs.items()}


class FunctionProbe:
    """An exported function, fed from the original's intermediate tensors.

    If the function changed any op, every op reads the original's values. Rounding then cannot pile
    up from op to op, so a tight tolerance is fair, and a later op cannot hide an earlier fault.
    """

    def __init__(
        self, function: PlannedFunction, path: Path, original: Subgraph, changed: bool
    ) -> None:
        self.function, self._changed = function, changed
        piece = read_model(path)
        graph = piece.subgraphs[0]
        try:
            origins = {graph.tensors[own]: original.tensors[its] for own, its in function.origins}
            self._ids = dict(zip(graph.inputs, function.inputs, strict=True))
            self._ids |= dict(zip(graph.outputs, function.outputs, strict=True))
        except (IndexError, ValueError):
            raise InputError(f"{path} does not match its plan; export again") from None
        made = [t for op in graph.ops for t in op.outputs if t in origins] if changed else []
        stand_ins = {tensor: replace(tensor) for tensor in made}
        self._origins = origins | {copy: origins[tensor] for tensor, copy in stand_ins.items()}
        ops = [
            replace(op, inputs=tuple(t and stand_ins.get(t, t) for t in op.inputs))
            for op in graph.ops
        ]
        read = {tensor for op in ops for tensor in op.operands}
        self._inputs = [*graph.inputs, *(copy for copy in stand_ins.values() if copy in read)]
        self._outputs = list(dict.fromkeys([*graph.outputs, *made]))
        probe = replace(graph, ops=ops, inputs=self._inputs, outputs=self._outputs)
        rebuilt = replace(piece, subgraphs=[probe, *piece.subgraphs[1:]], signatures=[])
        self._model = CpuModel(model_bytes(rebuilt) if changed else path)

    @property
    def needs(self) -> list[Tensor]:
        """The original's tensors that `judge` reads."""
        return [self._origins[t] for t in self._inputs + self._outputs if t in self._origins]

    def judge(
        self, reference: Mapping[Tensor, Array], state: dict[int, Array]
    ) -> list[tuple[Difference, Tensor]]:
        inputs = [
            _in_form_of(tensor, self._origins[tensor], reference[self._origins[tensor]])
            if tensor in self._origins
            else state[self._ids[tensor]]
            for tensor in self._inputs
        ]
        findings = []
        for tensor, actual in zip(self._outputs, self._model(inputs), strict=True):
            if (origin := self._origins.get(tensor)) is None:
                state[self._ids[tensor]] = actual
            else:
                found = difference(origin, reference[origin], tensor, actual, self._changed)
                findings.append((found, origin))
        return findings


def _in_form_of(tensor: Tensor, origin: Tensor, value: Array) -> Array:
    return value if tensor.dtype == origin.dtype else dequantized(origin, value)
