"""Upstream's `.rtmeta` flatbuffer: each op's device and costs. docs/export.md has its schema."""

import flatbuffers
import numpy as np

from tac_opt.export.whole import whole_model
from tac_opt.formulation.instance import Instance
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.model import Op
from tac_opt.planner.pipeline import Outcome

UNSUPPORTED = -1.0


def device_costs(instance: Instance, op: Op) -> list[float]:
    """The estimate for an op, exactly as it stands, on each of the instance's devices."""
    costs = []
    for device in instance.devices:
        computed = device.as_computed(op)
        runs = device.is_cpu or not (host_only_reason(op) or device.refusal(computed))
        costs.append(device.op_cost(computed) * device.op_scale(op) if runs else UNSUPPORTED)
    return costs


def runtime_metadata(outcome: Outcome) -> bytes:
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
