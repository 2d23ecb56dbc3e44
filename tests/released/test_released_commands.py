"""Every flag of the commands other than `solve`, `explain` and `translate`."""

import hashlib
import json
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tac_opt
from tests.resources import require

COMMANDS = ["solve", "explain", "verify", "run", "measure", "ops", "profiles", "translate"]
PHONE_PROFILE = """Operator-wise Profiling Info for Regular Benchmark Runs:
============================== Run Order ==============================
\t[node type]\t[first]\t[avg ms]\t[%]\t[cdf%]\t[mem KB]\t[times called]\t[Name]
\tABS\t1.000\t0.250\t10%\t10%\t0.000\t1\t[body/abs]:0
\tNEG\t1.000\t1.500\t80%\t90%\t0.000\t1\t[body/neg]:1
\tABS\t1.000\t0.125\t10%\t100%\t0.000\t1\t[head/abs]:2
"""


def test_version_and_help(succeed):
    assert re.search(r"tac-opt.* \d+\.\d+", succeed("--version").stdout)
    for flag in ("-h", "--help"):
        assert set(COMMANDS) <= set(succeed(flag).stdout.split())
        assert all(f" {name} " in succeed(f"{name} {flag}").stdout for name in COMMANDS)


def test_the_module_is_the_command():
    arguments = [sys.executable, "-m", "tac_opt", "profiles", "absent"]
    package = Path(tac_opt.__file__).parent
    result = subprocess.run(arguments, cwd=package.parent, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "absent" in result.stderr


@pytest.mark.parametrize(
    ("name", "device"),
    [("phone", "NNAPI"), ("coral", "EDGETPU"), ("ethos-u55", "NPU"), ("tac", "GPU")],
)
def test_profiles(succeed, name, device):
    assert name in succeed("profiles").stdout.split()
    text = succeed(f"profiles {name}").stdout
    assert device in tomllib.loads(text)["devices"]
    Path("copy.toml").write_text(text, encoding="utf-8")
    built_in, copy = (tac_opt.solve("int8.tflite", profile=p) for p in (name, "copy.toml"))
    assert copy.cost.total == built_in.cost.total


@pytest.mark.parametrize(
    "name", ["gpu-accelerator", "gpu-delegate", "nnapi", "edgetpu", "ethos-u55"]
)
def test_rule_sets_keep_their_names(succeed, name):
    flags = f"--profile tac --devices NNAPI --set NNAPI.rule_set={name} --json -"
    assert json.loads(succeed(f"solve int8.tflite {flags}").stdout)["status"] == "optimal"


def test_named_checks_keep_their_names():
    checks = """quantized_tensors same_quantization per_tensor_quantization symmetric_int8
        no_blockwise_quantization dense_weights no_computed_scalars no_empty_tensors
        fixed_inner_sizes input_fits_weights no_broadcast no_scalar_broadcast limited_broadcast
        equal_matmul_batches whole_or_scalar_branches single_vector single_row_indices
        leading_squeeze channel_alpha channel_or_whole_alpha not_along_batch along_height_or_width
        along_last_axis equal_dilation one_sampling_mode small_quantized_window ethos_strides
        ethos_slice_strides ethos_window ethos_resize ethos_mean ethos_softmax ethos_transpose
        ethos_transpose_conv ethos_runtime_weights""".split()
    # An unknown name is an error when the profile loads, though the model has no such op.
    rules = [{"ops": ["CONV_2D"], "checks": checks}]
    plan = tac_opt.solve("chain.tflite", profile="tac", overrides={"GPU.rules": rules})
    assert plan.partitions == {"GPU": 0}


def test_ops(succeed, command):
    rules = "--filters typed.pbtxt --descriptor-set my.desc --pin index:1=NNAPI"
    lines = succeed(f"ops chain.tflite --profile tac --devices NNAPI {rules}").stdout.splitlines()
    free, pinned, filtered = (
        next(line for line in lines if name in line)
        for name in ("body/abs", "body/neg", "head/abs")
    )
    assert {"0:0", "ABS"} <= set(free.split())
    assert ("index:1=NNAPI" in pinned, "filter" in filtered, "filter" in free) == (
        True,
        True,
        False,
    )
    assert command("ops", "chain.tflite", "--profile", "tac", *rules.split()).exit_code == 2


@pytest.mark.slow
def test_verify_inputs_seed_and_json(command, succeed, read_json):
    tac_opt.solve("half.tflite", profile="tac", output="plan")
    # The two models agree on zeros, and nowhere else.
    np.savez("zeros.npz", x=np.zeros((1, 1000), np.float32))
    succeed("verify quarter.tflite plan --inputs zeros.npz --json right.json")
    right = read_json("right.json")
    assert (right["ok"], right["fault"]) == (True, None)
    for (check,) in (right["outputs"], right["functions"], right["whole"]):
        assert {"name", "tensor", "error", "unit", "tolerance"} <= check.keys()
    faults = []
    for seed in (1, 2):
        result = command("verify", "quarter.tflite", "plan", "--seed", seed, "--json", "-")
        assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)
        faults.append(json.loads(result.stdout)["fault"])
    assert faults[0]["name"] == "func_0_CPU_FLOAT"
    assert faults[0]["error"] != faults[1]["error"]


