"""The reductions against CP-SAT alone and against other solvers, on raw problems."""

import numpy as np
import pytest

from tac_opt.base import Clock
from tac_opt.placement import Boundaries, Budget, Launches, OpCosts, PartitionCap, score
from tac_opt.solver import presolve
from tac_opt.solver.optimize import optimize
from tac_opt.solver.presolve import Reduction, elimination, min_cut
from tac_opt.solver.state import UnsoundBoundError
from testkit import peers
from testkit.generated import generated_model
from testkit.problems import problem_of, random_problem, with_even_moves


def summary(problem, solution):
    """The cost, and the number of changed ops, which breaks ties."""
    assert solution.proved_by
    if solution.best is None:
        return None
    assert solution.best.feasible
    return solution.best.total, problem.changed[range(problem.op_count), solution.best.sites].sum()


@pytest.mark.parametrize("batch", range(12))
@pytest.mark.slow
def test_reductions_keep_the_optimum(batch, monkeypatch):
    # Small limits make small problems take the paths of large and of wide ones.
    monkeypatch.setattr(elimination, "_WORTH_A_ROUND", [1, 3, 40][batch % 3])
    monkeypatch.setattr(elimination, "_LARGEST_CELLS", [2**21, 30][batch % 2])
    monkeypatch.setattr(min_cut, "WORTH_A_CUT", 0)
    for seed in range(100 * batch, 100 * batch + 100):
        random = np.random.default_rng(seed)
        problem = random_problem(random, int(random.integers(1, 13)))
        if seed % 4 == 0:
            problem = with_even_moves(problem, random)
        reduced, alone = (optimize(problem, [], Clock(), used) for used in (True, False))
        assert summary(problem, reduced) == summary(problem, alone), seed


def test_highs_and_a_minimum_cut_agree_on_a_generated_model():
    model = generated_model(1500)
    three = problem_of(model, **peers.THREE_DEVICES)
    two = problem_of(model, **peers.THREE_DEVICES | {"devices": "GPU"})
    assert peers.ours(three)[0] == pytest.approx(peers.highs(three)[0], rel=1e-12)
    assert peers.ours(two)[0] == peers.min_cut(two)[0]


def test_highs_agrees_where_prices_depend_on_the_source():
    for seed in range(60):
        problem = random_problem(np.random.default_rng(seed), 12).without(
            Launches, PartitionCap, Budget
        )
        if problem.usable.any(axis=1).all():
            # With its own presolve, HiGHS misses the optimum of seed 7.
            assert peers.ours(problem)[0] == peers.highs(problem, presolve=False)[0], seed


@pytest.mark.parametrize("is_known_first", [True, False])
def test_a_bound_above_a_feasible_score_is_an_error(is_known_first, monkeypatch):
    problem = problem_of(generated_model(20), **peers.THREE_DEVICES)
    on_cpu = score(problem, np.zeros(20, int))

    def overclaim(state):
        state.raise_bound(2.0**60, "presolve")
        state.consider(on_cpu.sites)

    monkeypatch.setattr(presolve, "REDUCTIONS", [Reduction(overclaim, {OpCosts, Boundaries})])
    with pytest.raises(UnsoundBoundError):
        optimize(problem, [on_cpu] * is_known_first, Clock(), presolve=True)
