"""The numpy gradients, against differences of LiteRT's own results."""

import numpy as np
import pytest

from tac_opt.model import Model, Tensor
from tac_opt.runtime.gradients import Backward
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.writer import model_bytes
from testkit.graphs import Graph

SHAPE = (1, 7, 6, 4)
HALVED = {"stride_h": 2, "stride_w": 2}
POOL = {"filter_height": 3, "filter_width": 3, "padding": 1, "shape": (1, 3, 2, 4), **HALVED}


def layer(g, kind, x, weights, shape, **options):
    return g.op(kind, x, g.weights(weights), g.weights(shape[-1:]), shape=shape, **options)


CASES = {
    "convolution": lambda g, x: g.conv(x, 5, fused_activation_function=1),
    "strided": lambda g, x: layer(g, "CONV_2D", x, (5, 3, 3, 4), (1, 4, 3, 5), **HALVED),
    "dilated": lambda g, x: g.conv(x, 5, dilation_h_factor=2, dilation_w_factor=3),
    "depthwise": lambda g, x: layer(
        g, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 4), (1, 4, 3, 4), depth_multiplier=1, **HALVED
    ),
    "dense": lambda g, x: layer(g, "FULLY_CONNECTED", x, (3, 4), (42, 3)),
    "matmul": lambda g, x: g.op("BATCH_MATMUL", x, x, shape=(1, 7, 6, 6), adj_y=True),
    "maximum": lambda g, x: g.op("MAX_POOL_2D", x, **POOL),
    "average": lambda g, x: g.op("AVERAGE_POOL_2D", x, **POOL),
    "mean": lambda g, x: g.op("MEAN", x, g.ints(1, -1), shape=(1, 6)),
    "softmax": lambda g, x: g.op("SOFTMAX", x, beta=2.0),
    "broadcast": lambda g, x: g.op("DIV", g.weights((3, 1, 1, 1)), x, shape=(3, 7, 6, 4)),
    "root": lambda g, x: g.op("RSQRT", x),
    "transpose": lambda g, x: g.op("TRANSPOSE", x, g.ints(0, 2, 3, 1), shape=(1, 6, 4, 7)),
    "join": lambda g, x: g.op("CONCATENATION", x, x, shape=(1, 7, 12, 4), axis=2),
    "slice": lambda g, x: g.op(
        "SLICE", x, g.ints(0, 1, 2, 0), g.ints(1, 3, 2, 4), shape=(1, 3, 2, 4)
    ),
    "pad": lambda g, x: g.op(
        "PAD",
        x,
        Tensor.constant("p", np.int32([[0, 0], [2, 1], [0, 0], [0, 0]])),
        shape=(1, 10, 6, 4),
    ),
}


def one_op(build):
    g = Graph()
    build(g, g.input(SHAPE))
    running = CpuModel(model_bytes(Model([g.finish()])))
    return g.subgraph.ops[0], g.subgraph.inputs[0], lambda x: running([x.astype("f")])[0]


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_predicts_a_small_change(name):
    (op, source, run), random = one_op(CASES[name]), np.random.default_rng(0)
    x, step = random.uniform(0.5, 2, SHAPE).astype("f"), random.normal(0, 1e-4, SHAPE)
    back = Backward({source: x, op.outputs[0]: run(x)}, random)
    probe = back.signs(op.outputs[0].shape, 1)
    parts = back.through(op, [back.before_clamp(op, probe)])
    predicted = sum(np.sum(part * step) for tensor, part in parts if tensor is source)
    assert predicted == pytest.approx(np.sum(probe * (run(x + step) - run(x - step))) / 2, rel=0.03)


@pytest.mark.parametrize("name", ["strided", "dilated", "depthwise", "dense"])
def test_a_layer_with_its_own_weights_gives_its_result(name):
    (op, source, run), random = one_op(CASES[name]), np.random.default_rng(0)
    x = random.normal(size=SHAPE).astype("f")
    found = Backward({source: x, op.outputs[0]: run(x)}, random).with_weights(
        op, op.inputs[1].values()
    )
    np.testing.assert_allclose(found + op.inputs[2].values(), run(x), atol=1e-4)


def test_an_op_without_a_rule_keeps_relative_noise():
    op, source, run = one_op(lambda g, x: g.op("L2_NORMALIZATION", x))
    x = np.full(SHAPE, 100, "f")
    back = Backward({source: x, op.outputs[0]: run(x)}, np.random.default_rng(0))
    ((_, gradient),) = back.through(op, [np.ones(SHAPE, "f")])
    np.testing.assert_allclose(np.abs(gradient), 0.5 / 100, rtol=1e-5)
