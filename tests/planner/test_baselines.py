import pytest

import tac_opt
from testkit.graphs import Graph, chain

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
