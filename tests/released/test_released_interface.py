"""A program that uses every Python name of the first release's manual."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

import tac_opt
from tac_opt.api import solve_outcome
from tac_opt.report.explorer import node_data
from tac_opt.report.html import render_html

X = np.linspace(-1, 1, 1000, dtype=np.float32).reshape(1, 1000)


def test_the_public_names():
    names = "Hardware InfeasibleError InputError Op Plan Refusal Rewrite Runner TacOptError Tensor"
    names += " TimeLimitError explain run_tac solve verify"
    assert set(names.split()) <= set(tac_opt.__all__)
    assert all(callable(getattr(tac_opt, name)) for name in names.split())


def test_solve():
    messages = []
    plan = tac_opt.solve(model=Path("chain.tflite"), profile="tac", progress=messages.append)
    assert isinstance(plan, tac_opt.Plan)
    assert {type(message) for message in messages} == {str}
    assert (plan.format, plan.model, plan.profile, plan.unit) == (1, "chain.tflite", "tac", "tac")
    assert (plan.status, plan.gap, plan.partitions) == ("optimal", 0, {"GPU": 2})
    assert (plan.accuracy, plan.explanation, plan.exported) == (None, None, False)
    totals = [plan.baselines[name].total for name in ("cpu", "greedy", "tac", "delegate")]
    assert totals == [3_000_000, 1_080_040, 1_080_040, 2_040_020]
    assert [(f.interface_name, f.name, f.device, f.ops) for f in plan.functions] == [
        ("func_0", "func_0_GPU_FLOAT", "GPU", [0]),
        ("func_1", "func_1_CPU_FLOAT", "CPU", [1]),
        ("func_2", "func_2_GPU_FLOAT", "GPU", [2]),
    ]
    plan.save(path="plan.json")
    assert tac_opt.Plan.load(path="plan.json").to_json() == plan.to_json()


def test_an_include_filter_undoes_a_skip():
    rule = 'tac_filters {{ function_filter {{ function_name_pattern: "serve" filter_type: {} }} }}'
    skip, include = (rule.format(f"{kind}_TARGET_ANNOTATION") for kind in ("SKIP", "INCLUDE"))
    for text, partitions in [(skip, 0), (include + skip, 2)]:
        Path("f.pbtxt").write_text(text)
        plan = tac_opt.solve("chain.tflite", profile="tac", filters="f.pbtxt")
        assert plan.partitions["GPU"] == partitions


def test_explain_gives_flags_that_reproduce_its_figures(succeed):
    found = tac_opt.explain("chain.tflite", ops=["head/abs", 0], profile="tac").explanation
    assert found.complete
    assert {tuple(move.op) for move in found.moves} == {(0, 2), (0, 0)}
    assert (found.blockers[0].device, found.blockers[0].type) == ("GPU", "NEG")
    for finding in (found.moves[0], found.blockers[0]):
        line = f"solve chain.tflite --profile tac --json - {' '.join(finding.flags)}"
        assert json.loads(succeed(line).stdout)["cost"]["total"] == finding.total


def test_verify():
    tac_opt.solve("half.tflite", profile="tac", output="plan/")
    np.savez("x.npz", x=X)
    settings = {"inputs": "x.npz", "signature": "serve", "seed": 1, "calls": 1, "time_limit": 60}
    right = tac_opt.verify(model="half.tflite", folder="plan/", **settings)
    assert (right.ok, right.fault) == (True, None)
    for (check,) in (right.outputs, right.functions, right.whole):
        assert (check.ok, check.tensor, type(check.unit)) == (True, "y", str)
        assert check.error <= check.tolerance
    wrong = tac_opt.verify("quarter.tflite", "plan/", **settings)
    assert (wrong.ok, wrong.fault.ok, wrong.fault.name) == (False, False, "func_0_CPU_FLOAT")
    assert wrong.fault.error == pytest.approx(0.25)


def test_runner_takes_implementations_by_device_and_by_interface():
    tac_opt.solve("chain.tflite", profile="tac", output="plan/")
    loaded = []

    def times(factor):
        def load(function, path):
            loaded.append((function.interface_name, Path(path).name == function.file))
            return lambda inputs: [factor * inputs[0]]

        return load

    runner = tac_opt.Runner("plan/", fallback_cpu=False, threads=1)
    runner.register("func_2", times(3))
    runner.register("GPU", times(2))
    for _ in range(2):
        np.testing.assert_allclose(runner({"x": X}, signature=None)["y"], -6 * X, rtol=1e-6)
    assert sorted(loaded) == [("func_0", True), ("func_2", True)]
    assert (runner.plan.exported, runner.fallbacks) == (True, {})
    assert set(runner.timings) == {"func_0", "func_1", "func_2"}


def test_runner_falls_back_only_if_asked():
    tac_opt.solve("chain.tflite", profile="tac", devices="NNAPI", output="plan/")
    with pytest.raises(tac_opt.TacOptError):
        tac_opt.Runner("plan/")({"x": X})
    runner = tac_opt.Runner("plan/", fallback_cpu=True, threads=2)
    np.testing.assert_array_equal(runner({"x": X})["y"], abs(X))
    assert "NNAPI" in runner.fallbacks["func_0"]


def test_run_tac(caplog):
    assert tac_opt.run_tac("int8.tflite", ["GPU", "CPU"], "placed.tflite") is True
    placed = tac_opt.solve("placed.tflite", profile="tac", devices="CPU")
    assert [op.type for op in placed.ops] == ["DEQUANTIZE", "ABS", "QUANTIZE"]
    with caplog.at_level(logging.WARNING, "tac_opt"):
        done = tac_opt.run_tac(model_path="absent.tflite", targets=["GPU"], output_path="p.tflite")
    assert done is False
    assert "absent.tflite" in caplog.text
    with pytest.raises(ValueError, match="targets"):
        tac_opt.run_tac("int8.tflite", [], "placed.tflite")


def test_errors():
    with pytest.raises(tac_opt.InputError) as bad:
        tac_opt.solve("absent.tflite", profile="tac")
    with pytest.raises(tac_opt.InfeasibleError) as infeasible:
        tac_opt.solve("chain.tflite", profile="tac", pins=["type:NEG=GPU"])
    with pytest.raises(tac_opt.TimeLimitError) as late:
        tac_opt.verify("kept/input.tflite", "kept/export", calls=10**6, time_limit=0.01)
    errors = [bad.value, infeasible.value, late.value]
    assert [error.exit_code for error in errors] == [2, 3, 4]
    assert all(isinstance(error, tac_opt.TacOptError) for error in errors)
    assert isinstance(bad.value, ValueError)


def test_reports():
    outcome = solve_outcome("chain.tflite", {"profile": "tac"})
    assert "body/neg" in render_html(outcome)
    documents = node_data(outcome)
    assert documents["device"]["main"]["results"]["1"]["value"] == "CPU"
    assert documents["cost"]["main"]["results"]["1"]["value"] == 1_000_000
