"""Gains are stated against the CPU at the better number of threads."""

import json

import pytest

import tac_opt
from tac_opt.formulation.cost_file import file_sha256
from testkit.graphs import chain
from tests.resources import DETECTOR, real_model

FOUR = "cpu:4 threads"
AT_FOUR = {"CPU.priced_threads": 1, "CPU.threads": 4}


@pytest.mark.parametrize("name", [None, "dtln_while", "face_detect_short_f16"])
def test_it_costs_what_a_plan_for_four_threads_says_of_the_cpu(name):
    model = real_model(name) if name else DETECTOR
    plans = [tac_opt.solve(model, devices="CPU", overrides=own) for own in ({}, AT_FOUR)]
    baseline = plans[0].baselines[FOUR]
    assert baseline.total == pytest.approx(plans[1].baselines["cpu"].total, rel=1e-3)
    assert baseline.violations == ["the plan's number of CPU threads"]
    assert set(baseline.devices) == {"CPU"}
    assert [name for name in plans[1].baselines if "thread" in name] == []


def test_a_plan_that_loses_to_it_says_so_and_what_to_pass(command):
    plan = tac_opt.solve(DETECTOR, devices="CPU")
    assert (plan.best_baseline, plan.rival, plan.gain < 0) == ("cpu", FOUR, True)
    share = 1 - plan.baselines[FOUR].total / plan.cost.total
    text = " ".join(command("solve", DETECTOR, "--devices", "CPU").stdout.split())
    assert f"The input on 4 CPU threads beats this plan by {share:.1%}" in text
    assert "Pass --threads 4" in text
    assert "best baseline" not in text


def test_a_plan_that_beats_it_gives_no_such_advice():
    plan = tac_opt.solve(DETECTOR, overrides={"CPU.op_cost_scale": 100})
    assert plan.cost.total < plan.baselines[FOUR].total < plan.baselines["cpu"].total
    assert [note for note in plan.notes if "--threads" in note] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"profile": "galaxy-a56"},  # which assumes four already
        {"profile": "tac"},
        {"objective": "throughput"},
        {"pins": ["index:0=GPU"]},
        {"runtime": "mediapipe"},
        {"runtime": "micro", "devices": "CPU"},
    ],
)
def test_it_is_left_out_where_the_app_has_no_such_choice(settings):
    assert [
        name for name in tac_opt.solve(DETECTOR, **settings).baselines if "thread" in name
    ] == []


def test_nor_do_tiny_ops_or_measured_times_get_it(tmp_path):
    assert FOUR not in tac_opt.solve(chain(tmp_path, "ABS")).baselines
    header = {"format": 1, "model": "", "model_sha256": file_sha256(DETECTOR)}
    cpu = {"source": "", "threads": 1, "ops": [{"subgraph": 0, "index": 0, "us": 100}]}
    (costs := tmp_path / "costs.json").write_text(json.dumps(header | {"devices": {"CPU": cpu}}))
    assert FOUR not in tac_opt.solve(DETECTOR, costs=costs).baselines
