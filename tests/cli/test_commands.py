import json
import os
import subprocess
import sys

import pytest
from ortools.sat.python import cp_model

import tac_opt
from testkit.graphs import chain
from tests.resources import DETECTOR, EXAMPLES


def test_the_report_fits_a_screen_and_greedy_loses_on_the_example(command):
    filters = EXAMPLES / "filters.pbtxt"
    result = command("solve", DETECTOR, "--filters", filters, env={"COLUMNS": "80"})
    lines = result.stdout.splitlines()
    assert result.exit_code == 0
    assert len(lines) <= 32
    assert max(map(len, lines)) <= 80
    assert "the best baseline" in lines[1]
    assert "Optimal" in lines[2]
    assert "backbone on an accelerator): 5 ops" in result.stdout
    plan = tac_opt.solve(DETECTOR, filters=filters)
    assert plan.cost.total < plan.baselines["greedy"].total


def test_json_on_standard_output_is_the_python_plan(command):
    result = command("solve", DETECTOR, "--pin", "name:nothing=CPU", "--json", "-")
    assert result.stdout == tac_opt.solve(DETECTOR, pins=["name:nothing=CPU"]).to_json()
    assert "selects nothing" in result.stderr


def test_a_saved_plan_loads_whole(tmp_path):
    plan = tac_opt.solve(DETECTOR, filters=EXAMPLES / "filters.pbtxt")
    plan.save(tmp_path / "plan.json")
    assert tac_opt.Plan.load(tmp_path / "plan.json") == plan


def test_ops_lists_what_each_rule_selects(command):
    lines = command("ops", DETECTOR, "--filters", EXAMPLES / "filters.pbtxt").stdout.splitlines()
    (line,) = (line for line in lines if "decode/wrap" in line)
    assert line.split()[:3] == ["0:11", "FLOOR_MOD", "decode/wrap"]
    assert line.endswith("<- filter 2 (exact box offsets)")


def test_a_printed_profile_solves_like_the_built_in_one(command, tmp_path):
    assert "tac" in command("profiles").stdout
    (tmp_path / "tac.toml").write_text(command("profiles", "tac").stdout)
    copied = tac_opt.solve(DETECTOR, profile=tmp_path / "tac.toml")
    assert copied == tac_opt.solve(DETECTOR, profile="tac")


def test_no_time_gives_the_best_baseline_and_a_gap(command):
    plan = json.loads(command("solve", DETECTOR, "--time-limit", 0, "--json", "-").stdout)
    assert plan["status"] == "feasible"
    assert plan["lower_bound"] < plan["cost"]["total"]
    assert plan["cost"]["total"] == min(b["total"] for b in plan["baselines"].values())


