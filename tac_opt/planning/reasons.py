"""Why each op is where it is.

What keeps an op off a faster device is found by lifting the limits, then the launch costs, and
seeing at which step the op moves.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.constraints.rules import rules_by_op
from tac_opt.formulation.case import Case
from tac_opt.formulation.options import Menu
from tac_opt.problem import Array, Device, Problem, Score, score
from tac_opt.solver.clock import Clock
from tac_opt.solver.optimize import optimize


class _Obstacle(NamedTuple):
    device: int | None  # where the op would be without it
    words: str


_UNKNOWN = _Obstacle(None, "the search stopped before it could tell why not")
_LAUNCH = "that is not worth the launch that it would add"


def op_reasons(case: Case, placed: Score, is_optimal: bool, clock: Clock) -> list[str]:
    holding = rules_by_op([rule for rule in case.rules if len(rule.devices) < len(case.devices)])
    devices = case.problem.site_devices[placed.sites].tolist()
    obstacles = _obstacles(case, placed, clock) if is_optimal else None
    known: dict[object, str] = {}
    reasons = []
    for op, (menu, device) in enumerate(zip(case.options.menus, devices, strict=True)):
        rules = holding.get(op, ())
        obstacle = _UNKNOWN if obstacles is None else obstacles.get(op)
        key = (id(menu), device, obstacle, *map(id, rules))
        if key not in known:
            clauses = [f"held {rule.effect} by {rule.label}" for rule in rules]
            permitted = set(range(len(case.devices))).intersection(*(r.devices for r in rules))
            if len(permitted) > 1 or not clauses:
                clauses += _free_choice(case, menu, device, permitted, obstacle)
            known[key] = "; ".join(clauses)
        reasons.append(known[key])
    return reasons


def _free_choice(
    case: Case, menu: Menu, device: int, permitted: set[int], obstacle: _Obstacle | None
) -> list[str]:
    least: dict[int, float] = {}
    for site, offer in menu.offers.items():
        if site.device in permitted:
            least[site.device] = min(offer.cost, least.get(site.device, offer.cost))
    fastest = min(least, key=least.__getitem__)
    because = _UNKNOWN.words if obstacle is _UNKNOWN else "that is not worth the transfers"
    if obstacle and obstacle.device is not None and least[obstacle.device] < least[device]:
        fastest, because = obstacle.device, obstacle.words
    if least[fastest] < least[device]:
        clauses = [f"faster on the {case.devices[fastest].name}, but {because}"]
    elif obstacle and obstacle.device is not None and obstacle.words != _LAUNCH:
        target = case.devices[obstacle.device].name
        clauses = [f"would follow its neighbours to the {target}, but {obstacle.words}"]
    else:
        clauses = ["no device runs it faster"] if len(least) > 1 else []
    for other in sorted(permitted & menu.refusals.keys()):
        clauses.append(f"the {case.devices[other].name} refuses it: {menu.refusals[other].reason}")
    return clauses or ["no other device is in use"]


def _obstacles(case: Case, placed: Score, clock: Clock) -> dict[int, _Obstacle] | None:
    """By op, the limit or the launch cost without which it would be on another device."""
    problem = case.problem
    devices = problem.site_devices[placed.sites]
    obstacles: dict[int, _Obstacle] = {}
    unlimited = replace(
        problem,
        devices=tuple(replace(device, max_partitions=None) for device in problem.devices),
        budgets=(),
    )
    if problem.budgets or problem.devices != unlimited.devices:
        clock.report("Finding what the limits cut off")
        if (sites := _cheaper_sites(unlimited, placed, clock)) is None:
            return None
        broken = score(problem, sites).violations if sites is not placed.sites else []
        moved = problem.site_devices[sites]
        for op in np.flatnonzero(moved != devices).tolist():
            own = [name for name in broken if f"the {case.devices[moved[op]].name} " in name]
            obstacles[op] = _Obstacle(int(moved[op]), f"cut off by {' and '.join(own or broken)}")
    free = replace(unlimited, devices=tuple(Device(device.name) for device in problem.devices))
    if free.devices != unlimited.devices:
        if (sites := _cheaper_sites(free, placed, clock)) is None:
            return None
        moved = problem.site_devices[sites]
        for op in np.flatnonzero(moved != devices).tolist():
            obstacles.setdefault(op, _Obstacle(int(moved[op]), _LAUNCH))
    return obstacles


def _cheaper_sites(relaxed: Problem, placed: Score, clock: Clock) -> Array | None:
    """The relaxed optimum; the plan's own sites on a tie; None if time ran out."""
    start = score(relaxed, placed.sites)
    solution = optimize(relaxed, [start], clock)
    if not solution.proved or solution.best is None:
        return None
    return solution.best.sites if solution.best.total < start.total else placed.sites
