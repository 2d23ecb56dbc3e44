"""The forms that need no samples to bound them, against the interpreter and real float16."""

from pathlib import Path
from random import Random

import numpy as np
import pytest

import tac_opt
from tac_opt.float16.staging import staged_mean, staged_product
from tac_opt.graph.dataflow import trace
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import Model, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.cleanup import clean_up
from testkit.graphs import Graph, save
from testkit.outliers import LEAST, SHAPE, TOKENS, attention, dense, norm, number, save_samples
from tests.float16.judging import calls_of, deploy, on_cpu, repairs
from tests.resources import shared


def with_safe_norms(model, protected=()):
    flow = trace(model)
    new, op_map = clean_up(flow, protected, lambda _: None, None, range(len(flow.ops)))
    return new.model, any("SafeNorm" in names for names in op_map.changes.values())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(24))
def test_a_safe_norm_is_right_at_any_scale(seed, tmp_path, real_error):
    r, graph = Random(seed), Graph()
    norm(graph, graph.input(SHAPE), r, r.choice([1e-12, 1e-6, 1e-3]))
    model = graph.save(tmp_path)
    safe, is_changed = with_safe_norms(Model([graph.subgraph]))
    file, x = save(safe, tmp_path, "safe.tflite"), graph.random.normal(size=SHAPE).astype("f4")
    rows = np.array([0, 0.01, 0.3, 1, 30, 1000, 8000, 0], np.float32)[:, None]
    assert is_changed
    for scale in (1e-9, 1e-4, 1, 1e9):
        assert_close(on_cpu(file, [[x * rows * scale]]), on_cpu(model, [[x * rows * scale]]))
    assert real_error(model, file, [[x * rows]]) < 0.005 < real_error(model, model, [[x * rows]])


def group_norm(graph, x):
    squares = graph.op("RESHAPE", graph.op("SQUARE", x), graph.ints(1, 2, 64), shape=(1, 2, 64))
    variance = graph.op("MEAN", squares, graph.ints(2), shape=(1, 2, 1), keep_dims=True)
    return graph.op("RSQRT", graph.op("ADD", variance, number(1e-5)))


def instance_norm(graph, x):
    mean = graph.op("MEAN", graph.op("SQUARE", x), graph.ints(1), shape=(1, 1, 16), keep_dims=True)
    mean = graph.op("MEAN", mean, graph.ints(2), shape=(1, 1, 1), keep_dims=True)
    scale = graph.op("MUL", graph.op("RSQRT", graph.op("ADD", mean, number(1e-5))), number(3))
    return graph.op("MUL", x, scale)


def unit_vectors(graph, x):
    total = graph.op("SUM", graph.op("MUL", x, x), graph.ints(2), shape=(1, 8, 1), keep_dims=True)
    return graph.op("DIV", x, graph.op("MAXIMUM", graph.op("SQRT", total), number(1e-12)))


def builtin_unit_vectors(graph, x):
    return graph.op("L2_NORMALIZATION", x)


@pytest.mark.sampled
@pytest.mark.parametrize("build", [group_norm, instance_norm, unit_vectors, builtin_unit_vectors])
def test_every_kind_of_norm_takes_inputs_that_nothing_bounds(build, tmp_path, real_error):
    build(graph := Graph(), graph.input(SHAPE))
    plan = deploy(model := graph.save(tmp_path), gpu_precision="float16")
    calls = [[scale * graph.random.normal(size=SHAPE).astype("f4")] for scale in (0.1, 3, 3000)]
    calls[0][0][0, 0] = 0
    assert "SafeNorm" in repairs(plan)
    assert_close(on_cpu(Path(plan.deploy.file), calls), on_cpu(model, calls))
    assert real_error(model, plan.deploy.file, calls) < 0.01


@pytest.mark.parametrize(
    "between",
    [
        lambda g, v: (g.op("NEG", v), v)[1],
        lambda g, v: g.op("ADD", v, g.input(v.shape)),
        lambda g, v: g.op("MUL", v, number(2), fused_activation_function=3),
        lambda g, v: g.op("DIV", number(np.full(v.shape, 2)), v),
        lambda g, v: g.op("LOG", v),
    ],
    ids=["another reader", "a computed term", "a clamp", "a reciprocal", "another op"],
)
def test_what_is_no_norm_is_left_alone(between):
    graph = Graph()
    squares = graph.op("SQUARE", graph.input((3, 8)))
    mean = graph.op("MEAN", squares, graph.ints(1), shape=(3, 1), keep_dims=True)
    graph.op("RSQRT", between(graph, mean))
    assert not with_safe_norms(Model([graph.finish()]))[1]


