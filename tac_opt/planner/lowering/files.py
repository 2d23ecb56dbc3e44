"""The model that a placement deploys as."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from tac_opt.backends.mark_ops import reader_of, renewed
from tac_opt.backends.marked_file import MarkedFile, Marking, Stage
from tac_opt.backends.registry import BACKENDS, steered_devices
from tac_opt.formulation.instance import Instance
from tac_opt.graph.arena import overwritten_too_soon
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.graph.state import ordered_forms
from tac_opt.hardwares import xnnpack
from tac_opt.hardwares.spec import HOST
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.planner.lowering.raising import Function, by_subgraph, with_copied_outputs
from tac_opt.tflite.writer import number_tensors


def marked_file(instance: Instance, functions: Sequence[Function]) -> MarkedFile | None:
    """The file that makes the runtime follow the functions; None if no allowed marks do that. An
    app never asks for an accelerator that has no ops, so nothing need be hidden from that."""
    model, devices = with_copied_outputs(instance.model, functions), instance.devices
    used = {function.device for function in functions}
    backends = {n: b for n, b in steered_devices(devices).items() if devices[n].name in used}
    ordered = ordered_forms(model)
    functions = [replace(f, ops=[ordered.get(op, op) for op in f.ops]) for f in functions]
    kinds, is_pinned = instance.request.mark_kinds, bool(instance.rules)
    file = Marking([*model.subgraphs], _stages(model, functions), kinds, is_pinned)
    for number in sorted(backends, key=lambda n: [*BACKENDS].index(backends[n].name)):
        if not backends[number].mark(file, devices[number]):
            return None
    for mark in (mark for mark in file.marks if mark.cost):
        mark.cost *= instance.runs[mark.subgraph]  # in a loop, it is paid on each pass
    for number, stages in enumerate(file.stages):
        ops = file.written.get(number) or [op for stage in stages for op in stage.ops]
        if file.marks and (readers := _guarding_fences(ops, file.graphs[number])):
            ops = [*ops, *readers]
            stages.append(Stage(HOST, readers))
        file.graphs[number] = with_ops(file.graphs[number], ops)
    accelerators = {number: backend.accelerator for number, backend in backends.items()}
    return MarkedFile(replace(model, subgraphs=file.graphs), file.marks, file.stages, accelerators)


def _guarding_fences(ops: list[Op], graph: Subgraph) -> list[Op]:
    """A fence is a view. A builtin kernel may overwrite any view that has only one reader."""
    spoiled = overwritten_too_soon(ops, graph.inputs, graph.outputs)
    return [reader_of(view) for op, view in spoiled.items() if xnnpack.refusal(op)]


def stock_file(
    instance: Instance, functions: Sequence[Function], asked: Iterable[int]
) -> MarkedFile:
    """The model as it is, for the stock runtime to divide among those accelerators."""
    backends = steered_devices(instance.devices)
    accelerators = {number: backends[number].accelerator for number in asked}
    return MarkedFile(instance.model, [], _stages(instance.model, functions), accelerators)


def with_ops(graph: Subgraph, ops: list[Op]) -> Subgraph:
    """The subgraph with other ops, weight ops included. The same object if they are its own."""
    if ops == graph.ops:
        return graph
    changed = replace(graph, ops=ops, tensors=[])
    used = number_tensors(changed)
    # Tensors keep their indices, which are the plan's value ids; replaced weights lose their data.
    changed.tensors = [t if t in used else Tensor("", "float32", (0,)) for t in graph.tensors]
    return changed


def _stages(model: Model, functions: Sequence[Function]) -> list[list[Stage]]:
    return list(map(_stages_of, model.subgraphs, by_subgraph(model, functions)))


def _stages_of(graph: Subgraph, functions: Sequence[Function]) -> list[Stage]:
    """Weights that several stages unpack get a weight op in each, over the same buffer."""
    stages = [
        Stage(device, [op for function in run for op in function.ops])
        for (device, _), run in groupby(functions, lambda f: (f.device, f.partition))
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
    unshared = []
    for op in ops:
        if is_taken := op in taken:
            copies[op.outputs[0]] = replace(op.outputs[0], index=-1)
        elif op.is_weight_op:
            taken.add(op)
        unshared.append(renewed(op, copies))
        if is_taken:
            unshared[-1].outputs[0].weight_op = unshared[-1]
    return unshared
