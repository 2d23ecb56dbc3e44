"""The plan in the terms of tools that take a whole model: skip lists and cut tensors."""

import json

from tac_opt.graph.extraction import interfaces
from tac_opt.model import Model, Tensor
from tac_opt.planner.pipeline import Outcome

HANDOFF_FORMAT = 1


def handoff_json(outcome: Outcome, whole: Model) -> bytes:
    names, graphs = (
        [device.name for device in outcome.instance.devices[1:]],
        range(len(whole.subgraphs)),
    )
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
