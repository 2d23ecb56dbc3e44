"""What a reader of a plan should know beyond its numbers."""

from tac_opt.case import Case
from tac_opt.hardwares.spec import HOST
from tac_opt.raising import Function
from tac_opt.text import ranges


def plan_notes(case: Case, functions: list[Function]) -> list[str]:
    return [*_called_subgraphs(case, functions)]


def _called_subgraphs(case: Case, functions: list[Function]) -> list[str]:
    called = {index for op in case.flow.ops for index in op.called_subgraphs}
    accelerated = {f.subgraph for f in functions if f.device != HOST} & called
    if not accelerated:
        return []
    return [
        f"Called subgraphs ({ranges(accelerated)}) use an accelerator here, but exported files "
        "cannot enforce that: they run inside their caller's file, on the CPU."
    ]
