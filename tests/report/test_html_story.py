"""The page tells what the terminal and `explain` tell, by keyboard and on a narrow screen."""

import io
import os
import re

import pytest
from rich.console import Console

import tac_opt
from tac_opt.report.brief import print_brief
from tac_opt.report.summary import print_summary
from testkit.faulty_models import EAGER
from testkit.stand_in_phone import StandInPhone
from tests.report.pages import PHONE, solved, texts
from tests.resources import DETECTOR, ENCODER, SAMPLES

pytestmark = pytest.mark.slow
SCREENS = pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "390 px"])
CASES = {
    "rewritten": (ENCODER, {"profile": "galaxy-a56"}),
    "fleet": (ENCODER, {"inputs": SAMPLES}),
    "tuning": (DETECTOR, {"devices": "GPU", "overrides": EAGER}),
    "stream": (DETECTOR, {"objective": "throughput", "overrides": {"NPU.count": 2}}),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By case: the outcome, what the terminal says, and the findings of `explain`."""
    folder, known = tmp_path_factory.mktemp("story"), {}

    def make(case):
        model, settings = CASES[case]
        settings = settings | ({} if case == "stream" else {"deploy": folder / "fast.tflite"})
        if case == "tuning":
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PATH", f"{StandInPhone(folder / 'p').folder}:{os.environ['PATH']}")
                outcome = tac_opt.tune_outcome(model, settings | {"target": "adb"})
        else:
            outcome = tac_opt.solve_outcome(model, settings)
        console = Console(file=io.StringIO(), width=400)
        if outcome.plan.deploy:
            print_brief(outcome.plan, None, console)
        else:
            print_summary(outcome, console)
        return outcome, console.file.getvalue(), tac_opt.explain(model, **settings).explanation

    return lambda case: known.get(case) or known.setdefault(case, make(case))


def tab_to(page, selector):
    for _ in range(200):
        page.keyboard.press("Tab")
        if page.evaluate("(wanted) => document.activeElement.matches(wanted)", selector):
            return
    pytest.fail(f"Tab never reaches {selector}")


@SCREENS
@pytest.mark.parametrize("case", CASES)
def test_it_names_what_explain_names_with_the_terminals_figures(made, visit, case, screen):
    outcome, shown, found = made(case)
    page, plan = visit(outcome, **screen), outcome.plan
    entries = texts(page, "#refused li")
    assert found.removed
    for each in (*found.removed, *found.causes):
        words = [each.device, each.cause, *each.types, *getattr(each, "rewrites", ())]
        assert any(all(word in entry for word in words) for entry in entries), words
    if plan.deploy:
        times, ratio = re.search(r"([\d.]+ → [\d.]+ ms) +([\d.]+×)", shown).groups()
        assert texts(page, "#times dd")[0] == ratio
        assert texts(page, "#times dd")[1].startswith(times)
        for part in ("#greedy", "#next-step", "#checks strong"):
            assert page.inner_text(part) in shown
    else:
        periods = re.findall(r"^(?:optimal|cpu|greedy !?) +([\d,.]+) ", shown, re.M)
        assert periods == texts(page, "#costs .total")[:3]
    for row in page.locator("#fleet tbody tr").all()[::2]:
        phone, (_, before, after, ratio, _) = row.inner_text().split()[0], texts(row, ".number")
        assert re.search(rf"{phone} +{before} → {after} ms +{ratio}", shown)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    tab_to(page, "#refused a")
    page.keyboard.press("Enter")
    assert "refuses it" in page.inner_text("#details")
    assert "→" in page.inner_text("#details .shapes")


@SCREENS
def test_each_change_shows_its_ops_and_the_code_is_copied_by_keyboard(made, visit, screen):
    outcome = made("fleet")[0]
    page = visit(outcome, **screen, permissions=["clipboard-read", "clipboard-write"])
    assert "the GPU takes 24 more ops" in page.inner_text("#changes details[open] summary")
    before, after = (side.inner_text() for side in page.locator("#changes [open] ol").all())
    assert ("[3,1,4,512,32]" in before, "[3,1,4,512,32]" in after) == (True, False)
    tab_to(page, "#changes details:has(small:is(*)):not([open]) summary")
    page.keyboard.press("Enter")
    assert page.locator("#changes details[open]").count() == 2
    band = page.locator("#ranges .scale").first.bounding_box()
    stored, repaired = (d.bounding_box()["x"] for d in page.locator(".scale .dot").all()[:2])
    assert repaired < band["x"] + band["width"] * (10 + 4.82) / 20 < stored  # at 65,504
    tab_to(page, "button.copy")
    page.keyboard.press("Enter")
    page.wait_for_selector("button.copy:text('Copied')")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == outcome.plan.deploy.snippets["Kotlin"]


def test_it_opens_on_a_feasible_baseline_and_marks_what_never_runs(made, visit):
    outcome = made("fleet")[0]
    page, plan = visit(outcome), outcome.plan
    assert not plan.baselines["greedy"].feasible
    assert plan.baselines[page.input_value("#baseline")].feasible
    gone = next(op.index for op in plan.ops if "never runs" in op.reason)
    page.keyboard.press("/")
    page.keyboard.type(f"op {gone}\n")
    assert page.locator("#ops tbody tr").count() == page.locator("#ops .gone").count() == 1
    assert "never runs" in page.locator("#plan-pane .selected.gone").text_content()
    page.reload()
    assert page.inner_text("#details strong").startswith(f"{gone} ")


@SCREENS
def test_a_stream_shows_periods_and_its_limiting_stage(made, visit, screen):
    outcome, shown, _ = made("stream")
    page, plan = visit(outcome, **screen), outcome.plan
    assert max(plan.loads, key=plan.loads.get) in page.inner_text("#bottleneck")
    assert page.inner_text("#bottleneck") in shown
    assert f"period {plan.period:.1f}" in page.inner_text("#plan-pane h3")
    own, cpu = (bar.bounding_box()["width"] for bar in page.locator("#costs .bar i").all()[:2])
    assert own / cpu == pytest.approx(plan.period / plan.baselines["cpu"].period, rel=0.05)
    assert all(function.name in page.inner_text("#stages") for function in plan.functions)
    assert page.locator(".track i").first.evaluate("(i) => getComputedStyle(i).fontSize") == "12px"
    for row in page.locator("#costs tbody tr").all():
        label, total = (row.locator(cell).bounding_box() for cell in ("th", ".total"))
        assert label["x"] + label["width"] <= total["x"] + 1


def test_back_returns_from_a_loops_body_whose_heading_has_its_own_total(visit):
    page, plan = visit(solved("loops")), solved("loops").plan
    page.locator("#ops .calls a").last.press("Enter")
    body = int(page.input_value("#subgraph"))
    own = sum(f.cost + f.overhead for f in plan.functions if f.subgraph == body)
    heading = re.search(r"([\d,.]+) µs in this subgraph", page.inner_text("#plan-pane h3"))
    assert float(heading[1].replace(",", "")) == pytest.approx(own, rel=0.01)
    page.go_back()
    page.wait_for_function("document.getElementById('subgraph').value === '0'")
    assert body != 0


def test_a_tuning_gives_the_measured_reason_for_the_cpu(tmp_path, monkeypatch, visit):
    (phone := StandInPhone(tmp_path / "phone")).takes(cpu=2000, gpu=104_000)
    monkeypatch.setenv("PATH", f"{phone.folder}:{os.environ['PATH']}")
    settings = {"deploy": tmp_path / "a.tflite", "target": "adb", "devices": "GPU"}
    said = visit(tac_opt.tune_outcome(ENCODER, settings)).inner_text("main")
    assert "the fastest file with an accelerator (delegate:GPU) took 52.0 times as long" in said
    assert "less than one launch" not in said
