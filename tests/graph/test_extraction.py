from random import Random

import numpy as np
import pytest

from tac_opt.graph.extraction import extract, interfaces
from tac_opt.model import Model
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.writer import model_bytes
from testkit.graphs import random_graph


@pytest.mark.parametrize("seed", range(20))
def test_two_extracted_halves_compute_the_whole(seed):
    random = Random(seed)
    graph = random_graph(random, 8)
    model, cut = Model([graph]), random.randint(1, 7)
    values = {t: random_array(t.dtype, t.shape, np.random.default_rng(seed)) for t in graph.inputs}
    expected = CpuModel(model_bytes(model))(list(values.values()))
    halves = [graph.ops[:cut], graph.ops[cut:]]
    for ops, (inputs, outputs) in zip(halves, interfaces(graph, halves), strict=True):
        piece = CpuModel(model_bytes(extract(model, ops, outputs)))
        values.update(zip(outputs, piece([values[tensor] for tensor in inputs]), strict=True))
    for tensor, value in zip(graph.outputs, expected, strict=True):
        np.testing.assert_allclose(values[tensor], value, atol=1e-6)
