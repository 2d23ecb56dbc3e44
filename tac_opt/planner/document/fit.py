"""The memory that each function takes, and the warnings for what does not fit."""

from collections.abc import Iterator

from tac_opt.base import first_few, plural
from tac_opt.base.text import size
from tac_opt.formulation.instance import Instance
from tac_opt.graph.extraction import weight_bytes
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.scratch import table_bytes
from tac_opt.model import FLOAT, Op
from tac_opt.planner.lowering.footprints import Footprints
from tac_opt.planner.lowering.raising import Function
from tac_opt.planner.lowering.state import Variable
from tac_opt.schemas.plan import Plan, PlannedFunction

_SHOWN_FUNCTIONS = 3


def record_memory(
    instance: Instance, functions: list[Function], variables: list[Variable], plan: Plan
) -> None:
    """Fills in the bytes of the plan's functions, and adds the warnings."""
    ops: list[list[Op]] = [[] for _ in instance.model.subgraphs]
    for function in functions:
        ops[function.subgraph] += function.ops
    footprints, devices = Footprints(instance, ops), {d.name: d for d in instance.devices}
    for function, planned in zip(functions, plan.functions, strict=True):
        found = footprints.of(function, devices[function.device], variables)
        planned.weight_bytes, planned.activation_bytes, planned.scratch_bytes = found
    op_counts = {function.name: len(function.ops) for function in functions}
    for kind, device in {device.kind: device for device in instance.devices}.items():
        there = [function for function in plan.functions if plan.kind_of(function.device) == kind]
        placed = (
            f"{sum(len(function.ops) for function in there):,} of {plural(len(plan.ops), 'op')}"
        )
        outcome = f"The plan runs {placed} there" + f", in {plural(len(there), 'call')}" * bool(
            there
        )
        plan.warnings += [f"{misfit}. {outcome}" for misfit in _misfits(instance, device)]
        plan.warnings += _passed_caps(device, there, op_counts)


def _misfits(instance: Instance, device: Hardware) -> Iterator[str]:
    """The ways in which the device has too little memory for the whole model."""
    model, spec = instance.model, device.spec
    if (most := spec.weight_memory) is not None:
        weights = weight_bytes(op for _, op in model.all_ops())
        if weights > most * spec.count:
            yield (
                f"the model does not fit the {device.kind}: it has {size(weights)} of weights, "
                f"and there is room for {size(most * spec.count)}"
            )
    if (most := spec.max_partition_bytes) is not None:
        ops = [
            instance.flow.ops[numbers.start : numbers.stop] for numbers in instance.flow.subgraphs
        ]
        footprints, found = Footprints(instance, ops), []
        for number in {entry.subgraph for entry in model.entries()}:
            graph = model.subgraphs[number]
            function = Function(number, device.name, FLOAT, ops=ops[number])
            function.inputs, function.outputs = graph.inputs, graph.outputs
            found.append(footprints.of(function, device, []))
        if sum(whole := max(found, key=sum)) > most:
            scratch = f" and {size(whole.scratch)} of scratch space" * bool(whole.scratch)
            yield (
                f"the model does not fit the {device.kind} in one piece: it takes "
                f"{size(whole.weights)} of weights and {size(whole.activations)} of "
                f"activations{scratch}, and the cap is {size(most)}"
            )


def _passed_caps(
    device: Hardware, functions: list[PlannedFunction], op_counts: dict[str, int]
) -> Iterator[str]:
    """For what a cap on bytes leaves out."""
    if (most := device.spec.max_partition_bytes) is None:
        return
    for function in (function for function in functions if function.nbytes > most):
        yield (
            f"{function.name} takes {function.nbytes:,} bytes, above the cap of {most:,}, "
            "with the conversions or state that pass between functions; lower the cap"
        )
    if device.is_cpu and not device.is_micro:
        totals = {
            f.name: f.nbytes + table_bytes(op_counts[f.name]) for f in functions if f.nbytes <= most
        }
        if near := [name for name, total in totals.items() if total > most]:
            yield (
                f"{first_few(near, _SHOWN_FUNCTIONS)} may not fit the cap of {most:,} bytes: with "
                f"LiteRT's own tables, which no cap counts, the largest may take "
                f"{size(max(totals.values()))}"
            )
