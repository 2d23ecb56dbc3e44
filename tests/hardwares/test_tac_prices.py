"""The costs that upstream's own tests assert."""

import pytest

from tac_opt.hardwares.profile import load_profile
from testkit.graphs import Graph

DEVICES = load_profile("tac").devices


def add(g):
    g.op("ADD", g.input([256, 32, 32, 3]), g.input([256, 32, 32, 3]))


def pack(g):
    g.op("PACK", g.input([100]), g.input([100]), shape=[2, 100])


def concatenation(g):
    g.op("CONCATENATION", g.input([100]), g.input([100]), shape=[200])


def reshape(g):
    g.op("RESHAPE", g.input([200]), g.ints(2, 100), shape=[2, 100])


def conv_with_bias(g):
    g.conv(g.input([256, 32, 32, 3]), 16)


def conv_without_bias(g):
    g.conv(g.input([128, 32, 32, 3]), 64, bias=False)


@pytest.mark.parametrize(
    ("build", "cpu", "gpu"),
    [
        (add, 786_432, 157_286.4),
        (pack, 100, None),
        (concatenation, 100, 40),
        (reshape, 101, 40.4),
        (conv_with_bias, 230_686_720, 46_137_344),
        (conv_without_bias, 452_984_832, 90_596_966.4),
    ],
)
def test_float_op(build, cpu, gpu):
    graph = Graph()
    build(graph)
    (op,) = graph.subgraph.ops
    assert DEVICES["CPU"].op_cost(op) == pytest.approx(cpu, rel=1e-12)
    assert DEVICES["NNAPI"].op_cost(op) == pytest.approx(cpu / 5, rel=1e-12)
    if gpu is None:
        assert "PACK" in DEVICES["GPU"].refusal(op).reason
    else:
        assert DEVICES["GPU"].op_cost(op) == pytest.approx(gpu, rel=1e-12)


def test_quantized_ops():
    g = Graph()
    weights, bias = g.weights([128, 512], "int8"), g.weights([128], "int32")
    x = g.op("FULLY_CONNECTED", g.input([384, 512], "int8"), weights, bias, shape=[384, 128])
    x = g.op("RESHAPE", x, g.ints(1, 384, 128), shape=[1, 384, 128])
    g.op("ADD", g.op("MUL", x, g.weights([128], "int8")), g.weights([128], "int8"))
    total = sum(map(DEVICES["CPU"].op_cost, g.subgraph.ops))
    assert total == pytest.approx(15_151_105, rel=1e-7)  # upstream sums in float32
