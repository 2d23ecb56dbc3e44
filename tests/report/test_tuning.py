"""Trials and faults, in the terminal and on the page."""

import io
import os

import pytest
from rich.console import Console

import tac_opt
from tac_opt.report.tuning import print_tuning
from testkit.faulty_models import EAGER
from testkit.graphs import chain
from testkit.stand_in_phone import StandInPhone
from tests.report.pages import PHONE, texts

pytestmark = pytest.mark.slow
NAME = "poison <img src=x>[red]\x1b"


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{StandInPhone(tmp_path / 'phone').folder}:{os.environ['PATH']}")
    model = chain(tmp_path, "ABS", "TANH", "ABS", "TANH", names=[*"abc", NAME])
    settings = {"deploy": tmp_path / "a.tflite", "target": "adb:R5CX", "overrides": EAGER}
    return tac_opt.tune_outcome(model, settings)


def test_the_terminal_has_predicted_beside_measured(outcome):
    print_tuning(
        outcome.plan, outcome.plan.tuning, Console(file=(shown := io.StringIO()), width=200)
    )
    rows = [line.split() for line in shown.getvalue().splitlines()]
    predicted = f"{outcome.plan.tuning.trials[0].predicted:,.0f}"
    assert ["cpu", "CPU", predicted, "9,000", "0.0%", "unchecked"] in rows
    assert "<img src=x>[red]" in shown.getvalue()
    assert "\x1b" not in shown.getvalue()


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_the_page_has_predicted_beside_measured(outcome, visit, screen):
    page, trials = visit(outcome, **screen), outcome.plan.tuning.trials
    assert texts(page, "#trials tbody th") == [trial.name for trial in trials]
    assert texts(page, "#trials tbody tr:first-child .number")[:2] == [
        f"{trials[0].predicted:,.0f}",
        "9,000",
    ]
    assert texts(page, "#trials .winner .number")[1] == "2,000"
    assert "<img src=x>" in texts(page, "#faults p")[0]
    assert texts(page, "#faults pre")[0].endswith("--target adb:R5CX")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
