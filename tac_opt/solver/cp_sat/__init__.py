"""Runs CP-SAT on the encoded problem. It is slow to import, so it is loaded only when needed."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Clock
from tac_opt.encode import Encoding, encode
from tac_opt.placement import Lane, Launches, Limit, Problem, Score, WeightMemory, score
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.problem import in_order_of_use
from tac_opt.placement.scoring import search_picks_order
from tac_opt.placement.terms import launch_costs, partition_caps
from tac_opt.placement.weights import weight_terms
from tac_opt.solver.cp_sat.launches import (
    LaunchOrder,
    Layout,
    Stages,
    fits,
    schedules_of,
    slots_for,
)
from tac_opt.solver.cp_sat.streams import use_identical_devices_in_order
from tac_opt.solver.cp_sat.weights import undercounts
from tac_opt.solver.state import SearchState

_MOST_RETRIED_OPS = 5000  # summed over the searches that follow an undercount of weights
_TIGHTENINGS = 5
_MAX_ORDER_VARIABLES = 1_000_000  # beyond that, the plan is returned with its gap
# By subgraph: how many launches to lay out, or the lanes of a fixed row of them.
_Slots: TypeAlias = Mapping[int, int] | Mapping[int, list[Lane]]


@dataclass(frozen=True)
class _Model:
    encoding: Encoding
    orders: list[LaunchOrder]
    offset: int  # the objective's constant, which CP-SAT would round to a double


def run_cp_sat(state: SearchState, effort: float, search: Callable[[SearchState], None]) -> None:
    """Records CP-SAT's best placement and its bound in `state`. `effort` is in its own seconds.

    If the launches must be laid out, `search` first solves a problem without them.
    """
    slots = slots_for(state.problem)
    if _solve(state, slots, effort) and state.is_open and not slots:
        # No single order reached every accelerator's own least count of partitions.
        state.clock.report("Ordering the partitions")
        most = _most_launches(state, search)
        size = sum(len(state.problem.subgraphs[number]) * count for number, count in most.items())
        if 0 < size <= _MAX_ORDER_VARIABLES and state.is_open:
            _solve(state, most, effort)


def try_cp_sat(state: SearchState, effort: float) -> None:
    """Only the first search of `run_cp_sat`, since `effort` does not bound all that may follow."""
    _solve(state, slots_for(state.problem), effort, may_retry=False)


def _most_launches(state: SearchState, search: Callable[[SearchState], None]) -> dict[int, int]:
    """By subgraph, the most launches that a placement as cheap as the best known can have."""
    problem = state.problem
    prices, caps = launch_costs(ledger_of(problem) or problem).tolist(), partition_caps(problem)
    if not (counted := [d for d, price in enumerate(prices) if price or d in caps]):
        return {}
    spare = math.inf
    if ledger_of(problem) is None:
        unlimited = SearchState(problem.without(Launches, Limit), state.clock)
        search(unlimited)
        spare = state.upper_bound - unlimited.lower_bound

    def most_on(device: int, ops: range) -> int:
        usable = problem.usable[ops.start : ops.stop, problem.site_devices == device]
        affordable = spare / prices[device] if prices[device] else math.inf
        return int(min(usable.any(axis=1).sum(), caps.get(device, math.inf), affordable))

    return {
        subgraph: min(len(ops), sum(most_on(device, ops) for device in counted))
        for subgraph, ops in enumerate(problem.subgraphs)
    }


def _solve(state: SearchState, slots: _Slots, effort: float, may_retry: bool = True) -> bool:
    """Returns whether the effort was enough.

    The model may count fewer bytes than the scorer: of copies of shared weights, or of one
    partition. What owes its lead to that is ruled out, and the search runs again.
    """
    state.on_bound(state.lower_bound)
    model = _model(state, state.problem, slots)
    encoding = model.encoding
    for attempt in range(1 + _MOST_RETRIED_OPS // max(state.problem.op_count, 1)):
        solver = _solver_for(model, state.clock.remaining)
        solver.parameters.max_deterministic_time = effort
        if state.clock.is_watched:
            solver.best_bound_callback = lambda bound: state.on_bound(bound + model.offset)
        status = solve_interruptibly(solver, encoding.model, state.clock)
        bound: float = solver.response_proto.inner_objective_lower_bound + model.offset
        if status == cp_model.UNKNOWN and not encoding.in_clauses:
            return False
        is_found = status in (cp_model.OPTIMAL, cp_model.FEASIBLE)
        found = _consider(state, model, solver) if is_found else None
        bound = math.inf if status == cp_model.INFEASIBLE else bound
        # The best placement may be among those ruled out.
        is_partial = attempt or encoding.in_clauses
        state.raise_bound(min(bound, state.upper_bound) if is_partial else bound, "cp-sat")
        effort -= solver.response_proto.deterministic_time
        if not (found and may_retry and _rule_out(state, model, solver, found, not attempt)):
            break
        if effort <= 0 or not state.is_open:
            break
        encoding.model.clear_hints()  # type: ignore[no-untyped-call]
    return effort > 0


def _consider(state: SearchState, model: _Model, solver: cp_model.CpSolver) -> Score:
    """The solver's own order counts where the scorer's may be worse."""
    problem, sites = state.problem, model.encoding.sites(solver)
    launches = [ops for order in model.orders for ops in order.members(solver)]
    if launches and search_picks_order(problem):
        state.consider(sites)
        return state.consider(sites, schedules_of(problem, sites, launches))
    return state.consider(sites)


def _rule_out(
    state: SearchState, model: _Model, solver: cp_model.CpSolver, found: Score, is_first: bool
) -> bool:
    """Whether the model counted too few bytes for its solution."""
    launches = ((order, ops) for order in model.orders for ops in order.members(solver))
    misfits = [(order, ops) for order, ops in launches if not fits(state.problem, found.sites, ops)]
    for order, ops in misfits:
        order.exclude(ops, found.sites)
    if misfits or not undercounts(model.encoding, solver, found):
        return bool(misfits)
    if is_first and not model.encoding.in_clauses:
        _seek_a_fit(state, model.encoding, solver, found)
    model.encoding.exclude(found.sites)
    return True


def _model(state: SearchState, problem: Problem, slots: _Slots) -> _Model:
    hint, in_clauses = _hint(state), any(isinstance(row, list) for row in slots.values())
    encoding = encode(problem, hint, in_clauses)
    orders: list[LaunchOrder] = [
        Stages(encoding, number, row) if isinstance(row, list) else Layout(encoding, number, row)
        for number, row in slots.items()
    ]
    # Whole columns are far quicker than `add_hint` and `minimize`.
    proto, objective = encoding.model.proto, cp_model.FlatIntExpr(encoding.objective)
    proto.objective.vars.extend([variable.index for variable in objective.vars])
    proto.objective.coeffs.extend(objective.coeffs)
    if in_clauses:  # only a better placement is sought, so no hint is needed
        most = min(state.upper_bound - 1, 2**61)
        encoding.model.add_linear_constraint(encoding.objective, int(state.lower_bound), int(most))
    else:
        use_identical_devices_in_order(encoding)
    if hint.feasible and problem is state.problem and not in_clauses:
        proto.solution_hint.vars.extend([*encoding.hinted_values])
        proto.solution_hint.values.extend([*encoding.hinted_values.values()])
    return _Model(encoding, orders, objective.offset)


def _seek_a_fit(
    state: SearchState, encoding: Encoding, solver: cp_model.CpSolver, found: Score
) -> None:
    """Looks for a placement that fits, under limits lowered by what was overlooked."""
    for _ in range(_TIGHTENINGS):
        missed = undercounts(encoding, solver, found)
        if found.feasible or not (missed and state.is_open):
            return
        terms = [
            replace(term, most=max(0, min(term.most, limit.most - missed.get(term.weights, 0))))
            if isinstance(term, WeightMemory) and isinstance(limit, WeightMemory)
            else term
            for term, limit in zip(encoding.problem.terms, state.problem.terms, strict=True)
        ]
        model = _model(state, replace(state.problem, terms=tuple(terms)), {})
        encoding, solver = model.encoding, _solver_for(model, state.clock.remaining)
        status = solve_interruptibly(solver, encoding.model, state.clock)
        if status in (cp_model.UNKNOWN, cp_model.INFEASIBLE):
            return
        found = state.consider(encoding.sites(solver))


def _hint(state: SearchState) -> Score:
    """The best placement so far. An op whose site the presolve ruled out takes its cheapest."""
    problem, best = state.problem, state.best
    sites = np.where(problem.usable, problem.op_costs.prices, np.inf).argmin(axis=1)
    if best is None:
        return score(problem, sites)
    if problem.interchangeable:
        renumbered = in_order_of_use(problem, best)
        best = score(problem, renumbered.sites, renumbered.schedules)
    is_kept = problem.usable[np.arange(problem.op_count), best.sites]
    return best if is_kept.all() else score(problem, np.where(is_kept, best.sites, sites))


def _solver_for(model: _Model, seconds: float) -> cp_model.CpSolver:
    solver, problem = tuned_solver(seconds), model.encoding.problem
    parameters = solver.parameters
    if ledger_of(problem) or (model.orders and search_picks_order(problem)):
        # An LP gives each stage a fraction of every op, and so says nothing of what fits in one.
        parameters.linearization_level = 0
        parameters.search_branching = cp_model.AUTOMATIC_SEARCH
        parameters.binary_search_num_conflicts = 200
        parameters.initial_polarity = parameters.POLARITY_TRUE
    elif weight_terms(problem):
        # It fills a memory with parts of buffers, which cuts and well-chosen branches undo.
        parameters.cut_level = 1
        parameters.search_branching = cp_model.PSEUDO_COST_SEARCH
    return solver


def tuned_solver(seconds: float) -> cp_model.CpSolver:
    """A solver that takes the whole LP at once and skips the rest, as the LP is nearly exact."""
    solver = cp_model.CpSolver()
    parameters = solver.parameters
    parameters.num_workers = 1  # also makes the answer repeatable
    parameters.linearization_level = 2
    parameters.cp_model_presolve = False
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.add_lp_constraints_lazily = False
    parameters.root_lp_iterations = 10_000_000
    # A looser tolerance leaves the bound a few steps short, and branching closes that slowly.
    parameters.lp_dual_tolerance = 1e-11
    parameters.search_branching = cp_model.LP_SEARCH
    # The hint is the solution to beat. Searching around it takes far longer than following the LP.
    parameters.hint_conflict_limit = 0
    parameters.use_optimization_hints = False
    parameters.cut_level = 0
    parameters.use_sat_inprocessing = False
    parameters.absolute_gap_limit = 0
    parameters.catch_sigint_signal = False
    parameters.max_time_in_seconds = seconds
    return solver


def solve_interruptibly(
    solver: cp_model.CpSolver, model: cp_model.CpModel, clock: Clock
) -> cp_model.CpSolverStatus:
    """Searches in another thread, so that Ctrl-C reaches Python and keeps the best solution."""
    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(solver.solve, model)
        try:
            while not search.done():
                try:
                    wait([search], timeout=0.05)
                except KeyboardInterrupt:
                    clock.interrupt()
                if clock.expired:
                    solver.stop_search()
        finally:
            solver.stop_search()
    if (status := search.result()) == cp_model.MODEL_INVALID:
        raise AssertionError(f"CP-SAT refused the model: {model.validate()}")
    return status
