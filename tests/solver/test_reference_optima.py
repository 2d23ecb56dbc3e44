import json

import pytest

import tac_opt
from tests.resources import real_model, real_model_names, shared, shared_rows

ROWS = shared_rows("optima.tsv") or [{"model": "missing", "flags": ""}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "solver"),
    [*((row, "auto") for row in ROWS), *((row, "cp-sat") for row in ROWS[::4])],
    ids=lambda case: case if isinstance(case, str) else f"{case['model']} {case['flags'][28:]}",
)
def test_reference_row(row, solver, command):
    flags = [*row["flags"].split(), "--solver", solver, "--json", "-"]
    result = command("solve", shared(f"models/{row['model']}"), *flags)
    plan = json.loads(result.stdout)
    found = {"optimal": plan["cost"], **plan["baselines"]}
    assert plan["status"] == "optimal"
    assert plan["proved_by"] == "cp-sat" or solver == "auto"
    assert plan["lower_bound"] == plan["cost"]["total"]
    for column in ("optimal", "greedy", "cpu"):
        assert found[column]["total"] == pytest.approx(float(row[column]), rel=1e-7, abs=0.05)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n == "visqol_lattice"))
        for n in real_model_names()
    ],
)
def test_every_model_is_proved_and_beats_every_feasible_baseline(name):
    plan = tac_opt.solve(real_model(name))
    assert plan.status == "optimal"
    assert all(plan.cost.total <= b.total for b in plan.baselines.values() if b.feasible)
    held = sorted((f.subgraph, index) for f in plan.functions for index in f.ops)
    homes = {function.name: function.subgraph for function in plan.functions}
    inlined = [op for op in plan.ops if homes[op.function] != op.subgraph]
    assert all("InlineComposite" in op.rewrite or "UnrollLoop" in op.rewrite for op in inlined)
    assert held == [(op.subgraph, op.index) for op in plan.ops if op not in inlined]


def test_the_same_input_gives_the_same_plan():
    model = real_model("movenet_int8")
    first, second = (tac_opt.solve(model, max_partitions=2).to_json() for _ in range(2))
    assert first == second