def test_ctrl_c_gives_the_best_plan_so_far(monkeypatch, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(cp_model.CpSolver, "solve", interrupt)
    model = chain(tmp_path, "ABS", "NEG", "ABS", "ABS", "NEG", "ABS")
    plan = tac_opt.solve(model, profile="tac", max_partitions=2)
    assert (plan.status, plan.proved_by) == ("feasible", None)
    assert plan.cost.total <= plan.baselines["delegate"].total


@pytest.mark.parametrize(
    ("solver", "prover", "words"),
    [("auto", "presolve", "the presolve"), ("CP-SAT", "cp-sat", "CP-SAT")],
)
def test_every_report_says_what_proved_the_plan(solver, prover, words, command, tmp_path):
    outputs = ["--json", tmp_path / "plan.json", "--html", tmp_path / "page.html"]
    result = command("solve", DETECTOR, "--solver", solver, *outputs)
    assert f"proved by {words}" in result.stdout
    assert f"proved by {words}" in (tmp_path / "page.html").read_text()
    assert tac_opt.Plan.load(tmp_path / "plan.json").proved_by == prover


def test_an_unknown_solver_is_named(command):
    result = command("solve", DETECTOR, "--solver", "cpsat")
    assert (result.exit_code, result.stderr) == (
        2,
        "error: --solver: there is no 'cpsat'; did you mean cp-sat?\n",
    )


def test_exit_codes_for_no_plan(command, tmp_path):
    model = chain(tmp_path, "ABS", "NEG", "ABS", "ABS")
    flags = ["--profile", "tac", "--max-partitions", 1, "--pin", "index:0=GPU"]
    assert command("solve", model, *flags, "--time-limit", 0).exit_code == 4
    assert command("solve", model, *flags, "--pin", "index:2=GPU").exit_code == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"hello, this is text", "not a TFLite model"),
        (DETECTOR.read_bytes()[:5000], "truncated"),
        (DETECTOR.read_bytes()[:-40], "truncated"),
    ],
    ids=["missing", "empty", "text", "head", "nearly whole"],
)
def test_bad_models(command, tmp_path, content, message):
    path = tmp_path / "bad.tflite"
    if content is not None:
        path.write_bytes(content)
    result = command("solve", path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{path}: " in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            'op_filter { op_name_patern: "x" }',
            ":2:27: OpFilter has no field 'op_name_patern'; did you mean op_name_pattern?",
        ),
        ("op_filter { device_type: cpu }", "DeviceType has no value cpu; did you mean CPU?"),
        ("op_filter { device_type: GPU }", "DeviceType has no value GPU"),
        ("op_filter { device_type: 7 }", ": filter 1: device_type is 7; use CPU or OTHER"),
        ('op_filter { op_name_pattern: "a(" }', ": filter 1: bad pattern 'a(': missing )"),
        ("", ": filter 1 is empty"),
        ("op_filter {", "Expected"),
    ],
)
def test_bad_filters(command, tmp_path, body, message):
    path = tmp_path / "f.pbtxt"
    path.write_text(f"# first line\ntac_filters {{ {body} }}")
    result = command("solve", DETECTOR, "--filters", path)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: {path}")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices GPUU", "did you mean GPU?"),
        ("--io-device TPU", "no device 'TPU'"),
        ("--profile tak", "did you mean tac?"),
        ("--set GPU.lanch_cost=1", "did you mean launch_cost?"),
        ("--set GPU.launch_cost=-1", "not negative"),
        ("--set GPU.launch_cost=nan", "NaN"),
        ("--set launch_cost=1", "DEVICE.KEY=VALUE"),
        ("--set CPU.launch_cost=1", "no launch cost"),
        ("--pin type:CONV2D=CPU", "did you mean CONV_2D?"),
        ("--pin index:99=CPU", "has 15 ops"),
        ("--pin SUM", "type:SUM=CPU"),
        ("--max-partitions many", "DEVICE=N"),
        ("--time-limit nan", "not a number of seconds"),
    ],
)
def test_bad_flags(command, flags, message):
    result = command("solve", DETECTOR, *flags.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_output_never_replaces_an_input(command, tmp_path):
    model = chain(tmp_path, "ABS")
    before = model.read_bytes()
    os.link(model, tmp_path / "alias")
    assert command("solve", model, "--json", tmp_path / "alias").exit_code == 2
    assert model.read_bytes() == before


def test_help_imports_no_solver():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tac_opt", "solve", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--filters" in result.stdout
    assert "ortools" not in result.stderr
    assert "numpy" not in result.stderr


def test_the_page_and_the_node_data_are_written(command, tmp_path):
    command("solve", DETECTOR, "--html", tmp_path / "r.html", "--model-explorer", tmp_path / "n")
    assert "decode/wrap" in (tmp_path / "r.html").read_text("utf-8")
    for view in ("device", "cost"):
        assert len(json.loads((tmp_path / f"n.{view}.json").read_text())["main"]["results"]) == 15


def test_an_ascii_terminal_and_an_undecodable_file_name(tmp_path):
    model = tmp_path / os.fsdecode(b"caf\xe9.tflite")
    model.write_bytes(DETECTOR.read_bytes())
    arguments = [sys.executable, "-m", "tac_opt", "solve", model, "--json", tmp_path / "p.json"]
    result = subprocess.run(
        arguments, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.startswith(b"caf?.tflite: 15 ops")


def test_a_count_may_be_written_with_an_exponent(command):
    plan = command(
        "solve", DETECTOR, "--devices", "GPU", "--set", "gpu.weight_memory=1e3", "--json", "-"
    )
    assert json.loads(plan.stdout)["partitions"] == {"GPU": 0}
