"""--compile, with the real compilers."""

import zipfile
from importlib.util import find_spec
from itertools import combinations
from random import Random

import numpy as np
import pytest

import tac_opt
from tac_opt.graph.entry_points import signature_ports
from tac_opt.tflite.reader import read_model
from testkit.deployed_files import FREE_NPU, branching_graph, deploy_with_random_pins
from testkit.graphs import Graph
from tests.resources import DETECTOR, real_model, require, require_qualcomm

pytestmark = pytest.mark.slow


@pytest.fixture
def file(tmp_path):
    return tmp_path / "compiled.tflite"


def assert_follows(plan, file, npu_op):
    """The file's ops are the plan's functions in order, with one op for each NPU partition."""
    ops = read_model(file).subgraphs[0].ops
    left = sorted(op.name for op in ops if op.kind != npu_op and "mark/" not in op.name)
    assert left == sorted(op.name for op in plan.ops if op.device != "NPU" and not op.subgraph)
    assert sum(op.kind == npu_op for op in ops) == plan.partitions["NPU"]
    assert plan.deploy.compilation.partitions == plan.partitions["NPU"]


@pytest.mark.parametrize("devices", [["NPU"], ["NPU", "GPU"]], ids="+".join)
@pytest.mark.parametrize("seed", range(3))
def test_qualcomms_compiler_follows_random_pins(seed, devices, tmp_path, file):
    require_qualcomm()
    random = Random(seed)
    model = branching_graph(random, tmp_path, 12)
    settings = {"overrides": FREE_NPU, "rewrites": False, "compile": True}
    plan = deploy_with_random_pins(random, model, file, devices, **settings).plan
    assert_follows(plan, file, "DISPATCH_OP")


def test_qualcomms_compiler_takes_several_fenced_inputs_and_a_shield(tmp_path, file):
    require_qualcomm()
    graph = Graph()
    x = graph.input((1, 8, 8, 4))
    y = graph.op("ADD", graph.conv(x, 4), x)
    graph.op("TANH", graph.op("PRELU", y, graph.weights((4,))))
    pins = ["index:0=GPU", "index:1=NPU", "index:2=CPU", "index:3=NPU"]
    plan = tac_opt.solve(graph.save(tmp_path), pins=pins, deploy=file, compile=True)
    assert [mark.kind for mark in plan.deploy.marks][:3] == ["fence", "fence", "shield"]
    assert_follows(plan, file, "DISPATCH_OP")
    compiled = read_model(file)
    (shield,) = compiled.called_by(compiled.subgraphs[0].ops)
    assert [op.type for op in compiled.subgraphs[shield].ops] == ["PRELU"]


def test_a_compiled_file_keeps_its_labels_and_holds_its_weights_once(command, file):
    require_qualcomm()
    model, pins = real_model("mobilenet_v1_f32_metadata"), ["index:0-3=NPU", "index:4-30=CPU"]
    plan = tac_opt.solve(model, pins=pins, rewrites=False, deploy=file, compile=True)
    assert_follows(plan, file, "DISPATCH_OP")
    assert zipfile.ZipFile(file).read("labels.txt") == zipfile.ZipFile(model).read("labels.txt")
    assert "TFLITE_METADATA" in dict(read_model(file).metadata)
    assert file.stat().st_size < 1.2 * model.stat().st_size
    assert "is compiled for an NPU" in command("verify", model, file).stderr


def test_other_partitions_than_the_plans_fail_and_keep_the_old_file(command, file):
    require_qualcomm()
    file.write_bytes(b"old")
    wrong = ["--set", "NPU.assume_supported=['FLOOR_MOD']", "--pin", "name:.*=NPU"]
    result = command("solve", DETECTOR, *wrong, "--deploy", file, "--compile")
    assert result.exit_code == 1
    assert "does not follow the plan: it refuses 1 op" in result.stderr
    assert file.read_bytes() == b"old"


def assert_sound_memory_plan(model, sram_bytes):
    """No two tensors that are alive together share a byte of the arena."""
    graph = model.subgraphs[0]
    record = np.frombuffer(dict(model.metadata)["OfflineMemoryAllocation"].load(), "<i4")
    assert record[2] == len(record) - 3 == sum(len(own.tensors) for own in model.subgraphs)
    lives = {tensor: [-1, -1] for tensor in graph.inputs}
    for step, op in enumerate(graph.ops):
        lives |= {tensor: [step, step] for tensor in op.outputs if tensor.dtype != "resource"}
        for tensor in lives.keys() & set(op.operands):
            lives[tensor][1] = step
    for tensor in graph.outputs:
        lives[tensor][1] = len(graph.ops)
    spans = {t: (int(record[3 + t.index]), int(record[3 + t.index]) + t.nbytes) for t in lives}
    assert all(0 <= start < end <= sram_bytes for start, end in spans.values())
    for a, b in combinations(lives, 2):
        step = max(lives[a][0], lives[b][0])
        if step <= min(lives[a][1], lives[b][1]):
            # Inside a partition, Vela may reuse an input's place for a result.
            is_reused = step in (lives[a][1], lives[b][1]) and graph.ops[step].kind == "ethos-u"
            assert is_reused or spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("movenet_int8", []),
        ("movenet_int8", ["index:20-22=CPU", "index:75=CPU", "type:ADD=CPU"]),
        ("wakeword_okay_nabu", []),
    ],
)
def test_vela_follows_the_plan_and_its_memory_plan_stays_sound(name, pins, file):
    require(find_spec("ethosu"), "the vela extra")
    model, settings = real_model(name), {"profile": "ethos-u55", "rewrites": False}
    settings["overrides"] = {"CPU.assume_supported": ["CAST", "FLOOR_DIV"]}  # the app's kernels
    plan = tac_opt.solve(model, pins=pins, deploy=file, compile=True, **settings)
    assert_follows(plan, file, "ethos-u")
    compiled, figures = read_model(file), plan.deploy.compilation
    assert_sound_memory_plan(compiled, figures.sram_bytes)
    assert 0 < figures.flash_bytes < file.stat().st_size
    ports = [
        [(p.name, p.shape) for s in signature_ports(m) for p in s.inputs + s.outputs]
        for m in (compiled, read_model(model))
    ]
    assert ports[0] == ports[1]
    assert "AddEthosU" in plan.deploy.snippets["C++"]


def test_vela_is_not_run_twice(file):
    require(find_spec("ethosu"), "the vela extra")
    with pytest.raises(tac_opt.InputError, match="compiled this model already"):
        tac_opt.solve(
            real_model("person_detect_vela"), profile="ethos-u55", deploy=file, compile=True
        )


def test_vela_starts_no_partition_before_the_first_cpu_ops(tmp_path, file):
    require(find_spec("ethosu"), "the vela extra")
    graph = Graph()
    x = graph.input((1, 8, 8, 4), "int8")
    graph.op("ADD", graph.conv(x, 4), graph.conv(graph.conv(x, 4), 4))
    pins, model = ["index:0=NPU", "index:1-2=CPU", "index:3=NPU"], graph.save(tmp_path)
    plan = tac_opt.solve(model, profile="ethos-u55", pins=pins, deploy=file)
    assert "add --compile" in plan.warnings[0]
    plan = tac_opt.solve(model, profile="ethos-u55", pins=pins, deploy=file, compile=True)
    assert [op.kind for op in read_model(file).subgraphs[0].ops] == ["CONV_2D"] * 2 + ["ethos-u"]
    assert_sound_memory_plan(read_model(file), plan.deploy.compilation.sram_bytes)
