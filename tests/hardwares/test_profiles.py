import itertools
import json
import tomllib

import pytest

import tac_opt
from tac_opt.formulation.cost_file import file_sha256
from tac_opt.hardwares.pricing import work_of
from tac_opt.hardwares.profile import built_in_profiles, load_profile
from tac_opt.tflite.schema import OP_CODES
from testkit.graphs import Graph, chain, install_plugin
from testkit.published import PUBLISHED_MS, predicted_ms
from tests.resources import DETECTOR, EXAMPLES, real_model


@pytest.mark.parametrize("name", PUBLISHED_MS)
def test_phone_predicts_published_latencies(name):
    published = PUBLISHED_MS[name][1]
    for device, real in zip(("CPU", "GPU"), published, strict=False):
        if real is not None:
            assert predicted_ms(name, device) == pytest.approx(real, rel=0.35)


def test_every_builtin_has_a_price_even_with_odd_operands():
    graph = Graph()
    for kind in OP_CODES:
        graph.op(kind, graph.input([]))
    for name in built_in_profiles():
        cpu = load_profile(name).devices["CPU"]
        assert all(0 <= cpu.op_cost(op) < 1e7 for op in graph.subgraph.ops)
    assert sum(work_of(op).family == "other" for op in graph.subgraph.ops) <= 10


def test_arithmetic_of_the_main_families():
    g = Graph()
    g.conv(g.input([1, 10, 10, 3]), 5)
    g.op(
        "TRANSPOSE_CONV",
        g.ints(1, 8, 8, 2),
        g.weights([2, 3, 3, 4]),
        g.input([1, 4, 4, 4]),
        shape=[1, 8, 8, 2],
    )
    g.op("BATCH_MATMUL", g.input([2, 7, 3]), g.input([2, 7, 5]), shape=[2, 3, 5], adj_x=True)
    multiply_adds = [100 * 5 * 27, 16 * 4 * 18, 2 * 3 * 5 * 7]
    assert [work_of(op).operations / 2 for op in g.subgraph.ops] == multiply_adds


def test_a_device_in_a_few_lines_of_toml():
    plan = tac_opt.solve(DETECTOR, profile=EXAMPLES / "dsp.toml", devices="dsp")
    on_cpu = tac_opt.solve(DETECTOR, devices="CPU")
    assert (plan.ops[0].device, plan.ops[11].device) == ("DSP", "CPU")
    assert plan.ops[0].cost == pytest.approx(on_cpu.ops[0].cost / 4, abs=1e-3)


def test_a_device_from_an_entry_point(tmp_path, monkeypatch):
    project = tomllib.loads((EXAMPLES / "dsp_plugin/pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    install_plugin(tmp_path, monkeypatch, group, entries)
    monkeypatch.syspath_prepend(EXAMPLES / "dsp_plugin")
    plan = tac_opt.solve(DETECTOR, devices="engine")
    assert (plan.ops[0].device, plan.ops[0].cost) == ("ENGINE", 31.104)
    assert plan.cost.launches == 50 * plan.partitions["ENGINE"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[devices.GPU]\nlanch_cost = 1",
            "[devices.GPU]: unknown key 'lanch_cost'; did you mean launch_cost?",
        ),
        ("[devices.GPU]\nunsupported = ['CONV2D']", "did you mean CONV_2D?"),
        ("[devices.GPU]\nlaunch_cost = -1", "launch_cost: must be a finite number"),
        ("[devices.GPU]\nlaunch_cost = inf", "launch_cost: must be a finite number"),
        ("[devices.GPU.rates]\nmatmul = nan", "rates.matmul: must be a finite number"),
        ("[devices.GPU]\nrule_set = 'gpu'", "no rule set is called 'gpu'"),
        ("[devices.X]\nplugin = 'absent'", "no package offers 'absent'"),
        ("[devices.'../x']", "name a device with"),
        ("format = 2", "upgrade tac-opt"),
        ("[devices", "not valid TOML"),
    ],
)
def test_bad_profiles(command, tmp_path, text, message):
    (tmp_path / "p.toml").write_text(f"extends = 'phone'\n{text}")
    result = command("solve", DETECTOR, "--profile", tmp_path / "p.toml")
    assert result.exit_code == 2
    assert "p.toml" in result.stderr
    assert message in result.stderr


def test_a_profile_needs_a_cpu(tmp_path):
    (tmp_path / "p.toml").write_text("[devices.GPU]\nspeedup = 2")
    with pytest.raises(tac_opt.InputError, match="has no CPU"):
        tac_opt.solve(DETECTOR, profile=tmp_path / "p.toml")


def test_a_profile_as_people_save_it(tmp_path):
    text = (EXAMPLES / "dsp.toml").read_text().replace("FLOOR_MOD", "floor_mod")
    text = text.replace("devices.DSP", "devices.dsp").replace("\n", "\r\n\r\n")
    (tmp_path / "dsp.toml").write_bytes(text.encode("utf-8-sig"))
    clean = tac_opt.solve(DETECTOR, profile=EXAMPLES / "dsp.toml")
    assert tac_opt.solve(DETECTOR, profile=tmp_path / "dsp.toml") == clean


