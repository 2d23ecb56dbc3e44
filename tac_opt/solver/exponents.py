"""Chooses whole numbers under linear constraints, some of which may be waived at a price."""

from typing import NamedTuple

from tac_opt.base import Clock

_WIDEST = 60  # of an exponent, either way
_EFFORT = 2.0  # for each of the two searches, in CP-SAT's deterministic seconds


class Constraint(NamedTuple):
    """low <= the sum of factor * exponent <= high, unless any of its waivers is paid for."""

    terms: tuple[tuple[int, int], ...]  # (exponent, factor)
    low: int = 0
    high: int = 0
    waivers: tuple[int, ...] = ()


class Wish(NamedTuple):
    """Each step by which an exponent lies outside [low, high] counts with this weight."""

    exponent: int
    low: int
    high: int
    weight: int


class ExponentProblem(NamedTuple):
    """With every exponent at 0 and every waiver paid for, its constraints must hold."""

    size: int
    constraints: tuple[Constraint, ...]
    prices: tuple[int, ...]  # by waiver
    wishes: tuple[Wish, ...]


class Exponents(NamedTuple):
    values: list[int]
    paid: frozenset[int]
    is_proved: bool  # that no waivers cost less


def choose_exponents(problem: ExponentProblem, clock: Clock) -> Exponents:
    """First the cheapest waivers, and with those, the exponents that are nearest to the wishes."""
    from ortools.sat.python import cp_model

    from tac_opt.solver.cp_sat import solve_interruptibly

    model = cp_model.CpModel()
    exponents = [model.new_int_var(-_WIDEST, _WIDEST, "") for _ in range(problem.size)]
    waivers = [model.new_bool_var("") for _ in problem.prices]
    for terms, low, high, names in problem.constraints:
        total = sum(factor * exponents[number] for number, factor in terms)
        model.add_linear_constraint(total, low, high).only_enforce_if([~waivers[n] for n in names])

    def search(by_cores: bool) -> cp_model.CpSolver | None:
        solver = cp_model.CpSolver()
        solver.parameters.num_workers = 1  # which makes the answer repeatable
        solver.parameters.max_deterministic_time = _EFFORT
        solver.parameters.catch_sigint_signal = False
        # Few waivers are needed, and an LP says nothing of which.
        solver.parameters.optimize_with_core = by_cores
        solver.parameters.linearization_level = 0 if by_cores else 2
        status = solve_interruptibly(solver, model, clock)
        return solver if status in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None

    model.minimize(cp_model.LinearExpr.weighted_sum(waivers, problem.prices))
    if (cheapest := search(by_cores=True)) is None:
        zeros = [0] * problem.size
        broken = (c for c in problem.constraints if not c.low <= 0 <= c.high)
        return Exponents(zeros, frozenset(c.waivers[0] for c in broken), False)
    paid = frozenset(number for number, waiver in enumerate(waivers) if cheapest.value(waiver))
    for number, waiver in enumerate(waivers):
        model.add(waiver == int(number in paid))
    misses = []
    for number, low, high, weight in problem.wishes:
        miss = model.new_int_var(0, 4 * _WIDEST + abs(low) + abs(high), "")
        model.add(miss >= low - exponents[number])
        model.add(miss >= exponents[number] - high)
        misses.append(weight * miss)
    model.minimize(sum(misses))
    nearest = search(by_cores=False) or cheapest
    is_proved = cheapest.best_objective_bound >= cheapest.objective_value
    return Exponents([nearest.value(exponent) for exponent in exponents], paid, is_proved)
