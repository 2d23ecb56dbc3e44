from dataclasses import replace

import msgspec
import pytest

from tac_opt.api import solve_outcome
from tac_opt.base.text import amount, printable
from tac_opt.model import Model
from tac_opt.report.html.data import page_data
from tac_opt.schemas.plan import Accuracy, AccuracyTrial
from testkit.graphs import Graph, chain, save
from tests.report.pages import search_and_jump, solved, texts
from tests.resources import DETECTOR, real_model

AWKWARD_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</script><!--<script>",
    "[bold]x[/] {{ 7*7 }} &amp; \"'",
    "a\x1b[31m\x00\n\u202eb",
    "a `b` (`c`) d",
    "卷积/слой/طبقة",
]


@pytest.fixture
def detector():
    return solved("detector")


def test_the_page_leads_with_the_gain_over_the_best_baseline(visit, detector):
    page, plan = visit(detector), detector.plan
    first = page.inner_text("#gain")
    assert f"{plan.gain:.1%}\nagainst {plan.best_baseline}," in first
    assert "Saving over greedy" in page.inner_text(".headline")
    assert "Galaxy S25, with 1 CPU thread" in page.inner_text("#assumed")
    page.select_option("#baseline", "delegate:GPU")
    assert "delegate:GPU" in page.inner_text("#baseline-pane h3")
    assert "the stock runtime with the GPU alone" in page.inner_text("#costs")


@pytest.mark.slow
def test_search_open_a_function_and_switch_baseline(visit, detector):
    page, plan = visit(detector), detector.plan
    assert "Optimal" in page.inner_text(".headline")
    assert f"{amount(plan.cost.total)} µs\nestimated" in page.inner_text(".headline")
    assert "exact box offsets" in page.inner_text("main")
    assert len(texts(page, "#plan-pane .group")) == len(plan.functions)
    assert any("transfer" in label for label in texts(page, "#plan-pane .edge text"))

    page.locator("#plan-pane .group").first.click()
    assert len(texts(page, "#plan-pane .op")) == len(plan.functions[0].ops)
    page.locator("#plan-pane .header").click()
    assert not texts(page, "#plan-pane .op")

    page.fill("#search", "add")
    assert texts(page, "#ops button")[0].endswith(" ADD")
    search_and_jump(page, "DECODE/wrap cpu")
    [wrap] = [op for op in plan.ops if op.name == "decode/wrap"]
    [reason] = texts(page, "#ops .reason")
    assert reason.startswith(wrap.reason)
    assert texts(page, ".node.selected > title") == [wrap.name] * 2

    assert len(texts(page, "#baseline-pane .group")) > 1
    page.select_option("#baseline", "cpu")
    assert len(texts(page, "#baseline-pane .op")) == len(plan.ops)
    assert "infeasible" in page.inner_text("#baseline-pane h3")
    assert "Cost of cpu" in page.inner_text(".headline")

    page.fill("#search", "")
    page.check("#differing")
    page.select_option("#order", "cost")
    moved = sorted((op for op in plan.ops if op.device != "CPU"), key=lambda op: -op.cost)
    assert texts(page, "#ops .name") == [op.name for op in moved]


def test_keyboard_and_pointer_drive_the_graph(visit, detector):
    page = visit(detector)
    page.focus("#plan-pane svg")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.locator(":focus").get_attribute("aria-expanded") == "true"

    frame = page.locator("#plan-pane .frame")
    before = frame.bounding_box()
    page.keyboard.press("ArrowLeft")
    assert frame.bounding_box()["x"] > before["x"]
    page.keyboard.press("+")
    assert frame.bounding_box()["width"] > before["width"]
    page.keyboard.press("0")

    page.locator("#plan-pane .op").nth(3).hover()
    before = frame.bounding_box()
    page.mouse.down()
    page.mouse.move(5, 300, steps=3)
    page.mouse.up()
    assert frame.bounding_box()["x"] < before["x"]
    assert page.is_hidden("#selection")
    page.keyboard.press("/")
    assert page.locator(":focus").get_attribute("id") == "search"


def test_awkward_names_appear_as_text(visit, tmp_path):
    graphs = []
    for name in AWKWARD_NAMES:
        graph = Graph(name)
        graph.op("CUSTOM", graph.op("ABS", graph.input([9], name=name), name=name), name="last")
        graph.subgraph.ops[-1].custom_code = name
        graphs.append(graph.finish())
    filters = tmp_path / "filters.pbtxt"
    tags = ["".join(f"\\{byte:03o}" for byte in name.encode()) for name in AWKWARD_NAMES]
    rule = 'tac_filters {{ op_filter {{ op_name_pattern: "{}" device_type: CPU tag: "{}" }} }}\n'
    filters.write_text("".join(rule.format(p, tag) for tag in tags for p in ("last", "absent")))
    file_name = "<img src=x>\x1b模型&amp;.tflite"
    page = visit(solve_outcome(save(Model(graphs), tmp_path, file_name), {"filters": filters}))

    assert texts(page, "h1") == [printable(file_name)]
    assert page.title().startswith(printable(file_name))
    page.check("#everywhere")
    for number, name in enumerate(map(printable, AWKWARD_NAMES)):
        page.locator("#ops button").nth(2 * number).click()
        assert page.input_value("#subgraph") == str(number)
        places = ["#subgraph", "#ops .name", "#ops button", "#ops .reason", "#selection", ".lines"]
        for place in [*places, "header .warning", ".op > title", ".op text", ".edge title"]:
            assert any(name in text for text in texts(page, place)), place
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    assert not set("\x1b\x00\u202e") & set(page.inner_text("body"))


