"""One file for many phones: the call, the limits, and what the plan says."""

import json
import re

import numpy as np
import pytest

import tac_opt
from tac_opt.base import InfeasibleError, InputError
from tac_opt.formulation.fleet import BUILT_IN_MIX
from tac_opt.model import Quantization, Tensor
from tac_opt.planner.prediction import predict
from tac_opt.schemas.plan import Plan
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain, convolutions
from testkit.whole_networks import (
    classic_takes,
    cpu_outputs,
    gpu_takes,
    npu_takes,
    peak_error,
    sample_inputs,
)
from tests.resources import DETECTOR, EXAMPLES, network, require_gpu, require_qualcomm, shared

TWO = "galaxy-s25:3,pixel-9"


def heavy(folder):
    """Worth any GPU, and split on each by a shuffle at rank 5."""
    graph = Graph()
    x = graph.conv(graph.input((1, 96, 96, 64)), 64)
    x = graph.op("RESHAPE", x, graph.ints(1, 96, 96, 2, 32), shape=(1, 96, 96, 2, 32))
    x = graph.op("TRANSPOSE", x, graph.ints(0, 1, 2, 4, 3), shape=(1, 96, 96, 32, 2))
    x = graph.op("RESHAPE", x, graph.ints(1, 96, 96, 64), shape=(1, 96, 96, 64))
    graph.conv(graph.conv(x, 64), 64)
    return graph.save(folder)


def packed(folder, widths=(1024, 1024, 1024), scales=lambda width: width):
    """Dense layers with 8-bit weights, which the NPU takes only at four times their size."""
    graph = Graph()
    x = graph.input((256, 1024))
    for width in widths:
        values = graph.random.integers(-100, 100, (width, x.shape[1])).astype(np.int8)
        weights = Tensor.constant("weights", values, Quantization.of([1e-4] * scales(width)))
        x = graph.op("FULLY_CONNECTED", x, weights, None, shape=(256, width))
    return graph.save(folder)


def rows(plan):
    return {(member.profile, member.runtime): member for member in plan.fleet}


def test_a_deploy_is_for_the_built_in_mix_under_both_runtimes(tmp_path):
    model, file = heavy(tmp_path), tmp_path / "fast.tflite"
    plan = tac_opt.solve(model, deploy=file)
    runtimes = ["compiled-model", "interpreter"]
    assert [*rows(plan)] == [(phone, runtime) for phone in BUILT_IN_MIX for runtime in runtimes]
    assert sum(member.weight for member in plan.fleet) == pytest.approx(1)
    assert plan.deploy.runtimes == runtimes
    assert all(m.best_total <= m.total <= m.input_total for m in plan.fleet)
    assert all(m.total < m.input_total for m in plan.fleet if "GPU" in m.accelerators)
    first = plan.fleet[0]
    assert (plan.profile, plan.cost.total) == (first.profile, first.total)
    assert (plan.deploy.accelerators, first.without_npu) == (["NPU", "CPU"], ["GPU", "CPU"])
    assert {op.device for op in plan.ops} == {"NPU"}
    assert len(read_model(file).subgraphs) == 1
    assert classic_takes(file)
    assert not classic_takes(model)
    inputs = sample_inputs(model)
    assert peak_error(cpu_outputs(model, inputs), cpu_outputs(file, inputs)) < 1e-5
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").fleet == plan.fleet


@pytest.mark.slow
def test_each_row_is_what_the_stock_runtime_makes_of_the_written_file(tmp_path):
    model, file = heavy(tmp_path), tmp_path / "fast.tflite"
    settings = {"gpu_precision": "float16", "threads": 1}
    for member in tac_opt.solve(model, deploy=file, fleet=TWO, **settings).fleet:
        phone = {"profile": member.profile, "runtime": member.runtime, **settings}
        after = predict(read_model(file), {"devices": member.accelerators, **phone})
        before = predict(read_model(model), {"devices": member.input_accelerators, **phone})
        alone = tac_opt.solve(model, deploy=tmp_path / "own.tflite", **phone)
        assert member.total == pytest.approx(after.score.total)
        assert member.input_total == pytest.approx(before.score.total)
        assert member.best_total == pytest.approx(min(alone.cost.total, member.total))


