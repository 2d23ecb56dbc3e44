"""The geometry of the page's graphs, as the browser draws them."""

import random

import numpy as np
import pytest

from tac_opt.api import solve_outcome
from tac_opt.model import Model
from tac_opt.report.html.data import page_data
from testkit.graphs import Graph, random_graph, save
from tests.report.pages import IS_SEEN, PHONE, is_seen, search_and_jump, solved, texts

pytestmark = pytest.mark.slow

DRAWN = """(pane) => {
  const all = (selector, read) => [...pane.querySelectorAll(selector)].map(read);
  const box = (element) => {
    const { left, top, right, bottom } = element.getBoundingClientRect();
    return [left, top, right, bottom];
  };
  const at = (path, length) => {
    const { x, y } = path.getPointAtLength(length).matrixTransform(path.getScreenCTM());
    return [x, y];
  };
  return {
    frames: all(".frame", box),
    headers: all(".header", (header) => header.textContent.slice(2)),
    ids: all(".node", (node) => node.dataset.node),
    boxes: all(".node > rect", box),
    labels: all(".edge text", (text) => text.textContent),
    lines: all(".edge > path:not(.arrow)", (path) => [at(path, 0), at(path, 1e9)]),
    tips: all(".edge", (edge) => edge.querySelector(".arrow")).map((tip) => tip && at(tip, 0)),
  };
}"""


def overlaps(some, others):
    a, b = np.reshape(some, (-1, 1, 4)), np.reshape(others, (1, -1, 4))
    return (np.maximum(a[..., :2], b[..., :2]) < np.minimum(a[..., 2:], b[..., 2:])).all(axis=2)


def check_frames(page, outcome):
    """Returns how many ops both graphs show."""
    data, shown = page_data(outcome), 0
    for pane, placement in (("plan", data["plan"]), ("baseline", data["baselines"]["greedy"])):
        drawn = page.locator(f"#{pane}-pane").evaluate(DRAWN)
        frames, boxes = np.array(drawn["frames"]), np.array(drawn["boxes"])
        assert overlaps(frames, frames).sum() == len(frames)
        assert overlaps(boxes, boxes).sum() == len(boxes)
        for name, box, touched in zip(drawn["ids"], boxes, overlaps(boxes, frames), strict=True):
            if name.startswith("op"):
                group = placement["groups"][placement["groupOf"][int(name[2:])]]
                [frame] = np.flatnonzero(touched)
                assert drawn["headers"][frame] == group["name"]
                assert (frames[frame, :2] < box[:2]).all()
                assert (frames[frame, 2:] > box[2:]).all()
                shown += 1
    return shown


def random_outcome(seed, folder):
    dice = random.Random(seed)
    count = dice.randint(10, 45)
    path = save(Model([random_graph(dice, count)]), folder)
    free = solve_outcome(path, {"profile": "tac", "devices": ["GPU"]}).instance.candidates.by_op
    pins = [
        f"index:{op}={'CPU' if 1 in candidates.refusals else dice.choice(['CPU', 'GPU'])}"
        for op, candidates in enumerate(free)
    ]
    return solve_outcome(path, {"profile": "tac", "devices": ["GPU"], "pins": pins})


@pytest.mark.parametrize("case", ["medium", "large"])
def test_no_op_lies_in_another_functions_frame(visit, case):
    page = visit(solved(case))
    page.click("#open-all")
    assert check_frames(page, solved(case)) > 300
    assert not texts(page, ".node.group")


def test_frames_stay_apart_on_random_graphs_with_pins(visit, tmp_path):
    for seed in range(4):
        page = visit(outcome := random_outcome(seed, tmp_path))
        page.click("#open-all")
        assert check_frames(page, outcome) == 2 * len(outcome.plan.ops)
        page.locator("#plan-pane .header").nth(1).press("Enter")
        check_frames(page, outcome)


def traced_edges(drawn):
    """Follows the lines on the screen from box to box, as a reader would."""
    boxes, starts = np.array(drawn["boxes"]), np.array([start for start, _ in drawn["lines"]])
    rims = np.array([[[(x0 + x1) / 2, y] for y in (y0, y1)] for x0, y0, x1, y1 in boxes])

    def boxes_at(point):
        return [drawn["ids"][n] for n in np.flatnonzero((abs(rims - point) < 0.1).all(2).any(1))]

    def targets(line):
        if drawn["tips"][line]:
            return boxes_at(drawn["tips"][line])
        onward = np.flatnonzero((abs(starts - drawn["lines"][line][1]) < 0.1).all(axis=1))
        return [target for each in onward for target in targets(each)]

    return {(a, b) for n, start in enumerate(starts) for a in boxes_at(start) for b in targets(n)}


