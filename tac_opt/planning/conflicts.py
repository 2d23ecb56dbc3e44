"""Explains an infeasible case by a few rules, ops and limits that cannot hold together."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tac_opt.constraints.rules import Rule, rules_by_op
from tac_opt.formulation.case import Case
from tac_opt.problem import CPU, Budget, Device, Problem
from tac_opt.solver.clock import Clock
from tac_opt.solver.optimize import optimize
from tac_opt.text import plural

_SHOWN_OPS = 3
_SHOWN_DEMANDS = 8

Item = TypeVar("Item")


@dataclass(frozen=True)
class _Hold:
    rule: Rule
    op: int


_Demand = _Hold | Device | Budget  # a device stands for its cap


def describe_conflict(case: Case, clock: Clock) -> str:
    stranded = np.flatnonzero(~case.problem.usable.any(axis=1)).tolist()
    lines = _stranded_ops(case, stranded) if stranded else _clashing_limits(case, clock)
    return "\n  ".join(["the constraints cannot be met:", *lines])


def _stranded_ops(case: Case, stranded: list[int]) -> list[str]:
    holding = rules_by_op(case.rules)
    lines = [_stranded_op(case, op, holding[op]) for op in stranded[:_SHOWN_OPS]]
    if len(stranded) > _SHOWN_OPS:
        lines.append(f"and {plural(len(stranded) - _SHOWN_OPS, 'more op')}")
    return [*lines, "Narrow or drop one of these rules, or add a device that runs the op."]


def _stranded_op(case: Case, op: int, holding: list[Rule]) -> str:
    menu = case.options.menus[op]

    def permitted(rules: list[Rule]) -> set[int]:
        return set(range(len(case.devices))).intersection(*(rule.devices for rule in rules))

    rules = _irreducible(holding, lambda some: permitted(some) <= menu.refusals.keys())
    demands = " and ".join(f"{rule.label} wants it {rule.effect}" for rule in rules)
    refusals = [
        f"the {case.devices[device].name} refuses it: {menu.refusals[device].reason}"
        for device in sorted(permitted(rules))
    ]
    if len(rules) == 1 and not refusals:
        refusals = ["no accelerator is in use"]
    because = ", but " + "; ".join(refusals) if refusals else ""
    return f"{case.flow.describe(op)}: {demands}{because}"


def _clashing_limits(case: Case, clock: Clock) -> list[str]:
    problem = case.problem
    demands: list[_Demand] = [d for d in problem.devices if d.max_partitions is not None]
    demands += problem.budgets
    demands += [_Hold(rule, op) for rule in case.rules for op in rule.held]
    clock.report("Looking for the constraints that conflict")

    def infeasible(some: list[_Demand]) -> bool:
        solution = optimize(_only(problem, some), [], clock)
        return solution.proved and solution.best is None

    conflict = _irreducible(demands, infeasible)
    lines = [_describe(demand, case) for demand in conflict[:_SHOWN_DEMANDS]]
    if len(conflict) > _SHOWN_DEMANDS:
        lines.append(f"and {len(conflict) - _SHOWN_DEMANDS:,} more")
    lines += _separators(case, [d.op for d in conflict if isinstance(d, _Hold)])
    return [*lines, "These cannot all hold. Raise a limit, or narrow or drop a rule."]


def _only(problem: Problem, demands: list[_Demand]) -> Problem:
    """A question of feasibility alone, under just those demands."""
    allowed = np.ones_like(problem.allowed)
    for demand in demands:
        if isinstance(demand, _Hold):
            allowed[demand.op] &= np.isin(problem.site_devices, list(demand.rule.devices))
    caps = {d.name: d.max_partitions for d in demands if isinstance(d, Device)}
    return replace(
        problem,
        devices=tuple(Device(d.name, 0, caps.get(d.name)) for d in problem.devices),
        costs=np.where(np.isfinite(problem.costs), 0.0, np.inf),
        allowed=allowed,
        changed=np.zeros_like(problem.changed),
        reads=problem.reads[:0],
        budgets=tuple(demand for demand in demands if isinstance(demand, Budget)),
    )


def _irreducible(items: list[Item], conflicts: Callable[[list[Item]], bool]) -> list[Item]:
    """A subset that still conflicts, and none of whose items can go (Junker's QuickXplain)."""

    def shrink(kept: list[Item], grown: bool, candidates: list[Item]) -> list[Item]:
        if grown and conflicts(kept):
            return []
        if len(candidates) == 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        from_second = shrink(kept + first, True, second)
        return shrink(kept + from_second, bool(from_second), first) + from_second

    return shrink([], False, items)


def _describe(demand: _Demand, case: Case) -> str:
    if isinstance(demand, _Hold):
        return f"{demand.rule.label} wants {case.flow.describe(demand.op)} {demand.rule.effect}"
    if isinstance(demand, Device):
        return f"the {demand.name} may have {plural(demand.max_partitions or 0, 'partition')}"
    return f"{demand.name} must hold"


def _separators(case: Case, held: list[int]) -> list[str]:
    """The refused ops on paths between the held ones, which is what splits their partition."""
    predecessors = case.flow.predecessors
    after, before = set(held), set(held)
    span = range(min(held, default=0), max(held, default=-1) + 1)
    for op in span:
        if not after.isdisjoint(predecessors[op]):
            after.add(op)
    for op in reversed(span):
        if op in before:
            before.update(predecessors[op])
    problem = case.problem
    wanted = {int(d) for op in held for d in problem.site_devices[problem.usable[op]]} - {CPU}
    lines = [
        f"{case.flow.describe(op)} lies between them, and the {case.devices[device].name} "
        f"refuses it: {refusal.reason}"
        for op in sorted((after & before) - set(held))
        for device, refusal in case.options.menus[op].refusals.items()
        if device in wanted
    ]
    return lines[:_SHOWN_OPS]
