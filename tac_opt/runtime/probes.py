"""Models that expose or replace intermediate tensors, to judge a plan one op at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from tac_opt.base import Array, InputError
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import Model, Op, Signature, Subgraph, Tensor
from tac_opt.runtime.difference import Difference, difference, is_narrowed, real_values
from tac_opt.runtime.litert import CpuModel
from tac_opt.schemas.plan import PlannedFunction
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.precision.narrow import float_values, quantized
from tac_opt.transforms.precision.widen import WEIGHTED_OPS, dequantized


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

    def __init__(self, function: PlannedFunction, path: Path, model: Model, changed: bool) -> None:
        piece, original = read_model(path), model.subgraphs[function.subgraph]
        graph = piece.subgraphs[0]
        try:
            origins = {graph.tensors[own]: original.tensors[its] for own, its in function.origins}
            self._ids = dict(zip(graph.inputs, function.inputs, strict=True))
            self._ids |= dict(zip(graph.outputs, function.outputs, strict=True))
        except (IndexError, ValueError):
            raise InputError(f"{path} does not match its plan; export again") from None
        changed = changed or any(own.dtype != its.dtype for own, its in origins.items())
        self.function, self._changed = function, changed
        made = [t for op in graph.ops for t in op.outputs if t in origins] if changed else []
        stand_ins = {tensor: replace(tensor) for tensor in made}
        self._origins = origins | {copy: origins[tensor] for tensor, copy in stand_ins.items()}
        ops = _reading(stand_ins, graph.ops)
        read = {tensor for op in ops for tensor in op.operands}
        self._inputs = [*graph.inputs, *(copy for copy in stand_ins.values() if copy in read)]
        self._outputs = list(dict.fromkeys([*graph.outputs, *made]))
        probe = replace(graph, ops=ops, inputs=self._inputs, outputs=self._outputs)
        rebuilt = replace(piece, subgraphs=[probe, *piece.subgraphs[1:]], signatures=[])
        self._model = CpuModel(model_bytes(rebuilt) if changed else path)
        # Conversions, by result: what they read stands for the same tensor as what they write.
        self._sources = {
            op.outputs[0]: op.operands[0]
            for op in ops
            if op.type in ("QUANTIZE", "DEQUANTIZE") and op.operands[0] in self._inputs
            if self._origins.get(op.operands[0], op) is self._origins.get(op.outputs[0])
        }
        results = [(t, op) for op in graph.ops for t in op.outputs if t not in self._sources]
        makers = {origins[t]: op for t, op in results if t in origins}
        narrowed = {origins[t] for t, _ in results if t in stand_ins and is_narrowed(t, origins[t])}
        stored = [op for op in original.ops if op.outputs and op.outputs[0] in narrowed]
        rounded = [_with_rounded_weights(op, makers[op.outputs[0]]) for op in stored]
        self._float_ops = _FloatOps(model, rounded)

    @property
    def needs(self) -> list[Tensor]:
        """The original's tensors that `judge` reads."""
        own = [self._origins[t] for t in self._inputs + self._outputs if t in self._origins]
        return own + self._float_ops.needs

    def judge(
        self, reference: Mapping[Tensor, Array], state: dict[int, Array]
    ) -> list[tuple[Difference, Tensor]]:
        inputs = [
            _in_dtype_of(tensor, self._origins[tensor], reference[self._origins[tensor]])
            if tensor in self._origins
            else state[self._ids[tensor]]
            for tensor in self._inputs
        ]
        fed = dict(zip(self._inputs, inputs, strict=True))
        rounded = {
            self._origins[tensor]: dequantized(tensor, value)
            for tensor, value in fed.items()
            if tensor in self._origins and is_narrowed(tensor, self._origins[tensor])
        }
        in_float = self._float_ops({**reference, **rounded})
        findings = []
        for tensor, actual in zip(self._outputs, self._model(inputs), strict=True):
            if (origin := self._origins.get(tensor)) is None:
                state[self._ids[tensor]] = actual
                continue
            expected = reference[origin]
            if (source := self._sources.get(tensor)) is not None and not origin.is_quantized:
                expected = real_values(source, fed[source])
            elif is_narrowed(tensor, origin):
                expected = in_float[origin]
            findings.append((difference(origin, expected, tensor, actual, self._changed), origin))
        return findings


class _FloatOps:
    """Some of the original's ops, each on its own. A narrowed op is judged against its float self
    on the same rounded and saturated inputs."""

    def __init__(self, model: Model, ops: list[Op]) -> None:
        self._stand_ins = {t: replace(t) for op in ops for t in op.operands if not t.is_constant}
        self._outputs = [tensor for op in ops for tensor in op.outputs]
        body = with_weight_ops(_reading(self._stand_ins, ops))
        graph = Subgraph("main", body, list(self._stand_ins.values()), self._outputs)
        self._model = CpuModel(model_bytes(Model([graph], extras=model.extras))) if ops else None

    @property
    def needs(self) -> list[Tensor]:
        return list(self._stand_ins)

    def __call__(self, values: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        outputs = self._model([values[tensor] for tensor in self._stand_ins]) if self._model else []
        return dict(zip(self._outputs, outputs, strict=True))


def _with_rounded_weights(op: Op, narrowed: Op) -> Op:
    """The float op with its own weights, rounded to the steps that the narrowed op claims."""
    weights, stored = op.input(1), narrowed.input(1)
    if op.type != narrowed.type or op.type not in WEIGHTED_OPS or not (weights and stored):
        return op
    if stored.quantization is None or stored.shape != weights.shape:
        return op
    rounded = dequantized(stored, quantized(float_values(weights), stored.quantization, "int32"))
    return op.with_tensors({weights: Tensor.constant(weights.name, rounded)})


def _reading(stand_ins: Mapping[Tensor, Tensor], ops: list[Op]) -> list[Op]:
    return [replace(op, inputs=tuple(t and stand_ins.get(t, t) for t in op.inputs)) for op in ops]


def _in_dtype_of(tensor: Tensor, origin: Tensor, value: Array) -> Array:
    if tensor.dtype == origin.dtype:
        return value
    if tensor.quantization is None:
        return dequantized(origin, value)
    return quantized(value, tensor.quantization, tensor.dtype)
