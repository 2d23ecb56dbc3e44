"""Every setting of `solve` and `explain`, as a flag and as a keyword."""

import json
from pathlib import Path

import numpy as np
import pytest

import tac_opt

OP, MOVE = 1_000_000, 20_010  # under `tac`: an op on the CPU, and a transfer in chain.tflite
BEST = OP + 4 * MOVE


@pytest.fixture(params=["tac-opt solve", "tac-opt explain", "solve()", "explain()"])
def plan_of(request, succeed):
    """Takes the same wish as flags and as keywords, and gives the plan's JSON."""

    def run(flags="", model="chain.tflite", profile="tac", **settings):
        if request.param.endswith("()"):
            function = getattr(tac_opt, request.param.removesuffix("()"))
            return json.loads(function(model, profile=profile, **settings).to_json())
        verb = request.param.split()[1]
        return json.loads(succeed(f"{verb} {model} --profile {profile} {flags} --json -").stdout)

    return run


def devices(plan):
    return " ".join(op["device"] for op in plan["ops"])


@pytest.mark.parametrize(
    ("flags", "settings", "placed", "total"),
    [
        ("", {}, "GPU CPU GPU", BEST),
        ("--filters head.pbtxt", {"filters": "head.pbtxt"}, "GPU CPU CPU", 2 * OP + 2 * MOVE),
        ("--filters head.pb", {"filters": Path("head.pb")}, "GPU CPU CPU", 2 * OP + 2 * MOVE),
        ("--pin type:ABS=CPU", {"pins": ["type:ABS=CPU"]}, "CPU CPU CPU", 3 * OP),
        ("--pin name:^body/=CPU", {"pins": ["name:^body/=CPU"]}, "CPU CPU GPU", 2 * OP + 2 * MOVE),
        (
            "--pin index:0-1=CPU --pin index:0:2=CPU",
            {"pins": ["index:0-1=CPU", "index:0:2=CPU"]},
            "CPU CPU CPU",
            3 * OP,
        ),
        (
            "--devices NNAPI,CPU",
            {"devices": "NNAPI,CPU"},
            "NNAPI NNAPI NNAPI",
            3 * OP / 5 + 2 * MOVE,
        ),
        ("--devices CPU", {"devices": ["CPU"]}, "CPU CPU CPU", 3 * OP),
        (
            "--set GPU.launch_cost=500 --set CPU.op_cost_scale=2",
            {"overrides": {"GPU.launch_cost": 500, "CPU.op_cost_scale": 2}},
            "GPU CPU GPU",
            BEST + 2 * 500 + OP,
        ),
        ("--max-partitions 0", {"max_partitions": 0}, "CPU CPU CPU", 3 * OP),
        (
            "--max-partitions 0 --max-partitions GPU=2",
            {"max_partitions": {"*": 0, "GPU": 2}},
            "GPU CPU GPU",
            BEST,
        ),
        ("--io-device GPU", {"io_device": "GPU"}, "GPU CPU GPU", OP + 2 * MOVE),
        ("--io-device free", {"io_device": "free"}, "GPU CPU GPU", OP + 2 * MOVE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_decides_the_placement(plan_of, flags, settings, placed, total):
    plan = plan_of(flags, **settings)
    assert (plan["status"], devices(plan)) == ("optimal", placed)
    assert plan["cost"]["total"] == plan["lower_bound"] == pytest.approx(total)


def test_descriptor_set(plan_of):
    flags = "--filters typed.pbtxt --descriptor-set my.desc"
    plan = plan_of(flags, filters="typed.pbtxt", descriptor_set="my.desc")
    first, _, last = (function["custom_options"] for function in plan["functions"])
    assert first is None
    assert (last["type_url"], last["value"]) == ("type.googleapis.com/my.Options", "CAE=")


def test_input_shape(plan_of):
    plan = plan_of("--input-shape x=2,1000", input_shapes={"x": (2, 1000)})
    assert plan["signatures"][0]["outputs"][0]["shape"] == [2, 1000]
    assert plan["cost"]["transfers"] == 4 * (10 + 5 * 8000)


def test_costs(plan_of):
    model, profile = "kept/input.tflite", "kept/extends.toml"
    flags = "--costs kept/costs.json --devices CPU"
    plan = plan_of(flags, model, profile, costs="kept/costs.json", devices="CPU")
    assert plan["measured"] == plan["cost"]["total"] == pytest.approx(2.745)


def test_keep_types(plan_of):
    (widened,) = plan_of(model="int8.tflite")["ops"]
    (kept,) = plan_of("--keep-types", "int8.tflite", keep_types=True)["ops"]
    assert (widened["inference_type"], kept["inference_type"]) == ("FLOAT", "QUANTIZED_INT8")


def test_no_rewrites(plan_of):
    (rewritten,) = plan_of(model="sub.tflite")["ops"]
    (kept,) = plan_of("--no-rewrites", "sub.tflite", rewrites=False)["ops"]
    assert (rewritten["rewrite"], kept["rewrite"]) == ("SubToAdd", None)


def test_lossy_rewrites(plan_of):
    flags = '--devices NNAPI --set NNAPI.unsupported=["MEAN"]'
    settings = {"devices": "NNAPI", "overrides": {"NNAPI.unsupported": ["MEAN"]}}
    assert devices(plan_of(flags, "mean.tflite", **settings)) == "CPU"
    plan = plan_of(f"{flags} --lossy-rewrites", "mean.tflite", **settings, lossy_rewrites=True)
    assert plan["ops"][0]["rewrite"] == "InsertRequantForReduceMean+ReduceMeanToAvgPool"


@pytest.mark.slow
def test_calibration_and_max_error(plan_of):
    Path("npu.toml").write_text(
        'extends = "tac"\ndefault_devices = ["NPU"]\n'
        '[devices.NPU]\ntypes = ["int8"]\nspeedup = 100\n'
    )
    np.savez("data.npz", x=np.random.default_rng(0).uniform(-1, 1, (4, 1000)).astype(np.float32))
    flags = "--calibration data.npz --max-error 0.25"
    plan = plan_of(flags, "sub.tflite", "npu.toml", calibration="data.npz", max_error=0.25)
    assert (devices(plan), plan["ops"][0]["inference_type"]) == ("NPU", "QUANTIZED_INT8")
    accuracy = plan["accuracy"]
    assert 0 < accuracy["measured_error"] < accuracy["max_error"] == 0.25
    assert accuracy["binding"] is False
    assert {"total", "error", "retyped_ops"} <= accuracy["trials"][0].keys()


def test_time_limit(plan_of):
    plan = plan_of("--time-limit 0 --max-partitions 1", time_limit=0, max_partitions=1)
    assert plan["status"] == "feasible"
    assert plan["lower_bound"] < plan["cost"]["total"] <= plan["baselines"]["cpu"]["total"]
    assert plan["explanation"] is None or plan["explanation"]["complete"] is False


@pytest.mark.parametrize("verb", ["solve", "explain"])
@pytest.mark.parametrize("output", ["-o", "--output"])
def test_the_files_that_a_command_writes(succeed, read_json, verb, output):
    files = f"--json plan.json --html page.html --model-explorer nodes {output} out"
    assert "1,080,040" in succeed(f"{verb} chain.tflite --profile tac {files}").stdout
    assert read_json("plan.json")["cost"]["total"] == BEST
    assert "body/neg" in Path("page.html").read_text(encoding="utf-8")
    assert read_json("nodes.device.json")["main"]["results"]["0"]["value"] == "GPU"
    assert read_json("nodes.cost.json")["main"]["results"]["1"]["value"] == OP
    exported = read_json("out/plan.json")
    assert exported["exported"] is True
    for function in exported["functions"]:
        assert Path("out", function["file"]).read_bytes()[4:8] == b"TFL3"
    (gpu,) = read_json("out/handoff.json")["devices"]["GPU"]
    assert (gpu["subgraph"], gpu["skip_node_ids"]) == (0, [1])
    assert gpu["cut_tensors"] == ["body/abs", "head/abs"]


@pytest.mark.parametrize("verb", ["solve", "explain"])
@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (f"--fail-above-total {BEST}", 0),
        (f"--fail-above-total {BEST - 1}", 5),
        ("--fail-above-partitions 2", 0),
        ("--fail-above-partitions 1", 5),
        ("--filters absent.pbtxt", 2),
        ("--no-such-flag", 2),
        ("--pin type:NEG=GPU", 3),
    ],
)
def test_exit_codes(command, verb, flags, code):
    result = command(verb, "chain.tflite", "--profile", "tac", "--json", "p.json", *flags.split())
    assert result.exit_code == code
    assert Path("p.json").exists() == (code in (0, 5))


@pytest.mark.parametrize("op", ["2", "0:2", "head/abs", "head"])
def test_explain_prices_moving_an_op(succeed, op):
    result = succeed(f"explain chain.tflite --profile tac --op {op} --json -")
    (move,) = json.loads(result.stdout)["explanation"]["moves"]
    assert (move["op"], move["device"], move["extra"]) == ([0, 2], "CPU", OP - 2 * MOVE)
