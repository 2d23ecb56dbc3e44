"""Arranges a placed model as the flatbuffer from which the converter makes the MLIR."""

import math
from collections import Counter
from dataclasses import replace

from tac_opt.export.handoff import device_costs
from tac_opt.export.translate import dialect
from tac_opt.export.translate.alternatives import alternatives
from tac_opt.export.translate.dialect import Attachments, Attributes
from tac_opt.export.translate.quirks import importable
from tac_opt.export.whole import whole_model
from tac_opt.formulation.instance import Instance
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.planner.lowering.raising import Function, raise_functions
from tac_opt.planner.pipeline import Outcome


def arrange_inlined(outcome: Outcome, with_costs: bool) -> tuple[Model, Attachments]:
    """The whole model, with each op's device attached."""
    model, attached = whole_model(outcome), Attachments()
    for index, functions in enumerate(_by_subgraph(model, outcome.functions)):
        attributes = [a for f in functions for a in _op_attributes(outcome.instance, f, with_costs)]
        _attach(attached, index, model.subgraphs[index], attributes)
    return importable(model, model.subgraphs, []), attached


def arrange_functions(outcome: Outcome, with_costs: bool) -> tuple[Model, Attachments]:
    """Each implementation is a subgraph of its own, and a custom op stands for each call."""
    instance, model, attached = outcome.instance, whole_model(outcome), Attachments()
    # The outcome's boundaries suit separate files. In one module, functions pass resource handles.
    raised, lowering = raise_functions(instance, outcome.found.best)
    callers: list[Subgraph] = []
    bodies: list[Subgraph] = []
    for index, functions in enumerate(_by_subgraph(model, raised)):
        shared = _shared_variables(functions)
        calls = []
        for chosen in functions:
            inputs = chosen.inputs + [t for t in _variables(chosen) if t in shared]
            calls.append(Op("CUSTOM", tuple(inputs), tuple(chosen.outputs), custom_code="call"))
            for function in (chosen, *alternatives(instance, chosen, lowering.origins)):
                ops = with_weight_ops(function.ops)
                body = Subgraph(function.name, ops, inputs, function.outputs)
                attributes = _op_attributes(instance, function, with_costs)
                _attach(attached, len(model.subgraphs) + len(bodies), body, attributes)
                attached.functions[function.name] = _function_attributes(instance, function)
                bodies.append(body)
        graph = model.subgraphs[index]
        callers.append(replace(graph, ops=with_weight_ops(calls, also=graph.outputs), tensors=[]))
        for position, function in zip(_placed(callers[-1]), functions, strict=True):
            attached.callees[index, position] = function.name
            attached.ops[index, position] = _call_attributes(function)
    return importable(model, callers, bodies), attached


def _by_subgraph(model: Model, functions: list[Function]) -> list[list[Function]]:
    groups: list[list[Function]] = [[] for _ in model.subgraphs]
    for function in functions:
        groups[function.subgraph].append(function)
    return groups


def _variables(function: Function) -> list[Tensor]:
    read = dict.fromkeys(tensor for op in function.ops for tensor in op.operands)
    return [tensor for tensor in read if tensor.is_variable and tensor not in function.inputs]


def _shared_variables(functions: list[Function]) -> set[Tensor]:
    """These become arguments, because a copy in each function would split their state."""
    readers = Counter(tensor for function in functions for tensor in _variables(function))
    return {tensor for tensor, count in readers.items() if count > 1}


def _placed(graph: Subgraph) -> list[int]:
    return [position for position, op in enumerate(graph.ops) if not op.is_weight_op]


def _attach(
    attached: Attachments, index: int, graph: Subgraph, attributes: list[Attributes]
) -> None:
    places = [(index, position) for position in _placed(graph)]
    attached.ops.update(zip(places, attributes, strict=True))


def _target(function: Function) -> Attributes:
    return {dialect.DEVICE: function.device, dialect.INFERENCE_TYPE: function.inference_type}


def _call_attributes(function: Function) -> Attributes:
    return _target(function) | {dialect.INTERFACE_NAME: function.interface_name}


def _function_attributes(instance: Instance, function: Function) -> Attributes:
    # The solver charges a conversion even on a device whose rules do not list the op.
    costs = (max(_costs(instance, op)[function.device], 0) for op in function.ops)
    attributes = _call_attributes(function) | {dialect.COST: math.fsum(costs)}
    if function.custom_options:
        attributes[dialect.FINGERPRINT] = function.custom_options.fingerprint
    return attributes


def _op_attributes(instance: Instance, function: Function, with_costs: bool) -> list[Attributes]:
    return [
        _target(function) | ({dialect.PER_DEVICE_COSTS: _costs(instance, op)} if with_costs else {})
        for op in function.ops
    ]


def _costs(instance: Instance, op: Op) -> dict[str, float]:
    names = [device.name for device in instance.devices]
    return dict(zip(names, device_costs(instance, op), strict=True))
