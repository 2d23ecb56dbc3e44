"""What `verify` and the report of a deployed file must not get wrong."""

import shlex

import numpy as np
import pytest

import tac_opt
from tac_opt.model import Tensor
from tac_opt.runtime.litert import CpuModel
from testkit.graphs import Graph, chain, convolutions
from tests.resources import DETECTOR, shared, use_float16_gpu


def said(result):
    return " ".join(result.stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("output", ["deploy", "output"])
def test_narrowing_has_a_budget_and_verify_fails_a_plan_far_beyond_it(tmp_path, output):
    model, data = (shared(f"cases/int8_outlier.{end}") for end in ("tflite", "npz"))
    settings = {"profile": "ethos-u55", "calibration": data, output: (out := tmp_path / "a.tflite")}
    plan = tac_opt.solve(model, **settings)
    file, x = out if output == "deploy" else out / "model.tflite", np.load(data)["args_0"][:1]
    expected, actual = (CpuModel(path)([x])[0] for path in (model, file))
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.06
    assert plan.accuracy.max_error == 0.05
    assert tac_opt.verify(model, out, inputs=data).ok

    assert tac_opt.solve(model, max_error=10, **settings).accuracy.measured_error > 0.9
    for inputs in (data, None):
        result = tac_opt.verify(model, out, inputs=inputs)
        assert result.end_to_end[0].error > 0.9
        # Only a folder records the budget that its user accepted.
        assert result.fault == (result.end_to_end[0] if output == "deploy" else None)
    assert tac_opt.verify(model, out, inputs=data, max_error=2).ok


def test_narrowing_is_judged_on_inputs_of_the_calibrated_range(tmp_path):
    """Between -1 and 1, these inputs would all round to the same step."""
    model, file, data = convolutions(tmp_path, 1), tmp_path / "a.tflite", tmp_path / "x.npz"
    np.savez(data, input0=np.random.default_rng(0).uniform(0, 2e3, (2, 8, 8, 64)).astype("f4"))
    assert tac_opt.solve(model, profile="ethos-u55", calibration=data, deploy=file).accelerated
    (check,) = tac_opt.verify(model, file).end_to_end
    assert (check.ok, check.tolerance, 0 < check.error < 0.05) == (True, 0.25, True)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(30, 1, 5), (30, 5), (1, 5)])
def test_every_sample_counts(tmp_path, shape):
    """The two models differ only on a negative number."""
    (tmp_path / "other").mkdir()
    names = {"shape": (1, 5), "names": ["y"]}
    model, other = chain(tmp_path, "ABS", **names), chain(tmp_path / "other", "RELU", **names)
    samples = np.ones(shape, np.float32)
    for last, ok in ((1, True), (-1, False)):
        samples.flat[-1] = last
        np.savez(tmp_path / "real.npz", input0=samples)
        assert tac_opt.verify(model, other, inputs=tmp_path / "real.npz").ok == ok


@pytest.mark.slow
def test_an_overflow_in_the_second_sample_shows_on_the_gpu(tmp_path, monkeypatch):
    use_float16_gpu(monkeypatch)
    model, both = (shared(f"cases/norm_second_sample.{end}") for end in ("tflite", "npz"))
    settings = {"devices": "GPU", "overrides": {"CPU.op_cost_scale": 1e6}}
    unrepaired = {"gpu_precision": "float16", "rewrites": False}
    tac_opt.solve(model, deploy=(file := tmp_path / "a.tflite"), **settings, **unrepaired)
    np.savez(first := tmp_path / "first.npz", args_0=np.load(both)["args_0"][:1])
    verdicts = [tac_opt.verify(model, file, inputs=x, on_devices=True).ok for x in (first, both)]
    assert verdicts == [True, False]
    tac_opt.tune(model, deploy=file, inputs=both, timing=False, **settings)
    assert tac_opt.verify(model, file, inputs=both, on_devices=True).ok


def test_float_weights_are_also_compared_with_the_input_as_it_runs(tmp_path, command):
    graph = Graph()
    x, bias = graph.input((1, 8, 8, 16)), Tensor.constant("bias", np.zeros(16, np.float32))
    graph.op("CONV_2D", x, graph.weights((16, 3, 3, 16), "int8"), bias, stride_h=1, stride_w=1)
    model, file = graph.save(tmp_path), tmp_path / "a.tflite"
    assert tac_opt.solve(model, deploy=file, pins=["index:0=NPU"]).ops[0].rewrite
    sample = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    np.savez(inputs := tmp_path / "x.npz", input0=sample)
    expected, actual = (CpuModel(path)([sample])[0] for path in (model, file))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    result = tac_opt.verify(model, file, inputs=inputs)
    assert (result.ok, error > 1e-3) == (True, True)
    assert result.end_to_end[0].error == pytest.approx(error, rel=1e-3)
    assert "as the input runs" in said(command("verify", model, file))


