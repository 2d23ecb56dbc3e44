"""A new term needs a scorer and an encoding, and nothing else."""

from dataclasses import dataclass

import numpy as np
import pytest

import tac_opt
from tac_opt.base import Clock
from tac_opt.encode import Encoding, encode_term
from tac_opt.formulation import instance
from tac_opt.placement import CostTerm, Launches, Limit
from tac_opt.solver import presolve
from tac_opt.solver.optimize import optimize
from testkit.graphs import chain
from testkit.problems import feasible_scores, random_problem


class WakeUp(CostTerm):
    """`prices` is by site, and is paid once if any op is there."""

    def cost(self, placement):
        return {"launches": float(self.prices[np.unique(placement.sites)].sum())}


@encode_term.register
def pay_to_wake_up(term: WakeUp, encoding: Encoding):
    for site, price in enumerate(term.prices):
        awake = encoding.variable(f"site{site}_awake", hinted=site in encoding.hint.sites)
        for op in range(encoding.problem.op_count):
            encoding.model.add(awake >= encoding.at(op, 1 << site))
        encoding.pay(price, awake)


@dataclass(frozen=True, eq=False)
class FewOnTheCpu(Limit):
    most: int

    def holds(self, placement):
        return (placement.sites == 0).sum() <= self.most


@encode_term.register
def keep_few_on_the_cpu(term: FewOnTheCpu, encoding: Encoding):
    on_cpu = [encoding.at(op, 1) for op in range(encoding.problem.op_count)]
    encoding.model.add(sum(on_cpu) <= term.most)


def wake_up(random, problem):
    return WakeUp(random.integers(0, 4000, len(problem.site_devices)) / 100)


def few_on_the_cpu(random, problem):
    return FewOnTheCpu("the toy limit", 0, 1)


@pytest.mark.sampled
@pytest.mark.parametrize("make_term", [wake_up, few_on_the_cpu])
def test_the_presolve_steps_aside_and_the_optimum_is_right(make_term, monkeypatch):
    ran, moved = [], 0
    watched = [reduction._replace(run=ran.append) for reduction in presolve.REDUCTIONS]
    for seed in range(60):
        random = np.random.default_rng(seed)
        plain = random_problem(random, 4)
        problem = plain.adding(make_term(random, plain))
        if not (scores := feasible_scores(problem)):
            continue
        with monkeypatch.context() as patch:
            patch.setattr(presolve, "REDUCTIONS", watched)
            solution = optimize(problem, [], Clock(), presolve=True)
        assert (solution.proved_by, ran) == ("cp-sat", [])
        assert solution.best.total == pytest.approx(min(each.total for each in scores)), seed
        overlooked = optimize(plain, [], Clock(), presolve=True).best.sites
        moved += not np.array_equal(overlooked, solution.best.sites)
    assert moved >= 15  # so a presolve that overlooked the term would often have been wrong


def test_a_new_term_reaches_the_plan_and_its_baselines(monkeypatch, tmp_path):
    model, settings = chain(tmp_path, "ABS", "ABS"), {"profile": "tac", "devices": "GPU"}
    before = tac_opt.solve(model, **settings)
    assert (before.proved_by, before.partitions) == ("presolve", {"GPU": 1})

    terms = instance._terms
    monkeypatch.setattr(instance, "_terms", lambda *a: [*terms(*a), WakeUp(np.array([5, 1e7]))])
    plan = tac_opt.solve(model, **settings)
    assert (plan.proved_by, plan.partitions) == ("cp-sat", {"GPU": 0})
    assert plan.cost.total == before.baselines["cpu"].total + 5
    assert plan.baselines["greedy"].total == before.baselines["greedy"].total + 1e7


def test_a_subclass_of_a_known_term_is_not_taken_for_it():
    class Other(Launches):
        pass

    problem = random_problem(np.random.default_rng(1), 4).adding(Other(np.array([0.0, 1, 1])))
    assert optimize(problem, [], Clock(), presolve=True).proved_by == "cp-sat"


def test_a_term_with_no_encoding_is_an_error():
    class Unencoded(CostTerm):
        cost = WakeUp.cost

    problem = random_problem(np.random.default_rng(1), 4)
    with pytest.raises(NotImplementedError, match="Unencoded"):
        optimize(problem.adding(Unencoded(np.ones(5))), [], Clock(), presolve=True)
