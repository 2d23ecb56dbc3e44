"""A constant of no elements, such as the shape of a scalar, is a constant like any other."""

import numpy as np
import pytest

from tac_opt import solve
from tac_opt.base.isolation import run_isolated
from tac_opt.model import Buffer
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.containers.opening import locate_model
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.schema import generated
from tac_opt.tflite.writer import model_bytes
from testkit.deployed_files import run_with_gpu
from testkit.graphs import Graph
from tests.resources import require_gpu, shared


def empty_constants(data):
    """By LiteRT's rule and through its bindings: a buffer with a vector makes a constant."""
    model = generated.Model.GetRootAs(data)
    graphs = map(model.Subgraphs, range(model.SubgraphsLength()))
    tensors = [graph.Tensors(n) for graph in graphs for n in range(graph.TensorsLength())]
    buffers = [(t.Name(), model.Buffers(t.Buffer())) for t in tensors if t.Buffer()]
    return [name for name, data in buffers if not (data.DataIsNone() or data.DataLength())]


@pytest.mark.parametrize("name", ["empty_constant.tflite", "llm_default.litertlm"])
def test_an_empty_constant_keeps_its_buffer(name):
    path = shared(f"cases/{name}")
    stored = empty_constants(locate_model(path).data)
    assert stored
    assert empty_constants(model_bytes(read_model(path))) == stored


@pytest.mark.parametrize("rewrites", [True, False])
def test_a_reshape_to_a_scalar_stays_on_the_gpu(tmp_path, rewrites):
    require_gpu()
    model, file = shared("cases/empty_constant.tflite"), tmp_path / "deployed.tflite"
    settings = {"devices": ["GPU"], "overrides": {"CPU.op_cost_scale": 1e6}}
    plan = solve(model, deploy=file, rewrites=rewrites, **settings)
    assert {op.device for op in plan.ops} == {"GPU"}
    inputs = [np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)]
    outputs = run_isolated(run_with_gpu, file, inputs)
    np.testing.assert_allclose(outputs, CpuModel(model)(inputs), atol=1e-5)


def test_an_empty_buffer_makes_no_constant_of_an_activation(tmp_path):
    graph = Graph()
    inputs = [graph.input([4]), graph.input([0])]
    for tensor in [*inputs, *(graph.op("ABS", x) for x in inputs)]:
        tensor.data = Buffer.of(b"")
    tensors = read_model(graph.save(tmp_path)).subgraphs[0].tensors
    assert [tensor.is_constant for tensor in tensors] == [False] * 4