def test_a_protected_norm_is_left_alone():
    norm(graph := Graph(), graph.input(SHAPE), Random(0))
    assert not with_safe_norms(Model([graph.finish()]), protected=[2])[1]


def selecting(value):
    def mask(graph, flags, scores):
        chosen = graph.op("CAST", flags, dtype="bool")
        bias = graph.op("SELECT_V2", chosen, number(0), number(value), dtype="float32")
        return graph.op("ADD", scores, bias)

    return mask


def multiplying(graph, flags, scores):
    hidden = graph.op("SUB", number(1), graph.op("CAST", flags, dtype="float32"), shape=flags.shape)
    return graph.op("ADD", scores, graph.op("MUL", hidden, number(LEAST)))


def subtracting(graph, flags, scores):
    hidden = graph.op("SUB", number(1), graph.op("CAST", flags, dtype="float32"), shape=flags.shape)
    return graph.op("SUB", scores, graph.op("MUL", hidden, number(1e30)))


def replacing(graph, flags, scores):
    chosen = graph.op("CAST", flags, dtype="bool")
    return graph.op("SELECT_V2", chosen, scores, number(-1e9), dtype="float32", shape=scores.shape)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "mask", [selecting(LEAST), selecting(-np.inf), multiplying, subtracting, replacing]
)
def test_a_mask_becomes_finite_and_every_bit_stays(mask, tmp_path, real_error):
    graph = Graph()
    x, flags = graph.input(SHAPE), graph.input((1, 1, TOKENS), "int32")
    attention(graph, x, lambda scores: mask(graph, flags, scores))
    makers = {
        "input0": lambda r: r.normal(size=SHAPE).astype("f4"),
        "input1": lambda r: (np.arange(TOKENS) < r.integers(1, TOKENS)).astype("i4")[None, None],
    }
    samples = save_samples(tmp_path, **makers)
    plan = deploy(model := graph.save(tmp_path), samples, gpu_precision="float16")
    assert (repairs(plan), plan.accelerated) == ({"FiniteMask"}, 1)
    padded_in_front = [[x, flags[..., ::-1].copy()] for x, flags in calls_of(samples)]
    all_hidden = [[x, 0 * flags] for x, flags in padded_in_front[:1]]
    calls = padded_in_front + all_hidden * bool(np.isfinite(on_cpu(model, all_hidden)).all())
    np.testing.assert_array_equal(on_cpu(Path(plan.deploy.file), calls), on_cpu(model, calls))
    assert real_error(model, plan.deploy.file, calls) < 0.01
    assert tac_opt.verify(model, plan.deploy.file, calls=8).ok


@pytest.mark.slow
@pytest.mark.checks
@pytest.mark.parametrize("mask", [selecting(-np.inf), selecting(LEAST), multiplying])
def test_a_causal_mask_passes_the_check_on_made_up_inputs(mask, tmp_path):
    """Random flags hide the first token, and so its whole row."""
    graph, causal = Graph(), Tensor.constant("causal", np.tri(TOKENS, dtype=np.int32))
    x, flags = graph.input(SHAPE), graph.input((1, 1, TOKENS), "int32")
    flags = graph.op("MUL", flags, causal, shape=(1, TOKENS, TOKENS))
    attention(graph, x, lambda scores: mask(graph, flags, scores))
    plan = deploy(model := graph.save(tmp_path), gpu_precision="float16")
    assert (repairs(plan), plan.deploy.repairs) == ({"FiniteMask"}, [])
    assert tac_opt.verify(model, plan.deploy.file, calls=8).ok


@pytest.mark.slow
@pytest.mark.checks
def test_a_mask_of_floats_needs_no_samples(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(shared("cases/mask_min.tflite").read_bytes())
    plan = deploy(model, gpu_precision="float16")
    assert (repairs(plan), plan.accelerated, plan.deploy.repairs) == ({"FiniteMask"}, 1, [])


def test_a_mask_stays_if_the_scores_might_outweigh_a_finite_one(tmp_path):
    graph = Graph()
    scores, flags = dense(graph, graph.input(SHAPE), 3000), graph.input(SHAPE, "int32")
    graph.op("SOFTMAX", multiplying(graph, flags, scores), beta=1.0)
    makers = {
        "input0": lambda r: r.normal(size=SHAPE).astype("f4"),
        "input1": lambda r: r.integers(0, 2, SHAPE, np.int32),
    }
    plan = deploy(graph.save(tmp_path), save_samples(tmp_path, **makers))
    assert "FiniteMask" not in repairs(plan)
    assert plan.deploy.gpu_precision == "float32" or plan.ops[-1].device == "CPU"


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["mask_min", "rms_composite", "norm_second_sample"])
def test_known_faults(name, tmp_path, real_error):
    (model := tmp_path / "model.tflite").write_bytes(shared(f"cases/{name}.tflite").read_bytes())
    samples = shared(f"cases/{name}.npz")
    plan = deploy(model, samples, gpu_precision="float16")
    calls = [[value[None] for value in call] for call in calls_of(samples)]
    assert plan.accelerated == 1
    assert real_error(model, plan.deploy.file, calls) < 0.01
    assert plan.float16.as_stored.error > 0.5


