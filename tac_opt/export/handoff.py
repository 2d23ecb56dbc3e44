"""The plan in other tools' terms: skip lists and cut tensors, and upstream's `.rtmeta`."""

import json

import flatbuffers
import numpy as np

from tac_opt.export.whole import whole_model
from tac_opt.formulation.instance import Instance
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.extraction import interfaces
from tac_opt.hardwares.hardware import estimate
from tac_opt.model import Model, Op, Tensor
from tac_opt.planner.pipeline import Outcome

HANDOFF_FORMAT = 1


def handoff_json(outcome: Outcome, whole: Model) -> bytes:
    """For each accelerator and subgraph, the ops that its own tool must skip, and where to cut."""
    names = [device.name for device in outcome.instance.devices[1:]]
    graphs = range(len(whole.subgraphs))
    devices = {name: [_for_device(outcome, whole, name, n) for n in graphs] for name in names}
    document = {"format": HANDOFF_FORMAT, "model": "model.tflite", "devices": devices}
    return json.dumps(document, indent=1).encode() + b"\n"


def _for_device(outcome: Outcome, whole: Model, device: str, subgraph: int) -> dict[str, object]:
    graph = whole.subgraphs[subgraph]
    functions = (f for f in outcome.functions if (f.device, f.subgraph) == (device, subgraph))
    its_ops = {op for function in functions for op in function.ops}
    # A delegate must also see the weight ops of its convolutions, to know them as constants.
    needed: set[Tensor] = set()
    for op in reversed(graph.ops):
        if op in its_ops or (op.is_weight_op and op.outputs[0] in needed):
            its_ops.add(op)
            needed.update(op.operands)
    (interface,) = interfaces(graph, [[op for op in graph.ops if op in its_ops]])
    return {
        "subgraph": subgraph,
        "skip_node_ids": [index for index, op in enumerate(graph.ops) if op not in its_ops],
        "cut_tensors": [tensor.name for tensor in interface.outputs],
    }


UNSUPPORTED = -1.0


def device_costs(instance: Instance, op: Op) -> list[float]:
    """The estimate for an op, exactly as it stands, on each of the instance's devices."""
    costs = []
    for device in instance.devices:
        computed = device.as_computed(op)
        runs = device.is_cpu or not (host_only_reason(op) or device.refusal(computed))
        costs.append(estimate(computed, device) * device.op_scale(op) if runs else UNSUPPORTED)
    return costs


def runtime_metadata(outcome: Outcome) -> bytes:
    """The `.rtmeta` flatbuffer: each op's device, and its cost on every device."""
    instance, builder = outcome.instance, flatbuffers.Builder()
    order = sorted(range(len(instance.devices)), key=lambda number: instance.devices[number].name)
    names = [instance.devices[number].name for number in order]
    devices = {op: function.device for function in outcome.functions for op in function.ops}

    def table(*offsets: int) -> int:
        builder.StartObject(len(offsets))
        for slot, offset in enumerate(offsets):
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return int(builder.EndObject())

    def op_metadata(index: int, op: Op) -> int:
        costs = builder.CreateNumpyVector(np.array(device_costs(instance, op), np.float32)[order])
        builder.StartObject(3)
        builder.PrependInt32Slot(0, index, 0)
        builder.PrependUint8Slot(1, names.index(devices[op]), 0)
        builder.PrependUOffsetTRelativeSlot(2, costs, 0)
        return int(builder.EndObject())

    def vector(offsets: list[int]) -> int:
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())

    subgraphs = [
        table(vector([op_metadata(n, op) for n, op in enumerate(graph.ops) if op in devices]))
        for graph in whole_model(outcome).subgraphs
    ]
    hardwares = table(vector([builder.CreateString(name) for name in names]))
    builder.Finish(table(hardwares, vector(subgraphs)))
    return bytes(builder.Output())
