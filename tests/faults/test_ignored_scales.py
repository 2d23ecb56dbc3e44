"""Quantized ops whose CPU kernels compute on the stored integers."""

import numpy as np
import pytest

import tac_opt
from tac_opt.model import Quantization, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.transforms.precision.widen import dequantized, widen
from testkit.graphs import Graph, save
from testkit.op_zoo import as_model

VALUES = np.int8([[7, -9, 30, 2]])
DIVISOR = Tensor.constant("divisor", np.int8([3]), Quantization.of(0.05))
OPS = {
    "NEG": lambda g, x: g.op("NEG", x),
    "FLOOR_DIV": lambda g, x: g.op("FLOOR_DIV", x, DIVISOR),
    "SCATTER_ND": lambda g, x: g.op(
        "SCATTER_ND", Tensor.constant("at", np.int32([[1]])), x, g.ints(2, 4),
        shape=(2, 4), dtype="int8", quantization=x.quantization,
    ),
    "MAXIMUM": lambda g, x: g.op("MAXIMUM", x, DIVISOR),
}  # fmt: skip


@pytest.mark.parametrize("zero_point", [0, -20])
@pytest.mark.parametrize("kind", OPS)
def test_an_op_runs_in_float_only_if_that_gives_the_same(kind, zero_point, tmp_path):
    graph = Graph()
    x = graph.input(VALUES.shape, "int8", quantization=Quantization.of(0.05, zero_point))
    result = OPS[kind](graph, x)
    model, wide = graph.save(tmp_path), as_model([widen(graph.subgraph.ops[0])])
    stored = dequantized(result, CpuModel(model)([VALUES])[0])
    real = CpuModel(save(wide, tmp_path, "wide.tflite"))([dequantized(x, VALUES)])[0]
    overrides = {"CPU.op_cost_scale": 1e6, "GPU.assume_supported": [kind]}
    (op,) = tac_opt.solve(model, profile="tac", overrides=overrides).ops
    assert (op.inference_type == "FLOAT") == np.allclose(stored, real, atol=0.05)
