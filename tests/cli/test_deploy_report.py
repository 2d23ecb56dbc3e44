"""The one screen of a deploy, the help, and calls with several models."""

import io
import json
import re
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from rich.console import Console

import tac_opt
from tac_opt.cli import cli
from tac_opt.report.brief import MOST_LINES, print_brief
from tac_opt.tflite.reader import read_model
from testkit.containers import task_of
from testkit.graphs import Graph, chain
from tests.resources import DETECTOR, ENCODER, SAMPLES


def screen(text):
    """The rows that it takes on a terminal of 80 columns."""
    return sum(max(1, -(-len(line) // 80)) for line in text.splitlines())


@pytest.mark.slow
def test_a_deploy_tells_its_story_in_one_screen(command, tmp_path):
    flags = ["--inputs", SAMPLES, "--deploy", tmp_path / "fast.tflite", "--json", tmp_path / "p"]
    shown, plan = command("solve", ENCODER, *flags).stdout, tac_opt.Plan.load(tmp_path / "p")
    said, first = " ".join(shown.split()), plan.fleet[0]
    assert screen(shown) <= 30
    assert f"{first.input_total / 1000:.3g} → {first.total / 1000:.3g} ms" in said
    assert f"{first.input_total / first.total:.1f}×" in said
    assert f"Greedy: {plan.baselines['greedy'].total / 1000:.3g} ms, but it may be wrong" in said
    assert "(tensors with a rank above 4): merged axes to lower the rank" in said
    assert f"Float16 put {len(plan.float16.tensors)} tensors at risk" in said
    assert plan.deploy.snippets["Kotlin"] in shown
    assert shown.endswith(f"Next: {plan.deploy.next_step}\n")


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    file = tmp_path_factory.mktemp("brief") / "fast.tflite"
    return tac_opt.solve(DETECTOR, deploy=file, check=False)


@settings(max_examples=12)
@given(st.lists(st.text(min_size=1, max_size=400), max_size=30), st.integers(1, 32))
def test_no_plan_overflows_the_screen(deployed, notes, phones):
    fleet = [structs.replace(deployed.fleet[0], profile=f"phone{n}") for n in range(phones)]
    plan = structs.replace(deployed, notes=notes, fleet=fleet)
    print_brief(plan, None, Console(file=(shown := io.StringIO()), width=80))
    assert screen(shown.getvalue()) <= MOST_LINES
    assert "Checked" in shown.getvalue()


def test_a_flag_chooses_the_language_and_verbose_has_all(command, tmp_path):
    deploy = ["solve", DETECTOR, "--devices", "GPU", "--deploy", tmp_path / "a.tflite"]
    marks = "CompiledModel.Options(", "LITERT_ASSIGN_OR_RETURN", "import CompiledModel"
    for flags, expected in [
        ([], [True, False, False]),
        (["--language", "CPP"], [False, True, False]),
        (["--verbose"], [True, True, True]),
    ]:
        shown = command(*deploy, *flags).stdout
        assert [mark in shown for mark in marks] == expected
    assert "no lines in swift, only in Kotlin" in command(*deploy, "--language", "swift").stderr
    assert command("solve", DETECTOR, "--language", "cpp").exit_code == 2


def test_a_change_has_its_ops_before_and_after(tmp_path):
    graph = Graph()
    graph.op("SQUEEZE", graph.input([1, 6, 1]), shape=[6])
    plan = tac_opt.solve(graph.save(tmp_path), devices="NPU", pins=["index:0=NPU"])
    ((refused,), (change,)) = plan.refused, plan.changes
    assert (refused.device, refused.types, refused.is_removed) == ("NPU", ["SQUEEZE"], True)
    assert change.summary == "spelled SQUEEZE as RESHAPE"
    assert [structs.astuple(op) for op in (*change.before, *change.after)] == [
        (kind, ["float32[1,6,1]"], ["float32[6]"]) for kind in ("SQUEEZE", "RESHAPE")
    ]
    assert change.cost_after == pytest.approx(plan.cost.ops)


def test_the_help_starts_with_deploying_and_offers_nothing_that_is_refused(command):
    for name in ("solve", "tune"):
        shown = command(name, "--help").stdout
        assert re.search(r"^(\w+):\n +(\S+)", shown, re.M).groups() == ("Deploy", "--deploy")
    offered = {flag for parameter in cli.commands["tune"].params for flag in parameter.opts}
    assert offered.isdisjoint(["--objective", "--max-latency", "--fleet", "--no-check"])


@pytest.fixture
def two(tmp_path):
    kinds = {"abs.tflite": "ABS", "neg.tflite": "NEG"}
    return [chain(tmp_path, kind).rename(tmp_path / name) for name, kind in kinds.items()]


def test_several_models_go_to_a_folder_and_a_bad_one_stops_no_other(command, two, tmp_path):
    (bad := tmp_path / "bad.tflite").write_text("no model")
    views = ["--json", tmp_path / "all.json", "--html", tmp_path / "pages", "-v"]
    result = command("solve", two[0], bad, two[1], "--deploy", tmp_path / "out", *views)
    assert (result.exit_code, result.stderr.count("error: ")) == (2, 1)
    assert re.search(r"abs .*1.00×.*\n *bad +failed.*\n *neg ", result.stdout)
    assert all(tac_opt.verify(model, tmp_path / "out" / model.name).ok for model in two)
    listed = json.loads((tmp_path / "all.json").read_text())["models"]
    assert [(bool(each["plan"]), each["exit_code"]) for each in listed] == [(1, 0), (0, 2), (1, 0)]
    assert len([*(tmp_path / "pages").glob("*.html")]) == 2


@pytest.mark.parametrize("deploy", [".", "one.tflite"])
def test_several_models_replace_no_input_and_share_no_file(command, two, tmp_path, deploy):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert command("solve", *two, "--deploy", tmp_path / deploy).exit_code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_every_model_of_a_container_is_replaced(command, tmp_path):
    members, (bundle, file) = {"labels.txt": b"cat"}, [tmp_path / n for n in ("a.task", "b.task")]
    for name in ("first.tflite", "in/second.tflite"):
        graph = Graph()
        rows = graph.op("RESHAPE", graph.input([2, 6]), graph.ints(3, 4), shape=[3, 4])
        graph.op("ABS", graph.op("RESHAPE", rows, graph.ints(12), shape=[12]))
        members[name] = graph.save(tmp_path).read_bytes()
    bundle.write_bytes(task_of(members.items()))
    shown = command("solve", bundle, "--deploy", file).stdout
    assert re.search(r"^first .*×.*\nsecond .*×", shown, re.M)
    assert screen(shown) <= 30
    assert 'setModelAssetPath("b.task")' in shown
    assert zipfile.ZipFile(file).read("labels.txt") == b"cat"
    for name in [*members][1:]:
        assert len(read_model(file / name).subgraphs[0].ops) == 2
        assert tac_opt.verify(bundle / name, file / name).ok
    bundle.write_bytes(task_of([*members.items(), ("z.tflite", b"damaged")]))
    (result,) = tac_opt.solve_all(bundle, deploy=tmp_path / "c.task")
    assert (result.plan, "z.tflite" in result.error) == (None, True)
    assert not (tmp_path / "c.task").exists()
