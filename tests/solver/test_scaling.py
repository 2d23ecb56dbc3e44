"""Prices of any size become whole numbers without a false proof."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tac_opt.base import Clock
from tac_opt.placement import (
    Boundaries,
    Launches,
    OpCosts,
    Problem,
    launch_costs,
    round_price,
    score,
)
from tac_opt.solver.optimize import optimize
from testkit.problems import feasible_scores, random_problem

pytestmark = pytest.mark.parametrize("presolve", [True, False])


def exact_total(problem, placed):
    runs = {n: times for term in problem.find(Launches) for n, times in term.runs.items()}
    launched = [
        d for n, order in enumerate(placed.schedules) for d in [*order.launches] * runs.get(n, 1)
    ]
    launches = launch_costs(problem)[launched]
    paid = [problem.op_costs.paid(placed.sites), Boundaries.of(problem).paid(placed.sites).ravel()]
    return sum(Fraction(repr(price)) for price in np.concatenate([*paid, launches]).tolist())


@pytest.mark.parametrize(("least", "most"), [(-3, 9), (-9, 3), (0, 12), (5, 17), (-12, 17)])
@pytest.mark.slow
def test_extreme_prices_neither_overflow_nor_fake_a_proof(least, most, presolve):
    proofs = 0
    for seed in range(25):
        random = np.random.default_rng(seed)

        def price(shape, random=random):
            values = random.integers(1, 999, shape) * 10.0 ** random.integers(
                least, most - 2, shape
            )
            return np.vectorize(lambda value: float(f"{value:.3g}"))(values)

        problem = random_problem(random, 4, price)
        rounded = np.vectorize(round_price)(problem.op_costs.prices)
        problem = problem.repriced({problem.op_costs: rounded})
        expected = min(
            (exact_total(problem, s) for s in feasible_scores(problem)), default=math.inf
        )
        solution = optimize(problem, [], Clock(), presolve)
        assert solution.lower_bound <= expected * (1 + 1e-15)
        if solution.proved_by and solution.best is not None:
            proofs += 1
            assert exact_total(problem, solution.best) == expected, seed
            # A known optimum caps the other prices, and so changes the resolution.
            again = optimize(problem, [solution.best], Clock(), presolve)
            assert exact_total(problem, again.best) == expected, seed
    assert proofs >= (20 if most - least <= 12 else 1)


def test_a_small_price_is_not_lost_beside_round_ones(presolve):
    none = np.zeros(0, int)
    boundaries = Boundaries(
        np.zeros((0, 0, 2)), none, (), none, none.reshape(0, 2), 0, np.zeros((0, 0, 2), int)
    )
    problem = Problem(
        site_devices=np.array([0, 1]),
        allowed=np.array([[True, True]]),
        changed=np.array([[True, False]]),  # so a tie would go to the GPU
        subgraphs=[range(1)],
        predecessors=[[]],
        terms=(OpCosts(np.array([[1e6, 1e6]])), boundaries, Launches(np.array([0, 0.004]))),
    )
    assert optimize(problem, [score(problem, np.array([0]))], Clock(), presolve).best.total == 1e6
