"""Runs CP-SAT on the encoded problem. It is slow to import, so it is loaded only when needed."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Clock
from tac_opt.encode import encode
from tac_opt.placement import Score, score
from tac_opt.solver.state import SearchState


def run_cp_sat(state: SearchState, most_launches: Mapping[int, int] | None = None) -> None:
    """Records CP-SAT's best placement and its bound in `state`."""
    hint = _hint(state)
    encoding = encode(state.problem, hint, most_launches)
    # Whole columns are far quicker than `add_hint` and `minimize`. The objective's constant stays
    # here, because CP-SAT would keep it as a double, which may not hold it exactly.
    proto, objective = encoding.model.proto, cp_model.FlatIntExpr(encoding.objective)
    proto.objective.vars.extend([variable.index for variable in objective.vars])
    proto.objective.coeffs.extend(objective.coeffs)
    if hint.feasible:
        proto.solution_hint.vars.extend([*encoding.hinted_values])
        proto.solution_hint.values.extend([*encoding.hinted_values.values()])

    solver = tuned_solver(state.clock.remaining)
    if state.clock.is_watched:
        solver.best_bound_callback = lambda bound: state.on_bound(bound + objective.offset)
    status = _solve_interruptibly(solver, encoding.model, state.clock)
    if status == cp_model.MODEL_INVALID:
        raise AssertionError(f"CP-SAT refused the model: {encoding.model.validate()}")
    if status == cp_model.INFEASIBLE:
        state.raise_bound(math.inf, "cp-sat")
    elif status != cp_model.UNKNOWN:
        state.consider(encoding.sites(solver))
        bound = solver.response_proto.inner_objective_lower_bound + objective.offset
        state.raise_bound(bound, "cp-sat")


def _hint(state: SearchState) -> Score:
    """The best placement so far. An op whose site the presolve ruled out takes its cheapest."""
    problem, best = state.problem, state.best
    sites = np.where(problem.usable, problem.op_costs.prices, np.inf).argmin(axis=1)
    if best is None:
        return score(problem, sites)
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
        return search.result()
