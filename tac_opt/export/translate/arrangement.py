"""Arranges a placed model as the flatbuffer from which the converter makes the MLIR."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tac_opt.export.handoff import device_costs
from tac_opt.export.translate import dialect
from tac_opt.export.translate.dialect import Attachments, Attributes, importable
from tac_opt.export.whole import whole_model
from tac_opt.formulation.boundaries import STORED, WIDENED, Site
from tac_opt.formulation.instance import Instance
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import FLOAT, Model, Op, Subgraph, Tensor
from tac_opt.placement import CPU
from tac_opt.planner.lowering.ops import Lowering
from tac_opt.planner.lowering.raising import Function, by_subgraph, raise_functions
from tac_opt.planner.pipeline import Outcome
from tac_opt.transforms.precision.widen import conversion


def arrange_inlined(outcome: Outcome, with_costs: bool) -> tuple[Model, Attachments]:
    """The whole model, with each op's device attached."""
    model, attached = whole_model(outcome), Attachments()
    for index, functions in enumerate(by_subgraph(model, outcome.functions)):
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
    for index, functions in enumerate(by_subgraph(model, raised)):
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


def _variables(function: Function) -> list[Tensor]:
    read = dict.fromkeys(tensor for op in function.ops for tensor in op.operands)
    return [tensor for tensor in read if tensor.is_variable and tensor not in function.inputs]


def _shared_variables(functions: list[Function]) -> set[Tensor]:
    """These become arguments, because a copy in each function would split their state."""
    readers = Counter(tensor for function in functions for tensor in _variables(function))
    return {tensor for tensor, count in readers.items() if count > 1}


def _placed(graph: Subgraph) -> list[int]:
    return [position for position, op in enumerate(graph.ops) if not op.is_weight_op]


def _attach(attached: Attachments, index: int, graph: Subgraph, by_op: list[Attributes]) -> None:
    places = [(index, position) for position in _placed(graph)]
    attached.ops.update(zip(places, by_op, strict=True))


def _placement(function: Function) -> Attributes:
    return {dialect.DEVICE: function.device, dialect.INFERENCE_TYPE: function.inference_type}


def _call_attributes(function: Function) -> Attributes:
    return _placement(function) | {dialect.INTERFACE_NAME: function.interface_name}


def _function_attributes(instance: Instance, function: Function) -> Attributes:
    # The solver charges a conversion even on a device whose rules do not list the op.
    costs = (max(_costs(instance, op)[function.device], 0) for op in function.ops)
    attributes = _call_attributes(function) | {dialect.COST: math.fsum(costs)}
    if function.custom_options:
        attributes[dialect.FINGERPRINT] = function.custom_options.fingerprint
    return attributes


def _op_attributes(instance: Instance, function: Function, with_costs: bool) -> list[Attributes]:
    placed = _placement(function)
    if not with_costs:
        return [placed] * len(function.ops)
    return [placed | {dialect.PER_DEVICE_COSTS: _costs(instance, op)} for op in function.ops]


def _costs(instance: Instance, op: Op) -> dict[str, float]:
    names = [device.name for device in instance.devices]
    return dict(zip(names, device_costs(instance, op), strict=True))


def alternatives(
    instance: Instance, chosen: Function, origins: dict[Tensor, Tensor]
) -> Iterator[Function]:
    """One for each other device and inference type that takes all of the function's ops."""
    seen = {chosen.name}
    for number, device in enumerate(instance.devices if chosen.members else ()):
        for dtype in (STORED, WIDENED):
            sites = [_site(instance, member, Site(number, dtype)) for member in chosen.members]
            if None in sites:
                continue
            offered = [site for site in sites if site is not None]
            kind = _inference_type(instance, chosen.members, offered)
            other = replace(chosen, device=device.name, inference_type=kind)
            if other.name not in seen:
                seen.add(other.name)
                lowered = _lower(instance, chosen.members, offered)
                other.ops = _within_boundary(chosen, lowered, origins)
                yield other


def _site(instance: Instance, member: int, wanted: Site) -> Site | None:
    """Where the op runs in that implementation, unless the device or a filter refuses it."""
    candidates = instance.candidates.by_op[member]
    site = Site(wanted.device) if candidates.inference_type == FLOAT else wanted
    is_allowed = instance.problem.allowed[member, wanted.device]
    return site if is_allowed and site in candidates.by_site else None


def _inference_type(instance: Instance, members: list[int], sites: list[Site]) -> str:
    kept = (member for member, site in zip(members, sites, strict=True) if site.dtype == STORED)
    kinds = (instance.candidates.by_op[member].inference_type for member in kept)
    return next((kind for kind in kinds if kind != FLOAT), FLOAT)


def _lower(instance: Instance, members: list[int], sites: list[Site]) -> list[Op]:
    """With every other op on the CPU as stored, tensors enter and leave in their stored types."""
    placement = np.full(len(instance.flow.ops), CPU)
    placement[members] = [instance.candidates.sites.index(site) for site in sites]
    return Lowering(instance, placement).lower_all(members)


def _within_boundary(chosen: Function, ops: list[Op], origins: dict[Tensor, Tensor]) -> list[Op]:
    """Functions on one device pass widened tensors to each other, so an alternative must too."""
    missing = [t for t in chosen.inputs if t in origins and origins[t] not in chosen.inputs]
    before = [conversion(tensor, origins[tensor]) for tensor in missing]
    after = [conversion(origins[tensor], tensor) for tensor in chosen.outputs if tensor in origins]
    return [*before, *ops, *after]
