import json
import os
import pty
import re
import subprocess
import sys

import pytest
from msgspec import to_builtins

import tac_opt
from tac_opt.model import Model
from testkit import cases
from testkit.graphs import Graph, chain, save
from tests.resources import DETECTOR, EXAMPLES, real_model

FILTERS = EXAMPLES / "filters.pbtxt"


@pytest.fixture
def total(command):
    def solve(model, *flags):
        return json.loads(command("solve", model, *flags, "--json", "-").stdout)["cost"]["total"]

    return solve


@pytest.mark.parametrize(("name", "op"), [("detector", "decode/scale"), ("movenet_int8", "50")])
@pytest.mark.slow
def test_every_figure_equals_an_independent_solve(command, total, name, op):
    model = DETECTOR if name == "detector" else real_model(name)
    plan = json.loads(command("explain", model, "--op", op, "--json", "-").stdout)
    found, best = plan["explanation"], plan["cost"]["total"]
    assert found["complete"]
    assert found["blockers"][0]["saving"] > 0
    for blocker in found["blockers"]:
        assert best - blocker["saving"] == pytest.approx(total(model, *blocker["flags"]), rel=1e-9)
    assert len(found["moves"]) == 2
    for move in found["moves"]:
        assert best + move["extra"] == pytest.approx(total(model, *move["flags"]), rel=1e-9)
    for margin in (entry[side] for entry in found["sensitivities"] for side in ("lower", "higher")):
        # Scaling rounded prices differs from rounding scaled ones in the fourth decimal.
        assert margin["optimum"] == pytest.approx(total(model, *margin["flags"]), rel=1e-4)
    saving = plan["baselines"]["greedy"]["total"] - best
    assert sum(region["saving"] for region in found["regions"]) == pytest.approx(saving)


@pytest.mark.parametrize(
    ("position", "key", "base"),
    [(0, "transfer_scale", 1), (1, "launch_cost", 500), (2, "op_cost_scale", 1)],
)
def test_the_plan_changes_exactly_at_each_margin(position, key, base):
    phone = {"profile": "phone", "devices": "GPU"}

    def devices_at(factor):
        plan = tac_opt.solve(DETECTOR, **phone, overrides={f"GPU.{key}": base * factor})
        return [op.device for op in plan.ops]

    entry = tac_opt.explain(DETECTOR, **phone).explanation.sensitivities[position]
    assert entry.lower.factor or entry.higher.factor
    for margin, outwards in ((entry.lower, 0.99), (entry.higher, 1.01)):
        if margin.factor is None:
            assert devices_at(margin.probe) == devices_at(1)
        else:
            assert devices_at(margin.factor / outwards) == devices_at(1)
            assert devices_at(margin.factor * outwards) != devices_at(1)
            assert margin.loss > 0


def test_a_blocker_is_worth_what_a_device_without_that_gap_gains(tmp_path):
    model = chain(tmp_path, "ABS", "EXP", "ABS")
    lacking = tac_opt.explain(model, profile="tac", overrides={"GPU.unsupported": ["EXP"]})
    (blocker,) = lacking.explanation.blockers
    assert (blocker.type, blocker.total) == ("EXP", tac_opt.solve(model, profile="tac").cost.total)


def test_each_constraint_is_priced_by_dropping_it_alone(tmp_path):
    second = "tac_filters" + FILTERS.read_text().split("tac_filters")[2]
    (tmp_path / "second.pbtxt").write_text(second)
    pins, caps, memory = ["index:2=CPU"], {"GPU": 1}, {"GPU.weight_memory": 80_000}
    (tmp_path / "both.pbtxt").write_text(second.replace("decode/wrap", "head/boxes") + second)
    every = {
        "filters": tmp_path / "both.pbtxt",
        "pins": pins,
        "max_partitions": caps,
        "overrides": memory,
    }
    prices = tac_opt.explain(DETECTOR, **every).explanation.prices
    dropped = [
        {"filters": tmp_path / "second.pbtxt"},
        {"pins": []},
        {"max_partitions": {}},
        {"overrides": {}},
    ]
    expected = [tac_opt.solve(DETECTOR, **every | change).cost.total for change in dropped]
    assert [price.total for price in [prices[0], *prices[2:]]] == expected
    assert prices[2].price > 0


