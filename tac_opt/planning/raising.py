"""Raises a placement into per-device functions, in an order that runs."""

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from tac_opt.constraints.rules import CustomOptions
from tac_opt.formulation.boundaries import STORED
from tac_opt.formulation.case import Case
from tac_opt.model import FLOAT, INT8, INT16, Op, Subgraph, Tensor
from tac_opt.planning.lowering import Lowering
from tac_opt.problem import CPU, Score

_FORM_TYPES = {"float32": FLOAT, "int8": INT8, "int16": INT16}


@dataclass(slots=True, eq=False)
class Function:
    subgraph: int
    device: str
    inference_type: str
    custom_options: CustomOptions | None = None
    members: list[int] = field(default_factory=list)  # the placed ops that it stands for
    ops: list[Op] = field(default_factory=list)  # what really runs
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    number: int = 0
    partition: int = 0

    @property
    def interface_name(self) -> str:
        return f"func_{self.number}"

    @property
    def name(self) -> str:
        return f"{self.interface_name}_{self.device}_{self.inference_type}"


def running_types(case: Case, placed: Score) -> list[str]:
    """Each op's inference type as it runs."""
    forms = [site.form for site in case.options.sites]
    return [
        menu.inference_type if forms[site] == STORED else _FORM_TYPES[forms[site]]
        for menu, site in zip(case.options.menus, placed.sites.tolist(), strict=True)
    ]


def raise_functions(case: Case, placed: Score, lowering: Lowering) -> list[Function]:
    custom_options = {
        op: rule.custom_options for rule in case.rules if rule.custom_options for op in rule.held
    }
    kinds = [(kind, custom_options.get(op)) for op, kind in enumerate(running_types(case, placed))]
    functions: list[Function] = []
    partition = 0
    for subgraph, graph in enumerate(case.model.subgraphs):
        first = len(functions)
        for stage in _stages(case, placed, subgraph, kinds, lowering):
            for function in stage:
                function.number, function.partition = len(functions), partition
                functions.append(function)
            partition += bool(stage)
        _find_boundaries(graph, functions[first:])
    return functions


def _stages(
    case: Case,
    placed: Score,
    subgraph: int,
    kinds: list[tuple[str, CustomOptions | None]],
    lowering: Lowering,
) -> list[list[Function]]:
    """The functions of each CPU stretch and each partition, which alternate."""
    ops, schedule = case.flow.subgraphs[subgraph], placed.schedules[subgraph]
    stages: list[list[Function]] = [[] for _ in range(2 * len(schedule.launches) + 1)]
    host = case.devices[CPU].name

    def stage_of(op: int) -> int:
        return schedule.stages[op - ops.start]

    def host_function(stage: int) -> Function:
        if not stages[stage]:
            stages[stage].append(Function(subgraph, host, FLOAT))
        return stages[stage][-1]

    for stage, together in groupby(sorted(ops, key=stage_of), stage_of):
        device = case.devices[schedule.launches[stage // 2]].name if stage % 2 else host
        for members in _runs(list(together), kinds, case.flow.predecessors):
            function = Function(subgraph, device, *kinds[members[0]], members)
            if stages[stage] and not stages[stage][-1].members:
                function.ops = stages[stage].pop().ops
            stages[stage].append(function)
            for op in members:
                lowered = lowering.lower(op)
                function.ops += lowered.ops
                if lowered.host_before:
                    host_function(stage - 1).ops += lowered.host_before
                if lowered.host_after:
                    host_function(stage + 1).ops += lowered.host_after
    return stages


def _runs(
    ops: list[int], kinds: list[tuple[str, CustomOptions | None]], predecessors: list[list[int]]
) -> Iterator[list[int]]:
    """Splits one stage into runs of one kind, each as long as dependencies allow."""
    if len({kinds[op] for op in ops}) == 1:
        yield ops
        return
    successors: dict[int, list[int]] = {op: [] for op in ops}
    waiting = dict.fromkeys(ops, 0)
    ready: dict[Hashable, list[int]] = {}
    for op in ops:
        for earlier in predecessors[op]:
            if earlier in successors:
                successors[earlier].append(op)
                waiting[op] += 1
        if not waiting[op]:
            ready.setdefault(kinds[op], []).append(op)
    while any(ready.values()):
        queue, run = min(filter(None, ready.values())), []
        while queue:
            run.append(heapq.heappop(queue))
            for later in successors[run[-1]]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready.setdefault(kinds[later], []), later)
        yield run


def _find_boundaries(graph: Subgraph, functions: list[Function]) -> None:
    owners: dict[Tensor | None, Function | None] = dict.fromkeys(graph.inputs)
    exported: set[Tensor] = set(graph.outputs)
    for function in functions:
        inputs: dict[Tensor, None] = {}
        for op in function.ops:
            for operand in op.inputs:
                if operand is not None and owners.get(operand, function) is not function:
                    inputs[operand] = None
            for tensor in op.outputs:
                owners[tensor] = function
        function.inputs = list(inputs)
        exported.update(inputs)
    for function in functions:
        function.outputs = [t for op in function.ops for t in op.outputs if t in exported]
