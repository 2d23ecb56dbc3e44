"""Explains an infeasible instance by a few rules, ops and limits that cannot hold together."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from tac_opt.base import Clock, InfeasibleError, plural, printable
from tac_opt.formulation.constraints.rules import Rule, rules_by_op
from tac_opt.formulation.instance import Instance
from tac_opt.placement import (
    CPU,
    Boundaries,
    Limit,
    OpCosts,
    PartitionCap,
    PartitionSize,
    Problem,
    Term,
)
from tac_opt.solver.optimize import optimize

_SHOWN_OPS = 3
_SHOWN_DEMANDS = 8

Item = TypeVar("Item")


class _Hold(NamedTuple):
    rule: Rule
    op: int


_Demand = _Hold | Limit


def infeasibility(instance: Instance, clock: Clock) -> InfeasibleError:
    """The error for an instance that was proved to have no placement."""
    if stranded := np.flatnonzero(~instance.problem.usable.any(axis=1)).tolist():
        conflict = _stranded_ops(instance, stranded)
        remedy = "Narrow or drop one of these rules, or add a device that runs the op."
        if _oversized(instance, stranded[0]):
            remedy = "No cut divides an op. Raise the cap, or add a device that has room for it."
            host = instance.devices[CPU]
            if host.spec.max_partition_bytes is not None and not host.is_micro:
                remedy += " LiteRT's scratch space counts; for TFLite Micro, pass --runtime micro."
    elif conflict := _too_slow(instance, clock):
        remedy = "Raise --max-latency, or drop it."
    else:
        conflict = _clashing_limits(instance, clock)
        remedy = "These cannot all hold. Raise a limit, or narrow or drop a rule."
    lines = ["the constraints cannot be met:", *conflict, remedy]
    return InfeasibleError("\n  ".join(map(printable, lines)), conflict)


def _too_slow(instance: Instance, clock: Clock) -> list[str]:
    stream = instance.problem.throughput
    if stream is None or stream.max_latency is None:
        return []
    one_input = replace(instance.problem, throughput=None)
    quickest = optimize(one_input, [], clock, instance.request.presolve)
    if quickest.lower_bound == math.inf:
        return []
    least = f"{quickest.lower_bound:.15g}"
    return [f"--max-latency is {stream.max_latency:.15g}, but one input takes at least {least}"]


def _oversized(instance: Instance, op: int) -> list[str]:
    """The caps that the op breaks all by itself, on devices where it might otherwise run."""
    problem, lines = instance.problem, []
    possible = problem.without(PartitionSize).usable[op]
    for cap in problem.find(PartitionSize):
        if (too_small := possible & cap.ruled_out()[op]).any():
            times = (cap.sizes + cap.floors)[op, too_small].min() / max(cap.most, 1)
            lines.append(f"it alone takes at least {times:.3g} times {cap.name}")
    return list(dict.fromkeys(lines))


def _stranded_ops(instance: Instance, stranded: list[int]) -> list[str]:
    holding = rules_by_op(instance.rules)
    lines = [_stranded_op(instance, op, holding.get(op, [])) for op in stranded[:_SHOWN_OPS]]
    if len(stranded) > _SHOWN_OPS:
        lines.append(f"and {plural(len(stranded) - _SHOWN_OPS, 'more op')}")
    return lines


def _stranded_op(instance: Instance, op: int, holding: list[Rule]) -> str:
    candidates = instance.candidates.by_op[op]
    if oversized := _oversized(instance, op):
        wishes = [f"{rule.label} wants it {rule.effect}" for rule in holding]
        return f"{instance.describe(op)}: {'; '.join([*wishes, *oversized])}"

    def permitted(rules: list[Rule]) -> set[int]:
        return set(range(len(instance.devices))).intersection(*(rule.devices for rule in rules))

    rules = _irreducible(holding, lambda some: permitted(some) <= candidates.refusals.keys())
    demands = " and ".join(f"{rule.label} wants it {rule.effect}" for rule in rules)
    refusals = [*dict.fromkeys(instance.refusal(candidates, n) for n in sorted(permitted(rules)))]
    if len(rules) == 1 and not refusals:
        refusals = ["no accelerator is in use"]
    because = ", but " + "; ".join(refusals) if refusals else ""
    return f"{instance.describe(op)}: {demands}{because}"


def _clashing_limits(instance: Instance, clock: Clock) -> list[str]:
    problem = instance.problem
    demands: list[_Demand] = [*problem.limits]
    demands += [_Hold(rule, op) for rule in instance.rules for op in rule.held]
    clock.report("Looking for the constraints that conflict")

    def infeasible(some: list[_Demand]) -> bool:
        solution = optimize(_only(problem, some), [], clock, instance.request.presolve)
        return solution.lower_bound == math.inf

    conflict = _irreducible(demands, infeasible)
    lines = [_describe(demand, instance) for demand in conflict[:_SHOWN_DEMANDS]]
    if len(conflict) > _SHOWN_DEMANDS:
        lines.append(f"and {len(conflict) - _SHOWN_DEMANDS:,} more")
    return lines + _separators(instance, [d.op for d in conflict if isinstance(d, _Hold)])


def _only(problem: Problem, demands: list[_Demand]) -> Problem:
    """A question of feasibility alone, under just those demands."""
    allowed = np.ones_like(problem.allowed)
    for demand in demands:
        if isinstance(demand, _Hold):
            allowed[demand.op] &= np.isin(problem.site_devices, list(demand.rule.devices))
    costs = OpCosts(np.where(np.isfinite(problem.op_costs.prices), 0.0, np.inf))
    boundaries = Boundaries.of(problem)
    limits = (demand for demand in demands if isinstance(demand, Limit))
    terms: tuple[Term, ...] = (costs, replace(boundaries, reads=boundaries.reads[:0]), *limits)
    plain = replace(problem, identical=(), throughput=None)  # a limit may stay for one twin alone
    return replace(plain, allowed=allowed, changed=np.zeros_like(allowed), terms=terms)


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


def _describe(demand: _Demand, instance: Instance) -> str:
    if isinstance(demand, _Hold):
        return f"{demand.rule.label} wants {instance.describe(demand.op)} {demand.rule.effect}"
    if isinstance(demand, PartitionCap):
        device = instance.devices[demand.device]
        cap = f"the {device.name} may have {plural(demand.most, 'partition')}"
        is_asked_for = demand.most == device.spec.max_partitions
        return cap if is_asked_for else f"{cap}: that is {demand.name}, so try -o without --deploy"
    return f"{demand.name} must hold"


def _separators(instance: Instance, held: list[int]) -> list[str]:
    """The refused ops on paths between the held ones, which is what splits their partition."""
    predecessors = instance.flow.predecessors
    after, before = set(held), set(held)
    span = range(min(held, default=0), max(held, default=-1) + 1)
    for op in span:
        if not after.isdisjoint(predecessors[op]):
            after.add(op)
    for op in reversed(span):
        if op in before:
            before.update(predecessors[op])
    problem, by_op = instance.problem, instance.candidates.by_op
    wanted = {int(d) for op in held for d in problem.site_devices[problem.usable[op]]} - {CPU}
    lines = [
        f"{instance.describe(op)} lies between them, and {instance.refusal(by_op[op], device)}"
        for op in sorted((after & before) - set(held))
        for device in by_op[op].refusals
        if device in wanted
    ]
    return lines[:_SHOWN_OPS]
