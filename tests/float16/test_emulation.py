"""The emulation of a GPU's sums, against real float16."""

import numpy as np
import pytest

from testkit.graphs import Graph
from testkit.outliers import number, save_samples
from tests.float16.judging import calls_of, deploy

SHAPE, WIDTH = (1, 32, 1024), 64


def layer(graph, bias=0.0, **options):
    weights = number(graph.random.normal(0, SHAPE[-1] ** -0.5, (WIDTH, SHAPE[-1])))
    inputs = graph.input(SHAPE), weights, number(np.full(WIDTH, bias))
    shape = (*SHAPE[:-1], WIDTH)
    return graph.op("FULLY_CONNECTED", *inputs, shape=shape, keep_num_dims=True, **options)


def against_its_mean(graph):
    y = layer(graph)
    mean = graph.op("MEAN", y, graph.ints(1), shape=(1, 1, WIDTH), keep_dims=True)
    graph.op("ADD", graph.op("MUL", graph.op("SUB", y, mean), number(100)), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (layer, 32),
        (lambda graph: layer(graph, bias=8), 32),
        (lambda graph: layer(graph, fused_activation_function=1), 32),
        (against_its_mean, 1),
    ],
    ids=["plain", "a large bias", "rectified", "equal rows"],
)
def test_the_emulated_error_is_near_the_real_one(build, rows, tmp_path, real_error):
    def draw(random):
        return np.broadcast_to(random.normal(size=(1, rows, SHAPE[-1])), SHAPE).astype("f4")

    build(graph := Graph())
    model, samples = graph.save(tmp_path), save_samples(tmp_path, seed=1, input0=draw)
    plan = deploy(model, samples, gpu_precision="float16", rewrites=False, check=False)
    real = real_error(model, plan.deploy.file, calls_of(samples))
    assert real / 1.5 < plan.float16.as_planned.error < real * 1.5
