"""The search for the cheapest placement: scale the prices, presolve, and run CP-SAT."""

import math
from collections.abc import Iterable
from functools import partial

from tac_opt.base import Clock, TimeLimitError, amount
from tac_opt.placement import (
    Boundaries,
    Budget,
    LatencyCap,
    Launches,
    Limit,
    OpCosts,
    PartitionCap,
    PartitionSize,
    Period,
    PeriodCap,
    Problem,
    Score,
    Streaming,
    Term,
    Together,
    WeightMemory,
    launch_costs,
    score,
)
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.scoring import search_picks_order
from tac_opt.placement.terms import partition_caps
from tac_opt.solver.presolve import run_presolve
from tac_opt.solver.scaling import Scaled, scale
from tac_opt.solver.state import SearchState, Solution, UnsoundBoundError
from tac_opt.solver.throughput import least_period

_DEFAULT_EFFORT = 20.0  # in the deterministic seconds of CP-SAT
# Sweeps pay for the terms on which the LP stalls, and know these others besides.
_STALLING: set[type[Term]] = {WeightMemory, Streaming, Period, PeriodCap}
_SWEPT = {
    *_STALLING,
    OpCosts,
    Boundaries,
    Launches,
    PartitionCap,
    Budget,
    PartitionSize,
    LatencyCap,
    Together,
}
_MAX_ORDER_VARIABLES = 1_000_000  # beyond that, the plan is returned with its gap


def optimize(
    problem: Problem,
    known: Iterable[Score],
    clock: Clock,
    presolve: bool,
    cutoff: float = math.inf,
    effort: float = math.inf,
) -> Solution:
    """Starts from the best feasible placement of `known`, which are scores under `problem`.

    It stops without a proof once its bound is above the `cutoff`, or CP-SAT has spent its `effort`.
    """
    if not problem.usable.any(axis=1).all():
        return Solution(None, math.inf, "presolve")
    if problem.throughput is not None:
        return least_period(
            problem, known, partial(optimize, clock=clock, presolve=presolve), cutoff
        )
    best = min((s for s in known if s.feasible), key=lambda s: s.total, default=None)
    while True:
        ceiling = best.total if best else math.inf
        scaled = scale(problem, ceiling)
        report = partial(_report, clock, scaled, ceiling)
        state = SearchState(scaled.problem, clock, report, scaled.above(cutoff))
        if best is not None:
            state.consider(best.sites, best.schedules)
        try:
            _search(state, presolve, effort)
        except KeyboardInterrupt:
            clock.interrupt()
        found, keeps_order = state.best, scaled.exact or search_picks_order(problem)
        if found is not None:
            found = score(problem, found.sites, found.schedules if keeps_order else None)
        if state.proved and (scaled.exact or found is None):
            return Solution(found, found.total if found else math.inf, state.bounded_by)
        if found is not None and found.total < ceiling:
            best = found
            if state.proved:
                continue  # the lower ceiling may leave room for exact prices
        return _unproved(best, scaled.bound(state.lower_bound))


def reoptimize(
    problem: Problem, placed: Score, clock: Clock, presolve: bool
) -> tuple[Score, Score]:
    """A feasible placement's score, and the optimum. Raises TimeLimitError if that is unproved."""
    start = score(problem, placed.sites, placed.schedules if search_picks_order(problem) else None)
    solution = optimize(problem, [start], clock, presolve)
    if not solution.proved_by or solution.best is None:
        raise TimeLimitError
    return start, solution.best


def _unproved(best: Score | None, bound: float) -> Solution:
    if best is not None and math.isclose(bound, best.total, rel_tol=1e-14):
        bound = best.total  # the same number, added up in another order
    if best is not None and bound > best.total:
        raise UnsoundBoundError(bound, best.total)
    return Solution(best, bound, None)


def _report(clock: Clock, scaled: Scaled, ceiling: float, bound: float) -> None:
    best = f", best so far {amount(ceiling)}" if ceiling < math.inf else ""
    clock.report(f"Searching: at least {amount(scaled.bound(bound))}{best}")


def _search(state: SearchState, presolve: bool, effort: float = math.inf) -> None:
    state.on_bound(state.lower_bound)
    if presolve:
        run_presolve(state)
    if not state.is_open:
        return
    kinds = {type(term) for term in state.problem.terms}
    # Balanced loads and full partitions can take for ever to prove to the last digit.
    is_endless = math.isinf(state.clock.remaining) and search_picks_order(state.problem)
    effort = min(effort, _DEFAULT_EFFORT) if is_endless else effort
    if presolve and kinds <= _SWEPT and not kinds.isdisjoint(_STALLING):
        from tac_opt.solver.race import race

        race(state, lambda forked, seconds: _run_cp_sat(forked, presolve, seconds), effort)
    else:
        _run_cp_sat(state, presolve, effort)


def _run_cp_sat(state: SearchState, presolve: bool, effort: float) -> None:
    from tac_opt.solver.cp_sat import run_cp_sat
    from tac_opt.solver.stages import slots_for

    state.on_bound(state.lower_bound)
    if ledger_of(state.problem) and (slots := slots_for(state.problem)):
        run_cp_sat(state, slots, effort)
        return
    if run_cp_sat(state, None, effort) and state.is_open:
        # No single order reached every accelerator's own least count of partitions.
        state.clock.report("Ordering the partitions")
        most = _most_launches(state, presolve)
        size = sum(len(state.problem.subgraphs[number]) * count for number, count in most.items())
        if 0 < size <= _MAX_ORDER_VARIABLES and state.is_open:
            run_cp_sat(state, most, effort)


def _most_launches(state: SearchState, presolve: bool) -> dict[int, int]:
    """By subgraph, the most launches that a placement as cheap as the best known can have."""
    problem = state.problem
    prices, caps = launch_costs(ledger_of(problem) or problem).tolist(), partition_caps(problem)
    if not (counted := [d for d, price in enumerate(prices) if price or d in caps]):
        return {}
    spare = math.inf
    if ledger_of(problem) is None:
        unlimited = SearchState(problem.without(Launches, Limit), state.clock)
        _search(unlimited, presolve)
        spare = state.upper_bound - unlimited.lower_bound

    def most_on(device: int, ops: range) -> int:
        usable = problem.usable[ops.start : ops.stop, problem.site_devices == device]
        affordable = spare / prices[device] if prices[device] else math.inf
        return int(min(usable.any(axis=1).sum(), caps.get(device, math.inf), affordable))

    return {
        subgraph: min(len(ops), sum(most_on(device, ops) for device in counted))
        for subgraph, ops in enumerate(problem.subgraphs)
    }
