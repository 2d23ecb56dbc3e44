"""Holds each cap on bytes to the ops that a partition really runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from tac_opt.base import Array
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.sizes import size_name
from tac_opt.graph.arena import footprint
from tac_opt.lowering.ops import Lowering
from tac_opt.model import Op, Tensor
from tac_opt.placement import PartitionSize, Term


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
        lowering, self._model = Lowering(instance, sites), instance.model
        lowered = [lowering.lower(number) for number in range(len(sites))]
        self._ops = [own.ops for own in lowered]
        self._returned = {tensor for graph in self._model.subgraphs for tensor in graph.outputs}
        self._readers: dict[Tensor, set[Op]] = {}
        for op in (op for own in lowered for op in own.all_ops):
            for tensor in op.operands:
                self._readers.setdefault(tensor, set()).add(op)
        self.nbytes = cache(self._nbytes)

    def _nbytes(self, members: tuple[int, ...]) -> int:
        ops = [op for number in members for op in self._ops[number]]
        inside, made = set(ops), {tensor for op in ops for tensor in op.outputs}
        inputs = {t for op in ops for t in op.operands if not (t.is_constant or t in made)}
        outputs = [
            t
            for t in made
            if t in self._returned or not inside.issuperset(self._readers.get(t, ()))
        ]
        return sum(footprint(self._model, ops, inputs, outputs))