@pytest.mark.slow
def test_verify_calls_and_signature(command, read_json):
    # An export that never stores its sum goes wrong from the second call of `step`.
    plan = read_json("kept/export/plan.json")
    del plan["functions"][5]
    Path("kept/export/plan.json").write_text(json.dumps(plan))
    verify = ["verify", "kept/input.tflite", "kept/export", "--calls"]
    assert command(*verify, 1).exit_code == 0
    assert command(*verify, 2).exit_code == 1
    assert command(*verify, 2, "--signature", "peek").exit_code == 0


@pytest.mark.parametrize("line", ["verify half.tflite plan --calls", "run plan --repeat"])
def test_time_limit(command, line):
    tac_opt.solve("half.tflite", profile="tac", output="plan")
    assert command(*line.split(), 10**7, "--time-limit", 0.05).exit_code == 4


@pytest.mark.slow
def test_run_falls_back_only_if_asked(command, succeed, read_json):
    tac_opt.solve("chain.tflite", profile="tac", devices="NNAPI", output="plan")
    assert command("run", "plan").exit_code == 2
    np.savez("x.npz", x=np.full((1, 1000), -2, np.float32))
    flags = "--inputs x.npz --outputs y.npz --repeat 2 --threads 2 --json run.json"
    assert "NNAPI" in succeed(f"run plan --fallback-cpu {flags}").stderr
    assert (np.load("y.npz")["y"] == 2).all()
    run = read_json("run.json")
    (function,) = run["functions"]
    assert (run["signature"], run["unit"]) == ("serve", "tac")
    assert (function["name"], function["device"]) == ("func_0_NNAPI_FLOAT", "CPU")
    assert function["predicted"] == 640_020
    assert function["measured_us"] > 0
    assert "NNAPI" in function["fallback"]


@pytest.mark.slow
def test_run_signature_and_seed(succeed):
    def sizes(seed):
        succeed(f"run kept/export --signature peek --seed {seed} --outputs out.npz")
        return np.load("out.npz")["sizes"].tolist()

    assert sizes(1) == sizes(1) != sizes(2)


@pytest.mark.slow
def test_measure_on_this_machine(succeed, read_json):
    succeed("measure half.tflite -o costs.json --devices cpu --threads 2")
    costs = read_json("costs.json")
    assert (costs["format"], costs["model"], list(costs["devices"])) == (1, "half.tflite", ["CPU"])
    assert costs["model_sha256"] == hashlib.sha256(Path("half.tflite").read_bytes()).hexdigest()
    cpu = costs["devices"]["CPU"]
    assert "2 threads" in cpu["source"]
    assert cpu["conversion_per_element"] >= 0
    (op,) = cpu["ops"]
    assert (op["subgraph"], op["index"], op["us"] >= 0) == (0, 0, True)


@pytest.mark.slow
def test_measure_gives_up_on_an_op(succeed):
    result = succeed("measure half.tflite --output - --devices CPU --op-time-limit 0.000001")
    (op,) = json.loads(result.stdout)["devices"]["CPU"]["ops"]
    assert op.get("us") is None
    assert "MUL" in result.stderr


def test_measure_imports_and_merges(succeed, read_json):
    Path("cpu.txt").write_text(PHONE_PROFILE)
    delegated = PHONE_PROFILE.replace("ABS", "TfLiteGpuDelegateV2", 1).replace("abs]:0", "abs]:3")
    Path("gpu.txt").write_text(delegated)
    line = "measure chain.tflite -o costs.json --input-shape x=2,1000"
    succeed(f"{line} --import cpu.txt")
    succeed(f"{line} --import gpu.txt --devices GPU --merge")
    costs = read_json("costs.json")
    assert costs["input_shapes"] == {"x": [2, 1000]}
    assert [op["us"] for op in costs["devices"]["CPU"]["ops"]] == [250, 1500, 125]
    assert [op["index"] for op in costs["devices"]["GPU"]["ops"] if op.get("refusal")] == [1, 2]


@pytest.mark.slow
def test_measure_asks_vela(succeed):
    require(find_spec("ethosu"), "the vela extra")

    def npu(mhz):
        flags = f"--vela --accelerator-config ethos-u55-64 --clock-mhz {mhz}"
        return json.loads(succeed(f"measure int8.tflite -o - {flags}").stdout)["devices"]["NPU"]

    slow, fast = npu(10), npu(20)
    assert "ethos-u55-64" in slow["source"]
    assert slow["ops"][0]["us"] == pytest.approx(2 * fast["ops"][0]["us"])
    assert fast["ops"][0]["us"] > 0
