import random

import pytest

import tac_opt
from tac_opt.model import Model
from testkit.graphs import Graph, chain, random_graph, save

TAC = {"profile": "tac", "rewrites": False}
MOVE = 5 * 4000 + 10  # one tensor of `chain`


def test_each_baseline_on_a_chain(tmp_path):
    model = chain(tmp_path, "ABS", "NEG", "ABS", "ABS", "NEG")
    baselines = tac_opt.solve(model, **TAC).baselines
    assert baselines["cpu"].total == 5e6
    assert (baselines["greedy"].ops, baselines["greedy"].transfers) == (2e6, 4 * MOVE)
    assert (baselines["delegate"].ops, baselines["delegate"].transfers) == (3e6, 2 * MOVE)
    assert baselines["delegate"].partitions == {"GPU": 1}


def test_a_second_delegate_takes_what_the_first_left(tmp_path):
    model = chain(tmp_path, "ABS", "NEG", "ABS", "ABS", "NEG")
    delegate = tac_opt.solve(model, **TAC, devices="GPU,NNAPI").baselines["delegate"]
    assert (delegate.ops, delegate.partitions) == (3 * 200_000, {"GPU": 1, "NNAPI": 2})


def test_the_delegate_and_upstream_widen_but_greedy_does_not(tmp_path):
    model = chain(tmp_path, "ABS", "ABS", dtype="int8")
    baselines = tac_opt.solve(model, **TAC).baselines
    assert baselines["greedy"].total == 2e6
    assert baselines["delegate"].total == baselines["tac"].total == 2 * 5010 + 2 * 2000
    kept = tac_opt.solve(model, **TAC, keep_types=True).baselines
    assert kept["delegate"].total == kept["tac"].total == 2e6


def test_upstream_moves_a_cluster_that_is_not_worth_its_transfer(tmp_path):
    graph = Graph()
    x = graph.input([1000])
    graph.op("NEG", graph.op("ADD", x, x))
    baselines = tac_opt.solve(graph.save(tmp_path), **TAC).baselines
    assert baselines["greedy"].total == pytest.approx(1e6 + 200 + 2 * MOVE)
    assert baselines["tac"].total == 1e6 + 1000


def test_upstream_keeps_greedy_when_two_clusters_disagree(tmp_path):
    graph = Graph()
    x = graph.input([1000])
    shared = graph.op("ADD", x, x)
    graph.op("NEG", shared)
    graph.op("ABS", shared)
    baselines = tac_opt.solve(graph.save(tmp_path), **TAC).baselines
    assert baselines["tac"].total == baselines["greedy"].total != baselines["cpu"].total


def test_a_baseline_that_breaks_a_constraint_is_marked(tmp_path):
    model = chain(tmp_path, "ABS", "NEG", "ABS")
    baselines = tac_opt.solve(model, **TAC, max_partitions=1, pins=["index:0=GPU"]).baselines
    assert baselines["cpu"].violations == ["a filter or pin"]
    assert baselines["greedy"].violations == ["the GPU partition cap"]
    assert baselines["delegate"].feasible


def test_each_accelerator_alone_is_the_delegate_of_a_solve_with_only_that_one(tmp_path):
    model = chain(tmp_path, "ABS", "NEG", "ABS", "ABS", "NEG")
    baselines = tac_opt.solve(model, **TAC, devices="GPU,NNAPI").baselines
    assert baselines["delegate"].devices == ["NNAPI", "NNAPI", "GPU", "GPU", "NNAPI"]
    assert baselines["delegate:GPU"].devices == ["CPU", "CPU", "GPU", "GPU", "CPU"]
    assert baselines["delegate:NNAPI"].devices == ["NNAPI"] * 5
    for device in ("GPU", "NNAPI"):
        alone = tac_opt.solve(model, **TAC, devices=device).baselines["delegate"]
        assert baselines[f"delegate:{device}"].total == alone.total


def test_the_stock_npu_neither_rewrites_nor_widens(tmp_path):
    graph = Graph()
    x = graph.op("EXP", graph.conv(graph.input([1, 64, 64, 32], "int8"), 32))
    graph.op("SQUEEZE", graph.conv(x, 32), shape=(64, 64, 32), squeeze_dims=(0,))
    plan = tac_opt.solve(graph.save(tmp_path), devices="NPU")
    assert plan.baselines["delegate:NPU"].devices == ["NPU", "CPU", "NPU", "CPU"]
    assert (plan.ops[1].device, plan.ops[1].inference_type) == ("NPU", "FLOAT")
    assert plan.partitions == {"NPU": 1}


@pytest.mark.parametrize("seed", range(25))
def test_the_best_baseline_is_the_cheapest_feasible_one(tmp_path, seed):
    chance = random.Random(seed)
    model = save(Model([random_graph(chance, 8)]), tmp_path)
    settings = {"max_partitions": chance.choice([None, 1]), "overrides": {"CPU.op_cost_scale": 30}}
    plan = tac_opt.solve(model, **settings, pins=["index:0=CPU"] * (seed % 2))
    feasible = [own.total for own in plan.baselines.values() if own.feasible]
    assert plan.baselines[plan.best_baseline].feasible
    assert plan.baselines[plan.best_baseline].total == min(feasible) >= plan.cost.total
    assert plan.gain == pytest.approx(1 - plan.cost.total / min(feasible))
    for name, own in plan.baselines.items():
        assert len(own.devices) == len(plan.ops)
        assert {d for d in own.devices if d != "CPU"} == {d for d, n in own.partitions.items() if n}
        assert set(own.devices) <= {"CPU", name.partition(":")[2]} or ":" not in name


def test_a_tie_names_the_baseline_that_an_app_can_use(tmp_path):
    model = chain(tmp_path, "ABS", "ABS")
    assert tac_opt.solve(model, **TAC).best_baseline == "delegate:GPU"
    assert tac_opt.solve(model).best_baseline == "cpu"


def test_with_no_feasible_baseline_there_is_no_gain(command, tmp_path):
    model = chain(tmp_path, "SQUEEZE", "ABS")
    flags = ["--profile", "tac", "--pin", "index:0=GPU", "--max-partitions", "1"]
    flags += ["--set", 'GPU.rewrites=["SqueezeToReshape"]', "--pin", "index:1=CPU"]
    result = command("solve", model, *flags, "--json", tmp_path / "p", "--html", tmp_path / "h")
    plan = tac_opt.Plan.load(tmp_path / "p")
    assert (plan.best_baseline, plan.gain) == (None, None)
    assert "No baseline meets the constraints" in result.stdout
    assert "no baseline meets the constraints" in (tmp_path / "h").read_text()
