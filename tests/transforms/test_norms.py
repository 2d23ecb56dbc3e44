"""`RescaleNorm`, against the interpreter."""

from random import Random

import numpy as np
import pytest

from tac_opt.checking.reference_forms import as_on_gpu
from tac_opt.graph.dataflow import trace
from tac_opt.model import Model
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.cleanup import clean_up
from testkit.faulty_models import constant
from testkit.graphs import Graph

ROW = (3, 1)


def norm(r, between=lambda graph, variance: variance):
    graph = Graph()
    x, kind = graph.input((3, 8)), r.choice(["SQUARE", "MUL", "POW", "SQUARED_DIFFERENCE"])
    other = {"MUL": [x], "POW": [constant(2)], "SQUARED_DIFFERENCE": [constant([5] * 8)]}
    squares = graph.op(kind, x, *other.get(kind, []))
    total = graph.op(r.choice(["MEAN", "SUM"]), squares, graph.ints(1), shape=(3,))
    variance = graph.op("RESHAPE", total, graph.ints(*ROW), shape=ROW)
    if r.random() < 0.5:
        variance = graph.op(r.choice(["MUL", "DIV"]), variance, constant(0.7))
    floored = graph.op(r.choice(["ADD", "MAXIMUM"]), between(graph, variance), constant([1e5]))
    root = r.choice(["RSQRT", "SQRT"])
    graph.op("MUL" if root == "RSQRT" else "DIV", x, graph.op(root, floored))
    return Model([graph.finish()])


def rescaled(model, overflowing=(0,), protected=()):
    flow, op_map = clean_up(trace(model), protected, lambda _: None, None, overflowing)
    return flow.model, any("RescaleNorm" in names for names in op_map.changes.values())


def output(model, x, float16=False):
    on_gpu = set(model.subgraphs[0].ops)
    return CpuModel(model_bytes(as_on_gpu(model, on_gpu, float16)))([x])[0]


@pytest.mark.parametrize("seed", range(24))
def test_it_keeps_the_numbers_and_brings_them_into_float16(seed):
    model = norm(Random(seed))
    x = np.random.default_rng(seed).uniform(-900, 900, (3, 8)).astype(np.float32)
    (new, is_changed), expected = rescaled(model), output(model, x)
    assert is_changed
    np.testing.assert_allclose(output(new, x), expected, rtol=1e-6)
    np.testing.assert_allclose(output(new, x, float16=True), expected, rtol=0.02, atol=0.01)
    assert not np.allclose(output(model, x, float16=True), expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    "between",
    [
        lambda g, v: (g.op("NEG", v), v)[1],
        lambda g, v: g.op("ADD", v, g.input(ROW)),
        lambda g, v: g.op("MUL", v, constant(2), fused_activation_function=3),
        lambda g, v: g.op("DIV", constant([[2]] * 3), v),
        lambda g, v: g.op("LOG", v),
    ],
    ids=["another reader", "a computed term", "a clamp", "a reciprocal", "another op"],
)
def test_it_leaves_what_would_not_scale(between):
    assert not rescaled(norm(Random(0), between))[1]


def test_it_leaves_norms_that_are_in_range_or_protected():
    assert not rescaled(norm(Random(0)), overflowing=())[1]
    assert not rescaled(norm(Random(0)), protected=[1])[1]
