"""The precision that a plan asks for, its baselines, and what the reports say."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tac_opt
from tac_opt.base.isolation import Worker
from tac_opt.float16.bounds import is_bounded
from tac_opt.float16.constants import Constants
from tac_opt.model import Model
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.deployed import stored_precision
from tac_opt.runtime.ranges import measure_ranges
from tac_opt.runtime.targets.job import Feed
from testkit.faulty_models import EAGER
from testkit.graphs import Graph, convolutions
from testkit.outliers import SHAPE, dense, number, save_samples
from tests.float16.judging import calls_of, deploy, repairs
from tests.resources import require_gpu, use_float16_gpu

IMAGE = (1, 32, 32, 32)


def said(result):
    return " ".join(result.stdout.split())


def images(folder):
    return save_samples(folder, 4, input0=lambda r: r.normal(size=IMAGE).astype("f4"))


@pytest.fixture
def overflowing(tmp_path):
    graph = Graph()
    dense(graph, dense(graph, graph.input(SHAPE), 1e6, name="hidden"), 1e-6)
    return graph.save(tmp_path)


def test_without_evidence_the_app_asks_for_float32_and_learns_what_samples_may_gain(tmp_path):
    model, settings = convolutions(tmp_path, 2, IMAGE), {"profile": "pixel-9", "overrides": {}}
    stock = tac_opt.solve(model, pins=["type:CONV_2D=GPU"], **settings)
    plan = deploy(model, pins=["type:CONV_2D=GPU"], **settings)
    assert (plan.deploy.gpu_precision, plan.float16.evidence) == ("float32", None)
    assert plan.cost.ops == pytest.approx(1.37 * stock.cost.ops, rel=1e-3)
    assert plan.float16.total_in_float16 == pytest.approx(stock.cost.total, rel=1e-3)
    for code, word in zip(
        plan.deploy.snippets.values(), ["FP32", "kFp32", "f32 = True"], strict=True
    ):
        assert word in code
    unproved, fair = plan.baselines["delegate:GPU"], plan.baselines["delegate:GPU:f32"]
    assert (unproved.total, unproved.feasible, unproved.wrong) == (stock.cost.total, False, [])
    assert (fair.total, plan.gain) == (plan.cost.total, 0)

    sampled = deploy(model, images(tmp_path), pins=["type:CONV_2D=GPU"], **settings)
    assert (sampled.deploy.gpu_precision, sampled.cost.total) == ("float16", stock.cost.total)
    assert sampled.baselines["delegate:GPU"].feasible
    words = ["FP16", "kFp16", "f32 = False"]
    for code, word in zip(sampled.deploy.snippets.values(), words, strict=True):
        assert word in code


@pytest.mark.slow
def test_the_printed_python_and_verify_use_float32(overflowing, monkeypatch, command):
    use_float16_gpu(monkeypatch)
    plan = deploy(overflowing)
    monkeypatch.chdir(overflowing.parent)
    exec(plan.deploy.snippets["Python"], names := {})
    assert names["options"].gpu_options.enforce_f32
    asked = "verify", overflowing, plan.deploy.file, "--on-devices"
    assert "in float32" in said(right := command(*asked))
    assert (right.exit_code, command(*asked, "--gpu-precision", "float16").exit_code) == (0, 1)


def test_a_quantized_model_is_safe_by_its_own_bounds(tmp_path):
    plan = deploy(convolutions(tmp_path, 2, IMAGE, "int8"))
    assert (plan.accelerated, plan.deploy.gpu_precision) == (1, "float16")
    assert plan.float16.evidence == "bounds"


def test_a_baseline_that_float16_breaks_is_marked_at_its_stock_price(overflowing, tmp_path):
    stock = tac_opt.solve(overflowing, devices="GPU", overrides=EAGER).baselines["delegate:GPU"]
    plan = deploy(overflowing, save_samples(tmp_path))
    wrong = plan.baselines["delegate:GPU"]
    assert (wrong.total, wrong.feasible, wrong.wrong) == (stock.total, False, ["FULLY_CONNECTED"])
    assert plan.float16.as_stored.error > 1
    assert plan.float16.as_planned.error < 0.01


def test_the_terminal_the_json_and_the_page_name_the_tensors(overflowing, tmp_path, command):
    plan, page = tmp_path / "plan.json", tmp_path / "page.html"
    flags = ["--pin", "index:0-1=GPU", "--inputs", save_samples(tmp_path), "--devices", "GPU"]
    result = command("solve", overflowing, *flags, "--json", plan, "--html", page)
    tensors = json.loads(plan.read_text())["float16"]["tensors"]
    assert ("hidden", "Rescale") in [(tensor["name"], tensor["remedy"]) for tensor in tensors]
    for text in (said(result), page.read_text()):
        for words in ("hidden", "rescaled", "cosine", "top-1 agreement", "safe on 16 samples"):
            assert words in text
    assert tac_opt.Plan.load(plan).float16.gpu_precision == "float16"


def decoder(folder, layers):
    """Offsets from a grid of cells, times the stride."""
    graph = Graph()
    x = graph.input(IMAGE)
    for _ in range(layers):
        x = graph.op("TANH", graph.conv(x, 32))
    cells = graph.op("ADD", x, number(np.arange(32.0).reshape(32, 1) + 0.5))
    graph.op("MUL", cells, number(20))
    return graph.save(folder)


@pytest.mark.parametrize(("layers", "precision"), [(1, "float32"), (30, "float16")])
def test_pixel_coordinates_get_the_cheaper_of_float32_and_the_cpu(layers, precision, tmp_path):
    overrides = {"GPU.launch_cost": 0, "GPU.cut_cost": 0}
    plan = deploy(decoder(tmp_path, layers), images(tmp_path), overrides=overrides, io_device="GPU")
    on_cpu = [op.type for op in plan.ops if op.device == "CPU"]
    assert (plan.deploy.gpu_precision, plan.status) == (precision, "optimal")
    assert on_cpu == (["ADD", "MUL"] if precision == "float16" else [])
    assert {(t.risk, t.remedy) for t in plan.float16.tensors} == {("digits", "float32")}


def test_the_sine_of_a_large_angle_is_kept_from_float16(tmp_path, real_error):
    graph = Graph()
    x = graph.op("SIN", graph.op("MUL", graph.input(SHAPE), number(900)))
    for _ in range(3):
        x = dense(graph, x)
    samples = save_samples(tmp_path)
    plan = deploy(
        model := graph.save(tmp_path), samples, gpu_precision="float16", pins=["index:2=GPU"]
    )
    assert [op.device for op in plan.ops] == ["CPU"] * 2 + ["GPU"] * 3
    assert real_error(model, plan.deploy.file, calls_of(samples)) < 0.01


@pytest.mark.slow
def test_a_first_attention_with_huge_scores_is_kept_from_float16(tmp_path, real_error):
    graph = Graph()
    x = graph.input(SHAPE)
    shared = [graph.op("ADD", dense(graph, x, 0.03), number(np.full(16, 12))) for _ in range(2)]
    scores = graph.op("BATCH_MATMUL", *shared, shape=(1, 8, 8), adj_y=True)
    x = graph.op("BATCH_MATMUL", graph.op("SOFTMAX", scores, beta=1.0), x, shape=SHAPE)
    for _ in range(20):
        x = graph.op("ADD", x, dense(graph, x, 0.2))
    model, samples = graph.save(tmp_path), save_samples(tmp_path)
    plan = deploy(model, samples, gpu_precision="float16", pins=["index:7-46=GPU"])
    assert {op.device for op in plan.ops[:6]} == {"CPU"}
    calls = calls_of(save_samples(tmp_path, seed=1))
    assert real_error(model, plan.deploy.file, calls) < 0.03 < real_error(model, model, calls)


def test_without_rewrites_an_overflow_means_float32(overflowing, tmp_path):
    plan = deploy(overflowing, save_samples(tmp_path), rewrites=False)
    assert (repairs(plan), plan.accelerated, plan.deploy.gpu_precision) == (set(), 1, "float32")


def test_an_npu_has_no_float32_so_it_is_repaired_on_made_up_inputs(overflowing):
    plan = deploy(overflowing, devices="NPU", overrides={}, pins=["index:0-1=NPU"])
    assert (repairs(plan), plan.float16.evidence) == ({"Rescale"}, "generated inputs")
    assert plan.float16.devices == ["NPU"]


def test_mediapipe_cannot_ask_for_float32(overflowing):
    plan = deploy(overflowing, runtime="mediapipe")
    assert (repairs(plan), plan.deploy.gpu_precision) == ({"Rescale"}, "float16")
    with pytest.raises(tac_opt.InputError, match="MediaPipe cannot ask for float32"):
        deploy(overflowing, runtime="mediapipe", gpu_precision="float32")


def test_a_misspelt_precision_is_refused(overflowing):
    with pytest.raises(tac_opt.InputError, match="--gpu-precision: no 'flaot16'"):
        deploy(overflowing, gpu_precision="flaot16")


@pytest.mark.slow
@pytest.mark.checks
@pytest.mark.usefixtures("unrepaired")
def test_a_file_that_fails_in_real_float16_falls_back_to_float32(
    overflowing, tmp_path, monkeypatch
):
    use_float16_gpu(monkeypatch)
    require_gpu()
    plan = deploy(overflowing, save_samples(tmp_path))
    assert (plan.accelerated, plan.deploy.gpu_precision) == (1, "float32")
    assert "this one asks for float32" in plan.deploy.repairs[0]


def test_ranges_and_running_sums_are_those_of_numpy():
    graph = Graph()
    x = graph.input((4, 50))
    total = graph.op("SUM", negated := graph.op("NEG", x), graph.ints(1), shape=(4,))
    samples = graph.random.normal(size=(5, 4, 50)).astype("f4")
    with Worker(60) as worker:
        feeds = [Feed("main", {"input0": sample}) for sample in samples]
        ranges = measure_ranges(Model([graph.finish()]), feeds, worker)
    assert (ranges[negated].low, ranges[negated].high) == (-samples.max(), -samples.min())
    one_sign = max(np.maximum(sign * samples, 0).sum(-1).max() for sign in (-1, 1))
    assert ranges[total].running_sum == pytest.approx(one_sign, rel=1e-5)


def test_weights_without_a_shape_are_bounded_by_their_peak():
    graph = Graph()
    x = graph.op("TANH", graph.input((1, 4, 4, 1)))
    graph.op("CONV_2D", x, graph.weights(()), None, stride_h=1, stride_w=1)
    assert is_bounded(Model([graph.finish()]), Constants(), 1)


def test_the_tally_holds_no_sample():
    tally, random = AgreementTally(), np.random.default_rng(0)
    tracemalloc.start()
    for _ in range(50):
        expected = random.normal(size=(100, 100))
        tally.add(expected, 1.01 * expected)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 3 * expected.nbytes
    assert (tally.result.error, tally.result.cosine, tally.result.top1) == (0.01, 1, 1)


def test_agreement_is_that_of_the_worst_sample():
    tally = AgreementTally()
    for actual in ([[3, 4], [0, 5]], [[4, 3], [0, 5]]):
        tally.add(np.array([[3.0, 4], [0, 5]]), np.array(actual, float))
    assert (tally.result.error, tally.result.cosine, tally.result.top1) == (0.2, 0.98, 0.75)


def test_the_deployed_file_records_its_precision(overflowing):
    for precision in ("float32", "float16"):
        file = Path(deploy(overflowing, gpu_precision=precision).deploy.file)
        assert stored_precision(file) == precision
