"""Runs CP-SAT on the encoded problem. It is slow to import, so it is loaded only when needed."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import chain

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Clock
from tac_opt.encode import Encoding, encode
from tac_opt.placement import Problem, Score, WeightMemory, score
from tac_opt.placement.symmetry import in_order_of_use
from tac_opt.solver.launches import Layout, schedules_of, too_large
from tac_opt.solver.periods import use_identical_devices_in_order
from tac_opt.solver.state import SearchState
from tac_opt.solver.weights import undercounts

_MOST_RETRIED_OPS = 5000  # summed over the searches that follow an undercount of weights
_TIGHTENINGS = 5


def run_cp_sat(
    state: SearchState, most_launches: Mapping[int, int] | None = None, keeps_order: bool = False
) -> None:
    """Records CP-SAT's best placement and its bound in `state`. `most_launches` says how many to
    lay out in each subgraph, and `keeps_order` that the placement is scored in that layout.

    The model may count fewer bytes than the scorer: of copies of shared weights, or of one
    partition. What owes its lead to that is ruled out, and the search runs again.
    """
    encoding, layouts, offset = _model(state, state.problem, most_launches)
    for attempt in range(1 + _MOST_RETRIED_OPS // max(state.problem.op_count, 1)):
        solver = tuned_solver(state.clock.remaining)
        if state.clock.is_watched:
            solver.best_bound_callback = lambda bound: state.on_bound(bound + offset)
        status = _solve_interruptibly(solver, encoding.model, state.clock)
        if status == cp_model.UNKNOWN:
            return
        found, bound, launches = None, math.inf, []
        if status != cp_model.INFEASIBLE:
            sites = encoding.sites(solver)
            launches = [own.members(solver) for own in layouts] if keeps_order else []
            orders = schedules_of(state.problem, sites, [*chain(*launches)]) if launches else None
            found = state.consider(sites, orders)
            bound = solver.response_proto.inner_objective_lower_bound + offset
        # The best placement may be among those ruled out.
        state.raise_bound(min(bound, state.upper_bound) if attempt else bound, "cp-sat")
        if found is None:
            return
        pairs = zip(layouts, launches, strict=False)
        misfits = [
            (own, ops) for own, all_ops in pairs for ops in too_large(state.problem, found, all_ops)
        ]
        if not (misfits or undercounts(encoding, solver, found)):
            return
        if not (attempt or misfits):
            _make_room(state, encoding, solver, found)
        if not state.is_open:
            return
        for layout, ops in misfits:
            layout.exclude(ops, found.sites)
        if not misfits:
            if launches:
                state.consider(found.sites)  # the scorer's own order may make fewer copies
            encoding.exclude(found.sites)
        encoding.model.clear_hints()  # type: ignore[no-untyped-call]


def _model(
    state: SearchState, problem: Problem, most_launches: Mapping[int, int] | None = None
) -> tuple[Encoding, list[Layout], int]:
    """Also returns the objective's constant, which CP-SAT would round to a double."""
    hint = _hint(state)
    encoding = encode(problem, hint)
    use_identical_devices_in_order(encoding)
    layouts = [Layout(encoding, *own) for own in (most_launches or {}).items()]
    # Whole columns are far quicker than `add_hint` and `minimize`.
    proto, objective = encoding.model.proto, cp_model.FlatIntExpr(encoding.objective)
    proto.objective.vars.extend([variable.index for variable in objective.vars])
    proto.objective.coeffs.extend(objective.coeffs)
    if hint.feasible and problem is state.problem:
        proto.solution_hint.vars.extend([*encoding.hinted_values])
        proto.solution_hint.values.extend([*encoding.hinted_values.values()])
    return encoding, layouts, objective.offset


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
        encoding = _model(state, replace(state.problem, terms=tuple(terms)))[0]
        solver = tuned_solver(state.clock.remaining)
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
                    wait([search], timeout=0.1)
                except KeyboardInterrupt:
                    clock.interrupt()
                if clock.expired:
                    solver.stop_search()
        finally:
            solver.stop_search()
    if (status := search.result()) == cp_model.MODEL_INVALID:
        raise AssertionError(f"CP-SAT refused the model: {model.validate()}")
    return status
