"""Rewrites as candidates of the solver."""

from itertools import cycle
from random import Random

import numpy as np
import pytest

import tac_opt
from tac_opt.checking.cpu_check import compare
from tac_opt.model import Model, Quantization, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain, install_plugin, random_graph, save
from testkit.problems import feasible_scores, problem_of
from tests.resources import real_model, real_model_names

PICKER = {"profile": "tac", "devices": "GPU,CPU", "io_device": "free"}


def exported_types(folder):
    return [op.type for _, op in read_model(folder / "model.tflite").all_ops()]


def verifies(model, folder):
    return compare(model, folder, None, None, seed=0, calls=1).fault is None


def cheapest_by_enumeration(path, settings):
    return min(each.total for each in feasible_scores(problem_of(read_model(path), **settings)))


def first_picker_graph(dtype):
    g = Graph()
    a, b, c, d = (g.input([100], dtype) for _ in range(4))
    g.op(
        "PACK", g.op("MUL", g.op("ADD", a, b), c), g.op("ADD", a, d), shape=[2, 100], values_count=2
    )
    return g


def test_first_picker_case(tmp_path):
    plan = tac_opt.solve(first_picker_graph("float32").save(tmp_path), **PICKER)
    assert {op.device for op in plan.ops} == {"GPU"}
    assert (plan.ops[3].rewrite, plan.ops[3].cost) == ("LowerPackIntoConcatReshape", 40 + 40.4)
    assert plan.baselines["tac"].total < plan.baselines["greedy"].total


def test_second_picker_case(tmp_path):
    g = Graph()
    x, constant = g.input([1, 200, 200, 200]), g.weights([1])
    both = g.op("ADD", x, constant), g.op("MUL", x, constant)
    g.op("MUL", g.op("PACK", *both, shape=[2, *x.shape], values_count=2), constant)
    assert {op.device for op in tac_opt.solve(g.save(tmp_path), **PICKER).ops} == {"GPU"}


def test_third_picker_case(tmp_path):
    model = first_picker_graph("int8").save(tmp_path)
    expected = cheapest_by_enumeration(model, PICKER)
    assert tac_opt.solve(model, **PICKER).cost.total == pytest.approx(expected)


def test_a_quantized_pack_is_widened_and_then_lowered(tmp_path):
    model = first_picker_graph("int8").save(tmp_path)
    plan = tac_opt.solve(model, **PICKER, pins=["name:.=GPU"], output=tmp_path / "out")
    assert (plan.ops[3].inference_type, plan.ops[3].rewrite) == (
        "FLOAT",
        "LowerPackIntoConcatReshape",
    )
    assert exported_types(tmp_path / "out")[-3:] == ["CONCATENATION", "RESHAPE", "QUANTIZE"]
    assert verifies(model, tmp_path / "out")


def test_rewrites_compose(tmp_path):
    g = Graph()
    g.op("SQUARED_DIFFERENCE", g.input([10]), g.input([10]))
    model, lacking = g.save(tmp_path), {"GPU.unsupported": ["SQUARED_DIFFERENCE"]}
    plan = tac_opt.solve(model, **PICKER, overrides=lacking, output=tmp_path / "out")
    assert (plan.ops[0].rewrite, plan.ops[0].cost) == ("SquaredDifference+SubToAdd", 3 * 2)
    assert exported_types(tmp_path / "out") == ["MUL", "ADD", "MUL"]
    assert tac_opt.solve(model, **PICKER, overrides=lacking, rewrites=False).ops[0].device == "CPU"


def test_a_lossy_rewrite_needs_its_flag(tmp_path):
    g = Graph()
    x = g.input([1, 4, 4, 2], "int8")
    g.op("MEAN", x, g.ints(1, 2), shape=[1, 2], quantization=Quantization.of(0.04))
    settings = {"profile": "tac", "devices": "NNAPI", "overrides": {"NNAPI.unsupported": ["MEAN"]}}
    assert tac_opt.solve(g.save(tmp_path), **settings).ops[0].device == "CPU"
    (op,) = tac_opt.solve(g.save(tmp_path), **settings, lossy_rewrites=True).ops
    assert op.rewrite == "InsertRequantForReduceMean+ReduceMeanToAvgPool"


class NegToMul(tac_opt.Rewrite):
    op_types = ("NEG",)

    def build(self, op):
        minus_one = tac_opt.Tensor.constant("minus_one", np.float32([-1]))
        return [tac_opt.Op("MUL", (op.inputs[0], minus_one), op.outputs)]


def test_a_plug_in_adds_a_rewrite(tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, "tac_opt.rewrites", {"NegToMul": f"{__name__}:NegToMul"})
    g = Graph()
    g.op("NEG", g.input([10]))
    model = g.save(tmp_path)
    plan = tac_opt.solve(
        model, **PICKER, overrides={"GPU.rewrites": ["NegToMul"]}, output=tmp_path / "out"
    )
    assert plan.ops[0].rewrite == "NegToMul"
    assert verifies(model, tmp_path / "out")
    with pytest.raises(tac_opt.InputError, match="did you mean NegToMul"):
        tac_opt.solve(model, overrides={"GPU.rewrites": ["NegToMult"]})


