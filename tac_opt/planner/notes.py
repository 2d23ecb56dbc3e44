"""What a reader of a plan should know beyond its numbers."""

import numpy as np

from tac_opt.base import amount, first_few, plural, shorten
from tac_opt.base.text import ranges
from tac_opt.formulation.instance import Instance
from tac_opt.graph.shapes import open_inputs
from tac_opt.placement import CPU, Score

_NAMED = 3


def plan_notes(instance: Instance, placed: Score) -> list[str]:
    notes = [
        _all_on_the_cpu(instance, placed),
        _refused_everywhere(instance, placed),
        _assumed_sizes(instance),
        _dynamic_tensors(instance),
        _called_subgraphs(instance, placed),
    ]
    return [note for note in notes if note]


def _all_on_the_cpu(instance: Instance, placed: Score) -> str | None:
    problem = instance.problem
    if placed.partitions or len(instance.devices) == 1 or not problem.op_count:
        return None
    away = problem.usable & (problem.site_devices != CPU)
    if not away.any():
        return "All ops stay on the CPU: no accelerator may run any of them."
    own = problem.op_costs.paid(placed.sites)
    gain = np.maximum(own - np.where(away, problem.op_costs.prices, np.inf).min(axis=1), 0).sum()
    if not gain:
        return (
            "All ops stay on the CPU: they are too small to gain from an accelerator, "
            "whose launch and transfer costs would outweigh them."
        )
    within = "within the limits, " if problem.limits else ""
    return (
        f"All ops stay on the CPU: accelerators could save at most {amount(gain)} on ops, and "
        f"{within}launch and transfer costs outweigh that gain."
    )


def _refused_everywhere(instance: Instance, placed: Score) -> str | None:
    accelerators = len(instance.devices) - 1
    pairs = zip(instance.flow.ops, instance.candidates.by_op, strict=True)
    refused = [op.kind for op, candidates in pairs if len(candidates.refusals) == accelerators]
    if not (refused and placed.partitions):
        return None
    kinds = list(dict.fromkeys(refused))
    return (
        f"No accelerator runs {plural(len(refused), 'op')} ({first_few(kinds, _NAMED)}); "
        "`tac-opt explain` says why, and what that costs."
    )


def _assumed_sizes(instance: Instance) -> str | None:
    sizes = [
        f"{shorten(name, 30)}={','.join(map(str, tensor.shape))}"
        for name, tensor in open_inputs(instance.model).items()
    ]
    listed = first_few(sizes, _NAMED)
    return f"Assumed input sizes: {listed}; --input-shape sets them." if sizes else None


def _dynamic_tensors(instance: Instance) -> str | None:
    names = [repr(shorten(t.name, 30)) for t in instance.flow.activations if t.dynamic]
    count = plural(len(names), "dynamic tensor")
    return f"{count}, priced at the stored size: {first_few(names, _NAMED)}." if names else None


def _called_subgraphs(instance: Instance, placed: Score) -> str | None:
    if len(placed.schedules) == 1:
        return None
    called = {index for op in instance.flow.ops for index in op.called_subgraphs}
    accelerated = [index for index in called if placed.schedules[index].launches]
    if not accelerated:
        return None
    return (
        f"Called subgraphs ({ranges(accelerated)}) use an accelerator here, but exported files "
        "cannot enforce that: they run inside their caller's file, on the CPU."
    )
