import json
import os
from dataclasses import replace

import numpy as np
import pytest

import tac_opt
from tac_opt.base.isolation import NativeError, run_isolated
from tac_opt.model import Buffer, Quantization
from tac_opt.tflite.reader import parse_model
from testkit.graphs import Graph, chain, save
from testkit.stock import invoke, load
from tests.resources import DETECTOR, real_model, require_gpu

TAC = {"profile": "tac", "rewrites": False}


def test_gpu_and_cpu_functions_on_the_real_accelerator_match_the_cpu(command, tmp_path):
    require_gpu()
    tac_opt.solve(DETECTOR, output=tmp_path / "out", **TAC)
    image = np.random.default_rng(0).random((1, 192, 192, 3), np.float32)
    np.savez(tmp_path / "in.npz", image=image)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    result = command("run", tmp_path / "out", *files, "--repeat", 1, "--json", "-")
    functions = json.loads(result.stdout)["functions"]
    assert [function["device"] for function in functions] == ["GPU", "CPU"]
    assert all(function["measured_us"] > 0 for function in functions)
    boxes, classes = invoke(load(DETECTOR), [image])
    outputs = np.load(tmp_path / "out.npz")
    # The decoder wraps offsets, so a value at the seam may land on its other side.
    assert np.isclose(outputs["boxes"], boxes, atol=1e-3).mean() > 0.999
    assert (outputs["classes"] == classes).mean() > 0.999


def test_a_widened_function_runs_on_the_real_accelerator(tmp_path):
    require_gpu()
    model = clamping_model(tmp_path)
    tac_opt.solve(model, output=tmp_path / "out", **TAC, pins=["name:.=GPU"])
    x = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 4)).astype(np.int8)
    (actual,) = tac_opt.Runner(tmp_path / "out")({"input0": x}).values()
    assert np.abs(actual.astype(int) - invoke(load(model), [x])[0]).max() <= 2


def test_the_gpus_refusal_is_reported(tmp_path):
    require_gpu()
    graph = Graph()
    x = graph.input([1, 2, 2, 2, 2])
    graph.op("ADD", x, x)
    tac_opt.solve(graph.save(tmp_path), output=tmp_path / "out", **TAC, pins=["type:ADD=GPU"])
    with pytest.raises(tac_opt.TacOptError, match=r"refuses ADD.*--fallback-cpu"):
        tac_opt.Runner(tmp_path / "out")({"input0": np.zeros(x.shape, np.float32)})


@pytest.fixture
def on_nnapi(tmp_path):
    pins = ["type:NEG=NNAPI", "type:ABS=CPU"]
    model = chain(tmp_path, "NEG", "ABS", "NEG", shape=[2])
    tac_opt.solve(model, output=tmp_path / "out", **TAC, devices="NNAPI", pins=pins)
    return tmp_path / "out"


def test_an_absent_device_is_an_error_unless_fallback_is_asked_for(command, on_nnapi):
    refused = command("run", on_nnapi)
    assert refused.exit_code == 2
    assert "no NNAPI; pass --fallback-cpu" in refused.stderr
    allowed = command("run", on_nnapi, "--fallback-cpu")
    assert allowed.exit_code == 0
    assert "func_0_NNAPI_FLOAT ran on the CPU" in allowed.stderr
    assert "CPU (fallback)" in allowed.stdout


def test_an_absent_gpu_is_named(command, tmp_path):
    tac_opt.solve(chain(tmp_path, "ABS"), output=tmp_path / "out", **TAC)
    require_gpu()  # so that hiding the Vulkan driver is what takes it away
    result = command("run", tmp_path / "out", env={"VK_ICD_FILENAMES": str(tmp_path / "none")})
    if "VK_ICD_FILENAMES" in os.environ:
        assert "has no GPU" in result.stderr
    assert (result.exit_code == 2) == ("--fallback-cpu" in result.stderr)


