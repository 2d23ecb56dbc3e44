"""The CP-SAT model against the scorer, and the hint."""

import numpy as np
import pytest
from ortools.sat.python import cp_model

import tac_opt
from tac_opt.encode import encode
from tac_opt.solver import cp_sat
from testkit.layouts import laid_out
from testkit.problems import feasible_scores, random_problem
from tests.resources import DETECTOR


def cases(batch):
    for seed in range(25 * batch, 25 * batch + 25):
        random = np.random.default_rng(seed)
        problem = random_problem(random, 5)
        if scores := feasible_scores(problem):
            yield problem, scores, scores[random.integers(len(scores))]


def least(encoding):
    encoding.model.minimize(encoding.objective)
    solver = cp_sat.tuned_solver(60)
    assert solver.solve(encoding.model) == cp_model.OPTIMAL
    return solver.value(encoding.objective)


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.slow
def test_levels_give_a_bound_and_one_order_gives_the_optimum(batch):
    for problem, scores, hint in cases(batch):
        optimum = min(each.total for each in scores)
        assert least(encode(problem, hint)) <= optimum
        assert least(laid_out(problem, hint)) == optimum


@pytest.mark.sampled
@pytest.mark.parametrize("batch", range(4))
def test_the_hint_of_any_feasible_placement_is_a_solution_at_its_cost(batch):
    for problem, _, hint in cases(batch):
        encoding = laid_out(problem, hint)
        domains = [set(variable.domain) for variable in encoding.model.proto.variables]
        assert all(
            n in encoding.hinted_values or len(domain) == 1 for n, domain in enumerate(domains)
        )
        for index, value in encoding.hinted_values.items():
            encoding.model.add(encoding.model.get_int_var_from_proto_index(index) == value)
        assert least(encoding) == hint.total


def test_cp_sat_starts_from_the_best_baseline(monkeypatch):
    log, hints, tuned_solver = [], [], cp_sat.tuned_solver

    def logging_solver(seconds):
        solver = tuned_solver(seconds)
        solver.parameters.log_search_progress, solver.parameters.log_to_stdout = True, False
        solver.log_callback = log.append
        return solver

    def watched(problem, hint, *rest):
        hints.append(hint)
        return encode(problem, hint, *rest)

    monkeypatch.setattr(cp_sat, "tuned_solver", logging_solver)
    monkeypatch.setattr(cp_sat, "encode", watched)
    plan = tac_opt.solve(DETECTOR, solver="cp-sat")
    best = min(plan.baselines.values(), key=lambda baseline: baseline.total)
    assert hints[0].partitions.total() == sum(best.partitions.values()) > 0
    assert "hint is complete and is feasible" in next(
        line for line in log if "solution hint" in line
    )