@pytest.mark.parametrize(
    "settings",
    [
        {"profile": "galaxy-s25"},
        {"devices": "GPU"},
        {"overrides": {"GPU.launch_cost": 1}},
        {"pins": ["index:0=NPU"]},
        {"io_device": "NPU"},
        {"runtime": "micro"},
    ],
)
def test_a_call_that_describes_one_phone_has_no_fleet(settings, tmp_path):
    plan = tac_opt.solve(convolutions(tmp_path, 2), deploy=tmp_path / "a.tflite", **settings)
    assert (plan.fleet, plan.fleet_score, plan.deploy.growth) == ([], None, None)


def test_a_fleet_needs_no_file_and_a_plain_solve_has_none(tmp_path):
    model = heavy(tmp_path)
    plan = tac_opt.solve(model, fleet={"pixel-9": 1, "iphone-15-pro": 3})
    weights = {key: member.weight for key, member in rows(plan).items()}
    assert weights == {
        ("pixel-9", "compiled-model"): 0.125,
        ("pixel-9", "interpreter"): 0.125,
        ("iphone-15-pro", "interpreter"): 0.75,
    }
    assert (plan.deploy, plan.devices) == (None, ["GPU", "CPU"])
    assert not tac_opt.solve(model).fleet


def test_a_fleet_of_one_has_that_phones_own_plan(tmp_path):
    settings = {"runtime": "compiled-model", "threads": 1, "deploy": tmp_path / "a.tflite"}
    settings["pins"] = ["index:0=CPU"]
    model = heavy(tmp_path)
    plan = tac_opt.solve(model, fleet="galaxy-s25", **settings)
    alone = tac_opt.solve(model, profile="galaxy-s25", **settings)
    assert (plan.status, plan.cost.total) == ("optimal", pytest.approx(alone.cost.total))
    assert [op.device for op in plan.ops] == [op.device for op in alone.ops]
    assert [mark.kind for mark in plan.deploy.marks] == ["cpu_call"]


def test_optimal_needs_a_bound_that_reaches_the_mean(tmp_path):
    plan = tac_opt.solve(DETECTOR, deploy=tmp_path / "a.tflite")
    score = plan.fleet_score
    assert score.lower_bound <= score.mean <= score.input_mean
    assert (plan.status == "optimal") == (score.lower_bound == score.mean)
    assert (plan.status == "optimal") == (plan.proved_by is not None)


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_pin_holds_on_every_phone(device, tmp_path):
    model, file = convolutions(tmp_path, 4, (1, 96, 96, 64)), tmp_path / "a.tflite"
    plan = tac_opt.solve(model, deploy=file, pins=[f"index:3={device}"], gpu_precision="float16")
    pinned = read_model(model).subgraphs[0].ops[3].name
    assert any("GPU" in member.accelerators for member in plan.fleet)
    for member in plan.fleet:
        for asked in (member.accelerators, member.without_npu):
            phone = {"profile": member.profile, "runtime": member.runtime, "devices": asked}
            instance, _, homes, _ = predict(read_model(file), phone)
            found = zip(instance.flow.ops, homes, strict=True)
            assert {instance.devices[n].name for op, n in found if op.name == pinned} == {device}


def test_filters_hold_and_the_export_verifies(command, tmp_path):
    filters, file, folder = EXAMPLES / "filters.pbtxt", tmp_path / "a.tflite", tmp_path / "out"
    flags = ["--filters", filters, "--deploy", file, "-o", folder, "--html", tmp_path / "a.html"]
    result = command("solve", DETECTOR, *flags, "--json", "-")
    assert {"accelerators", "total", "input_total", "best_total"} <= {
        *json.loads(result.stdout)["fleet"][0]
    }
    assert tac_opt.verify(DETECTOR, file).ok
    assert tac_opt.verify(DETECTOR, folder).ok


