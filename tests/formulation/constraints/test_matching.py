"""Many filters and pins on many ops."""

import re

import pytest

from tac_opt.base import Clock, TimeLimitError
from tac_opt.formulation.constraints.loading import read_rules
from tac_opt.formulation.constraints.patterns import match_names, read_pattern
from tac_opt.formulation.constraints.rules import Effort
from tac_opt.graph.dataflow import trace
from tac_opt.hardwares.profile import load_profile
from tac_opt.tflite.reader import read_model
from testkit.graphs import chain

NAMES = [f"net/block_{n}/conv" + f";net/block_{n // 2}/bias" * (n % 3 == 0) for n in range(2000)]
PATTERNS = [f"block_{n}[0-4]?/(conv|bias)$" for n in range(1000)]
DEVICES = load_profile("tac").select(["GPU"])


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return trace(read_model(chain(folder, *["ABS"] * len(NAMES), names=NAMES)))


def as_filters(patterns, folder):
    lines = (f'tac_filters {{ op_filter {{ op_name_pattern: "{p}" }} }}\n' for p in patterns)
    (folder / "f.pbtxt").write_text("".join(lines))
    return {"filters": folder / "f.pbtxt"}


def as_pins(patterns, _):
    return {"pins": [f"name:{pattern}=CPU" for pattern in patterns]}


@pytest.mark.parametrize("settings", [as_filters, as_pins])
def test_patterns_matched_together_select_what_each_does_alone(flow, settings, tmp_path):
    patterns = [*PATTERNS, "bias$", "^net", PATTERNS[0]]
    rules = read_rules(flow, DEVICES, settings(patterns, tmp_path), Clock())
    for number in (*range(0, 1000, 17), -3, -2, -1):
        rule, search = rules[number], re.compile(patterns[number]).search
        assert rule.selected == [n for n, name in enumerate(NAMES) if search(name)]
        assert rule.joined == [
            n for n in rule.selected if not all(map(search, NAMES[n].split(";")))
        ]


def test_a_huge_pattern_matches_beside_small_ones():
    patterns = [read_pattern(text, "a test", Effort()) for text in ("a", r"\pL{40}", "b", "1")]
    found = match_names(patterns, ["a" * 40, "b1"], Effort())
    assert [found[pattern].selected for pattern in patterns] == [[0], [0], [1], [1]]


@pytest.mark.parametrize("settings", [as_filters, as_pins])
def test_an_expired_clock_stops_a_great_many_patterns_but_not_a_few(flow, settings, tmp_path):
    interrupted = Clock()
    interrupted.interrupt()
    for clock in (Clock(0), interrupted):
        with pytest.raises(TimeLimitError, match=r"filters and pins.*--time-limit"):
            read_rules(flow, DEVICES, settings(PATTERNS, tmp_path), clock)
    few = settings(PATTERNS[:50], tmp_path)
    assert read_rules(flow, DEVICES, few, Clock(0)) == read_rules(flow, DEVICES, few)


def test_a_pin_for_every_op_needs_no_time(flow):
    pins = [f"index:{n}=CPU" for n in range(len(NAMES))]
    rules = read_rules(flow, DEVICES, {"pins": pins}, Clock(0))
    assert [rule.selected for rule in rules] == [[n] for n in range(len(NAMES))]
