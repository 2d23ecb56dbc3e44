"""The profiles of current phones, and the default among them."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

import tac_opt
from tac_opt.formulation.cost_file import file_sha256
from tac_opt.graph.dataflow import trace
from tac_opt.hardwares.pricing import work_of
from tac_opt.hardwares.profile import load_profile, profile_text
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain
from testkit.real_tools import ask_qualcomm
from tests.resources import DETECTOR, ROOT, network, real_model, require_qualcomm, shared

DEVICES = {
    "galaxy-s25": ["NPU", "GPU", "CPU"],
    "pixel-9": ["GPU", "CPU"],
    **{f"galaxy-s{number}": ["NPU", "CPU"] for number in (22, 24, 26)},
    "galaxy-a56": ["GPU", "CPU"],
    "snapdragon-7-gen-4": ["NPU", "GPU", "CPU"],
    "iphone-15-pro": ["GPU", "CPU"],
}
WITH_FOUR_THREADS = {"galaxy-a56", "snapdragon-7-gen-4", "iphone-15-pro"}


@pytest.mark.parametrize(("name", "devices"), DEVICES.items())
def test_no_op_or_transfer_is_free_and_every_number_has_a_source(name, devices):
    profile = load_profile(name)
    threads = 4 if name in WITH_FOUR_THREADS else 1
    assert (profile.default_devices, profile.devices["CPU"].spec.threads) == (devices, threads)
    for spec in (profile.devices[device].spec for device in devices[:-1]):
        assert min(spec.launch_cost, spec.upload_per_byte, spec.download_per_byte) > 0
        assert spec.rates.op_overhead > 0
    numbers = re.findall(r"^(?!format)\S+ = \d.*", profile_text(name), re.MULTILINE)
    assert len(numbers) > 30
    assert [line for line in numbers if "  # " not in line] == []


@pytest.mark.parametrize(
    ("profile", "name", "faster"),
    [
        ("pixel-9", "mobilenet_v3_small", "CPU"),
        ("pixel-9", "mobilenet_v2_uint8", "CPU"),
        ("galaxy-s25", "mobilenet_v3_small", "GPU"),
        ("galaxy-s25", "shufflenet_v2_x0_5", "CPU"),
    ],
)
def test_the_choice_is_the_one_that_was_measured(tmp_path, profile, name, faster):
    model = real_model(name) if "uint8" in name else network(name, tmp_path)
    plan = tac_opt.solve(model, profile=profile, devices="GPU", rewrites=False)
    assert {op.device for op in plan.ops} == {faster}
    totals = {"CPU": plan.baselines["cpu"].total, "GPU": plan.baselines["delegate:GPU"].total}
    assert min(totals, key=totals.get) == faster


@pytest.mark.parametrize(
    ("profile", "name", "faster"),
    [
        ("galaxy-a56", "face_detect_short_f16", "CPU"),
        ("galaxy-a56", "selfie_segmentation", "CPU"),
        ("galaxy-a56", "pose_landmark_lite_f16", "CPU"),
        ("iphone-15-pro", "pose_landmark_lite_f16", "GPU"),
    ],
)
def test_so_is_that_between_the_gpu_and_four_threads(profile, name, faster):
    plan = tac_opt.solve(real_model(name), profile=profile, rewrites=False)
    assert plan.best_baseline == {"CPU": "cpu", "GPU": "delegate:GPU"}[faster]
    assert plan.accelerated == 0 if faster == "CPU" else plan.accelerated > 0.5


@pytest.mark.parametrize("name", ["resnet8_f32", "kws_dscnn_hybrid", "movenet_int8"])
def test_an_npu_without_floats_gets_none_from_the_plan_or_the_stock_runtime(name):
    settings = {"devices": "NPU", "overrides": {"CPU.op_cost_scale": 1e6}, "rewrites": False}
    plan = tac_opt.solve(real_model(name), profile="snapdragon-7-gen-4", **settings)
    ops = trace(read_model(real_model(name))).ops
    for devices in ([op.device for op in plan.ops], plan.baselines["delegate:NPU"].devices):
        taken = [op for op, device in zip(ops, devices, strict=True) if device == "NPU"]
        computing = [op for op in taken if op.type not in ("QUANTIZE", "DEQUANTIZE", "CAST")]
        assert [op for op in computing if any(t.dtype == "float32" for t in op.tensors)] == []
        assert len(taken) > len(ops) / 2 or name != "movenet_int8"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet8_f32", "vww_int8"])
def test_the_compiler_for_that_npu_takes_integers_and_refuses_floats(name):
    require_qualcomm()
    chip = load_profile("snapdragon-7-gen-4").devices["NPU"].spec.chip
    taken = ask_qualcomm(read_model(real_model(name)), chip)
    verdicts = {is_taken for op, is_taken in taken.items() if op.type != "RESHAPE"}
    assert verdicts == {name == "vww_int8"}


def test_a_profile_says_where_it_runs_and_passes_that_on(tmp_path):
    def place(text):
        (tmp_path / "p.toml").write_text(text)
        profile = load_profile(tmp_path / "p.toml")
        return profile.platform, profile.socs

    assert place('extends = "galaxy-a56"') == ("android", ["s5e8855"])
    assert place('extends = "iphone-15-pro"') == ("ios", [])
    assert place('extends = "galaxy-s25"\nplatform = "linux"\nsocs = []') == ("linux", [])
    with pytest.raises(tac_opt.InputError, match="platform"):
        place('extends = "galaxy-s25"\nplatform = "windows"')


@pytest.mark.slow
def test_the_benchmark_gives_the_built_in_profiles_and_their_errors(tmp_path):
    def numbers(table, path=""):
        for key, value in table.items():
            if isinstance(value, dict):
                yield from numbers(value, f"{path}{key}.")
            elif isinstance(value, int | float):
                yield path + key, float(value)

    shared("devices/phones")
    names = ["galaxy-s25", "pixel-9"]
    command = [sys.executable, "-m", "benchmarks.phone_profiles", "--write", tmp_path, "--phones"]
    subprocess.run([*command, *names], cwd=ROOT, check=True, capture_output=True)
    for name in names:
        refit = dict(numbers(tomllib.loads((tmp_path / f"{name}.toml").read_text())))
        built_in = dict(numbers(tomllib.loads(profile_text(name))))
        assert refit == pytest.approx(built_in, rel=0.06)
        for device, most in {"CPU": 0.15, "GPU": 0.25, "NPU": 0.20}.items():
            assert device not in DEVICES[name] or refit[f"devices.{device}.median_error"] <= most


def test_weights_and_depth_have_rates_of_their_own():
    graph = Graph()
    graph.conv(graph.input([1, 2, 2, 8]), 4, bias=False)
    (op,) = graph.subgraph.ops
    assert work_of(op)[2:] == (4 * (32 + 16 + 288), 4 * 288, 2 * 72)
    rates = {"convolution": 1, "memory": 2, "weights": 4, "serial": 8, "op_overhead": 0}
    overrides = {f"GPU.rates.{key}": value for key, value in rates.items()}
    gpu = load_profile("pixel-9", overrides).devices["GPU"]
    assert gpu.op_cost(op) == 16 * 144 + 4 * 48 / 2 + 4 * 288 / 4 + 144 / 8


def test_the_report_names_the_phone_and_its_error(command):
    plan = tac_opt.solve(DETECTOR)
    assert (plan.profile, plan.assumed.cpu_threads) == ("galaxy-s25", 1)
    errors = ", ".join(f"{name} {own:.0%}" for name, own in plan.assumed.median_errors.items())
    text = " ".join(command("solve", DETECTOR).stdout.split())
    assert f"Samsung Galaxy S25, with 1 CPU thread. Median error of its prices: {errors}." in text
    assert "Assumed" not in command("solve", DETECTOR, "--profile", "tac").stdout


def test_changed_prices_have_no_known_error(tmp_path):
    def unknown(**settings):
        errors = tac_opt.solve(DETECTOR, **settings).assumed.median_errors
        return [device for device, error in errors.items() if error is None]

    assert unknown(overrides={"GPU.max_partitions": 1}) == []
    assert unknown(overrides={"GPU.launch_cost": 1}) == ["GPU"]
    (tmp_path / "p.toml").write_text('extends = "pixel-9"\n[devices.cpu.rates]\nmemory = 1')
    assert unknown(profile=tmp_path / "p.toml") == ["CPU"]
    assert unknown(profile="galaxy-s24") == ["CPU"]


@pytest.mark.parametrize(
    "flags",
    [
        "--devices gpu,nnapi",
        "--pin index:0=NNAPI",
        "--set nnapi.launch_cost=1",
        "--max-partitions NNAPI=1",
        "--io-device NNAPI",
    ],
)
def test_a_call_that_mentions_nnapi_is_told_which_profile_has_it(command, flags):
    refused = command("solve", DETECTOR, *flags.split())
    assert refused.exit_code == 2
    assert "--profile phone has it" in refused.stderr
    assert command("solve", DETECTOR, *flags.split(), "--profile", "phone").exit_code == 0


def test_so_is_one_with_costs_for_nnapi(tmp_path):
    model, costs = chain(tmp_path, "ABS"), tmp_path / "costs.json"
    header = {"format": 1, "model": "", "model_sha256": file_sha256(model)}
    costs.write_text(json.dumps(header | {"devices": {"nnapi": {"source": "", "ops": []}}}))
    with pytest.raises(tac_opt.InputError, match="--profile phone has it"):
        tac_opt.solve(model, costs=costs)
    assert tac_opt.solve(model, costs=costs, profile="phone").profile == "phone"
