"""Runs a model on the CPU interpreter within a limit on memory.

XNNPACK packs a copy of the weights for each op that reads them, so a model may take many times its
file's size. One that does not fit runs in slices of consecutive ops, loaded one at a time.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tac_opt.base import MIB, Array
from tac_opt.graph.extraction import extract, handle_makers, interfaces, with_weight_ops
from tac_opt.graph.state import is_stateful, stateful_subgraphs, with_callees
from tac_opt.model import Buffer, Model, Op, Subgraph, Tensor
from tac_opt.runtime.litert import CpuModel, read_source
from tac_opt.tflite.writer import model_bytes, number_tensors
from tac_opt.transforms.precision.widen import dequantized

SLICE_BYTES = 64 * MIB
_STREAMED_BYTES = MIB // 16

Inputs = Callable[[Tensor], Array | None]
Values = Iterator[tuple[Tensor, Array]]  # one at a time, so that they need not fit together


@dataclass(frozen=True)
class Slice:
    """Consecutive ops that are loaded together."""

    graph: Subgraph
    has_state: bool  # in all of its ops, or else in none
    spent: list[Tensor] = field(default_factory=list)  # the values that no later slice reads


def packed_bytes(op: Op) -> int:
    """What a kernel may keep besides the file's own bytes."""
    kept = op.outputs if op.is_weight_op else [t for t in op.operands if t.is_constant]
    return sum(tensor.nbytes for tensor in kept)


def cut(
    model: Model, index: int, wanted: Sequence[Tensor], stateful: set[int]
) -> list[Slice] | None:
    """None if something that cannot leave an interpreter would have to.

    `stateful` are the model's subgraphs that touch state.
    """
    graph = replace(model.subgraphs[index], outputs=list(wanted))
    runs, makers = list(_runs(model, graph, stateful)), handle_makers(graph.ops)
    groups = [ops for _, ops in runs]
    holders = Counter(t for ops in groups for t in {t for op in ops for t in op.operands})
    if any(t.is_variable and (count > 1 or t in wanted) for t, count in holders.items()):
        return None
    slices = []
    for (has_state, ops), (read, written) in zip(runs, interfaces(graph, groups), strict=True):
        inputs, outputs = ([t for t in side if t not in makers] for side in (read, written))
        if any(tensor.dtype in ("resource", "variant") for tensor in inputs):
            return None
        if has_state or outputs:
            body = with_weight_ops([*(makers[t] for t in read if t in makers), *ops])
            slices.append(Slice(Subgraph("", body, inputs, outputs), has_state))
    made = {tensor for part in slices for tensor in part.graph.outputs}.union(graph.inputs)
    if constants := [tensor for tensor in wanted if tensor not in made]:
        slices.append(Slice(Subgraph("", [], [], constants), has_state=False))
    last = {tensor: part for part in slices for tensor in (*part.graph.outputs, *part.graph.inputs)}
    for tensor, part in last.items():
        part.spent.append(tensor)
    return slices


def _runs(model: Model, graph: Subgraph, stateful: set[int]) -> Iterator[tuple[bool, list[Op]]]:
    """Consecutive ops that all touch state, or that touch none and fit in a slice."""
    run: list[Op] = []
    size, run_has_state = 0, False
    ports = {*graph.inputs, *graph.outputs}
    for op in (op for op in graph.ops if not op.is_weight_op):
        has_state = is_stateful(op) or not stateful.isdisjoint(op.called_subgraphs)
        weights = sum(map(packed_bytes, with_callees(model, with_weight_ops([op]))))
        needed = 2 * (weights + sum(tensor.nbytes for tensor in op.tensors if tensor in ports))
        if run and (has_state != run_has_state or (size + needed > SLICE_BYTES and not has_state)):
            yield run_has_state, run
            run, size = [], 0
        run.append(op)
        size, run_has_state = size + needed, has_state
    if run:
        yield run_has_state, run


class ModelFile(NamedTuple):
    """A model to run."""

    model: Model
    source: Path | bytes | None = None  # that holds it as it is, which saves writing it again
    label: str = "the model"

    @classmethod
    def read(cls, source: Path | bytes, label: str) -> "ModelFile":
        return cls(read_source(source, label), source, label)

    def with_model(self, model: Model) -> "ModelFile":
        return self if model is self.model else ModelFile(model, None, self.label)


