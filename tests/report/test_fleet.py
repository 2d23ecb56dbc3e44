"""The table of the phones that share a file, in the terminal and on the page."""

import io
from dataclasses import replace

import pytest
from msgspec import structs
from rich.console import Console

from tac_opt.api import solve_outcome
from tac_opt.backends.app_code import app_lines, chosen_language
from tac_opt.report.deployment import print_deployment
from tac_opt.schemas.fleet import FleetScore, Growth, Member
from testkit.graphs import chain
from tests.report.pages import IS_SEEN, PHONE, texts


def member(phone, runtime, wanted, before, after, alone, **fields):
    return Member(
        profile=phone,
        runtime=runtime,
        accelerators=[*wanted.split(), "CPU"],
        total=after,
        input_total=before,
        best_total=alone,
        input_accelerators=["CPU"],
        **{"threads": 4, "socs": [phone.upper()], **fields},
    )


FLEET = [
    member("galaxy-s25", "compiled-model", "NPU", 24_000, 1_500, 1_400),
    member("pixel-9", "compiled-model", "GPU", 36_000, 12_000, 12_000, weight=2),
    member("galaxy-a56", "interpreter", "", 2_468_000, 1_234_000, 1_200_000),
]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    settings = {"profile": "galaxy-s25", "deploy": folder / "a.tflite", "check": False}
    return solve_outcome(chain(folder, "ABS"), settings)


def shared_by(outcome, members=FLEET, status="optimal", **changes):
    deployed = {
        "file": "a.tflite",
        "accelerators": members[0].accelerators,
        "runtimes": list(dict.fromkeys(each.runtime for each in members)),
        "snippets": app_lines("a.tflite", members, True),
        "gpu_precision": "float32",
        "cost_of_one_file": None,
        "growth": None,
    }
    deploy = structs.replace(outcome.plan.deploy, **deployed | changes)
    score = FleetScore(mean=1.025, lower_bound=1.0129, input_mean=6.3)
    return structs.replace(
        outcome.plan, fleet=members, fleet_score=score, status=status, deploy=deploy
    )


def printed(plan):
    print_deployment(plan, Console(file=(text := io.StringIO()), width=80))
    return text.getvalue()


def said(plan):
    return " ".join(printed(plan).split())


def languages(plan):
    return [line[:-1] for line in printed(plan).split("\n") if line[:-1] in plan.deploy.snippets]


def test_each_row_is_one_line_of_a_terminal(alone):
    rows = [" ".join(line.split()) for line in printed(shared_by(alone)).split("\n")]
    assert rows[1] == "phone runtime ask for before after faster alone"
    assert rows[3:7] == [
        "galaxy-s25 compiled-model NPU+CPU×4 24.0 1.5 16.0× 1.4",
        "pixel-9 compiled-model GPU f32+CPU×4 36.0 12.0 3.00× 12.0",
        "galaxy-a56 interpreter CPU×4 2,468 1,234 2.00× 1,200",
        "×N: the CPU's threads; f32: float32",
    ]


def test_a_long_name_costs_no_figure_and_stays_text(alone):
    name = "[bold]\x1b" + "x" * 20
    text = printed(shared_by(alone, [member(name, "compiled-model", "NPU GPU", 9e7, 8e7, 7e7)]))
    assert "\x1b" not in text
    assert "[bold]" in text.split("\n")[3]
    assert text.split("\n")[3].split()[-4:] == ["90,000", "80,000", "1.12×", "70,000"]


def test_the_mean_is_called_optimal_only_when_proved(alone):
    proved, unproved = said(shared_by(alone)), said(shared_by(alone, status="feasible"))
    assert "1.025 times as long as with its own file (the input: 6.30), which is optimal" in proved
    assert "the lower bound is 1.012." in unproved
    assert "optimal" not in unproved


def test_nothing_is_said_of_all_phones_that_holds_for_the_first(alone):
    text = said(shared_by(alone))
    assert "Times are estimates, in ms" in text
    assert "describes the first row: galaxy-s25, compiled-model." in text
    assert "are optional" in text
    assert not [each for each in ("Ask for NPU", "must ship", "separate ones") if each in text]
    assert "libraries" not in said(shared_by(alone, FLEET[1:]))


def test_the_limit_on_growth_and_the_flag_that_lifts_it(alone):
    loose = said(shared_by(alone, growth=Growth(3_000_000, 4_750_000)))
    assert "limited to 4.8 MB (the input: 3.0 MB)." in loose
    assert "--max-growth" not in loose
    tight = shared_by(alone, growth=Growth(3_000_000, 4_750_000, 10_000_000, 0.2))
    assert "10.0 MB would save 20.0% of the mean; --max-growth 3.34 allows it." in said(tight)
    assert "20.0% of the total" in said(structs.replace(tight, fleet=[], fleet_score=None))


def test_the_terminal_has_the_code_for_the_fleets_first_platform(alone):
    def language(members):
        plan = shared_by(alone, members)
        return chosen_language(plan.deploy.snippets, None, plan.platforms)

    iphone = member("iphone", "interpreter", "GPU", 2, 1, 1, platform="ios")
    assert language(FLEET) == "Kotlin"
    assert language(FLEET[2:]) == "Kotlin (Interpreter)"
    assert language([iphone, *FLEET]) == "Swift"
    assert language([member("pixel-9", "web", "GPU", 2, 1, 1)]) == "JavaScript"
    assert languages(shared_by(alone)) == [*shared_by(alone).deploy.snippets]


@pytest.mark.slow
def test_the_page_has_the_table_and_all_code_within_a_phones_width(alone, visit):
    name = "<b>" + "x" * 70
    plan = shared_by(alone, [*FLEET, member(name, "web", "GPU", 9e7, 8e7, 7e7)])
    page = visit(replace(alone, plan=plan), **PHONE)
    assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
    assert texts(page, "#fleet tbody tr:nth-child(2) > *") == [
        "pixel-9 compiled-model",
        "40.0%",
        "GPU in float32 + CPU, 4 threads before: CPU, 4 threads",
        *["36.0", "12.0", "3.00×", "12.0"],
    ]
    last = page.locator("#fleet tbody tr").last
    last.evaluate("row => row.scrollIntoView({ block: 'center' })")
    assert name in last.inner_text()
    assert last.locator("th, td").evaluate_all(f"cells => cells.every({IS_SEEN})")
    assert texts(page, "#deployment summary") == list(plan.deploy.snippets)