def assert_same_function(graph, replacement):
    before = graph.finish()
    inputs = [graph.random.normal(size=tensor.shape).astype("f4") for tensor in before.inputs]
    (expected,) = CpuModel(model_bytes(Model([before])))(inputs)
    before.ops = with_weight_ops(replacement)
    assert_close(CpuModel(model_bytes(Model([before])))(inputs)[0], expected)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("axes", [(1, 2), (2,), (-1,), (0, 1), (1, 2, 3)])
def test_a_mean_in_stages_is_the_mean(axes, keeps):
    graph, shape = Graph(), (1, 6, 20, 12)
    result = np.zeros(shape).mean(axes, keepdims=keeps).shape
    graph.op("MEAN", graph.input(shape), graph.ints(*axes), shape=result, keep_dims=keeps)
    assert_same_function(graph, staged_mean(graph.subgraph.ops[0]))


def test_a_large_mean_is_staged_where_no_weights_can_shrink_it(tmp_path):
    graph, shape = Graph(), (1, 128, 128, 4)
    graph.op("MEAN", graph.op("GELU", graph.input(shape)), graph.ints(1, 2), shape=(1, 4))
    samples = save_samples(tmp_path, 2, input0=lambda r: r.uniform(0, 20, shape).astype("f4"))
    plan = deploy(
        graph.save(tmp_path), samples, overrides={}, pins=["type:MEAN=GPU"], gpu_precision="float16"
    )
    assert [(t.risk, t.remedy) for t in plan.float16.tensors] == [("running sum", "StagedMean")]


@pytest.mark.parametrize("seed", range(24))
def test_a_product_in_stages_is_the_product(seed):
    r, graph, count = Random(seed), Graph(seed=seed), 2 + 2 * (seed % 2)
    clamp = {"fused_activation_function": r.choice([0, 1, 3])}
    if seed % 3 == 0:
        dense(graph, graph.input((*r.choice([(), (1,), (2, 3)]), 5, 32)), **clamp)
    elif seed % 3 == 1:
        graph.conv(graph.input((r.choice([1, 2]), 5, 6, 16)), 7, r.choice([1, 3]), **clamp)
    else:
        batch, flags = r.choice([(), (3,), (2, 3)]), [r.random() < 0.5 for _ in "xy"]
        sides = [(5, 12)[:: -1 if flags[0] else 1], (12, 7)[:: -1 if flags[1] else 1]]
        inputs = [graph.input((*batch, *side)) for side in sides]
        graph.op("BATCH_MATMUL", *inputs, shape=(*batch, 5, 7), adj_x=flags[0], adj_y=flags[1])
    assert_same_function(graph, staged_product(graph.subgraph.ops[0], count))


@pytest.mark.parametrize(("side", "count", "padding"), [(14, 7, 1), (4, 4, 0), (2, 3, 1)])
def test_an_embedding_of_patches_is_divided_along_its_whole_window(side, count, padding):
    graph, options = Graph(), {"stride_h": side, "stride_w": side, "padding": padding}
    inputs = graph.input((2, 2 * side, 3 * side, 3)), graph.weights((8, side, side, 3))
    graph.op("CONV_2D", *inputs, graph.weights([8]), shape=(2, 2, 3, 8), **options)
    assert_same_function(graph, staged_product(graph.subgraph.ops[0], count))


@pytest.mark.slow
def test_the_product_that_hurts_is_divided_and_real_float16_gains(tmp_path, real_error):
    """A sharp softmax amplifies the first layer's rounding."""
    graph, shape = Graph(), (1, 32, 16384)
    x = graph.op("SOFTMAX", dense(graph, graph.input(shape), 6), beta=1.0)
    for _ in range(40):
        x = graph.op("ADD", x, dense(graph, x, 0.1))
    make = {"input0": lambda r: r.normal(size=shape).astype("f4")}
    model, unseen = graph.save(tmp_path), calls_of(save_samples(tmp_path, seed=1, **make))
    plan = deploy(model, save_samples(tmp_path, **make), gpu_precision="float16")
    assert [op.index for op in plan.ops if "StagedProduct" in (op.rewrite or "")] == [0]
    before, after = (real_error(model, file, unseen) for file in (model, plan.deploy.file))
    assert after < before / 2
    assert after / 2 < plan.float16.as_planned.error < after * 2
