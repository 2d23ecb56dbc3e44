"""The search for the cheapest placement, from known ones to a proof."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from tac_opt.encode import Encoding
from tac_opt.problem import Array, Device, Problem, Score, score
from tac_opt.solver.clock import Clock
from tac_opt.solver.dominance import undominated
from tac_opt.solver.elimination import UNSOLVED
from tac_opt.solver.persistency import persistent
from tac_opt.solver.relaxation import solve_relaxed
from tac_opt.solver.scaling import Scaled, scale
from tac_opt.text import amount

_MAX_SPLIT_DEVICES = 2
_MAX_STAGE_VARIABLES = 1_000_000  # beyond that, the plan is returned with its gap


@dataclass(frozen=True)
class Solution:
    best: Score | None  # None if no feasible placement is known
    lower_bound: float  # infinite if there is provably none
    proved: bool


def optimize(
    problem: Problem, known: Iterable[Score], clock: Clock, reduce: bool = True
) -> Solution:
    """Never returns a placement dearer than a feasible one of `known`.

    Without `reduce`, CP-SAT gets the whole problem; tests and benchmarks compare the two.
    """
    if not problem.usable.any(axis=1).all():
        return Solution(None, math.inf, proved=True)
    best = min((s for s in known if s.feasible), key=lambda s: s.total, default=None)
    while True:
        ceiling = best.total if best else math.inf
        scaled = scale(problem, ceiling)
        search = _Search(scaled.problem, clock, partial(_report, clock, scaled, ceiling))
        try:
            search.run(reduce)
        except KeyboardInterrupt:
            clock.interrupt()
        bound = scaled.bound(search.lower_bound)
        found = search.best
        if found is not None:
            found = score(problem, found.sites, found.schedules if scaled.exact else None)
        if search.proved and (scaled.exact or found is None):
            return Solution(found, found.total if found else math.inf, proved=True)
        if found is not None and found.total < ceiling:
            best = found
            if search.proved:
                continue  # the lower ceiling may leave room for exact prices
        return Solution(best, min(bound, best.total) if best else bound, proved=False)


def _report(clock: Clock, scaled: Scaled, ceiling: float, bound: float) -> None:
    best = f", best so far {amount(ceiling)}" if ceiling < math.inf else ""
    clock.report(f"Searching: at least {amount(scaled.bound(bound))}{best}")


def _subsets(items: list[int]) -> Iterator[frozenset[int]]:
    return (frozenset(some) for size in range(len(items) + 1) for some in combinations(items, size))


class _Search:
    """Works on whole-number prices, and keeps its best placement and bound at every moment."""

    def __init__(self, problem: Problem, clock: Clock, on_bound: Callable[[float], None]) -> None:
        self.problem = problem
        self.clock = clock
        self.on_bound = on_bound
        self.best: Score | None = None
        self.lower_bound = 0.0

    @property
    def ceiling(self) -> float:
        return self.best.total if self.best else math.inf

    @property
    def proved(self) -> bool:
        return self.lower_bound >= self.ceiling

    def run(self, reduce: bool) -> None:
        self.on_bound(self.lower_bound)
        if reduce and not self.clock.expired:
            self._reduce()
        if not self.proved:
            self._solve(None)
        if not self.proved and not self.clock.expired:
            # No single order reached every accelerator's own least count of partitions.
            self.clock.report("Ordering the partitions of several accelerators")
            limits = self._stage_limits()
            sizes = (len(self.problem.subgraphs[number]) * most for number, most in limits.items())
            if sum(sizes) <= _MAX_STAGE_VARIABLES:
                self._solve(limits)

    def _reduce(self) -> None:
        """Settles what exact reductions can, which is often everything."""
        problem = self.problem = replace(self.problem, allowed=undominated(self.problem))
        is_coupled = problem.budgets or any(d.counts_partitions for d in problem.devices)
        if not is_coupled:
            problem = self.problem = replace(problem, allowed=persistent(problem))
        relaxed = solve_relaxed(problem, self.clock)
        is_solved = relaxed.sites != UNSOLVED
        if is_solved.all():
            found = self._consider(relaxed.sites)
            self.lower_bound = found.without_launches + relaxed.launches
            if not self.proved:
                self._bound_by_devices_used()
        elif not is_coupled:
            # With nothing to couple them, the solved components are final.
            settled = relaxed.sites[:, None] == np.arange(len(problem.site_devices))
            self.problem = replace(
                problem, allowed=np.where(is_solved[:, None], settled, problem.allowed)
            )

    def _bound_by_devices_used(self) -> None:
        """Ops off the spine launch for free in the relaxation. Splitting by the set of accelerators
        in use repairs much of that, since each one in the set pays for a launch at least."""
        problem = self.problem
        paying = [number for number, device in enumerate(problem.devices) if device.launch_cost]
        if not 0 < len(paying) <= _MAX_SPLIT_DEVICES:
            return
        bounds: dict[frozenset[int], float] = {}
        for used in _subsets(paying):
            is_kept = ~np.isin(problem.site_devices, list(set(paying) - used))
            only = replace(problem, allowed=problem.allowed & is_kept)
            bounds[used] = self.lower_bound if only.usable.any(axis=1).all() else math.inf
            for once in _subsets(sorted(used)):
                if bounds[used] < self.ceiling and (once or len(used) < len(paying)):
                    bounds[used] = max(bounds[used], self._bound(only, once))
        self.lower_bound = min(self.ceiling, *bounds.values())
        hopeful = {d for used, bound in bounds.items() if bound < self.ceiling for d in used}
        is_kept = ~np.isin(problem.site_devices, list(set(paying) - hopeful))
        self.problem = replace(problem, allowed=problem.allowed & is_kept)

    def _bound(self, problem: Problem, once: frozenset[int]) -> float:
        """The relaxation in which some devices pay for one launch, rather than along the spine."""
        devices = [
            replace(d, launch_cost=0) if n in once else d for n, d in enumerate(problem.devices)
        ]
        relaxed = solve_relaxed(replace(problem, devices=tuple(devices)), self.clock)
        if (relaxed.sites == UNSOLVED).any():
            return 0
        found = self._consider(relaxed.sites)
        fixed = sum(problem.devices[number].launch_cost for number in once)
        return found.without_launches + relaxed.launches + fixed

    def _solve(self, stage_limits: dict[int, int] | None) -> None:
        if self.clock.expired:
            return
        self.on_bound(self.lower_bound)
        encoding = Encoding(self.problem, stage_limits)
        answer = encoding.program.solve(self.clock, self.on_bound)
        if answer.values is not None:
            self._consider(encoding.sites(answer.values))
        self.lower_bound = max(self.lower_bound, min(answer.lower_bound, self.ceiling))

    def _consider(self, sites: Array) -> Score:
        found = score(self.problem, sites)
        if found.feasible and found.total < self.ceiling:
            self.best = found
        return found

    def _stage_limits(self) -> dict[int, int]:
        """By subgraph, the most launches that a placement as cheap as the best known can have."""
        problem = self.problem
        free = replace(problem, devices=tuple(Device(device.name) for device in problem.devices))
        unlimited = _Search(replace(free, budgets=()), self.clock, lambda _: None)
        unlimited.run(reduce=True)
        spare = self.ceiling - unlimited.lower_bound
        limits = {}
        for subgraph, ops in enumerate(problem.subgraphs):
            usable = problem.usable[ops.start : ops.stop]
            most = [
                min(
                    usable[:, problem.site_devices == number].any(axis=1).sum(),
                    math.inf if device.max_partitions is None else device.max_partitions,
                    spare / device.launch_cost if device.launch_cost else math.inf,
                )
                for number, device in enumerate(problem.devices)
                if device.counts_partitions
            ]
            limits[subgraph] = min(len(ops), sum(map(int, most)))
        return limits
