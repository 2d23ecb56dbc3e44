"""A fleet's file against every file there is."""

from random import Random

import pytest

import tac_opt
from testkit.fleets import SETTINGS, least_mean, random_phones, random_steps, write_graph


def random_case(seed, folder, op_count):
    random = Random(seed)
    steps = random_steps(random, op_count)
    return steps, random_phones(random, folder), write_graph(folder, steps)[0]


# In the slow cases the best file is the input, one phone's own, or a compromise between them.
@pytest.mark.parametrize(
    ("seed", "op_count"),
    [
        (3, 2),
        *(pytest.param(seed, 3, marks=pytest.mark.slow) for seed in (0, 5, 7, 15, 17, 19, 23)),
    ],
)
def test_the_optimum_is_that_of_enumeration(seed, op_count, tmp_path):
    steps, weights, model = random_case(seed, tmp_path, op_count)
    one_file = {**SETTINGS, "runtime": "compiled-model", "deploy": tmp_path / "fast.tflite"}
    plan = tac_opt.solve(model, fleet=weights, **one_file)

    alone = {name: tac_opt.solve(model, profile=name, **one_file).cost.total for name in weights}
    inputs = dict(zip(weights, (member.input_total for member in plan.fleet), strict=True))
    bests = {name: min(alone[name], inputs[name]) for name in weights}
    least, before = least_mean(tmp_path, steps, weights, bests)
    assert inputs == pytest.approx(before)
    assert plan.fleet_score.mean == pytest.approx(least)
    assert (plan.status, plan.fleet_score.lower_bound) == ("optimal", plan.fleet_score.mean)
    listed = sum(member.weight * member.total / member.best_total for member in plan.fleet)
    assert listed == pytest.approx(least)
