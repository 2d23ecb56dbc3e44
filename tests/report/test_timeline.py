"""The page of a plan for a stream."""

from itertools import pairwise

import pytest

from tac_opt.api import solve_outcome
from tac_opt.report.timeline import timeline
from testkit.graphs import chain
from tests.report.pages import PHONE, texts


@pytest.fixture
def outcome(tmp_path):
    settings = {"objective": "throughput", "profile": "tac", "devices": "GPU,NNAPI"}
    return solve_outcome(
        chain(tmp_path, *["NEG"] * 11, "ABS"), settings | {"overrides": {"CPU.count": 2}}
    )


def test_each_device_is_busy_for_its_load_and_each_input_passes_the_stages_in_order(outcome):
    plan, drawn = outcome.plan, timeline(outcome.plan)
    for device, bars in drawn.bars.items():
        assert sum(bar.time for bar in bars) == pytest.approx(drawn.inputs * plan.loads[device])
        assert all(one.start + one.time <= other.start for one, other in pairwise(bars))
    every = sorted((bar for bars in drawn.bars.values() for bar in bars), key=lambda bar: bar.start)
    for number in range(1, drawn.inputs + 1):
        stages = [bar for bar in every if bar.input == number]
        assert [bar.function for bar in stages] == plan.functions
        assert all(one.start + one.time <= other.start for one, other in pairwise(stages))


@pytest.mark.parametrize("screen", [{}, PHONE])
def test_the_page_draws_it_and_lists_each_functions_memory(visit, outcome, screen):
    page, plan = visit(outcome, **screen), outcome.plan
    assert set(texts(page, "#timeline .label strong")) == {
        function.device for function in plan.functions
    }
    assert page.locator("#timeline .track i").count() == timeline(plan).inputs * len(plan.functions)
    assert texts(page, "#functions tbody th") == [function.name for function in plan.functions]
    assert f"{plan.period:,.0f}" in texts(page, "#period .figure")[0]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
