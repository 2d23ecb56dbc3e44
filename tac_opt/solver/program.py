"""An integer linear program, and its run through CP-SAT."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from tac_opt.solver.clock import Clock

_ONE = -1  # the pseudo-variable that carries an expression's constant
_UNBOUNDED = 2**63 - 1


class Linear(dict[int, int]):
    """A linear expression: the coefficient of each variable."""

    @classmethod
    def constant(cls, value: int) -> Linear:
        return cls({_ONE: value} if value else {})

    @classmethod
    def sum(cls, parts: Iterable[Linear]) -> Linear:
        total = cls()
        for part in parts:
            total.accumulate(part)
        return total

    def accumulate(self, other: Linear, factor: int = 1) -> None:
        for variable, coefficient in other.items():
            if merged := self.get(variable, 0) + factor * coefficient:
                self[variable] = merged
            else:
                self.pop(variable, None)

    def __add__(self, other: Linear) -> Linear:
        total = Linear(self)
        total.accumulate(other)
        return total

    def __sub__(self, other: Linear) -> Linear:
        total = Linear(self)
        total.accumulate(other, -1)
        return total

    def __mul__(self, factor: int) -> Linear:
        total = Linear()
        total.accumulate(self, factor)
        return total

    @property
    def offset(self) -> int:
        return self.get(_ONE, 0)

    def terms(self) -> dict[int, int]:
        return {variable: factor for variable, factor in self.items() if variable != _ONE}

    def value(self, values: list[int]) -> int:
        return self.offset + sum(factor * values[v] for v, factor in self.terms().items())


ZERO = Linear()
ONE = Linear.constant(1)


@dataclass(frozen=True)
class Answer:
    values: list[int] | None  # the best solution found
    lower_bound: float  # infinite if there is provably none
    complete: bool  # whether the search ran to its end


class Program:
    """Minimizes `objective` over variables from 0 to a bound, with every row at least 0."""

    def __init__(self) -> None:
        self.upper_bounds: list[int] = []
        self.rows: list[Linear] = []
        self.objective = Linear()

    def variable(self, upper_bound: int = 1) -> Linear:
        self.upper_bounds.append(upper_bound)
        return Linear({len(self.upper_bounds) - 1: 1})

    def at_least(self, larger: Linear, smaller: Linear) -> None:
        row = larger - smaller
        if row and min(row.values()) < 0:
            self.rows.append(row)

    def solve(self, clock: Clock, on_bound: Callable[[float], None] | None = None) -> Answer:
        # The helper holds CP-SAT's whole model and solver, without cp_model's import of pandas.
        from ortools.sat.python import cp_model_helper as sat

        solver = sat.SolveWrapper()
        solver.set_parameters(_tuned(sat.SatParameters(), clock))
        if on_bound is not None and clock.is_watched:
            solver.add_best_bound_callback(lambda bound: on_bound(bound + self.objective.offset))
        response = _run_interruptibly(solver, self._fill(sat.CpModelProto()), clock)
        status = sat.CpSolverStatus
        if response.status == status.MODEL_INVALID:
            raise AssertionError(f"CP-SAT refused the model: {response.solution_info}")
        if response.status == status.INFEASIBLE:
            return Answer(None, math.inf, complete=True)
        if response.status == status.UNKNOWN:
            return Answer(None, 0, complete=False)
        bound = response.inner_objective_lower_bound + self.objective.offset
        return Answer(list(response.solution), bound, response.status == status.OPTIMAL)

    def _fill(self, model: Any) -> Any:
        for upper_bound in self.upper_bounds:
            model.variables.add().domain.extend([0, upper_bound])
        for row in self.rows:
            linear, terms = model.constraints.add().linear, row.terms()
            linear.vars.extend(list(terms))
            linear.coeffs.extend(list(terms.values()))
            linear.domain.extend([-row.offset, _UNBOUNDED])
        if terms := self.objective.terms():
            model.objective.vars.extend(list(terms))
            model.objective.coeffs.extend(list(terms.values()))
        return model


def _tuned(parameters: Any, clock: Clock) -> Any:
    """The LP relaxation is nearly exact here, so solve all of it at once and skip the rest."""
    parameters.num_workers = 1  # also makes the answer repeatable
    parameters.linearization_level = 2
    parameters.cp_model_presolve = False
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.add_lp_constraints_lazily = False
    parameters.root_lp_iterations = 10_000_000
    parameters.search_branching = type(parameters).SearchBranching.LP_SEARCH
    parameters.cut_level = 0
    parameters.use_sat_inprocessing = False
    parameters.absolute_gap_limit = 0
    parameters.catch_sigint_signal = False
    parameters.max_time_in_seconds = clock.remaining
    return parameters


def _run_interruptibly(solver: Any, model: Any, clock: Clock) -> Any:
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