def test_no_phone_pays_for_anothers_gain_unless_the_call_allows_it(tmp_path):
    """The classic delegate needs one more op after the MEAN, which a phone on its CPU runs too."""
    graph = Graph()
    x = graph.conv(graph.conv(graph.input((1, 48, 48, 64)), 64), 64)
    graph.op("MEAN", x, graph.ints(3), shape=(1, 48, 48), keep_dims=False)
    model, settings = graph.save(tmp_path), {"fleet": TWO, "runtime": "interpreter", "threads": 4}
    strict = tac_opt.solve(model, **settings)
    assert all(member.total <= member.input_total for member in strict.fleet)
    offer = re.search(r"input on pixel-9. --max-slowdown (\S+) allows it", " ".join(strict.notes))

    lenient = tac_opt.solve(model, max_slowdown=float(offer[1]), **settings)
    flagship, other = lenient.fleet
    assert flagship.total == flagship.best_total < 0.8 * flagship.input_total
    assert other.input_total < other.total < float(offer[1]) * other.input_total
    assert any("slower than the input on pixel-9" in warning for warning in lenient.warnings)


def test_an_npu_keeps_its_gain_where_frozen_sizes_would_slow_the_other_phones(tmp_path):
    graph = Graph()
    x = graph.conv(graph.conv(graph.input((1, 240, 320, 3)), 24), 4)
    sizes = graph.op("SHAPE", x, shape=[4], dtype="int32", out_type=2)
    area = graph.op("GATHER", sizes, graph.ints(1, 2), shape=[2])
    area = graph.op("REDUCE_PROD", area, graph.ints(0), shape=[1], keep_dims=True)
    rows = graph.op("CONCATENATION", graph.ints(-1), area, graph.ints(4), shape=[3], axis=0)
    x = graph.op("RESHAPE", x, rows, shape=(1, 240 * 320, 4))
    x = graph.op("FULLY_CONNECTED", x, graph.weights((48, 4)), None, shape=(240 * 320, 48))
    graph.op("SUM", graph.op("TANH", x), graph.ints(1), shape=[240 * 320])
    plan = tac_opt.solve(graph.save(tmp_path), deploy=tmp_path / "f.tflite", check=False)
    assert "NPU" in plan.fleet[0].accelerators
    assert all(row.total <= row.input_total for row in plan.fleet)
    assert not any("can no longer resize" in note for note in plan.notes)


def test_with_no_time_there_is_still_a_file_that_slows_no_phone(tmp_path):
    plan = tac_opt.solve(heavy(tmp_path), deploy=tmp_path / "a.tflite", time_limit=0)
    assert all(member.total <= member.input_total for member in plan.fleet)


def test_explain_says_that_it_is_about_the_first_phones_own_file(tmp_path):
    plan = tac_opt.explain(heavy(tmp_path), fleet=TWO, ops=[0])
    assert plan.explanation.moves
    assert any("galaxy-s25 alone, and not of the fleet's" in note for note in plan.notes)


def test_a_pin_that_a_phone_cannot_keep_names_it(tmp_path):
    with pytest.raises(InfeasibleError, match="pixel-9 has none"):
        tac_opt.solve(convolutions(tmp_path, 2), fleet=TWO, pins=["index:0=NPU"])


def test_a_pin_that_the_classic_delegate_cannot_keep_drops_only_a_runtime_that_was_implied(
    tmp_path,
):
    graph = Graph()
    graph.op(
        "ABS",
        graph.op(
            "CAST", graph.op("ADD", *(graph.input((1, 8), "int32") for _ in "ab")), dtype="float32"
        ),
    )
    settings = {"deploy": tmp_path / "a.tflite", "pins": ["index:0=GPU"]}
    plan = tac_opt.solve(model := graph.save(tmp_path), **settings)
    assert plan.deploy.runtimes == ["compiled-model"]
    assert any("not for LiteRT's Interpreter" in warning for warning in plan.warnings)
    with pytest.raises(InfeasibleError, match="galaxy-s25 under LiteRT's Interpreter"):
        tac_opt.solve(model, runtime=["compiled-model", "interpreter"], **settings)


def test_threads_are_the_better_number_unless_the_app_has_its_own(tmp_path):
    model = heavy(tmp_path)
    assert {member.threads for member in tac_opt.solve(model, fleet=TWO).fleet} == {4}
    assert {member.threads for member in tac_opt.solve(model, fleet=TWO, threads=2).fleet} == {2}
    tiny = chain(tmp_path, "ABS", shape=(4,))
    assert {member.threads for member in tac_opt.solve(tiny, fleet=TWO).fleet} == {1}


