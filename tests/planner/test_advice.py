"""The accelerated share, its gate, and what a plan that accelerates nothing says."""

import pytest

import tac_opt
from testkit import cases
from testkit.graphs import Graph, chain
from tests.resources import DETECTOR, network


@pytest.fixture
def two_convolutions(tmp_path):
    """The second has three times the arithmetic, and a large copy follows it."""
    graph = Graph()
    x = graph.conv(graph.conv(graph.input([1, 64, 64, 32]), 32), 96)
    graph.op("TRANSPOSE", x, graph.ints(0, 2, 1, 3))
    return graph.save(tmp_path)


def test_the_share_counts_arithmetic_and_not_ops(two_convolutions):
    def share(*pins):
        return tac_opt.solve(two_convolutions, pins=pins).accelerated

    assert share("index:0=CPU", "index:1-2=GPU") == 0.75
    assert share("index:0=NPU", "index:1=CPU", "index:2=GPU") == 0.25
    assert share("index:0-1=NPU", "index:2=CPU") == 1
    assert share("index:0-2=CPU") == 0


@pytest.mark.parametrize(
    ("bound", "code"), [(0, 0), (75, 0), (75.1, 5), (100, 5), (101, 2), (-1, 2), ("nan", 2)]
)
def test_the_gate(command, two_convolutions, tmp_path, bound, code):
    flags = ["--pin", "index:0=CPU", "--json", tmp_path / "p", "--fail-below-accelerated", bound]
    result = command("solve", two_convolutions, *flags)
    assert (result.exit_code, (tmp_path / "p").exists()) == (code, code != 2)
    assert ("arithmetic, 75.0%, is below" in result.stderr) == (code == 5)


def test_only_this_gate_notices_that_everything_fell_to_the_cpu(command):
    flags = ["--profile", "ethos-u55", "--fail-above-partitions", 1]
    assert command("solve", DETECTOR, *flags).exit_code == 0
    assert command("solve", DETECTOR, *flags, "--fail-below-accelerated", 1).exit_code == 5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"profile": "ethos-u55"}, "Quantizing the model would change that"),
        ({"profile": "coral"}, "--calibration"),
        ({"devices": "NPU", "overrides": {"NPU.chip": "SM7325"}}, "or quantize the model"),
        ({"pins": ["name:.=CPU"]}, "Filters and pins hold 100% of the arithmetic"),
        ({"max_partitions": 0}, "Raising the limits"),
        ({"overrides": {"CPU.op_cost_scale": 1e-4}}, "less than one launch on the NPU"),
    ],
)
def test_it_says_what_would_change_that(two_convolutions, settings, words):
    plan = tac_opt.solve(two_convolutions, **settings)
    assert plan.accelerated == 0
    assert any(words in note for note in plan.notes), plan.notes


def test_it_names_the_ops_that_cut_the_model(tmp_path):
    model = network("shufflenet_v2_x0_5", tmp_path)
    note = tac_opt.solve(model, devices="GPU", rewrites=False).notes[1]
    assert "The GPU refuses 48 ops (RESHAPE, TRANSPOSE)" in note
    assert "rank 5, above 4. To change that, merge or drop axes" in note


def test_transfers_that_outweigh_the_work(tmp_path):
    notes = tac_opt.solve(cases.cheap_op_on_large_tensors().save(tmp_path)).notes
    assert "--io-device" in notes[1]


def test_an_accelerated_plan_gets_no_advice(two_convolutions, tmp_path):
    assert tac_opt.solve(two_convolutions).notes == []
    assert tac_opt.solve(chain(tmp_path, "ABS"), devices="CPU").notes == []
