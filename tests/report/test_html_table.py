"""The page's op table, and the controls that it follows."""

import pytest

from tac_opt.api import solve_outcome
from tac_opt.report.html.data import page_data
from testkit.graphs import Graph, chain
from tests.report.pages import is_seen, search_and_jump, solved, texts

# Whether the last letter of an element is drawn, and not cut off by a box around it.
ENDS_IN_SIGHT = """(element) => {
  element.scrollIntoView({ block: "center" });
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (walker.nextNode());
  const [text, letter] = [walker.currentNode, new Range()];
  letter.setStart(text, text.length - 1);
  letter.setEnd(text, text.length);
  const { x, y, width, height } = letter.getBoundingClientRect();
  return document.elementFromPoint(x + width / 2, y + height / 2) === text.parentElement;
}"""


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    """The names mislead. Under the tac profile the GPU refuses NEG, and runs ABS."""
    names = ["gpu refuses", "pinned", "free", "nnapi_like", "cpu"]
    model = chain(tmp_path_factory.mktemp("pinned"), "ABS", "NEG", "NEG", "ABS", "ABS", names=names)
    pins = ["index:0=GPU", "index:1=CPU", "index:2=NNAPI", "index:3=CPU", "index:4=GPU"]
    return solve_outcome(model, {"profile": "tac", "devices": ["GPU", "NNAPI"], "pins": pins})


def test_a_pin_does_not_hide_a_refusal(pinned):
    data = page_data(pinned)
    reasons = [data["phrases"][number] for number in data["ops"]["reason"]]
    assert [reason.count("the GPU refuses it") for reason in reasons] == [0, 1, 1, 0, 0]


def test_a_refusal_is_given_once_and_to_the_right_op_after_folding(tmp_path):
    graph = Graph()
    x = graph.input([2, 3])
    graph.op("NEG", graph.op("RESHAPE", x, graph.op("SHAPE", x, shape=[2], dtype="int32")))
    outcome = solve_outcome(graph.save(tmp_path), {"profile": "tac"})
    assert outcome.instance.op_map.removed
    data = page_data(outcome)
    reasons = [data["phrases"][number] for number in data["ops"]["reason"]]
    assert [reason.partition("; the GPU refuses it as stored")[0] for reason in reasons] == [
        op.reason for op in outcome.plan.ops
    ]
    assert "the GPU refuses it" in reasons[2]
    for device in data["devices"]:
        words = f"the {device['name']} refuses it"
        assert device["refuses"] == [n for n, reason in enumerate(reasons) if words in reason]


@pytest.mark.sampled
def test_ops_are_filtered_by_device_and_by_who_refuses(visit, pinned):
    page = visit(pinned)
    searches = {
        "GPU refuses": ["pinned", "free"],
        "refused by the gpu": ["pinned", "free"],
        "NNAPI": ["free"],
        "on CPU": ["pinned", "nnapi_like"],
        "cpu GPU refuses": ["pinned"],
        "abs gpu": ["gpu refuses", "cpu"],
        "CPU refuses": [],
        '"nnapi_l"': ["nnapi_like"],
        'abs "gpu refuses"': ["gpu refuses"],
        '( [ \\ "': [],
    }
    for words, names in searches.items():
        page.fill("#search", words)
        assert texts(page, "#ops .name") == names, words
    page.fill("#search", "")
    page.select_option("#refuser", label="GPU")
    assert texts(page, "#ops .name") == ["pinned", "free"]
    page.select_option("#device", label="CPU")
    assert texts(page, "#ops .name") == ["pinned"]
    assert page.inner_text("#matches").endswith("1 op on the CPU, refused by the GPU")


@pytest.mark.slow
def test_the_table_and_the_links_follow_the_chosen_subgraph(visit):
    page, outcome = visit(solved("loops")), solved("loops")
    loop = next(op for op in outcome.instance.model.subgraphs[0].ops if op.type == "WHILE")
    condition, body = (loop.options[f"{role}_subgraph_index"] for role in ("cond", "body"))

    def check_shows(subgraph):
        expected = [
            f"{subgraph}:{op.index} {op.type}" for op in plan_ops if op.subgraph == subgraph
        ]
        assert page.input_value("#subgraph") == str(subgraph)
        assert texts(page, "#ops button") == expected
        page.click("#open-all")
        assert sorted(texts(page, "#plan-pane .op > .title")) == sorted(expected)

    plan_ops = outcome.plan.ops
    page.select_option("#subgraph", str(body))
    check_shows(body)
    page.click("#callers a")
    assert texts(page, "#plan-pane .selected > title") == [loop.name]
    page.click("#selection a:text('condition')")
    check_shows(condition)

    page.check("#everywhere")
    assert f"of {len(plan_ops)} ops" in page.inner_text("#matches")
    page.locator("#ops a:text('body')").first.click()
    assert is_seen(page, "#subgraph")
    check_shows(body)

    search_and_jump(page, f"0:{loop.index} WHILE")
    assert texts(page, "#plan-pane .selected > title") == [loop.name]


@pytest.mark.slow
def test_controls_and_content_agree_after_back_and_reload(visit):
    page = visit(solved("loops"))

    def state():
        values = "all => all.map((each) => [each.value, each.checked])"
        content = texts(page, "#ops tr, #matches, .pane-head, .node")
        controls = page.locator("input, select").evaluate_all(values)
        return controls, content, page.inner_text(".headline")

    page.select_option("#subgraph", "3")
    page.select_option("#baseline", "delegate")
    page.select_option("#order", "cost")
    page.check("#differing")
    page.fill("#search", "while")
    before = state()
    page.goto("about:blank")
    page.go_back()
    assert state() == before
    page.reload()
    assert state() == before


def test_long_names_keep_their_telling_end(visit, tmp_path):
    names = [f"{'model/backbone/block/' * 30}{end}" for end in ("first", "second")]
    page = visit(solve_outcome(chain(tmp_path, "ABS", "NEG", names=names), {}))
    assert texts(page, "#ops .name") == names
    for cell in page.locator("#ops .name").all():
        assert cell.evaluate(ENDS_IN_SIGHT)
        assert cell.bounding_box()["height"] < 80
    page.locator("#ops button").last.click()
    assert page.inner_text("#ops .selected .name") == names[1]
    assert texts(page, "#plan-pane .selected text")[1].endswith("block/second")
    assert page.locator("#selection .name").evaluate(ENDS_IN_SIGHT)
