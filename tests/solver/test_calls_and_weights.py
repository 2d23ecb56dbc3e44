"""Ops that may not share a call, and weights that each call holds for itself."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from ortools.sat.python import cp_model

from tac_opt.base import Clock
from tac_opt.placement.schedule import schedule
from tac_opt.solver.cp_sat import tuned_solver
from tac_opt.solver.optimize import optimize
from testkit.layouts import laid_out
from testkit.problems import feasible_scores, random_problem, with_groups_and_weights


def problems(batch):
    for seed in range(30 * batch, 30 * batch + 30):
        random = np.random.default_rng(seed)
        yield seed, with_groups_and_weights(random_problem(random, 5), random)


@pytest.mark.parametrize(
    "batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))]
)
def test_the_optimum_equals_enumeration(batch):
    for seed, problem in problems(batch):
        scores = feasible_scores(problem)
        for presolve in (True, False):
            solution = optimize(problem, [], Clock(), presolve)
            assert solution.proved_by, seed
            assert solution.lower_bound == min((s.total for s in scores), default=math.inf), seed
        for hint in scores[:: len(scores) // 2 + 1]:
            encoding = laid_out(problem, hint)
            for index, value in encoding.hinted_values.items():
                encoding.model.add(encoding.model.get_int_var_from_proto_index(index) == value)
            solver = tuned_solver(60)
            assert solver.solve(encoding.model) == cp_model.OPTIMAL, seed
            assert solver.value(encoding.objective) <= hint.total, seed


@pytest.mark.parametrize("seed", range(60))
def test_the_order_of_calls_is_the_best_of_all_orders(seed):
    random, count, prices = np.random.default_rng(seed), 6, [0, 3, 5]
    before = [[other for other in range(op) if random.random() < 0.3] for op in range(count)]
    devices = random.integers(0, 3, count).tolist()
    groups, cap = dict(enumerate(random.integers(0, 2, count).tolist())), int(random.integers(1, 4))
    costs = []
    for order in itertools.permutations(range(count)):
        if all(order.index(other) < order.index(op) for op in order for other in before[op]):
            calls = itertools.groupby(order, lambda op: (devices[op], groups[op]))
            counts = Counter(device for (device, _), _ in calls)
            costs.append((counts[1] > cap, sum(prices[d] * n for d, n in counts.items())))
    found = schedule(range(count), devices, before, prices, {1: cap}, groups)
    assert (found.launches.count(1) > cap, sum(prices[d] for d in found.launches)) == min(costs)
    for op in (op for op in range(count) if devices[op]):
        assert found.lanes[found.stages[op] // 2] == (devices[op], groups[op])
