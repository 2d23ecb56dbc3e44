"""An order of the ops in which few of those that are done still matter to those that are not."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tac_opt.placement import Problem
from tac_opt.placement.periods import ledger_of
from tac_opt.solver.presolve.paths import depths

_JOINS = (3, 8, 1 << 30)  # from so many predecessors on, an op chooses early; each is tried


class Step(NamedTuple):
    """An op *chooses* its site, and *settles* into a stage once its predecessors have.

    An op with many predecessors chooses before they do, so that they need not wait for it.
    """

    op: int
    chooses: bool
    settles: bool


def sweep_order(problem: Problem) -> dict[int, list[Step]]:
    """By subgraph that has ops. The largest comes first, where estimates know most of the rest.

    In a stream it comes last, since only there can a device be known to have finished.
    """
    lengths = depths(problem.predecessors)
    by_size = sorted(
        enumerate(problem.subgraphs), key=lambda item: len(item[1]), reverse=not ledger_of(problem)
    )
    return {
        subgraph: min(
            (list(_steps(ops, problem.predecessors, lengths, join)) for join in _JOINS),
            key=lambda steps: width(steps, problem.predecessors),
        )
        for subgraph, ops in by_size
        if ops
    }


def _steps(
    ops: range, predecessors: list[list[int]], lengths: list[int], join: int
) -> Iterator[Step]:
    """Depth first and deepest first, so that a side input is made just when it is needed."""
    feeds: dict[int, list[int]] = {}  # by op, its successors that choose early
    for op in (op for op in ops if len(predecessors[op]) >= join):
        for earlier in predecessors[op]:
            feeds.setdefault(earlier, []).append(op)
    followed = {earlier for op in ops for earlier in predecessors[op]}
    ends = sorted((op for op in ops if op in feeds or op not in followed), key=lengths.__getitem__)
    chosen, settled, stack = set[int](), set[int](), ends[::-1]
    while stack:
        if waiting := [earlier for earlier in predecessors[stack[-1]] if earlier not in settled]:
            stack += sorted(waiting, key=lengths.__getitem__)
        elif (op := stack.pop()) not in settled:
            yield from (
                Step(later, True, False) for later in feeds.get(op, ()) if later not in chosen
            )
            yield Step(op, op not in chosen, True)
            chosen.update(feeds.get(op, ()))
            settled.add(op)


def width(steps: list[Step], predecessors: list[list[int]]) -> float:
    """A soft maximum of how many ops wait for a neighbour. Rows grow exponentially with it."""
    firsts = {step.op: number for number, step in enumerate(steps) if step.chooses}
    lasts = dict(firsts)
    for op, first in firsts.items():
        for earlier in predecessors[op]:
            lasts[earlier], lasts[op] = max(lasts[earlier], first), max(lasts[op], firsts[earlier])
    opened, closed = (np.bincount([*at.values()], minlength=len(steps)) for at in (firsts, lasts))
    return float(np.logaddexp2.reduce(1.5 * (opened - closed).cumsum()) / 1.5)