def test_the_default_file_grows_by_a_quarter_and_a_megabyte_at_most(tmp_path):
    model, file = packed(tmp_path), tmp_path / "a.tflite"
    plan = tac_opt.solve(model, deploy=file)
    assert file.stat().st_size <= plan.deploy.growth.most == int(model.stat().st_size * 1.25 + 1e6)
    (note,) = (note for note in plan.notes if "a file of its own" in note)
    assert "4.0 times the input's weights: pass --profile galaxy-s25" in note


@pytest.mark.parametrize("phones", [{"profile": "galaxy-s25"}, {"fleet": "galaxy-s25,galaxy-s24"}])
def test_the_report_says_what_a_larger_file_would_gain(phones, tmp_path):
    model, file = packed(tmp_path), tmp_path / "a.tflite"
    settings = {"deploy": file, "devices": "NPU", "runtime": "compiled-model", **phones}
    tight = tac_opt.solve(model, max_growth=1.5, **settings)
    assert file.stat().st_size <= 1.5 * model.stat().st_size
    free, growth = tac_opt.solve(model, max_growth=float("inf"), **settings), tight.deploy.growth
    assert free.deploy.size <= growth.unlimited_size < 1.01 * free.deploy.size
    assert free.deploy.size > 3.9 * model.stat().st_size
    assert growth.unlimited_saving > 0.5
    if not tight.fleet:
        assert growth.unlimited_saving == pytest.approx(1 - free.cost.total / tight.cost.total)
        assert tight.status == "feasible"


@pytest.mark.parametrize("phones", [{"profile": "galaxy-s25"}, {"fleet": "galaxy-s25,galaxy-s24"}])
def test_weights_with_one_scale_reach_the_npu_at_their_own_size(phones, tmp_path):
    model, file = packed(tmp_path, scales=lambda _: 1), tmp_path / "a.tflite"
    plan = tac_opt.solve(model, deploy=file, devices="NPU", runtime="compiled-model", **phones)
    assert {(op.device, op.rewrite) for op in plan.ops} == {("NPU", "DequantizeWeights")}
    assert file.stat().st_size < 1.01 * model.stat().st_size


def test_the_limit_is_spent_on_the_weights_that_gain_most(tmp_path):
    model, file = packed(tmp_path, (2048, 64, 64)), tmp_path / "a.tflite"
    settings = {"deploy": file, "devices": "NPU"}
    plan = tac_opt.solve(model, max_growth=3.9, **settings)
    assert [op.device for op in plan.ops[:2]] == ["NPU", "CPU"]
    assert file.stat().st_size <= 3.9 * model.stat().st_size


@pytest.mark.slow
def test_with_no_room_at_all_the_file_is_no_larger_than_the_input(tmp_path):
    for model in (heavy(tmp_path), DETECTOR):
        tac_opt.solve(model, deploy=(file := tmp_path / "a.tflite"), max_growth=1)
        assert file.stat().st_size <= model.stat().st_size
        assert tac_opt.verify(model, file).ok