def test_reasons(tmp_path):
    def reason(index, **settings):
        model = chain(tmp_path, "ABS", "ABS", "NEG", "ABS")
        return tac_opt.solve(model, profile="tac", **settings).ops[index].reason

    assert reason(0) == "no device runs it faster"
    assert reason(2) == "the GPU refuses it: no NEG kernel"
    assert reason(3, pins=["index:3=CPU"]) == "held on the CPU by pin index:3=CPU"
    assert reason(3, max_partitions=1) == "faster on the GPU, but cut off by the GPU partition cap"
    assert "not worth the launch" in reason(3, overrides={"GPU.launch_cost": 1.5e6})
    assert "not worth the transfers" in reason(3, overrides={"GPU.transfer_scale": 30})
    starved = tac_opt.solve(DETECTOR, devices="GPU", overrides={"GPU.weight_memory": 0})
    assert "cut off by the GPU weight memory" in starved.ops[1].reason


def report(command, case, folder, *flags):
    return " ".join(command("explain", case().save(folder), *flags).stdout.split())


def test_the_report_names_an_early_refused_op_its_rule_and_its_cost(command, tmp_path):
    text = report(command, cases.one_early_refused_op, tmp_path, "--profile", "coral")
    assert re.search(
        r"[\d,.]+ \(\d+\.\d%\) LEAKY_RELU on the EDGETPU: op 1 'early' no LEAKY_RELU kernel\. Hint",
        text,
    )


def test_the_report_prices_a_pin(command, tmp_path):
    text = report(command, cases.sum_that_overflows, tmp_path, "--pin", "type:SUM=CPU")
    assert re.search(r"pin type:SUM=CPU [1-9][\d,.]* \(\d+\.\d%\)", text)


def test_an_op_that_cannot_move_says_why():
    moves = tac_opt.explain(DETECTOR, profile="phone", rewrites=False, ops=[10]).explanation.moves
    assert "GPU refuses it: no ARG_MAX kernel" in moves[0].obstacle


@pytest.mark.parametrize(
    ("text", "message"), [("nothing", "no placed op"), ("conv", "matches 5 ops"), ("99", "15 ops")]
)
def test_bad_op_names(command, text, message):
    result = command("explain", DETECTOR, "--op", text)
    assert result.exit_code == 2
    assert message in result.stderr


def test_with_no_time_nothing_unproved_is_claimed():
    found = to_builtins(tac_opt.explain(DETECTOR, time_limit=0).explanation)
    assert (found["complete"], found["blockers"], found["sensitivities"]) == (False, [], [])


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--fail-above-total 1e9", 0),
        ("--fail-above-total 10", 5),
        ("--fail-above-partitions 1", 0),
        ("--fail-above-partitions 0", 5),
    ],
)
def test_the_gate(command, tmp_path, flags, code):
    assert (
        command("solve", DETECTOR, *flags.split(), "--json", tmp_path / "p.json").exit_code == code
    )
    assert tac_opt.Plan.load(tmp_path / "p.json").status == "optimal"


HOSTILE = "[bold red]x[/]</script>\x1b[2J\r\u202e名前"


@pytest.fixture
def hostile(tmp_path):
    graph = Graph(HOSTILE)
    x = graph.input([100_000], name=HOSTILE)
    x.shape_signature = (-1,)
    graph.op("ABS", graph.op("NEG", graph.op("ABS", x), name=HOSTILE))
    return save(Model([graph.finish()]), tmp_path, "[red]m\x1b.tflite")


@pytest.mark.parametrize(
    "words", ["solve --pin name:名=CPU", "explain --op 1", "ops", "solve --pin index:1=GPU"]
)
def test_names_stay_text_and_pipes_get_no_escape_codes(command, hostile, words):
    name, *flags = words.split()
    result = command(name, hostile, "--profile", "tac", *flags, env={"COLUMNS": "300"})
    assert "名前" in result.output
    assert "</script>" in result.output
    assert not set(result.output) & set("\x1b\r\u202e")


@pytest.mark.parametrize("no_colour", [True, False])
def test_a_terminal_gets_colour_unless_it_declines(no_colour):
    reader, writer = pty.openpty()
    env = os.environ | {"TERM": "xterm-256color", "NO_COLOR": "1" * no_colour}
    arguments = [sys.executable, "-m", "tac_opt", "solve", DETECTOR]
    with subprocess.Popen(arguments, stdout=writer, stderr=writer, env=env):
        os.close(writer)
        shown = b""
        while b"op cost" not in shown:
            shown += os.read(reader, 4096)
    os.close(reader)
    assert (b"\x1b" not in shown) == no_colour
