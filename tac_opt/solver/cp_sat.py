"""Runs CP-SAT on the encoded problem. It is slow to import, so it is loaded only when needed."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Clock
from tac_opt.encode import Encoding, encode
from tac_opt.placement import Lane, Problem, Score, WeightMemory, score
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.scoring import search_picks_order
from tac_opt.placement.symmetry import in_order_of_use
from tac_opt.placement.weights import weight_terms
from tac_opt.solver.calls import Calls, fits, schedules_of
from tac_opt.solver.launches import Layout
from tac_opt.solver.periods import use_identical_devices_in_order
from tac_opt.solver.stages import Stages
from tac_opt.solver.state import SearchState
from tac_opt.solver.weights import undercounts

_MOST_RETRIED_OPS = 5000  # summed over the searches that follow an undercount of weights
_TIGHTENINGS = 5
# By subgraph: how many launches to lay out, or the lanes of a fixed row of them.
Order: TypeAlias = Mapping[int, int] | Mapping[int, list[Lane]]


@dataclass(frozen=True)
class _Model:
    encoding: Encoding
    calls: list[Calls]
    offset: int  # the objective's constant, which CP-SAT would round to a double


def run_cp_sat(state: SearchState, order: Order | None = None, effort: float = math.inf) -> bool:
    """Records CP-SAT's best placement and its bound in `state`. `effort` is in its own seconds.
    Returns whether it had enough.

    The model may count fewer bytes than the scorer: of copies of shared weights, or of one
    partition. What owes its lead to that is ruled out, and the search runs again.
    """
    model = _model(state, state.problem, order or {})
    encoding = model.encoding
    for attempt in range(1 + _MOST_RETRIED_OPS // max(state.problem.op_count, 1)):
        solver = _solver_for(model, state.clock.remaining)
        solver.parameters.max_deterministic_time = effort
        if state.clock.is_watched:
            solver.best_bound_callback = lambda bound: state.on_bound(bound + model.offset)
        status = _solve_interruptibly(solver, encoding.model, state.clock)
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
        if found is None or not _rule_out(state, model, solver, found, is_first=not attempt):
            break
        if effort <= 0 or not state.is_open:
            break
        encoding.model.clear_hints()  # type: ignore[no-untyped-call]
    return effort > 0


def _consider(state: SearchState, model: _Model, solver: cp_model.CpSolver) -> Score:
    """The solver's own order counts where the scorer's may be worse."""
    problem, sites = state.problem, model.encoding.sites(solver)
    launches = [ops for order in model.calls for ops in order.members(solver)]
    if launches and search_picks_order(problem):
        state.consider(sites)
        return state.consider(sites, schedules_of(problem, sites, launches))
    return state.consider(sites)


def _rule_out(
    state: SearchState, model: _Model, solver: cp_model.CpSolver, found: Score, is_first: bool
) -> bool:
    """Whether the model counted too few bytes for its solution."""
    launches = ((order, ops) for order in model.calls for ops in order.members(solver))
    misfits = [(order, ops) for order, ops in launches if not fits(state.problem, found.sites, ops)]
    for calls, ops in misfits:
        calls.exclude(ops, found.sites)
    if misfits or not undercounts(model.encoding, solver, found):
        return bool(misfits)
    if is_first and not model.encoding.in_clauses:
        _make_room(state, model.encoding, solver, found)
    model.encoding.exclude(found.sites)
    return True


def _model(state: SearchState, problem: Problem, order: Order) -> _Model:
    hint, in_clauses = _hint(state), any(isinstance(slots, list) for slots in order.values())
    encoding = encode(problem, hint, in_clauses)
    calls: list[Calls] = [
        Stages(encoding, subgraph, slots)
        if isinstance(slots, list)
        else Layout(encoding, subgraph, slots)
        for subgraph, slots in order.items()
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
    return _Model(encoding, calls, objective.offset)


def _make_room(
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
        status = _solve_interruptibly(solver, encoding.model, state.clock)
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
    if ledger_of(problem) or (model.calls and search_picks_order(problem)):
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
    """The LP relaxation is nearly exact here, so solve all of it at once and skip the rest."""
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


def _solve_interruptibly(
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
