"""What a search knows at any moment: the candidates left, the best placement, and a bound."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

from tac_opt.base import Array, Clock
from tac_opt.placement import Problem, Schedule, Score, score
from tac_opt.schemas.plan import Prover


@dataclass(frozen=True)
class Solution:
    """What a search ends with. `proved_by` is None while there is a gap."""

    best: Score | None  # None if no feasible placement is known
    lower_bound: float  # on the objective; infinite if there is provably no placement
    proved_by: Prover | None


class UnsoundBoundError(RuntimeError):
    """A bug: a reduction or an encoding disagrees with the scorer, so no proof can be trusted."""

    def __init__(self, bound: float, total: float) -> None:
        super().__init__(f"the lower bound {bound} is above a feasible placement's cost, {total}")


class SearchState:
    """What the three solvers share. Prices are whole numbers, so comparisons are exact."""

    def __init__(
        self,
        problem: Problem,
        clock: Clock,
        on_bound: Callable[[float], None] = lambda _: None,
        useless: float = math.inf,
    ) -> None:
        """Placements that cost `useless` or more need not be found."""
        self._useless = useless
        self._whole = self.problem = problem
        self.clock, self.on_bound = clock, on_bound
        self.best: Score | None = None
        self.lower_bound = 0.0
        self.bounded_by: Prover | None = None

    @property
    def upper_bound(self) -> float:
        return min(self._least_known, self._useless)

    @property
    def _least_known(self) -> float:
        return self.best.total if self.best else math.inf

    @property
    def proved(self) -> bool:
        return self.bounded_by is not None and self.lower_bound == self._least_known

    @property
    def is_cut_off(self) -> bool:
        return self.lower_bound >= self._useless

    @property
    def is_open(self) -> bool:
        """Whether there is both a reason and time to go on."""
        return not (self.proved or self.is_cut_off or self.clock.expired)

    def keep_only(self, candidates: Array) -> None:
        """Drops the other candidates. An optimum must be sure to lie among these."""
        self.problem = replace(self.problem, allowed=self.problem.allowed & candidates)

    def consider(self, sites: Array, schedules: list[Schedule] | None = None) -> Score:
        """Scores a placement under every term, and keeps it unless a better one is known."""
        found = score(self._whole, sites, schedules)
        if found.feasible and found.total <= self._least_known:
            self.best = found
            self._check()
        return found

    def raise_bound(self, bound: float, prover: Prover) -> None:
        if bound > self._useless:  # candidates that could not reach that may have been dropped
            bound = self._useless
        self.lower_bound, self.bounded_by = max(self.lower_bound, bound), prover
        self._check()

    def fork(self) -> "SearchState":
        """A copy for a search that runs beside this one, and can be stopped by itself."""
        forked = copy(self)
        forked.clock = self.clock.share(1)
        return forked

    def join(self, forked: "SearchState") -> None:
        if forked.best is not None and forked.best.total < self._least_known:
            self.best = forked.best
        if forked.bounded_by is not None and forked.lower_bound >= self.lower_bound:
            self.raise_bound(forked.lower_bound, forked.bounded_by)

    def _check(self) -> None:
        if self.lower_bound > self._least_known:
            raise UnsoundBoundError(self.lower_bound, self._least_known)
