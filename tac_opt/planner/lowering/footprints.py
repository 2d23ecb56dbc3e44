"""The memory that functions take on their runtime, and the caps on bytes that hold them to it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache

import numpy as np

from tac_opt.base import Array
from tac_opt.formulation.capacities import size_name
from tac_opt.formulation.instance import Instance
from tac_opt.graph.arena import Footprint, footprint
from tac_opt.graph.extraction import extract, with_weight_ops
from tac_opt.graph.state import touches_state, with_callees
from tac_opt.graph.use_def import UseDef
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.micro_arena import micro_arena_bytes
from tac_opt.hardwares.scratch import scratch_bytes, workspace_bytes
from tac_opt.model import FLOAT, Model, Op
from tac_opt.placement import CPU, PartitionSize, Term
from tac_opt.planner.lowering.files import with_ops
from tac_opt.planner.lowering.ops import Lowering
from tac_opt.planner.lowering.raising import Function
from tac_opt.planner.lowering.state import Variable, make_state_explicit, with_resources


class Footprints:
    """For the parts of one lowered model."""

    def __init__(self, instance: Instance, ops_by_subgraph: Iterable[list[Op]]) -> None:
        self._instance, self._ops = instance, list(ops_by_subgraph)

    @cached_property
    def model(self) -> Model:
        stored = self._instance.model
        graphs = [
            with_ops(graph, with_weight_ops(ops, also=graph.outputs))
            for graph, ops in zip(stored.subgraphs, self._ops, strict=True)
        ]
        return replace(stored, subgraphs=graphs)

    def of(self, function: Function, device: Hardware, variables: list[Variable]) -> Footprint:
        parts = function.ops, function.inputs, function.outputs
        weights, activations, _ = footprint(self.model, *parts)
        if self._instance.devices[CPU].is_micro:
            return Footprint(weights, self._micro_arena(function, variables))
        if not device.is_cpu:
            return Footprint(weights, activations)
        ops = list(with_callees(self.model, function.ops))
        return Footprint(weights, activations, scratch_bytes(ops) + workspace_bytes(*parts))

    def _micro_arena(self, function: Function, variables: list[Variable]) -> int:
        """Of the function's own file, and of the whole model's if it has every op."""
        model, ops = self.model, function.ops
        if touches_state(model, ops):
            model, ops = with_resources(model, function, variables)
        inputs = {str(number): tensor for number, tensor in enumerate(function.inputs)}
        files = [extract(model, ops, function.outputs, inputs)]
        files += [self.model] * (len(function.ops) == len(self._ops[0]) and not function.subgraph)
        return max(map(micro_arena_bytes, files))


def with_footprints(instance: Instance) -> Instance:
    """The same object, if it has no cap on bytes that still lacks a `measure`."""
    key = "max_partition_bytes"
    names = {size_name(d, key) for d in instance.devices if d.spec.max_partition_bytes is not None}
    caps = instance.problem.find(PartitionSize)
    if not (bare := [cap for cap in caps if cap.name in names and cap.measure is None]):
        return instance

    @lru_cache(maxsize=4)
    def lowered(sites: bytes) -> _Lowered:
        return _Lowered(instance, np.frombuffer(sites, np.int64))

    def measure(sites: Array, ops: Sequence[int]) -> int:
        return lowered(sites.astype(np.int64).tobytes()).nbytes(tuple(ops))

    measured: dict[Term, Term] = {cap: replace(cap, measure=measure) for cap in bare}
    terms = tuple(measured.get(term, term) for term in instance.problem.terms)
    return replace(instance, problem=replace(instance.problem, terms=terms))


class _Lowered:
    """One placement's ops, from which any partition can be taken."""

    def __init__(self, instance: Instance, sites: Array) -> None:
        lowering, self._subgraphs = Lowering(instance, sites), instance.flow.subgraphs
        lowered = [lowering.lower(number) for number in range(len(sites))]
        self._ops = [parts.ops for parts in lowered]
        self._devices = [instance.devices[candidate.site.device] for candidate in lowering.chosen]
        self._is_micro = instance.devices[CPU].is_micro
        self._all_ops = [[op for n in ops for op in lowered[n].all_ops] for ops in self._subgraphs]
        self._footprints = Footprints(instance, self._all_ops)
        returned = [tensor for graph in instance.model.subgraphs for tensor in graph.outputs]
        self._uses = UseDef([op for ops in self._all_ops for op in ops], returned)
        self.nbytes = cache(self._nbytes)

    def _nbytes(self, members: tuple[int, ...]) -> int:
        ops, device = [op for n in members for op in self._ops[n]], self._devices[members[0]]
        inside, made = set(ops), dict.fromkeys(tensor for op in ops for tensor in op.outputs)
        subgraph = next(n for n, numbers in enumerate(self._subgraphs) if members[0] in numbers)
        function = Function(subgraph, device.name, FLOAT, ops=ops)
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        function.inputs = [t for t in read if not (t.is_constant or t.is_variable or t in made)]
        returned, readers = self._uses.outputs, self._uses.readers
        function.outputs = [t for t in made if t in returned or not inside.issuperset(readers(t))]
        model, variables = self._footprints.model, []
        if self._is_micro and touches_state(model, ops):
            others = [
                Function(number, "", FLOAT, ops=[op for op in graph_ops if op not in inside])
                for number, graph_ops in enumerate(self._all_ops)
            ]
            variables = make_state_explicit(model, [function, *others])
        return sum(self._footprints.of(function, device, variables))