def test_a_pin_that_needs_a_larger_file_says_how_large(tmp_path):
    model, file = packed(tmp_path), tmp_path / "a.tflite"
    with pytest.raises(InfeasibleError, match=r"--max-growth 3\.9\d allows one"):
        tac_opt.solve(model, deploy=file, pins=["index:0-2=NPU"], max_growth=2)
    assert not file.exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fleet": ""}, "name 1 to 32 profiles"),
        ({"fleet": "pixel-9:0"}, "weight of pixel-9 is 0"),
        ({"fleet": "pixel-9:nan"}, "weight of pixel-9 is nan"),
        ({"fleet": "pixel-9:much"}, "neither a file nor NAME:WEIGHT"),
        ({"fleet": "pixel9"}, "pixel-9"),
        ({"fleet": "pixel-9,Pixel-9"}, "there twice"),
        ({"fleet": "pixel-9,tac"}, "count in tac and us"),
        ({"fleet": "pixel-9,ethos-u55"}, "microcontroller"),
        ({"fleet": TWO, "profile": "pixel-9"}, "--profile is for one phone"),
        ({"fleet": TWO, "runtime": "micro"}, "--runtime micro is for one device"),
        ({"fleet": TWO, "objective": "throughput"}, "throughput is for one device"),
        ({"fleet": TWO, "overrides": {"TPU.launch_cost": 1}}, "no phone of the fleet has"),
        ({"fleet": TWO, "max_growth": 0.25}, "not a factor from 1 up"),
        ({"fleet": TWO, "max_growth": float("nan")}, "not a factor from 1 up"),
        ({"max_growth": 2}, "needs --deploy"),
        ({"fleet": TWO, "max_slowdown": 0.01}, "not a factor from 1 up"),
        ({"max_slowdown": 1.01}, "is for a fleet"),
    ],
)
def test_a_bad_call_gets_one_clear_error(settings, words, tmp_path):
    with pytest.raises(InputError, match=words):
        tac_opt.solve(chain(tmp_path, "ABS"), **settings)


def test_a_list_as_people_type_it_is_the_same_fleet(tmp_path):
    model = chain(tmp_path, "ABS")
    typed = tac_opt.solve(model, fleet=" Galaxy-S25 : 3.0 , pixel-9, ")
    assert typed.fleet == tac_opt.solve(model, fleet=["galaxy-s25:3", "pixel-9"]).fleet


def test_no_output_replaces_a_profile_of_the_fleet(command, tmp_path):
    profile = tmp_path / "mine.toml"
    profile.write_text('extends = "pixel-9"')
    result = command("solve", chain(tmp_path, "ABS"), "--fleet", f"{profile}:2", "--json", profile)
    assert (result.exit_code, profile.read_text()) == (2, 'extends = "pixel-9"')


@pytest.mark.slow
@pytest.mark.checks
def test_the_check_runs_the_file_on_each_kind_of_accelerator(tmp_path):
    require_gpu(), require_qualcomm()
    checks = tac_opt.solve(heavy(tmp_path), deploy=tmp_path / "a.tflite").deploy.checks
    assert {check.device for check in checks if check.passed} == {"CPU", "GPU", "NPU"}
    assert [(c.runtime, c.device) for c in checks if not c.passed][-1] == ("interpreter", "GPU")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["vit_tiny", "swin_tiny", "edgenext_xx_small", "shufflenet_v2_x0_5", "minilm"]
)
def test_the_default_file_of_a_network_is_whole_everywhere(name, tmp_path):
    require_gpu(), require_qualcomm()
    plan = tac_opt.solve(network(name, tmp_path), deploy=(file := tmp_path / "fast.tflite"))
    assert all(member.total <= member.input_total for member in plan.fleet)
    assert gpu_takes(file).is_whole
    assert npu_takes(file)[0].partitions == 1
    assert classic_takes(file)


@pytest.mark.slow
@pytest.mark.checks
def test_an_input_that_the_check_finds_wrong_is_no_measure_for_the_file(tmp_path):
    require_gpu()
    plan = tac_opt.solve(shared("cases/pow5.tflite"), deploy=tmp_path / "a.tflite")
    assert plan.deploy.repairs
    assert all(member.total <= member.input_total for member in plan.fleet)


def test_an_output_that_is_an_input_gets_a_tensor_of_its_own(tmp_path):
    """CompiledModel returns zeros for it otherwise."""
    graph = Graph()
    x = graph.input((1, 3, 1, 8), "uint8")
    stacked = graph.op("PACK", x, x, shape=(1, 2, 3, 1, 8), axis=1, values_count=2)
    model = graph.save(tmp_path, graph.conv(x, 8), stacked, x)
    file, dear = tmp_path / "deployed.tflite", {"CPU.op_cost_scale": 1e6}
    tac_opt.solve(model, deploy=file, fleet="pixel-9,galaxy-s25", overrides=dear, max_slowdown=2)
    (deployed,) = read_model(file).subgraphs
    assert {*deployed.inputs}.isdisjoint(deployed.outputs)