def test_lines_join_the_ops_that_tensors_join_and_show_every_transfer(visit, tmp_path):
    for seed in (4, 5):
        page = visit(outcome := random_outcome(seed, tmp_path))
        page.click("#open-all")
        drawn = page.locator("#plan-pane").evaluate(DRAWN)
        [graph] = outcome.instance.model.subgraphs
        makers = {t: f"op{n}" for n, op in enumerate(graph.ops) for t in op.outputs}
        reads = [(t, f"op{n}") for n, op in enumerate(graph.ops) for t in op.inputs]
        reads += [(t, "outputs") for t in graph.outputs]
        assert traced_edges(drawn) == {(makers.get(t, "inputs"), reader) for t, reader in reads}
        paid = [text.split()[1] for text in drawn["labels"] if text.startswith("transfer")]
        total = sum(float(figure.replace(",", "")) for figure in paid)
        assert total == pytest.approx(outcome.plan.cost.transfers, rel=1e-3)


def test_a_folded_op_points_at_readers_in_earlier_and_later_functions(visit, tmp_path):
    graph = Graph()
    x = graph.input([2, 3])
    shape = graph.op("SHAPE", x, shape=[2], dtype="int32")
    graph.op("RESHAPE", graph.op("ABS", x), shape)
    graph.op("RESHAPE", x, shape)
    graph.op("RESHAPE", graph.op("ABS", x), shape)
    outcome = solve_outcome(graph.save(tmp_path), {"pins": ["type:ABS=GPU", "type:RESHAPE=CPU"]})
    edges = traced_edges(visit(outcome).locator("#plan-pane").evaluate(DRAWN))
    assert {reader for source, reader in edges if source == "op0"} == {"op2", "op3", "op5"}


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_tabbing_pans_the_graph_and_leaves_the_page_still(visit, screen):
    page = visit(solved("medium"), **screen)
    page.evaluate("document.querySelector('#graph').scrollIntoView()")
    page.locator("#plan-pane .group", has_text="GPU").first.press("Enter")
    scrolled = page.evaluate("scrollY")
    state = f"[scrollY, document.activeElement.dataset.node, ({IS_SEEN})(document.activeElement)]"
    visited = set()
    for step in range(45):
        if step == 20:
            page.keyboard.press("Enter")  # the op's details now cover the graph's foot
        if step == 35:
            page.keyboard.down("Shift")
        page.keyboard.down("Tab")  # held down, so no key comes up
        now, node, seen = page.evaluate(state)
        assert (now, seen) == (scrolled, True), node
        visited.add(node)
    assert len(visited) == 35


def test_escape_leaves_a_graph_and_its_last_node_can_be_tabbed_back_to(visit):
    page = visit(solved("medium"))
    page.click("#open-all")
    page.locator("#plan-pane .op").first.press("Escape")
    assert texts(page, ":focus") == ["Fit"]
    for _ in range(3):
        page.keyboard.press("Shift+Tab")
    assert is_seen(page, "#plan-pane .op:focus")


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_a_jump_shows_the_op_readable_marked_and_with_its_function(visit, screen):
    page, op = visit(solved("medium"), **screen), solved("medium").plan.ops[40]
    page.click("#open-all")
    for fit in page.locator("[data-do=fit]").all():
        fit.click()
    search_and_jump(page, f"{op.index} {op.type}")
    assert texts(page, ".node.selected > title") == [op.name] * 2
    assert all(node.bounding_box()["height"] > 50 for node in page.locator(".node.selected").all())
    assert is_seen(page, "#plan-pane .selected")
    assert is_seen(page, f"#selection :text('{op.function}')")


def test_the_graphs_mark_the_ops_that_differ_from_the_baseline(visit):
    page, outcome = visit(solved("detector")), solved("detector")
    for baseline in ("greedy", "cpu", "tac"):
        theirs = outcome.plan.baselines[baseline].devices
        pairs = zip(outcome.plan.ops, theirs, strict=True)
        moved = sorted(op.name for op, device in pairs if op.device != device)
        page.select_option("#baseline", baseline)
        counts = texts(page, "#plan-pane .group .badge")
        assert sum(int(count.removeprefix("≠")) for count in counts) == len(moved)
        page.click("#open-all")
        for pane in ("#plan-pane", "#baseline-pane"):
            assert sorted(texts(page, f"{pane} .op:has(.badge) > title")) == moved
        page.click("#close-all")