def test_implementations_are_found_by_interface_and_then_by_device(on_nnapi):
    runner = tac_opt.Runner(on_nnapi)
    runner.register("NNAPI", lambda function, path: lambda inputs: [inputs[0] * 10])
    runner.register("func_2", lambda function, path: lambda inputs: [inputs[0] + 1])
    assert runner({"input0": np.array([-1, 2], np.float32)})["neg2"].tolist() == [11, 21]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"wrong": np.zeros(2, np.float32)}, "has 'wrong'; expected 'input0' float32[2]"),
        ({"input0": np.zeros(3, np.float32)}, "got float32[3]; expected"),
        ({"input0": np.zeros(2)}, "got float64[2]; expected"),
    ],
)
def test_wrong_inputs_say_what_was_expected(command, on_nnapi, tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    result = command("run", on_nnapi, "--inputs", tmp_path / "in.npz")
    assert result.exit_code == 2
    assert message in result.stderr


def clamping_model(folder):
    """The first convolution's range is [0, 6], which stands in for a RELU6."""
    graph = Graph()
    x = graph.conv(
        graph.input([1, 8, 8, 4], "int8"), 4, quantization=Quantization.of(6 / 255, -128)
    )
    graph.op("ABS", graph.conv(x, 4, quantization=Quantization.of(0.02, 3)), name="result")
    return graph.save(folder)


def tampered(folder, change):
    model = clamping_model(folder)
    plan = tac_opt.solve(model, output=folder / "out", **TAC, pins=["name:.=GPU"])
    path = folder / "out" / plan.functions[0].file
    piece = parse_model(memoryview(path.read_bytes()), "piece")
    change(piece.subgraphs[0].ops)
    save(piece, path.parent, path.name)
    return model, folder / "out"


def wrong_scale(ops):
    weights = next(op for op in ops if op.type == "CONV_2D").inputs[1]
    weights.data = Buffer.of(weights.values() * np.float32(1.1))


def wrong_output_scale(ops):
    (output,) = ops[-1].outputs
    stored = output.quantization
    output.quantization = Quantization.of(stored.scales * 1.1, stored.zero_points)


def lost_fused_clamp(ops):
    position = next(n for n, op in enumerate(ops) if op.type == "CONV_2D")
    ops[position] = replace(
        ops[position], options={**ops[position].options, "fused_activation_function": 0}
    )


def lost_explicit_clamp(ops):
    limit = next(op for op in ops if op.type == "MINIMUM").inputs[1]
    limit.data = Buffer.of(np.float32([1e9]))


@pytest.mark.parametrize(
    "change", [wrong_scale, wrong_output_scale, lost_fused_clamp, lost_explicit_clamp]
)
def test_verify_names_a_faulty_function(command, tmp_path, change):
    result = command("verify", *tampered(tmp_path, change))
    assert result.exit_code == 1
    assert "Mismatch: func_0_GPU_FLOAT is off by" in result.stdout


def test_verify_accepts_the_untouched_function(command, tmp_path):
    result = command("verify", *tampered(tmp_path, lambda ops: None))
    assert (result.exit_code, "Verified" in result.stdout) == (0, True)


def test_verify_refuses_another_models_plan(command, on_nnapi):
    result = command("verify", DETECTOR, on_nnapi)
    assert result.exit_code == 2
    assert "was not exported from" in result.stderr


@pytest.mark.slow
def test_verify_stops_a_model_that_never_ends(command, tmp_path):
    model = real_model("nested_while")
    plan = tac_opt.solve(model, output=tmp_path / "out")
    zeros = {port.name: np.zeros(port.shape, port.dtype) for port in plan.signatures[0].inputs}
    np.savez(tmp_path / "zeros.npz", **zeros)
    result = command(
        "verify", model, tmp_path / "out", "--inputs", tmp_path / "zeros.npz", "--time-limit", 2
    )
    assert result.exit_code == 4
    assert "did not finish in 2 s" in result.stderr


def test_a_native_crash_becomes_an_error():
    with pytest.raises(NativeError, match=r"crashed \(Aborted"):
        run_isolated(os.abort)
