"""`solve --deploy` runs its file before that replaces anything."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tac_opt
from tac_opt.backends.ethos_u import compiler as vela
from tac_opt.base.errors import MismatchError
from tac_opt.checking import accelerators
from tac_opt.model import Op, Tensor
from tac_opt.runtime import micro
from tac_opt.runtime.engines import GpuModel
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.target import Patience
from tac_opt.transforms import cleanup
from testkit import faulty_models
from testkit.differential.generator import random_case
from testkit.differential.trial import Bench
from testkit.faulty_models import EAGER
from testkit.graphs import Graph, chain, convolutions
from tests.resources import (
    DETECTOR,
    require,
    require_gpu,
    require_qualcomm,
    shared,
    use_float16_gpu,
)

pytestmark = pytest.mark.checks
ON_GPU = {"devices": "GPU", "overrides": EAGER}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "fast.tflite"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "none")
    with LocalTarget(Patience(60, "")) as target:
        require(target.lacks("GPU"), "a GPU that can be hidden, as Vulkan's can")


def verdicts(plan):
    return [(check.runtime, check.device, check.passed) for check in plan.deploy.checks]


def sabotage(monkeypatch, wrong):
    """A pass with a bug, which runs first."""

    def broken(draft):
        draft.replace_each(["TANH"], lambda op: [wrong(op)])

    monkeypatch.setattr(cleanup, "PASSES", [cleanup.Pass("Broken", broken), *cleanup.PASSES])


def test_the_report_the_json_and_the_page_say_what_ran_and_what_could_not(
    file, tmp_path, command, no_gpu
):
    plan, page = tmp_path / "plan.json", tmp_path / "page.html"
    flags = ["--devices", "GPU", "--deploy", file, "--json", plan, "--html", page]
    brief = " ".join(command("solve", DETECTOR, *flags).stdout.split())
    assert "Not run: GPU. For the GPU, this machine has no GPU" in brief
    result = command("solve", DETECTOR, *flags, "--verbose")
    cpu, gpu = json.loads(plan.read_text())["deploy"]["checks"]
    assert (cpu["runtime"], cpu["device"], cpu["passed"]) == ("interpreter", "CPU", True)
    assert cpu["error"] < 1e-5
    assert (gpu["device"], gpu["passed"], gpu["error"]) == ("GPU", None, None)
    for text in (" ".join(result.stdout.split()), page.read_text()):
        assert "Checked (CPU," in text
        assert "Not checked (GPU," in text
        assert "has no GPU that LiteRT can use" in text


def test_nothing_runs_with_no_check_or_without_a_file(file, command, monkeypatch):
    monkeypatch.setattr("tac_opt.checking.inspection.Inspector.inspect", None)
    assert command("solve", DETECTOR).exit_code == 0
    assert (
        "Nothing was run, as --no-check"
        in command("solve", DETECTOR, "--deploy", file, "--no-check").stdout
    )
    assert tac_opt.solve(DETECTOR, deploy=file, check=False).deploy.checks == []


@pytest.mark.parametrize(
    "wrong",
    [
        lambda op: replace(op, type="ABS"),
        lambda op: Op("RESHAPE", (op.inputs[0], Graph().ints(7)), op.outputs),
    ],
    ids=["wrong numbers", "does not load"],
)
def test_a_bad_rewrite_falls_back_to_the_inputs_own_graph(file, tmp_path, monkeypatch, wrong):
    sabotage(monkeypatch, wrong)
    model, x = chain(tmp_path, "NEG", "TANH", "NEG"), np.linspace(-1, 1, 1000, dtype=np.float32)
    plan = tac_opt.solve(model, deploy=file, devices="CPU")
    np.testing.assert_allclose(CpuModel(file)([x])[0], np.tanh(x), atol=1e-5)
    assert set(verdicts(plan)) == {("interpreter", "CPU", True)}
    assert (plan.status, len(plan.deploy.repairs)) == ("feasible", 1)
    assert "this one has no rewrites" in plan.deploy.repairs[0]


def test_the_worst_of_many_samples_decides(file, tmp_path, monkeypatch):
    """The bug does not show at zero."""
    sabotage(monkeypatch, lambda op: replace(op, type="RELU6"))
    graph = Graph()
    graph.op("TANH", graph.op("RESHAPE", graph.input((1, 4)), graph.ints(4), shape=(4,)))
    samples = np.zeros((40, 4), np.float32)
    model = graph.save(tmp_path)
    for value, repairs in ((0, 0), (3, 1)):
        samples[37, 2] = value
        np.savez(tmp_path / "real.npz", input0=samples)
        plan = tac_opt.solve(model, deploy=file, devices="CPU", inputs=tmp_path / "real.npz")
        assert len(plan.deploy.repairs) == repairs


def test_a_bug_that_shows_only_at_a_second_batch_size_is_found(file, tmp_path, monkeypatch):
    first_row = Graph().ints(0, 0), Graph().ints(1, 4)
    sabotage(monkeypatch, lambda op: Op("SLICE", (op.inputs[0], *first_row), op.outputs))
    graph = Graph()
    graph.op("TANH", graph.op("MUL", graph.input((1, 4)), faulty_models.constant([1e-4] * 4)))
    dear = {"CPU.rates.transcendental": 1}  # so that the wrong form wins
    plan = tac_opt.solve(graph.save(tmp_path), deploy=file, devices="CPU", overrides=dear)
    assert "resized to [2, 4]" in plan.deploy.repairs[0]
    assert CpuModel(file)([np.ones((2, 4), np.float32)])[0].shape == (2, 4)


def test_an_input_that_cannot_run_here_is_deployed_unchecked(file):
    plan = tac_opt.solve(
        shared("cases/flex_erf.tflite"), deploy=file, devices="CPU", rewrites=False
    )
    assert verdicts(plan) == [("interpreter", "CPU", None)]
    assert "the input does not run here" in plan.deploy.checks[0].detail
    assert file.exists()


def test_bad_samples_are_refused_before_the_search(file, tmp_path):
    np.savez(tmp_path / "bad.npz", image=np.zeros(3))
    with pytest.raises(tac_opt.InputError, match=r"bad\.npz"):
        tac_opt.solve(DETECTOR, deploy=file, inputs=tmp_path / "bad.npz")
    assert not file.exists()


@pytest.mark.slow
def test_an_op_that_the_real_gpu_gets_wrong_is_kept_from_it(file, tmp_path):
    require_gpu()
    model, profile = faulty_models.odd_power(tmp_path), faulty_models.unwary_profile(tmp_path)
    plan = tac_opt.solve(model, deploy=file, profile=profile, **ON_GPU)
    assert verdicts(plan)[-1] == ("compiled-model", "GPU", True)
    assert "POW" in plan.deploy.repairs[0]
    assert plan.accelerated > 0.9
    x = np.random.default_rng(5).normal(size=(1, 32, 32, 8)).astype(np.float32)
    np.testing.assert_allclose(GpuModel(file, 1)([x])[0], CpuModel(model)([x])[0], atol=1e-4)


@pytest.mark.slow
def test_with_no_right_file_none_is_written(file, tmp_path, command):
    require_gpu()
    model, profile = faulty_models.odd_power(tmp_path), faulty_models.unwary_profile(tmp_path)
    file.write_bytes(b"the app's last file")
    flags = ["--profile", profile, "--devices", "GPU", "--pin", "type:POW=GPU", "--no-rewrites"]
    result = command("solve", model, *flags, "--deploy", file, "--json", tmp_path / "plan.json")
    assert (result.exit_code, file.read_bytes()) == (1, b"the app's last file")
    assert "nothing was written" in result.stderr
    assert not (tmp_path / "plan.json").exists()
    with pytest.raises(MismatchError):
        tac_opt.solve(model, deploy=file, profile=profile, pins=["type:POW=GPU"], rewrites=False)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "device"), [("TOPK_V2", "CPU"), ("LOG", "GPU"), ("NEG", "GPU")])
def test_only_an_op_that_loses_an_infinity_is_kept_from_the_gpu(file, tmp_path, kind, device):
    require_gpu()
    graph, samples = Graph(), None
    fed = np.random.default_rng(5).normal(size=(1, 4, 4, 16)).astype(np.float32)
    x = graph.op("RELU", graph.input(fed.shape))
    if kind != "LOG":  # of which random inputs make minus infinity
        x, fed[..., :8] = graph.op("NEG", x), np.inf
        np.savez(samples := tmp_path / "samples.npz", fed)
    if kind == "TOPK_V2":
        graph.op(kind, x, Tensor.constant("k", np.int32(12)), shape=(1, 4, 4, 12))
        graph.subgraph.ops[-1].outputs += (Tensor("places", "int32", (1, 4, 4, 12)),)
    else:
        graph.op(kind, x)
    model = graph.save(tmp_path)
    pins, overrides = ["index:0=GPU"], {"CPU.op_cost_scale": 1e6}
    plan = tac_opt.solve(
        model, deploy=file, inputs=samples, devices="GPU", pins=pins, overrides=overrides
    )
    assert verdicts(plan)[-1] == ("compiled-model", "GPU", True)
    assert (plan.ops[-1].device, len(plan.deploy.repairs)) == (device, device == "CPU")
    np.testing.assert_allclose(GpuModel(file, 1)([fed])[0], CpuModel(model)([fed])[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [960285, 980601])  # the second gives nothing but infinities
def test_a_layer_with_8_bit_weights_that_reads_infinities_is_repaired(seed, tmp_path):
    require_gpu()
    with Bench(tmp_path, check=True) as bench:
        assert bench.verdict(random_case(seed)).fault is None


def with_foreign_op(folder, kind, **options):
    graph = Graph()
    x = graph.conv(graph.conv(graph.input((1, 16, 16, 8)), 8), 8)
    graph.conv(graph.op(kind, x, **options), 8)
    return graph.save(folder)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["GPU", "NPU"])
def test_an_op_that_the_real_tool_refuses_is_planned_around(file, tmp_path, device):
    (require_gpu if device == "GPU" else require_qualcomm)()
    kind = {"GPU": "LOCAL_RESPONSE_NORMALIZATION", "NPU": "ZEROS_LIKE"}[device]
    options = {"radius": 1, "bias": 1.0, "beta": 0.5} if device == "GPU" else {}
    overrides = {"CPU.op_cost_scale": 1e6, f"{device}.assume_supported": [kind]}
    model = with_foreign_op(tmp_path, kind, **options)
    plan = tac_opt.solve(model, deploy=file, devices=device, overrides=overrides)
    assert verdicts(plan)[-1] == ("compiled-model", device, True)
    assert [op.device for op in plan.ops[:3]] == [device, device, "CPU"]
    assert kind in plan.deploy.repairs[0]


@pytest.mark.slow
def test_an_npu_and_a_gpu_in_one_file_are_each_checked(file, tmp_path):
    require_gpu()
    require_qualcomm()
    plan = tac_opt.solve(
        convolutions(tmp_path, 2), deploy=file, pins=["index:0=NPU", "index:1=GPU"]
    )
    assert verdicts(plan)[-2:] == [("compiled-model", device, True) for device in ("NPU", "GPU")]


@pytest.mark.slow
def test_a_gpu_that_is_too_slow_leaves_the_file_unchecked_there(file, tmp_path, monkeypatch):
    require_gpu()
    monkeypatch.setattr(accelerators, "DEVICE_SECONDS", 0)
    plan = tac_opt.solve(convolutions(tmp_path, 2), deploy=file, **ON_GPU)
    assert (verdicts(plan)[-1], plan.deploy.repairs) == (("compiled-model", "GPU", None), [])


@pytest.mark.slow
def test_real_samples_are_tried_in_float16_too(file, monkeypatch):
    use_float16_gpu(monkeypatch)
    model, samples = (shared(f"cases/norm_second_sample.{end}") for end in ("tflite", "npz"))
    plan = tac_opt.solve(model, deploy=file, inputs=samples, gpu_precision="float16", **ON_GPU)
    check = plan.deploy.checks[-1]
    assert (check.device, check.precision, check.passed) == ("GPU", "float16", True)
    assert 1e-5 < check.agreement.error < 0.01
    assert tac_opt.verify(model, file, inputs=samples, on_devices=True).ok


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "device"), [("float32", "CPU"), ("int8", "NPU")])
def test_a_file_for_a_microcontroller_meets_tflite_micro_or_vela(file, tmp_path, dtype, device):
    require(micro.is_installed() and vela.installed_version(), "the extras micro and vela")
    plan = tac_opt.solve(convolutions(tmp_path, 2, dtype=dtype), deploy=file, profile="ethos-u55")
    assert verdicts(plan) == [("interpreter", "CPU", True), ("micro", device, True)]


def test_a_size_at_which_the_input_reads_stray_memory_is_not_tried(tmp_path, file):
    graph = Graph()
    graph.op("ATAN2", graph.input([1, 70]), graph.weights((1, 70)))
    plan = tac_opt.solve(graph.save(tmp_path), deploy=file)
    assert [(c.passed, c.detail) for c in plan.deploy.checks] == [(True, "on random inputs")]
