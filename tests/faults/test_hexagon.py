"""Qualcomm's real compiler follows plans for ops that it would refuse, or stop on, as stored."""

from dataclasses import replace

import numpy as np
import pytest

import tac_opt
from tac_opt.export.deployment import compiled_device, deployed_model, open_compiler
from tac_opt.model import Model, Op, Subgraph, Tensor
from testkit.differential.generator import random_case, signature_of
from testkit.differential.npu import compiler_fault, on_the_npu
from testkit.differential.trial import Bench
from testkit.graphs import Graph, chain, save
from tests.faults.test_marks import EAGER, assert_same_on_the_cpu, deployed
from tests.resources import require_qualcomm

pytestmark = pytest.mark.slow
ONE = {"stride_h": 1, "stride_w": 1, "dilation_h_factor": 1, "dilation_w_factor": 1}


@pytest.fixture(autouse=True)
def _has_compiler():
    require_qualcomm()


def dilated_over_few_channels(g):
    inputs = g.input((1, 9, 9, 2)), g.weights((4, 3, 3, 2)), g.weights([4])
    options = ONE | {"dilation_h_factor": 2, "dilation_w_factor": 2}
    g.op("RELU", g.op("CONV_2D", *inputs, shape=(1, 9, 9, 4), **options))


def dilated_and_strided(g):
    inputs = g.input((1, 8, 8, 4)), g.weights((1, 3, 3, 4)), g.weights([4])
    options = dict.fromkeys(ONE, 2) | {"depth_multiplier": 1}
    g.op("DEPTHWISE_CONV_2D", *inputs, shape=(1, 4, 4, 4), **options)


def transposed_from_an_odd_size(g):
    inputs = g.ints(1, 6, 6, 4), g.weights((4, 4, 4, 4)), g.input((1, 3, 3, 4))
    g.op("TRANSPOSE_CONV", *inputs, shape=(1, 6, 6, 4), dtype="float32", stride_h=2, stride_w=2)


def bounded_by_bytes(g):
    g.op("MAXIMUM", g.input((2, 5), "int8"), g.weights((2, 5), "int8", 0.05))


def integers_with_an_activation(g):
    g.op("ADD", g.input([4], "int32"), g.input([4], "int32"), fused_activation_function=1)


def summed_backwards(g):
    g.op("CUMSUM", g.input((2, 5)), Tensor.constant("axis", np.int32(1)), reverse=True)


def sliced_along_one_axis_of_two(g):
    g.op("STRIDED_SLICE", g.input((4, 3)), g.ints(0), g.ints(4), g.ints(2), shape=(2, 3))


def split_into_one(g):
    x = g.input((2, 3))
    piece = Tensor("piece", "float32", x.shape)
    g.subgraph.ops.append(Op("SPLIT", (g.ints(0), x), (piece,), {"num_splits": 1}))


def rows_selected(g):
    x = g.input((2, 4))
    g.op("SELECT", g.input([2], "bool"), x, g.input((2, 4)), shape=x.shape, dtype=x.dtype)


def gathered_to_rank_five(g):
    indices = Tensor.constant("at", np.int32([[1], [0], [1]]))
    g.op("GATHER", g.input((2, 8, 8, 6)), indices, shape=(3, 1, 8, 8, 6))


def reshaped_from_rank_five(g):
    g.op("RESHAPE", g.input((3, 1, 1, 2, 1)), g.ints(3, 1, 2, 1), shape=(3, 1, 2, 1))


def batches_broadcast_at_rank_five(g):
    matrices = g.input((9, 7, 1, 4, 4)), g.input((1, 7, 1, 8, 4))
    g.op("BATCH_MATMUL", *matrices, shape=(9, 7, 1, 4, 8), adj_y=True)


def of_constants_alone(g):
    g.op("SPACE_TO_DEPTH", g.weights((1, 2, 2, 1)), shape=(1, 1, 1, 4), block_size=2)


@pytest.mark.parametrize(
    ("add", "has_a_form"),
    [
        (dilated_over_few_channels, True),
        (dilated_and_strided, False),
        (transposed_from_an_odd_size, True),
        (bounded_by_bytes, True),
        (integers_with_an_activation, True),
        (summed_backwards, True),
        (sliced_along_one_axis_of_two, True),
        (split_into_one, True),
        (rows_selected, True),
        (gathered_to_rank_five, True),
        (batches_broadcast_at_rank_five, False),
        (reshaped_from_rank_five, False),
        (of_constants_alone, False),
    ],
)
def test_an_op_that_the_compiler_cannot_build_as_stored(add, has_a_form, tmp_path):
    graph, file = Graph(), tmp_path / "deployed.tflite"
    add(graph)
    graph.op("ABS", graph.input([4]))
    model = graph.save(tmp_path)
    outcome = deployed(model, file, devices="NPU", overrides=EAGER)
    assert compiler_fault(outcome, file) is None
    assert_same_on_the_cpu(model, file)
    first = tac_opt.solve(model, devices="NPU", overrides=EAGER).ops[0]
    assert (first.device == "NPU") == has_a_form


def test_two_subgraphs_without_ops_do_not_crash_the_compiler(tmp_path):
    graph, file = Graph(), tmp_path / "deployed.tflite"
    graph.op("ABS", graph.input([4]))
    graphs = [graph.finish(), Subgraph("a", [], [], []), Subgraph("b", [], [], [])]
    model = save(Model(graphs, [signature_of(graphs, 0)]), tmp_path)
    assert compiler_fault(deployed(model, file, devices="NPU", overrides=EAGER), file) is None
    assert_same_on_the_cpu(model, file)


@pytest.mark.parametrize("step", ["partition", "apply"])
def test_a_plan_is_seen_to_be_followed_with_and_without_compiling(step, tmp_path):
    model, pins = chain(tmp_path, "ABS", "NEG", "TANH"), ["index:1=CPU"]
    outcome = deployed(
        model, tmp_path / "deployed.tflite", devices="NPU", overrides=EAGER, pins=pins
    )
    target = tmp_path / "compiled.tflite"
    file = replace(outcome.file, model=deployed_model(outcome))
    compiler = open_compiler(outcome, *compiled_device(outcome))
    done = compiler.compile_plan(file, "NPU", target, only_divides=step == "partition")
    assert done.partitions == 2


def test_random_graphs_compile_as_planned(tmp_path):
    with Bench(tmp_path, "NPU", on_the_npu) as bench:
        verdicts = {seed: bench.verdict(random_case(seed)) for seed in range(30)}
    verdicts = {seed: verdict for seed, verdict in verdicts.items() if verdict}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.fault} == {}
    assert sum(verdict.uses_device for verdict in verdicts.values()) >= 24
