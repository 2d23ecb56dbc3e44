"""Why each op is where it is.

What keeps an op off a faster device is found by lifting the limits, then the launch costs, and
seeing at which step the op moves.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array, Clock, TimeLimitError
from tac_opt.formulation.candidates import OpCandidates
from tac_opt.formulation.constraints.rules import rules_by_op
from tac_opt.formulation.instance import Instance
from tac_opt.placement import Launches, Limit, Problem, Score, score
from tac_opt.planner.search import Found
from tac_opt.solver.optimize import reoptimize


class _Obstacle(NamedTuple):
    device: int | None  # where the op would be without it
    words: str


_UNKNOWN = _Obstacle(None, "the search stopped before it could tell why not")
_BALANCE = _Obstacle(None, "moving it would not shorten the period")
_SHARED = _Obstacle(None, "the phone runs the fleet's file soonest with it here")
_SIZES = "the caps on the size of a partition"
_LAUNCH = "that is not worth the launch that it would add"


def op_reasons(found: Found, clock: Clock) -> list[str]:
    """By op of the instance."""
    instance, placed = found.instance, found.best
    holding = rules_by_op([r for r in instance.rules if len(r.devices) < len(instance.devices)])
    devices = instance.problem.site_devices[placed.sites].tolist()
    obstacles = None
    if found.shared:
        obstacles = dict.fromkeys(range(len(devices)), _SHARED)
    elif found.solution.proved_by and placed.loads is not None:
        obstacles = dict.fromkeys(range(len(devices)), _BALANCE)
    elif found.solution.proved_by:
        with suppress(TimeLimitError):
            obstacles = _obstacles(instance, placed, clock)
    known: dict[object, str] = {}
    reasons = []
    for op, (candidates, device) in enumerate(zip(instance.candidates.by_op, devices, strict=True)):
        rules = holding.get(op, ())
        obstacle = _UNKNOWN if obstacles is None else obstacles.get(op)
        key = (id(candidates), device, obstacle, *map(id, rules))
        if key not in known:
            clauses = [f"held {rule.effect} by {rule.label}" for rule in rules]
            permitted = set(range(len(instance.devices))).intersection(*(r.devices for r in rules))
            if len(permitted) > 1 or not clauses:
                clauses += _free_choice(instance, candidates, device, permitted, obstacle)
            known[key] = "; ".join(clauses)
        reasons.append(known[key])
    return reasons


def _free_choice(
    instance: Instance,
    candidates: OpCandidates,
    device: int,
    permitted: set[int],
    obstacle: _Obstacle | None,
) -> list[str]:
    least: dict[int, float] = {}
    for site, candidate in candidates.by_site.items():
        if site.device in permitted:
            least[site.device] = min(candidate.cost, least.get(site.device, candidate.cost))
    fastest = min(least, key=least.__getitem__)
    because = "that is not worth the transfers"
    if obstacle and obstacle.device is None:
        because = obstacle.words
    if obstacle and obstacle.device is not None and least[obstacle.device] < least[device]:
        fastest, because = obstacle.device, obstacle.words
    if least[fastest] < least[device]:
        clauses = [f"faster on the {instance.devices[fastest].name}, but {because}"]
    elif obstacle and obstacle.device is not None and obstacle.words != _LAUNCH:
        name = instance.devices[obstacle.device].name
        clauses = [f"would follow its neighbours to the {name}, but {obstacle.words}"]
    else:
        clauses = ["no device runs it faster"] if len(least) > 1 else []
    refusing = sorted(permitted & candidates.refusals.keys())
    clauses += dict.fromkeys(instance.refusal(candidates, other) for other in refusing)
    return clauses or ["no other device is in use"]


def _obstacles(instance: Instance, placed: Score, clock: Clock) -> dict[int, _Obstacle]:
    """By op, the limit or the launch cost without which it would be on another device."""
    problem = instance.problem
    devices = problem.site_devices[placed.sites]
    obstacles: dict[int, _Obstacle] = {}

    def cheaper_sites(relaxed: Problem) -> Array:
        """The relaxed optimum, or the plan's own sites on a tie."""
        kept, best = reoptimize(relaxed, placed, clock, instance.request.presolve)
        return best.sites if best.total < kept.total else placed.sites

    unlimited = problem.without(Limit)
    if problem.limits:
        clock.report("Finding what the limits cut off")
        sites = cheaper_sites(unlimited)
        broken = score(problem, sites).violations if sites is not placed.sites else []
        moved = problem.site_devices[sites]
        for op in np.flatnonzero(moved != devices).tolist():
            of_device = [limit for limit in broken if limit.device == moved[op]]
            names = " and ".join(dict.fromkeys(limit.name for limit in of_device or broken))
            obstacles[op] = _Obstacle(int(moved[op]), f"cut off by {names or _SIZES}")
    if problem.find(Launches):
        moved = problem.site_devices[cheaper_sites(unlimited.without(Launches))]
        for op in np.flatnonzero(moved != devices).tolist():
            obstacles.setdefault(op, _Obstacle(int(moved[op]), _LAUNCH))
    return obstacles