@pytest.mark.parametrize("limit", [0, 3_000, 10_000, 20_000, 40_000])
def test_weight_memory_matches_enumeration_and_counts_a_buffer_once_a_partition(tmp_path, limit):
    graph = Graph()
    x = graph.input([1, 32, 32, 16])
    for size in (3, 1, 3, 5, 3):
        x = graph.conv(x, 16, size, bias=False)
    ops = graph.subgraph.ops
    ops[2].inputs[1].data = ops[0].inputs[1].data
    model, settings = graph.save(tmp_path), {"profile": "tac", "rewrites": False}
    totals = []
    for devices in itertools.product(["CPU", "GPU"], repeat=len(ops)):
        runs = itertools.groupby(zip(ops, devices, strict=True), lambda pair: pair[1])
        held = [{op.inputs[1].data for op, _ in run} for device, run in runs if device == "GPU"]
        if sum(buffer.size for partition in held for buffer in partition) <= limit:
            pins = [f"index:{index}={device}" for index, device in enumerate(devices)]
            totals.append(tac_opt.solve(model, **settings, pins=pins).cost.total)
    plan = tac_opt.solve(model, **settings, overrides={"GPU.weight_memory": limit})
    assert plan.cost.total == min(totals)


def test_too_little_memory_is_named_in_a_conflict():
    with pytest.raises(tac_opt.InfeasibleError, match="GPU weight memory of 100 bytes"):
        tac_opt.solve(DETECTOR, pins=["index:0=GPU"], overrides={"GPU.weight_memory": 100})


def test_input_shapes_are_propagated_and_exported(tmp_path):
    model = real_model("resnet8_f32")
    single = tac_opt.solve(model, profile="tac", devices="CPU")
    assert "Assumed input sizes: input_1=1,32,32,3" in single.notes[0]
    shapes = {"input_1": (4, 32, 32, 3)}
    batch = tac_opt.solve(
        model, profile="tac", input_shapes=shapes, pins=["index:0=CPU"], output=tmp_path
    )
    assert batch.ops[0].cost == 4 * single.ops[0].cost
    assert batch.signatures[0].outputs[0].shape == [4, 10]
    assert not batch.notes
    assert tac_opt.verify(model, tmp_path).ok


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("imag=1,8,8,3", "did you mean image?"),
        ("image=1,8", "got 2 sizes"),
        ("image=1,0,8,3", "sizes go from 1"),
        ("image", "NAME=SIZES"),
        ("image=1,8,8,3", "LiteRT cannot apply --input-shape"),
    ],
)
def test_bad_input_shapes(command, flag, message):
    result = command("solve", DETECTOR, "--input-shape", flag)
    assert result.exit_code == 2
    assert message in result.stderr


def cost_file(model, devices):
    path = model.with_name("costs.json")
    header = {"format": 1, "model": model.name, "model_sha256": file_sha256(model)}
    path.write_text(json.dumps(header | {"devices": devices}))
    return path


def test_measured_costs_override_prices_and_support(command, tmp_path):
    model = chain(tmp_path, "ROUND", "ABS", "ABS")
    entries = [{"subgraph": 0, "index": index, "us": 1000} for index in (0, 1)]
    on_gpu = [entries[0] | {"us": 5}, {"subgraph": 0, "index": 1, "refusal": "it broke"}]
    devices = {
        "cpu": {"source": "", "ops": entries},
        "GPU": {"source": "", "ops": on_gpu, "launch_cost": 7},
    }
    costs = cost_file(model, devices)
    plan = tac_opt.solve(model, costs=costs, devices="GPU")
    assert [(op.device, op.cost) for op in plan.ops[:2]] == [("GPU", 5), ("CPU", 1000)]
    assert "it broke" in plan.ops[1].reason
    assert plan.measured == 1012 < plan.cost.total
    assert "% measured" in command("solve", model, "--costs", costs, "--devices", "GPU").stdout


def test_costs_of_another_model_are_refused(tmp_path):
    with pytest.raises(tac_opt.InputError, match=r"measured on another model, input\.tflite"):
        tac_opt.solve(DETECTOR, costs=cost_file(chain(tmp_path, "ABS"), {}))


@pytest.mark.parametrize(("typed", "unit"), [("US", "us"), ("Tac", "tac"), ("mJ", "mJ")])
def test_built_in_units_take_any_letter_case(typed, unit, tmp_path):
    (tmp_path / "p.toml").write_text(f'extends = "phone"\nunit = "{typed}"')
    assert tac_opt.solve(DETECTOR, profile=tmp_path / "p.toml").unit == unit


@pytest.mark.parametrize(
    ("text", "functions"),
    [
        ('extends = "tac"', 2),
        ('extends = "tac"\n[conventions]\nclusters_by_type = false', 1),
        ('extends = "tac"\nunit = "cycles"', 1),
        ('extends = "tac"\nunit = "cycles"\n[conventions]\nclusters_by_type = true', 2),
    ],
)
def test_a_convention_overrides_what_the_unit_implies(text, functions, tmp_path):
    graph = Graph()
    graph.op("ABS", graph.input((8,)))
    graph.op("ABS", graph.input((8,), "int8"))
    (profile := tmp_path / "mine.toml").write_text(text)
    plan = tac_opt.solve(graph.save(tmp_path), profile=profile, devices="CPU")
    assert len(plan.functions) == functions


def test_a_misspelt_convention_is_an_error(tmp_path):
    (profile := tmp_path / "mine.toml").write_text('extends = "tac"\nconventions.cluster = true')
    with pytest.raises(tac_opt.InputError, match=r"\[conventions\]: unknown key 'cluster'"):
        tac_opt.solve(chain(tmp_path, "ABS"), profile=profile)
