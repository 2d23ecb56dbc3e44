"""A subgraph as the row of partitions and CPU stretches that the plan runs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tac_opt.graph.extraction import with_weight_ops
from tac_opt.hardwares.spec import HOST
from tac_opt.lowering.raising import Function
from tac_opt.model import Op, Subgraph, Tensor


class Stage(NamedTuple):
    device: str
    ops: list[Op]  # weight ops too


def stages_of(graph: Subgraph, functions: Sequence[Function]) -> list[Stage]:
    """Weights that several stages unpack get a weight op in each, over the same buffer."""
    stages = [
        Stage(device, [op for function in own for op in function.ops])
        for (device, _), own in groupby(functions, lambda f: (f.device, f.partition))
    ]
    if len(stages) == 1 and stages[0].ops == [op for op in graph.ops if not op.is_weight_op]:
        return [Stage(stages[0].device, graph.ops)]
    taken = set(returned := with_weight_ops([], also=graph.outputs))
    stages = [Stage(device, _unshared(with_weight_ops(ops), taken)) for device, ops in stages]
    if not returned:
        return stages
    if stages and stages[-1].device == HOST:
        returned = stages.pop().ops + returned
    return [*stages, Stage(HOST, returned)]


def _unshared(ops: list[Op], taken: set[Op]) -> list[Op]:
    copies: dict[Tensor, Tensor] = {}
    own = []
    for op in ops:
        if is_taken := op in taken:
            copies[op.outputs[0]] = replace(op.outputs[0], index=-1)
        elif op.is_weight_op:
            taken.add(op)
        own.append(op if copies.keys().isdisjoint(op.tensors) else op.with_tensors(copies))
        if is_taken:
            own[-1].outputs[0].weight_op = own[-1]
    return own