def real_values(tensor: Tensor, stored: Array) -> Array:
    """Dequantized, if the tensor has a scale."""
    is_scaled = tensor.quantization and stored.dtype.kind in "iu"
    return dequantized(tensor, stored) if is_scaled else stored


def weight_bytes(model: Model) -> int:
    """Of all the stored constants that its ops read."""
    return sum(data.size for data in _buffers(model))


@contextmanager
def within(memory: int, executions: Collection["Execution"]) -> Iterator[None]:
    """Limits their memory together. Afterwards it is free, and their state is gone."""
    all_fit = sum(execution.footprint for execution in executions) <= memory
    for execution in executions:
        execution.limit(memory, stay_loaded=all_fit)
    try:
        yield
    finally:
        for execution in executions:
            execution.unload()


class _Loaded(NamedTuple):
    """An interpreter, with the indices of its tensors."""

    interpreter: CpuModel
    graphs: Sequence[Subgraph]
    numbers: Sequence[Mapping[Tensor, int]]

    def run(self, index: int, feed: Inputs, wanted: Iterable[Tensor]) -> Values:
        numbers = self.numbers[index]
        fed = ((numbers[tensor], feed(tensor)) for tensor in self.graphs[index].inputs)
        self.interpreter.invoke(index, {n: value for n, value in fed if value is not None})
        for tensor in wanted:
            yield tensor, self.interpreter.read(index, numbers[tensor])


