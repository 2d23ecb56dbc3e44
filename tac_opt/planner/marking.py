"""The cheapest placement once the marks of a deployed file are paid for.

Marks depend on a placement as a whole, so the optimizer does not see them. Placements are taken in
the order of their price without marks, until the next one could no longer win.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.backends.marked_file import MarkedFile
from tac_opt.backends.registry import steered_devices
from tac_opt.base import Clock, InfeasibleError
from tac_opt.formulation.instance import Instance
from tac_opt.placement import Budget, Problem, Score, score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.lowering.files import marked_file
from tac_opt.planner.lowering.raising import Raised, raise_functions
from tac_opt.solver.optimize import optimize
from tac_opt.solver.state import Solution

_MOST_PLACEMENTS = 40
_FLEET_SHARE = 8  # each of its searches gets that much fewer
_MOST_OPS = 2000  # summed over the further placements that are sought
# Only CP-SAT finds the next best. Where that is slow, the marks' price stays as a small gap.
_LARGEST_RETRIED = 500  # ops
_RETRY_EFFORT = 0.1  # in its deterministic seconds


class Marked(NamedTuple):
    """A placement, with the functions and the file that enforce it."""

    instance: Instance
    score: Score  # marks are copies at the edges of partitions, so they count as transfers
    raised: Raised
    file: MarkedFile


def with_marks(instance: Instance, placed: Score) -> Marked | None:
    """Raises, marks and prices a placement. None if no marks make the runtime follow it."""
    raised = raise_functions(instance, placed)
    if (file := marked_file(instance, raised.functions)) is None:
        return None
    parts = {**placed.parts, "transfers": placed.parts["transfers"] + file.price}
    return Marked(instance, replace(placed, parts=parts), raised, file)


def baselines_with_marks(stored: Instance, baselines: dict[str, Score]) -> dict[str, Score]:
    """With their marks paid for, so that they compete on equal terms. Several are often alike."""
    keys = {name: (b.sites.tobytes(), b.total, b.feasible) for name, b in baselines.items()}
    marked = {}
    for key, placed in {keys[name]: placed for name, placed in baselines.items()}.items():
        if placed.feasible and not _is_marked_for_free(stored, placed):
            unenforced = replace(placed, violations=[Violation("what marks can enforce")])
            marked[key] = found.score if (found := with_marks(stored, placed)) else unenforced
    return {name: marked.get(keys[name], placed) for name, placed in baselines.items()}


def _is_marked_for_free(instance: Instance, placed: Score) -> bool:
    used = (b for n, b in steered_devices(instance.devices).items() if placed.partitions[n])
    allowed = instance.request.mark_kinds
    return all(not b.has_priced_marks and allowed.issuperset(b.mark_kinds) for b in used)


def cheapest_marked(
    forms: Sequence[tuple[Instance, Solution]], known: Sequence[Score], clock: Clock
) -> tuple[Marked, Solution]:
    """The best placement with its marks. `forms` have their optima without marks, the preferred
    first. `known` are placements of the first, to fall back on."""
    solutions = [solution for _, solution in forms]
    problems = [instance.problem for instance, _ in forms]
    best: Marked | None = None
    has_failed = False

    def may_win(placed: Score) -> bool:
        return placed.feasible and (best is None or placed.total < best.score.total)

    def consider(instance: Instance, placed: Score) -> bool:
        """Whether its marks are free."""
        nonlocal best, has_failed
        marked = with_marks(instance, placed)
        has_failed |= marked is None
        if marked and may_win(marked.score):
            best = marked
        return marked is not None and marked.score.total == placed.total

    size = max(problems[0].op_count, 1)
    retries = min(_MOST_PLACEMENTS, _MOST_OPS // size) if size <= _LARGEST_RETRIED else 0
    retries //= _FLEET_SHARE if forms[0][0].request.is_one_of_many else 1
    for attempt in range(1 + retries):
        totals = [solution.best.total if solution.best else math.inf for solution in solutions]
        number = totals.index(min(totals)) if attempt else 0
        instance, placed = forms[number][0], solutions[number].best
        if placed is None or not may_win(placed) or (best and clock.expired):
            break
        if consider(instance, placed) or attempt == retries:
            break
        clock.report("Looking for a plan that needs fewer marks")
        problems[number] = _excluding(problems[number], placed)
        presolve = instance.request.presolve
        solutions[number] = optimize(problems[number], [], clock, presolve, effort=_RETRY_EFFORT)
        if not solutions[number].proved_by:
            break
    bound = max(min(s.lower_bound for s in solutions), min(s.lower_bound for _, s in forms))
    for placed in filter(may_win, {placed.sites.tobytes(): placed for placed in known}.values()):
        consider(forms[0][0], placed)
    for instance, _ in forms if has_failed else ():
        for safer in easier_to_mark(instance):
            placed = optimize(safer, [], clock, instance.request.presolve).best
            if placed and may_win(placed):
                consider(instance, score(instance.problem, placed.sites))
    return marked_solution(best, bound, forms[0][1])


def easier_to_mark(instance: Instance) -> Iterator[Problem]:
    """With a device whose marks may fail made to take every op that it can, and then none. The
    first seldom needs an op hidden, and the second never does."""
    problem = instance.problem
    for number, backend in steered_devices(instance.devices).items():
        if backend.has_priced_marks:
            there = problem.site_devices == number
            can = problem.usable[:, there].any(axis=1, keepdims=True)
            yield replace(problem, allowed=problem.allowed & (there | ~can))
            yield replace(problem, allowed=problem.allowed & ~there)


def marked_solution(
    best: Marked | None, bound: float, unmarked: Solution
) -> tuple[Marked, Solution]:
    """It is proved only if no placement that is left could cost less. Raises InfeasibleError."""
    if best is None:
        raise InfeasibleError(
            "no marks were found that make the runtime follow a plan within the "
            "constraints; loosen the pins and filters, or export separate files with -o"
        )
    total = best.score.total
    proved_by = unmarked.proved_by if bound >= total else None
    return best, Solution(best.score, min(bound, total), proved_by)


def _excluding(problem: Problem, placed: Score) -> Problem:
    free = np.flatnonzero(problem.usable.sum(axis=1) > 1).tolist()
    if not free:
        return replace(problem, allowed=np.zeros_like(problem.allowed))
    items = [(1, [(op, int(placed.sites[op]))]) for op in free]
    return problem.adding(Budget("a placement that was tried", None, len(free) - 1, items))