@pytest.mark.slow
def test_yolo_for_the_npu_shows_its_true_error(tmp_path):
    model = shared("networks/yolo26n_int8.tflite")
    tac_opt.solve(model, profile="galaxy-s25", deploy=(file := tmp_path / "a.tflite"))
    result = tac_opt.verify(model, file, calls=1)
    assert result.ok
    assert result.end_to_end[0].error > 1e-3


@pytest.mark.checks
def test_a_file_for_other_input_sizes_is_checked(tmp_path):
    model, file = shared("cases/apps/speech_commands_wav.tflite"), tmp_path / "a.tflite"
    shapes = {"decoded_sample_data": (16000, 1)}
    plan = tac_opt.solve(model, deploy=file, input_shapes=shapes, devices="CPU")
    rate = {"decoded_sample_data:1": np.int32([16000])}
    sound = np.random.default_rng(0).uniform(-1, 1, (16000, 1)).astype(np.float32)
    np.savez(tmp_path / "x.npz", decoded_sample_data=sound, **rate)
    result = tac_opt.verify(model, file, inputs=tmp_path / "x.npz")
    assert (result.ok, result.outputs[0].compared > 0) == (True, True)
    assert plan.deploy.checks[0].passed


def test_a_plan_for_the_npu_says_that_the_app_must_ship_its_libraries(tmp_path, command):
    for devices, is_said in (("NPU", True), ("GPU", False)):
        result = command("solve", DETECTOR, "--devices", devices, "--deploy", tmp_path / "a.tflite")
        assert ("Qualcomm's QNN" in said(result)) == is_said
        assert ("without them, the file runs on the CPU" in said(result)) == is_said


def test_a_file_that_cannot_use_the_gpu_gives_the_true_factor_and_cause(tmp_path, command):
    graph = Graph()
    x = graph.input((1, 64, 64, 32))
    for _ in range(6):
        x = graph.conv(x, 32)
    graph.op("WHERE", graph.input((4,), "bool"), shape=(1, 1), dtype="int64")
    model, file = graph.save(tmp_path), tmp_path / "a.tflite"
    settings = {"devices": "GPU", "gpu_precision": "float32"}
    one, separate = (tac_opt.solve(model, deploy=path, **settings) for path in (file, None))
    factor = one.cost.total / separate.cost.total
    text = said(command("solve", model, "--devices", "GPU", "--deploy", file, "-v"))
    assert factor > 2
    assert f"{factor:.3g} times as much" in text
    assert "dynamic tensor" in text
    assert "launch and transfer costs" not in text
    assert "larger batch" not in text


def test_the_printed_command_survives_a_shell(tmp_path, command):
    model = convolutions(tmp_path, 1).rename(tmp_path / "my model's $HOME.tflite")
    file, folder = tmp_path / "fast one.tflite", tmp_path / "a; b"
    lines = command("solve", model, "--deploy", file, "-o", folder, "-v").stdout.splitlines()
    commands = [shlex.split(x.partition(": ")[2]) for x in lines if x.startswith("Check it with")]
    assert commands == [["tac-opt", "verify", str(model), str(path)] for path in (folder, file)]


@pytest.mark.checks
def test_another_kernel_for_quantized_weights_is_no_mismatch(tmp_path):
    """XNNPACK refuses an op whose input has no recorded shape. The deployed file records it."""
    graph = Graph()
    hidden = graph.op("TANH", graph.input((1, 8, 8, 16)))
    bias = Tensor.constant("bias", np.zeros(16, np.float32))
    weights = graph.weights((16, 3, 3, 16), "int8")
    graph.op("CONV_2D", hidden, weights, bias, stride_h=1, stride_w=1)
    hidden.shape = ()
    model, file = graph.save(tmp_path), tmp_path / "a.tflite"
    assert tac_opt.solve(model, deploy=file, devices="CPU").deploy.repairs == []
    result = tac_opt.verify(model, file)
    assert (result.ok, 1e-4 < result.outputs[0].error < 0.05) == (True, True)
    weights.quantization.scales[0] *= 1.02
    (tmp_path / "other").mkdir()
    assert not tac_opt.verify(graph.save(tmp_path / "other"), file).ok
