"""Marks leave results alone, and the real accelerator refuses them."""

from dataclasses import replace

import numpy as np
import pytest

from tac_opt.backends import mark_ops as forms
from tac_opt.backends.gpu.claims import views_of
from tac_opt.backends.gpu.lifting import lifted
from tac_opt.base.isolation import run_isolated
from tac_opt.model import OPEN, Model, Subgraph, Tensor
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.releases import oldest_runtime
from tac_opt.tflite.writer import model_bytes
from testkit.deployed_files import on_real_gpu
from testkit.graphs import Graph, save
from testkit.op_zoo import as_model, tensor, zoo
from testkit.rank_five_gpu import on_rank_five_gpu
from testkit.real_tools import device_with
from tests.resources import require_gpu

VIEWS = views_of(device_with("gpu-accelerator"))


def is_claimed(op):
    return any(view(op) for view in VIEWS)


def run(ops, inputs, outputs, values, name="main"):
    return CpuModel(model_bytes(Model([Subgraph(name, ops, inputs, outputs)])))(values)


@pytest.mark.parametrize("dtype", ["float32", "qint8", "quint8", "qint16", "int32", "bool"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3, 4)])
def test_a_fence_returns_its_input(dtype, shape):
    source = tensor(dtype, shape)
    ops, value = forms.fence(source), random_array(source.dtype, shape, np.random.default_rng(0))
    assert not any(map(is_claimed, ops))
    np.testing.assert_array_equal(
        run(ops, [source], [*ops[-1].outputs], [value])[0], value, strict=True
    )


@pytest.mark.parametrize(
    ("signature", "resized"),
    [((), (5, 3, 4)), ((1, OPEN, 4), (1, 7, 4)), ((OPEN, OPEN, 4), (2, 7, 4))],
)
def test_a_fence_lets_the_app_resize_its_input(signature, resized):
    source = Tensor("x", "float32", (1, 3, 4), shape_signature=signature)
    ops, value = forms.fence(source), np.random.default_rng(0).random(resized, np.float32)
    assert not any(map(is_claimed, ops))
    np.testing.assert_array_equal(
        run(ops, [source], [*ops[-1].outputs], [value])[0], value, strict=True
    )


def test_a_fence_trusts_no_shape_that_may_stand_for_an_unknown_one():
    source, value = Tensor("x", "float32", ()), np.ones((2, 3), np.float32)
    ops = forms.fence(source)
    assert run(ops, [source], [*ops[-1].outputs], [value])[0].shape == (2, 3)


def check_lifts(name):
    random, kinds = np.random.default_rng(0), set()
    for op in zoo():
        if not (VIEWS[0](op) and (lift := lifted(op, {}))):
            continue
        graph = as_model([op]).subgraphs[0]
        values = [random_array(t.dtype, t.shape, random) for t in graph.inputs]
        values = [own + (own == 0) for own in values] if op.type == "DIV" else values
        if any(t.dtype in ("int8", "uint8") and not t.is_quantized for t in graph.inputs):
            continue  # no kernel has such a type, and some abort on it
        try:
            (expected,) = run([op], graph.inputs, graph.outputs, values, name)
        except RuntimeFailure:
            continue
        if expected.shape != op.outputs[0].shape:
            continue  # the zoo has malformed ops too
        (actual,) = run(lift.ops, graph.inputs, graph.outputs, values, name)
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=op.type, strict=True)
        assert not any(map(is_claimed, lift.ops))
        kinds.add(op.type)
    return kinds


@pytest.mark.slow
@pytest.mark.parametrize("name", ["main", "VALIDATION:without XNNPACK"])
def test_every_lifted_op_of_the_zoo_gives_the_same_results(name):
    kinds = run_isolated(check_lifts, name, seconds=300)
    assert kinds == {"CONCATENATION", "FULLY_CONNECTED", "RESHAPE", "TRANSPOSE"}


@pytest.mark.slow
def test_the_cpu_loads_each_raised_version_and_the_accelerator_refuses_it(tmp_path):
    require_gpu()
    later = {}
    for op in zoo():
        is_float = all(t.dtype == "float32" or t.is_constant for t in op.operands)
        is_float &= op.type != "CONV_2D" or op.input(2) is not None  # the CPU needs a bias
        if op.type not in later and is_float and VIEWS[0](op):
            later[op.type] = forms.outdated(op, is_claimed)
    ops = list(filter(None, later.values()))
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"} <= {op.type for op in ops}
    for gpu in (on_real_gpu, on_rank_five_gpu):
        assert gpu(save(as_model(ops), tmp_path), None).partitions == 0


def test_the_oldest_runtime_follows_op_versions():
    graph = Graph()
    graph.conv(graph.input((1, 4, 4, 4)), 4)
    model = Model([graph.finish()])
    assert oldest_runtime(model) == (1, 5, 0)
    model.subgraphs[0].ops[0] = later = forms.outdated(graph.subgraph.ops[0], is_claimed)
    assert (later.version, oldest_runtime(model)) == (7, (2, 11, 0))
    model.subgraphs[0].ops[0] = replace(later, type="CUSTOM")
    assert oldest_runtime(model) == ()


def test_a_negative_version_is_not_counted_up_from():
    (graph := Graph()).op("ABS", graph.input([4]))
    graph.subgraph.ops[0].version = -(2**31)
    assert forms.outdated(graph.subgraph.ops[0], lambda op: op.version < 0).version == 1