class OnlyTheFirstNeg(NegToMul):
    def mismatch(self, op):
        return None if op.name == "neg0" else "it has another name"


def test_a_rewrite_that_tells_alike_ops_apart_is_refused(tmp_path, monkeypatch):
    install_plugin(
        tmp_path, monkeypatch, "tac_opt.rewrites", {"First": f"{__name__}:OnlyTheFirstNeg"}
    )
    with pytest.raises(tac_opt.InputError, match="OnlyTheFirstNeg treats op 1 NEG"):
        tac_opt.solve(
            chain(tmp_path, "NEG", "NEG"), **PICKER, overrides={"GPU.rewrites": ["First"]}
        )


def flattening_model(folder):
    """Keras's Flatten with an open batch: RESHAPE(x, PACK(SHAPE(x)[0], 32768))."""
    g = Graph()
    x = g.conv(g.conv(g.input([1, 32, 32, 64]), 64), 32)
    shape = g.op("SHAPE", x, shape=[4], dtype="int32", out_type=2)
    batch = g.op(
        "STRIDED_SLICE", shape, g.ints(0), g.ints(1), g.ints(1), shape=[], shrink_axis_mask=1
    )
    width = Tensor.constant("width", np.array(32768, np.int32))
    g.op(
        "ABS",
        g.op("RESHAPE", x, g.op("PACK", batch, width, shape=[2], values_count=2), shape=[1, 32768]),
    )
    for tensor in [*g.subgraph.inputs, *(op.outputs[0] for op in g.subgraph.ops)]:
        tensor.shape_signature = (-1, *tensor.shape[1:]) if tensor.dtype == "float32" else ()
    return g.save(folder)


def test_static_shape_arithmetic_is_folded_and_the_batch_stays_open(tmp_path):
    model = flattening_model(tmp_path)
    plan = tac_opt.solve(model, output=tmp_path / "out")
    assert [op.rewrite for op in plan.ops[2:6]] == ["FoldStaticShapes"] * 4
    assert sorted(index for function in plan.functions for index in function.ops) == list(range(7))
    assert exported_types(tmp_path / "out") == ["CONV_2D", "CONV_2D", "RESHAPE", "ABS"]
    assert plan.baselines["greedy"] == tac_opt.solve(model, rewrites=False).baselines["greedy"]
    batch = [np.random.default_rng(0).random((3, 32, 32, 64), np.float32)]
    np.testing.assert_array_equal(
        CpuModel(tmp_path / "out/model.tflite")(batch), CpuModel(model)(batch)
    )
    assert verifies(model, tmp_path / "out")


def test_an_index_counts_the_ops_that_are_folded_away(tmp_path):
    plan = tac_opt.solve(flattening_model(tmp_path), pins=["index:6=GPU"])
    assert (plan.ops[6].type, plan.ops[6].device, plan.rules[0].ops) == ("ABS", "GPU", [(0, 6)])


def test_an_op_pinned_apart_from_its_reader_is_not_folded(tmp_path):
    plan = tac_opt.solve(
        flattening_model(tmp_path), profile="tac", pins=["type:SHAPE=CPU", "index:5=GPU"]
    )
    assert (plan.ops[2].device, plan.ops[2].rewrite) == ("CPU", None)


@pytest.mark.parametrize(("name", "profile"), [*zip(real_model_names(), cycle(["tac", "phone"]))])
@pytest.mark.slow
def test_rewrites_never_cost_more_and_their_export_verifies(name, profile, tmp_path):
    model = real_model(name)
    plan = tac_opt.solve(model, profile=profile, output=tmp_path)
    assert plan.cost.total <= tac_opt.solve(model, profile=profile, rewrites=False).cost.total
    if name in real_model_names(runnable=True):
        assert verifies(model, tmp_path)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_enumeration_agrees_with_rewrites_and_narrowing(seed, tmp_path):
    random = Random(seed)
    graph = random_graph(random, 4)
    model = save(Model([graph]), tmp_path)
    samples = {
        t.name: np.random.default_rng(0).uniform(-2, 2, (3, *t.shape)).astype(t.dtype)
        for t in graph.inputs
    }
    np.savez(tmp_path / "data.npz", **samples)
    (tmp_path / "p.toml").write_text(
        f"""extends = "tac"
        [devices.GPU]
        launch_cost = {random.choice([0, 9000])}
        [devices.NPU]
        types = ["int8", "int16"]
        speedup = {random.choice([3, 50])}
        launch_cost = {random.choice([0, 5000])}
        upload_per_byte = 1
        download_per_byte = 2"""
    )
    settings = {"profile": tmp_path / "p.toml", "calibration": tmp_path / "data.npz"}
    settings |= {"max_partitions": random.choice([None, 1]), "max_error": 1e6}
    expected = cheapest_by_enumeration(model, settings)
    for solver in ("cp-sat", "auto"):
        plan = tac_opt.solve(model, **settings, solver=solver, output=tmp_path / solver)
        assert (plan.status, plan.cost.total) == ("optimal", pytest.approx(expected))
    assert verifies(model, tmp_path / "auto")
