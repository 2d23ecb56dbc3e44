"""What releases after the first added. Like `format_1/`, `streams/` is never written again."""

from pathlib import Path

import numpy as np
import pytest

import tac_opt
from tests.released.names import names

HERE = Path(__file__).parent
KEPT = HERE / "streams"


def test_no_released_name_is_lost():
    assert set((HERE / "names.txt").read_text().splitlines()) - names() == set()


def test_a_plan_for_a_stream_opens_and_streams():
    runner = tac_opt.Runner(KEPT / "export")
    assert runner.plan.period == max(runner.plan.loads.values()) > 0
    assert {runner.plan.kind_of(function.device) for function in runner.plan.functions} == {"CPU"}
    inputs = {"input0": np.ones((1, 4, 4, 4), np.float32)}
    (streamed,) = runner.stream([inputs])
    np.testing.assert_equal(streamed, runner(inputs))


@pytest.mark.parametrize("name", ["export", "deployed.tflite"])
def test_it_still_matches_its_model(name):
    assert tac_opt.verify(KEPT / "input.tflite", KEPT / name).ok
