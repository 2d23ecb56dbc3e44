"""What a reader of a plan should know beyond its numbers."""

import numpy as np

from tac_opt.formulation.case import Case
from tac_opt.graph.shapes import open_inputs
from tac_opt.problem import CPU, Score
from tac_opt.text import amount, plural, ranges, shorten

_NAMED = 3


def plan_notes(case: Case, placed: Score) -> list[str]:
    notes = [
        _all_on_the_cpu(case, placed),
        _refused_everywhere(case, placed),
        _assumed_sizes(case),
        _dynamic_tensors(case),
        _called_subgraphs(case, placed),
    ]
    return [note for note in notes if note]


def _first_few(items: list[str]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more


def _all_on_the_cpu(case: Case, placed: Score) -> str | None:
    problem = case.problem
    if placed.partitions or len(case.devices) == 1 or not problem.op_count:
        return None
    away = problem.usable & (problem.site_devices != CPU)
    if not away.any():
        return "All ops stay on the CPU: no accelerator may run any of them."
    own = problem.costs[np.arange(problem.op_count), placed.sites]
    gain = np.maximum(own - np.where(away, problem.costs, np.inf).min(axis=1), 0).sum()
    if not gain:
        return (
            "All ops stay on the CPU: they are too small to gain from an accelerator, "
            "whose launch and transfer costs would outweigh them."
        )
    limited = problem.budgets or any(d.max_partitions is not None for d in problem.devices)
    return (
        f"All ops stay on the CPU: accelerators could save at most {amount(gain)} on ops, and "
        f"{'within the limits, ' if limited else ''}launch and transfer costs outweigh that gain."
    )


def _refused_everywhere(case: Case, placed: Score) -> str | None:
    accelerators = len(case.devices) - 1
    refused = [n for n, menu in enumerate(case.options.menus) if len(menu.refusals) == accelerators]
    if not (refused and placed.partitions):
        return None
    kinds = list(dict.fromkeys(case.flow.ops[number].kind for number in refused))
    return (
        f"No accelerator runs {plural(len(refused), 'op')} ({_first_few(kinds)}); "
        "`tac-opt explain` says why, and what that costs."
    )


def _assumed_sizes(case: Case) -> str | None:
    sizes = [
        f"{shorten(name, 30)}={','.join(map(str, tensor.shape))}"
        for name, tensor in open_inputs(case.model).items()
    ]
    return f"Assumed input sizes: {_first_few(sizes)}; --input-shape sets them." if sizes else None


def _dynamic_tensors(case: Case) -> str | None:
    names = [repr(shorten(t.name, 30)) for t in case.flow.activations if t.dynamic]
    if not names:
        return None
    return (
        f"{plural(len(names), 'dynamic tensor')}, priced at the stored size: {_first_few(names)}."
    )


def _called_subgraphs(case: Case, placed: Score) -> str | None:
    if len(placed.schedules) == 1:
        return None
    called = {index for op in case.flow.ops for index in op.called_subgraphs}
    accelerated = [index for index in called if placed.schedules[index].launches]
    if not accelerated:
        return None
    return (
        f"Called subgraphs ({ranges(accelerated)}) use an accelerator here, but exported files "
        "cannot enforce that: they run inside their caller's file, on the CPU."
    )