def test_an_unproved_plan_is_never_called_optimal(visit, detector):
    total = detector.plan.cost.total
    plan = msgspec.structs.replace(
        detector.plan,
        status="feasible",
        lower_bound=total * 0.9,
        measured=total / 4,
        accuracy=Accuracy(
            0.05, 0.0321, True, [AccuracyTrial(total, 0.0321, 3), AccuracyTrial(1.0, 0.777, 9)]
        ),
    )
    text = visit(replace(detector, plan=plan)).inner_text("body")
    assert "optimal" not in text.lower()
    for expected in ("gap 10.00%", "25% measured, 75% estimated", "0.0321 (budget 0.05)", "0.777"):
        assert expected in text


def test_notes_and_warnings_set_backticks_as_code(visit, detector):
    notes, warnings = ["`tac-opt explain` says why."], ["Avoid `\\d` (`<b>`), and a lone ` too."]
    plan = msgspec.structs.replace(detector.plan, notes=notes, warnings=warnings)
    page = visit(replace(detector, plan=plan))
    assert texts(page, "code") == ["\\d", "<b>", "tac-opt explain"]
    assert page.inner_text("header .warning") == "Warning: Avoid \\d (<b>), and a lone ` too."
    assert "tac-opt explain says why." in texts(page, ".lines li")


def test_a_model_without_ops(visit, tmp_path):
    graph = Graph()
    page = visit(solve_outcome(graph.save(tmp_path, graph.input([4])), {}))
    page.click("#open-all")
    search_and_jump(page, "anything")
    assert "no op to place" in page.inner_text("#plan-pane")
    assert page.inner_text("#matches") == "No ops"


def test_twelve_devices_are_told_apart_by_name(visit, tmp_path):
    names = [f"D{number}" for number in range(11)]
    profile = tmp_path / "many.toml"
    tables = "".join(f"[devices.{name}]\nspeedup = 2\n" for name in names[:-2])
    profile.write_text(f'format = 1\nextends = "phone"\n{tables}')
    names[-2:] = ["GPU", "NNAPI"]
    model = chain(tmp_path, *["ABS"] * len(names), names=names)
    pins = [f"name:^{name}$={name}" for name in names]
    page = visit(solve_outcome(model, {"profile": str(profile), "devices": names, "pins": pins}))
    assert texts(page, ".legend li")[:12] == [*names, "CPU"]
    assert [text.split()[0] for text in texts(page, "#plan-pane .group text + text")] == names


@pytest.mark.slow
def test_many_functions_are_paged(visit, tmp_path):
    page = visit(solve_outcome(chain(tmp_path, *["ABS", "NEG"] * 100), {"profile": "tac"}))
    assert "of 200 stages" in page.inner_text("#baseline-pane .limits")
    page.locator("#baseline-pane .more").press("Enter")
    assert texts(page, "#baseline-pane .more") == ["60 earlier stages", "80 later stages"]
    page.click("#next")
    assert texts(page, "#ops .name")[0] == "abs50"
    search_and_jump(page, "neg199")
    assert texts(page, ".node.selected > title") == ["neg199"] * 2


@pytest.mark.slow
def test_any_op_of_the_largest_model_can_be_reached(visit):
    outcome = solved("large")
    page, op = visit(outcome), outcome.plan.ops[3000]
    page.click("#open-all")
    search_and_jump(page, f"{op.index} {op.name}")
    assert texts(page, ".node.selected > title") == [op.name] * 2
    assert page.locator(".node").count() < 1000
    assert "ops at a time" in page.inner_text("#plan-pane .limits")
    assert "NaN" not in page.inner_html("#graph")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("movenet_int8", {}),
        ("movenet_int8", {"io_device": "free"}),
        ("dtln_while", {"profile": "tac"}),
    ],
)
def test_edges_carry_exactly_what_each_placement_pays(model, settings):
    outcome = solve_outcome(real_model(model), settings)
    data, plan = page_data(outcome), outcome.plan
    costs = [plan.cost, *(plan.baselines[name] for name in data["baselines"])]
    for drawn, cost in zip([data["plan"], *data["baselines"].values()], costs, strict=True):
        assert sum(drawn["transfers"].values()) == pytest.approx(cost.transfers)
        assert sum(drawn["conversions"].values()) == pytest.approx(cost.conversions)
        # The caller, -1, is on the CPU, which comes last.
        devices = [drawn["groups"][g]["device"] for g in drawn["groupOf"]] + [len(plan.devices) - 1]
        flow = data["flows"][drawn["flow"]]
        for read in drawn["transfers"]:
            assert devices[flow["producer"][read]] != devices[flow["reader"][read]]


def test_folded_ops_point_at_what_they_fed(tmp_path):
    graph = Graph()
    x = graph.input([2, 3])
    graph.op("RESHAPE", graph.op("ABS", x), graph.op("SHAPE", x, shape=[2], dtype="int32"))
    outcome = solve_outcome(graph.save(tmp_path), {})
    assert outcome.instance.op_map.removed
    data = page_data(outcome)
    flow = data["flows"][data["plan"]["flow"]]
    edges = set(zip(flow["producer"], flow["reader"], strict=True))
    assert edges == {(-1, 0), (0, 2), (1, 2), (2, -1)}


@pytest.mark.slow
def test_the_page_shows_the_lines_for_a_deployed_file_as_text(visit, tmp_path):
    settings = {"devices": "GPU", "pins": ["index:0-3=GPU"], "deploy": tmp_path / "<b>$x.tflite"}
    outcome = solve_outcome(DETECTOR, settings)
    page = visit(outcome)
    snippets = outcome.plan.deploy.snippets
    assert [code.strip() for code in texts(page, "#deployment pre")] == [*snippets.values()]
    assert r'"<b>\$x.tflite"' in snippets["Kotlin"]
    assert "Ask for GPU + CPU" in texts(page, "#deployment strong")[0]
