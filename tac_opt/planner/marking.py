"""The model that a placement deploys as."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tac_opt.backends.claims import steered_devices
from tac_opt.backends.gpu.marker import GpuMarker
from tac_opt.backends.qualcomm.marks import hide_from_plugin, with_one_idle
from tac_opt.backends.stages import Stage
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.one_file import unseen_subgraphs
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.graph.names import name_uniquely
from tac_opt.graph.state import ordered_forms
from tac_opt.hardwares.spec import HOST, Steering
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.planner.lowering.raising import Function, with_copied_outputs
from tac_opt.planner.lowering.subgraphs import with_ops
from tac_opt.schemas.plan import Mark


@dataclass(frozen=True)
class OneFile:
    model: Model
    marks: list[Mark]
    stages: list[list[Stage]]  # by subgraph, with the GPU's marks, and the NPU's inlined
    devices: dict[Steering, int]  # the accelerators that have ops

    @property
    def price(self) -> float:
        return math.fsum(mark.cost for mark in self.marks)


def unmarked(instance: Instance, functions: Sequence[Function], devices: Iterable[int]) -> OneFile:
    """The model as it is, for the stock runtime to divide among those accelerators."""
    model, ways = instance.model, {n: way for way, n in steered_devices(instance.devices).items()}
    stages = [
        stages_of(graph, [function for function in functions if function.subgraph == number])
        for number, graph in enumerate(model.subgraphs)
    ]
    return OneFile(model, [], stages, {ways[device]: device for device in devices})


def one_file(instance: Instance, functions: Sequence[Function]) -> OneFile | None:
    """None if no marks that the request allows make the runtime follow the placement. An app never
    asks for an accelerator that has no ops, so nothing need be hidden from that."""
    model = with_copied_outputs(instance.model, functions)
    used = {function.device for function in functions}
    steered = steered_devices(instance.devices).items()
    devices = {way: number for way, number in steered if instance.devices[number].name in used}
    by_subgraph: list[list[Function]] = [[] for _ in model.subgraphs]
    ordered = ordered_forms(model)
    for function in functions:
        ops = [ordered.get(op, op) for op in function.ops]
        by_subgraph[function.subgraph].append(replace(function, ops=ops))
    graphs, stages = list(model.subgraphs), list(map(stages_of, model.subgraphs, by_subgraph))
    marks: list[Mark] = []
    kinds = instance.request.mark_kinds
    if "gpu" in devices:
        marker = GpuMarker(instance.devices[devices["gpu"]], kinds, bool(instance.rules))
        for number in sorted({*range(len(stages))} - {*unseen_subgraphs(model, "gpu")}):
            if (marked := marker.mark(stages[number], number, graphs)) is None:
                return None
            stages[number] = marked[0]
            marks += marked[1]
        for mark in marks:
            mark.cost *= instance.runs[mark.subgraph]  # in a loop, it is paid on each pass
        stages += [[Stage(HOST, shield.ops)] for shield in graphs[len(stages) :]]
    stages = with_one_idle(stages) if "plugin" in devices else stages
    unseen, may_call = set(unseen_subgraphs(model, "plugin")), "cpu_call" in kinds
    for number, graph in enumerate(graphs[: len(stages)]):
        ops = [op for stage in stages[number] for op in stage.ops]
        if "plugin" in devices and number not in unseen:
            npu = instance.devices[devices["plugin"]]
            stages[number], ops, calls = hide_from_plugin(
                npu, stages[number], number, graphs, may_call
            )
            if calls and not may_call:
                return None
            marks += calls
        name_uniquely(graph, (op for stage in stages[number] for op in stage.ops))
        graphs[number] = with_ops(graph, ops)
    return OneFile(replace(model, subgraphs=graphs), marks, stages, devices)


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
