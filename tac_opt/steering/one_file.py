"""The model that a placement deploys as."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tac_opt.formulation.instance import Instance
from tac_opt.formulation.one_file import unseen_subgraphs
from tac_opt.graph.calls import MARK_NAME
from tac_opt.graph.state_order import ordered_forms
from tac_opt.hardwares.spec import HOST, Steering
from tac_opt.hardwares.steering import steered_devices
from tac_opt.lowering.raising import Function
from tac_opt.lowering.subgraphs import with_ops
from tac_opt.model import Model
from tac_opt.schemas.plan import Mark
from tac_opt.steering.gpu import GpuMarker
from tac_opt.steering.plugin import hide_from_plugin
from tac_opt.steering.stages import Stage, stages_of


@dataclass(frozen=True)
class OneFile:
    model: Model
    marks: list[Mark]
    stages: list[list[Stage]]  # by subgraph, with the GPU's marks and without the NPU's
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
    """None if no marks make the runtime follow the placement. An app never asks for an
    accelerator that has no ops, so nothing need be hidden from that."""
    model, used = instance.model, {function.device for function in functions}
    steered = steered_devices(instance.devices).items()
    devices = {way: number for way, number in steered if instance.devices[number].name in used}
    by_subgraph: list[list[Function]] = [[] for _ in model.subgraphs]
    ordered = ordered_forms(model)
    for function in functions:
        ops = [ordered.get(op, op) for op in function.ops]
        by_subgraph[function.subgraph].append(replace(function, ops=ops))
    graphs, stages = list(model.subgraphs), list(map(stages_of, model.subgraphs, by_subgraph))
    marks: list[Mark] = []
    if "gpu" in devices:
        marker = GpuMarker(instance.devices[devices["gpu"]])
        for number in sorted({*range(len(stages))} - {*unseen_subgraphs(model, "gpu")}):
            if (marked := marker.mark(stages[number], number, graphs)) is None:
                return None
            stages[number] = marked[0]
            marks += marked[1]
        # NPU compilers fail on two inputs of one name.
        made = (t for own in stages for stage in own for op in stage.ops for t in op.outputs)
        for count, tensor in enumerate(t for t in made if t.name == MARK_NAME and t.index < 0):
            tensor.name += str(count)
        stages += [[Stage(HOST, shield.ops)] for shield in graphs[len(stages) :]]
    unseen = set(unseen_subgraphs(model, "plugin"))
    for number, own in enumerate(stages):
        ops = [op for stage in own for op in stage.ops]
        if "plugin" in devices and number not in unseen:
            ops, calls = hide_from_plugin(instance.devices[devices["plugin"]], own, number, graphs)
            marks += calls
        graphs[number] = with_ops(graphs[number], ops)
    return OneFile(replace(model, subgraphs=graphs), marks, stages, devices)
