"""The cheapest placement once the marks of a deployed file are paid for.

Marks depend on a placement as a whole, so the optimizer does not see them. Placements are taken in
the order of their price without marks, until the next one could no longer win.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tac_opt.backends.claims import steered_devices
from tac_opt.base import Clock, InfeasibleError
from tac_opt.formulation.instance import Instance
from tac_opt.placement import Budget, Problem, Score, score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.lowering.ops import Lowering
from tac_opt.planner.lowering.raising import raise_functions
from tac_opt.planner.marking import one_file
from tac_opt.solver.optimize import optimize
from tac_opt.solver.state import Solution

_MOST_PLACEMENTS = 40
_MOST_OPS = 2000  # summed over the further placements that are sought
# Only CP-SAT finds the next best. Where that is slow, the marks' price stays as a small gap.
_LARGEST_RETRIED = 500  # ops
_RETRY_EFFORT = 0.1  # in its deterministic seconds


def with_marks(instance: Instance, placed: Score) -> Score:
    """Marks are copies at the edges of partitions, so they count as transfers."""
    steered = steered_devices(instance.devices)
    used = {way for way, device in steered.items() if placed.partitions[device]}
    may_fail = "plugin" in used and "cpu_call" not in instance.request.mark_kinds
    if not (placed.feasible and ("gpu" in used or may_fail)):
        return placed
    marked = one_file(instance, raise_functions(instance, placed, Lowering(instance, placed.sites)))
    if marked is None:
        return replace(placed, violations=[Violation("what marks can enforce")])
    transfers = placed.parts["transfers"] + marked.price
    return replace(placed, parts={**placed.parts, "transfers": transfers})


def baselines_with_marks(stored: Instance, baselines: dict[str, Score]) -> dict[str, Score]:
    """So that they compete on equal terms. Several are often the same."""
    keys = {name: (own.sites.tobytes(), own.total, own.feasible) for name, own in baselines.items()}
    distinct = {keys[name]: own for name, own in baselines.items() if own.feasible}
    marked = {key: with_marks(stored, own) for key, own in distinct.items()}
    return {name: marked.get(keys[name], own) for name, own in baselines.items()}


def cheapest_marked(
    forms: Sequence[tuple[Instance, Solution]], known: Sequence[Score], clock: Clock
) -> tuple[Instance, Solution]:
    """`forms` have their optima without marks, the preferred first. `known` are placements of the
    first, to fall back on."""
    solutions = [solution for _, solution in forms]
    problems = [instance.problem for instance, _ in forms]
    winner, best, has_failed = forms[0][0], None, False

    def consider(instance: Instance, placed: Score) -> Score:
        nonlocal winner, best, has_failed
        marked = with_marks(instance, placed)
        has_failed |= not marked.feasible
        if marked.feasible and (best is None or marked.total < best.total):
            winner, best = instance, marked
        return marked

    size = max(problems[0].op_count, 1)
    retries = min(_MOST_PLACEMENTS, _MOST_OPS // size) if size <= _LARGEST_RETRIED else 0
    for attempt in range(1 + retries):
        totals = [own.best.total if own.best else math.inf for own in solutions]
        number = totals.index(min(totals)) if attempt else 0
        instance, placed = forms[number][0], solutions[number].best
        if placed is None or (best and (placed.total >= best.total or clock.expired)):
            break
        marked = consider(instance, placed)
        if attempt == retries or (marked.feasible and marked.total == placed.total):
            break
        clock.report("Looking for a plan that needs fewer marks")
        problems[number] = _excluding(problems[number], placed)
        presolve = instance.request.presolve
        solutions[number] = optimize(problems[number], [], clock, presolve, effort=_RETRY_EFFORT)
        if not solutions[number].proved_by:
            break
    bound = max(min(own.lower_bound for own in solutions), min(s.lower_bound for _, s in forms))
    for placed in {own.sites.tobytes(): own for own in known}.values():
        if placed.feasible and not (best and placed.total >= best.total):
            consider(forms[0][0], placed)
    for instance, _ in forms if has_failed else ():
        for safer in easier_to_mark(instance):
            placed = optimize(safer, [], clock, instance.request.presolve).best
            if placed and not (best and placed.total >= best.total):
                consider(instance, score(instance.problem, placed.sites))
    return winner, marked_solution(best, bound, forms[0][1])


def easier_to_mark(instance: Instance) -> Iterator[Problem]:
    """With the GPU made to take every op that it can, and with no op on it. The first seldom needs
    an op hidden, and the second never does."""
    problem, steered = instance.problem, steered_devices(instance.devices)
    on_gpu = problem.site_devices == steered.get("gpu", -1)
    can = problem.usable[:, on_gpu].any(axis=1, keepdims=True)
    yield replace(problem, allowed=problem.allowed & (on_gpu | ~can))
    yield replace(problem, allowed=problem.allowed & ~on_gpu)


def marked_solution(best: Score | None, bound: float, unmarked: Solution) -> Solution:
    if best is None or not best.feasible:
        raise InfeasibleError(
            "no marks were found that make the runtime follow a plan within the "
            "constraints; loosen the pins and filters, or export separate files with -o"
        )
    is_proved = bound >= best.total
    return Solution(best, min(bound, best.total), unmarked.proved_by if is_proved else None)


def _excluding(problem: Problem, placed: Score) -> Problem:
    free = np.flatnonzero(problem.usable.sum(axis=1) > 1).tolist()
    if not free:
        return replace(problem, allowed=np.zeros_like(problem.allowed))
    items = [(1, [(op, int(placed.sites[op]))]) for op in free]
    return problem.adding(Budget("a placement that was tried", None, len(free) - 1, items))
