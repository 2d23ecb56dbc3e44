"""A LOG is guarded for the GPU where its operand may be zero, and only there."""

import numpy as np
import pytest

import tac_opt
from tac_opt.model import Tensor
from tac_opt.runtime.engines import GpuModel
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph
from tests.resources import require_gpu

ON_GPU = {"devices": "GPU", "overrides": {"CPU.op_cost_scale": 1e6}, "check": False}


def number(value):
    return Tensor.constant("number", np.float32([value]))


def mel(g, x, least):
    bank = Tensor.constant("bank", np.linspace(least, 1, 36, dtype=np.float32).reshape(6, 6))
    return g.op("ADD", g.op("FULLY_CONNECTED", g.op("MUL", x, x), bank, None), number(1e-3))


def total(g, x):
    return g.op("SUM", g.op("EXP", x), g.ints(1), shape=(2, 1), keep_dims=True)


def shifted(g, x):
    return g.op("SUB", x, g.op("REDUCE_MAX", x, g.ints(1), shape=(2, 1), keep_dims=True))


POSITIVE = {
    "floored": lambda g, x: g.op("MAXIMUM", x, number(1e-3)),
    "softplus": lambda g, x: g.op("ADD", g.op("EXP", x), number(1)),
    "mel": lambda g, x: mel(g, x, 0),
    "reshaped": lambda g, x: g.op("RESHAPE", mel(g, x, 0), g.ints(12), shape=[12]),
    "log-sum-exp": lambda g, x: total(g, shifted(g, x)),
}
DOUBTFUL = {
    "input": lambda g, x: x,
    "relu": lambda g, x: g.op("RELU", x),
    "floored at zero": lambda g, x: g.op("MAXIMUM", x, number(0)),
    "shifted": lambda g, x: g.op("ADD", x, number(1)),
    "softmax": lambda g, x: g.op("SOFTMAX", x, beta=1.0),
    "signed weights": lambda g, x: mel(g, x, -1),
    "underflowing sum": total,
}


def guards(model, file):
    """How many the file has, once it is deployed whole."""
    assert tac_opt.solve(model, deploy=file, **ON_GPU).accelerated == 1
    return sum(op.type == "SIGN" for _, op in read_model(file).all_ops())


@pytest.mark.parametrize("name", POSITIVE | DOUBTFUL)
def test_only_a_log_that_may_meet_zero_is_guarded(name, tmp_path):
    graph = Graph()
    graph.op("LOG", (POSITIVE | DOUBTFUL)[name](graph, graph.input((2, 6))))
    assert guards(graph.save(tmp_path), tmp_path / "deployed.tflite") == (name in DOUBTFUL)


@pytest.mark.parametrize(("kind", "count"), [("LOG", 1), ("LOG_SOFTMAX", 0)])
def test_a_deployed_file_needs_no_further_guard(kind, count, tmp_path):
    graph, first, second = Graph(), tmp_path / "first.tflite", tmp_path / "second.tflite"
    graph.op(kind, graph.input((2, 6)))
    assert [guards(graph.save(tmp_path), first), guards(first, second)] == [count, count]


@pytest.mark.slow
def test_the_real_gpu_gives_minus_infinity(tmp_path):
    require_gpu()
    graph, file = Graph(), tmp_path / "deployed.tflite"
    values = np.float32([[0, -0.0, 1e-30, 0.5, 1, 3, 1e30]])
    graph.op("LOG", graph.input(values.shape))
    model = graph.save(tmp_path)
    assert guards(model, file) == 1
    (expected,) = CpuModel(model)([values])
    np.testing.assert_array_equal(CpuModel(file)([values])[0], expected)
    np.testing.assert_allclose(GpuModel(file, 1)([values])[0].ravel(), expected[0], 1e-5, 1e-6)