class Execution:
    """Computes the `wanted` tensors, by subgraph. State lasts from call to call. Without
    `within`, there is no limit on memory."""

    def __init__(self, file: ModelFile, wanted: Mapping[int, Sequence[Tensor]]) -> None:
        (self._model, self._source, self._label), self._wanted = file, wanted
        self._called = {index for _, op in self._model.all_ops() for index in op.called_subgraphs}
        self._loaded: _Loaded | None = None
        self._places: dict[int, int] = {}
        self._stay_loaded, self._is_sliced = True, False
        self.xnnpack_failure: str | None = None  # why the whole model ran without XNNPACK

    @cached_property
    def footprint(self) -> int:
        """An estimate of the bytes that the whole model takes once it has run."""
        graphs = self._model.subgraphs
        ports = [t for n, wanted in self._wanted.items() for t in (*graphs[n].inputs, *wanted)]
        packed = sum(packed_bytes(op) for _, op in self._model.all_ops())
        return weight_bytes(self._model) + packed + 2 * sum(tensor.nbytes for tensor in ports)

    def unload(self) -> None:
        self._loaded = None

    def limit(self, memory: int, stay_loaded: bool) -> None:
        """Unless it may stay loaded, only its state takes memory between calls."""
        fits = stay_loaded or (self.footprint <= memory and not self._stateful)
        self._is_sliced = not fits and self._slices is not None
        self._stay_loaded = stay_loaded or bool(self._stateful)

    def __call__(self, subgraph: int, feed: Inputs) -> Values:
        """The wanted tensors, one at a time. `feed` gives the subgraph's inputs."""
        if self._is_sliced:
            yield from self._run_slices(subgraph, feed)
            return
        loaded = self._loaded or self._load_whole()
        self._loaded = loaded if self._stay_loaded else None
        yield from loaded.run(self._places.get(subgraph, subgraph), feed, self._wanted[subgraph])
        self.xnnpack_failure = loaded.interpreter.xnnpack_failure or self.xnnpack_failure

    def _load_whole(self) -> _Loaded:
        graphs = list(self._model.subgraphs)
        is_as_stored = self._source is not None and not self._has_undecodable_name()
        for index, wanted in self._wanted.items():
            graph = graphs[index]
            tapped = replace(graph, outputs=[*dict.fromkeys([*graph.outputs, *wanted])])
            if index in self._called:
                # Its callers count its outputs, and take its inputs' memory for their own.
                self._places[index], is_as_stored = len(graphs), False
                graphs.append(tapped)
            elif not set(graph.outputs).issuperset(wanted):
                graphs[index], is_as_stored = tapped, False
        if not is_as_stored or self._source is None:
            return self._load(Model(graphs, extras=self._model.extras))
        interpreter = CpuModel(self._source, label=self._label)
        return _Loaded(interpreter, graphs, [{t: t.index for t in g.tensors} for g in graphs])

    def _has_undecodable_name(self) -> bool:
        """LiteRT's bindings cannot open a file with a signature that is not UTF-8."""
        names = (n for s in self._model.signatures for n in (s.key, *s.inputs, *s.outputs))
        return any("\N{REPLACEMENT CHARACTER}" in name for name in names)

    def _load(self, model: Model) -> _Loaded:
        # After the flatbuffer, weights are copied once, and their mapped pages are given back.
        for data in _buffers(model):
            data.outside |= data.size >= _STREAMED_BYTES
        interpreter = CpuModel(model_bytes(model), label=self._label)
        return _Loaded(interpreter, model.subgraphs, [*map(number_tensors, model.subgraphs)])

    def _run_slices(self, subgraph: int, feed: Inputs) -> Values:
        assert self._slices is not None
        wanted = dict.fromkeys(self._wanted[subgraph])
        inputs = set(self._model.subgraphs[subgraph].inputs)
        yield from ((t, value) for t in wanted if t in inputs and (value := feed(t)) is not None)
        values: dict[Tensor, Array] = {}

        def value_of(tensor: Tensor) -> Array | None:
            return feed(tensor) if tensor in inputs else values[tensor]

        for part in self._slices[subgraph]:
            for tensor, value in self._run_slice(part, value_of):
                values[tensor] = value
                if tensor in wanted:
                    yield tensor, value
            for tensor in part.spent:
                values.pop(tensor, None)

    def _run_slice(self, part: Slice, feed: Inputs) -> Values:
        graph = part.graph
        if part.has_state:
            self._loaded = self._loaded or self._load_stateful_slices()
            return self._loaded.run(self._loaded.graphs.index(graph), feed, graph.outputs)
        inputs = {str(position): tensor for position, tensor in enumerate(graph.inputs)}
        alone = extract(self._model, graph.ops, graph.outputs, inputs)
        return self._load(alone).run(0, feed, graph.outputs)

    def _load_stateful_slices(self) -> _Loaded:
        """They are subgraphs of one model, which stays loaded, so that they share its state."""
        held = [p.graph for parts in (self._slices or {}).values() for p in parts if p.has_state]
        called = set(self._model.called_by(op for graph in held for op in graph.ops))
        graphs = [
            graph if index in called else Subgraph("", [], [], [])
            for index, graph in enumerate(self._model.subgraphs)
        ]
        return self._load(Model([*graphs, *held], extras=self._model.extras))

    @cached_property
    def _stateful(self) -> set[int]:
        return stateful_subgraphs(self._model)

    @cached_property
    def _slices(self) -> dict[int, list[Slice]] | None:
        """By subgraph; None if one cannot be cut."""
        cuts = {n: cut(self._model, n, self._wanted[n], self._stateful) for n in self._wanted}
        slices = {index: parts for index, parts in cuts.items() if parts is not None}
        return slices if len(slices) == len(cuts) else None


class Tapped(Execution):
    """A model that is called by its entry points, and also returns some intermediate tensors."""

    def __init__(self, file: ModelFile, taps: Iterable[Tensor] = ()) -> None:
        self.entries = file.model.entries_by_key()
        wanted = set(taps).union(*(entry.outputs.values() for entry in self.entries.values()))
        results: dict[int, list[Tensor]] = {}
        for entry in self.entries.values():
            ops, earlier = file.model.subgraphs[entry.subgraph].ops, results.get(entry.subgraph, [])
            made = [t for op in ops for t in op.outputs if t in wanted]
            results[entry.subgraph] = [*dict.fromkeys([*earlier, *entry.outputs.values(), *made])]
        super().__init__(file, results)

    def stream(self, key: str, inputs: Mapping[str, Array]) -> Values:
        """The inputs, the outputs and the taps, one at a time."""
        entry = self.entries[key]
        fed = {tensor: inputs[name] for name, tensor in entry.inputs.items()}
        yield from fed.items()
        yield from self(entry.subgraph, fed.get)


def _buffers(model: Model) -> set[Buffer]:
    operands = (tensor for _, op in model.all_ops() for tensor in op.operands)
    tensors = (held for tensor in operands for held in (tensor, *tensor.companions))
    return {tensor.data for tensor in tensors if tensor is not None and tensor.data is not None}
