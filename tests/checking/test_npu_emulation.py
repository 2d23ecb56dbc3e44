"""Files for the NPU in Qualcomm's real emulation: by the default check, and by `verify`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tac_opt
from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm
from tac_opt.backends.qualcomm.installation import HOW_TO_INSTALL, cached_toolchain
from tac_opt.checking import npu
from tac_opt.checking.accelerators import patience_for
from tac_opt.checking.emulation import EmulatorTarget
from tac_opt.model import Model, Op, Signature, Tensor
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import Feed, feed_of, make_job
from testkit.graphs import Graph, convolutions
from tests.resources import require, require_gpu, require_qualcomm

pytestmark = [pytest.mark.checks, pytest.mark.slow]
ON_NPU = {"devices": "NPU", "overrides": {"CPU.op_cost_scale": 1e6}}
SHAPE = (1, 8, 8, 8)


@pytest.fixture(autouse=True)
def toolchain():
    require(require_qualcomm().can_emulate, f"Qualcomm's emulator: {HOW_TO_INSTALL}")
    return cached_toolchain()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "fast.tflite"


@pytest.fixture
def older(toolchain, tmp_path, monkeypatch):
    """The toolchain without ONNX Runtime."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := cached_toolchain().folder).mkdir(parents=True)
    for name in ("ai_edge_litert", "onnxruntime_qnn"):
        (folder / name).symlink_to(toolchain.folder / name)
    return cached_toolchain()


def assert_emulated_as_on_cpu(toolchain, model, feeds, partitions, folder):
    job, emulator = make_job(model, feeds), Qualcomm(toolchain, DEFAULT_CHIP, 30).emulator()
    compiled = emulator.compile(model, folder)
    assert compiled.read_bytes().count(b"bytecode_offset") == partitions
    target = EmulatorTarget(emulator, patience_for())
    actual = target.run(target.run_ahead(job, 60, compiled))
    with LocalTarget(patience_for()) as host:
        expected = host.run(job)
    for got, wanted in zip(actual, expected, strict=True):
        assert [(v.dtype, v.shape) for v in got] == [(v.dtype, v.shape) for v in wanted]
        for one, other in zip(got, wanted, strict=True):
            np.testing.assert_allclose(one.astype(float), other.astype(float), atol=0.02)


def test_ports_of_each_type_pass_between_partitions_and_the_cpu(toolchain, tmp_path):
    graph = Graph()
    x, count, steps = graph.input((4,)), graph.input((4,), "int32"), graph.input((4,), "int8")
    is_large = graph.op("GREATER", x, Tensor.constant("one", np.float32([1])), dtype="bool")
    twice, positive = graph.op("ADD", count, count), graph.op("RELU", steps)
    zeros = graph.op("ZEROS_LIKE", x)  # which the NPU lacks
    graph.op(
        "SELECT",
        is_large,
        zeros,
        graph.op("DEQUANTIZE", positive, dtype="float32"),
        dtype="float32",
    )
    graph.op("SUB", count, twice)
    model = Model([graph.finish()])
    inputs = [np.float32([0, 2, 0, 3]), np.int32([1, -2, 3, 4]), np.int8([-9, 9, 90, 0])]
    assert_emulated_as_on_cpu(toolchain, model, [feed_of(model, inputs)], 2, tmp_path)


def test_signatures_that_share_their_code_each_run_their_own(toolchain, tmp_path):
    weights, graphs = Graph().weights((4, 4)), [Graph(name) for name in ("one", "two")]
    for rows, graph in enumerate(graphs, 1):
        graph.op("FULLY_CONNECTED", graph.input((rows, 4)), weights, None)
    bodies = [graph.finish() for graph in graphs]
    ports = [({"x": g.inputs[0]}, {"y": g.outputs[0]}) for g in bodies]
    model = Model(bodies, [Signature(g.name, n, *ports[n]) for n, g in enumerate(bodies)])
    feeds = [Feed(g.name, {"x": np.ones(g.inputs[0].shape, np.float32)}) for g in bodies[::-1]]
    assert_emulated_as_on_cpu(toolchain, model, feeds, 2, tmp_path)


def test_partitions_run_inside_a_loop(toolchain, tmp_path):
    main, condition, body = (Graph(name) for name in ("main", "condition", "body"))
    ports = [(g.input((1,), "int32"), g.input((4,))) for g in (main, condition, body)]
    condition.op("LESS", ports[1][0], condition.ints(3), dtype="bool")
    body.op("ADD", ports[2][0], body.ints(1))
    body.op("ADD", ports[2][1], ports[2][1])
    results = tuple(replace(tensor, name=f"last_{tensor.name}") for tensor in ports[0])
    calls = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    main.subgraph.ops.append(Op("WHILE", ports[0], results, calls))
    model = Model([graph.finish() for graph in (main, condition, body)])
    feeds = [feed_of(model, [np.int32([start]), np.float32([1, 2, 3, 4])]) for start in (0, 3)]
    assert_emulated_as_on_cpu(toolchain, model, feeds, 2, tmp_path)


def test_a_result_that_nothing_reads_does_not_stop_it(toolchain, tmp_path):
    graph = Graph()
    values, places = Tensor("values", "float32", (1, 2)), Tensor("places", "int32", (1, 2))
    two = Tensor.constant("two", np.array(2, np.int32))
    graph.subgraph.ops.append(Op("TOPK_V2", (graph.input((1, 4)), two), (values, places)))
    model = Model([graph.finish(places)])
    feeds = [feed_of(model, [np.float32([[1, 4, 2, 3]])])]
    assert_emulated_as_on_cpu(toolchain, model, feeds, 1, tmp_path)


def samples(folder, *sizes):
    values = np.random.default_rng(0).normal(size=(len(sizes), *SHAPE))
    np.savez(
        folder / "x.npz", input0=np.float32([v * n for v, n in zip(values, sizes, strict=True)])
    )
    return folder / "x.npz"


def squares(folder, factor):
    """Between two convolutions, values grow by the factor squared, and shrink again."""
    graph = Graph()
    x = graph.op(
        "MUL", graph.conv(graph.input(SHAPE), 8), Tensor.constant("k", np.float32([factor]))
    )
    graph.op("SQRT", graph.op("MUL", x, x))
    return graph.save(folder)


@pytest.mark.parametrize(("seconds", "words"), [(60, "on 3 samples"), (0, "on 1 of 3 samples")])
def test_the_check_runs_the_samples_that_fit(file, tmp_path, monkeypatch, seconds, words):
    monkeypatch.setattr(npu, "_SAMPLE_SECONDS", seconds)
    model, pins = convolutions(tmp_path, 3, SHAPE), ["index:0=NPU", "index:1=CPU", "index:2=NPU"]
    plan = tac_opt.solve(model, deploy=file, pins=pins, inputs=samples(tmp_path, 1, 1, 1))
    check = plan.deploy.checks[-1]
    assert (check.device, check.passed, check.precision) == ("NPU", True, "float16")
    assert check.detail == f"in Qualcomm's emulation of the SM8750, {words}"
    assert 1e-5 < check.agreement.error < 1e-2


def test_a_sample_that_overflows_fails_the_file(file, tmp_path, unrepaired):
    model, inputs = squares(tmp_path, 1), samples(tmp_path, 1, 2000)
    tac_opt.solve(model, deploy=file, check=False, **ON_NPU)
    result = tac_opt.verify(model, file, inputs=inputs, on_devices=True)
    assert (result.ok, result.outputs[0].ok) == (False, True)
    plan = tac_opt.solve(model, deploy=file, inputs=inputs, **ON_NPU)
    assert "emulation" in plan.deploy.repairs[0]
    assert tac_opt.verify(model, file, inputs=inputs, on_devices=True).ok


def test_random_inputs_that_overflow_fail_nothing(file, tmp_path, unrepaired):
    plan = tac_opt.solve(squares(tmp_path, 2000), deploy=file, **ON_NPU)
    assert (plan.deploy.checks[-1].passed, plan.deploy.repairs) == (None, [])
    assert "pass --inputs" in plan.deploy.checks[-1].detail


def test_random_inputs_catch_a_wrong_kernel(file, tmp_path, monkeypatch):
    """The real compiler gets a file in which one op is another."""
    real = Qualcomm.compile

    def miscompile(self, model, *rest):
        def swapped(op):
            return Op("NEG", op.inputs, op.outputs) if op.type == "ABS" else op

        main, *on_cpu = model.subgraphs
        graphs = [replace(main, ops=list(map(swapped, main.ops))), *on_cpu]
        return real(self, replace(model, subgraphs=graphs), *rest)

    monkeypatch.setattr(Qualcomm, "compile", miscompile)
    graph = Graph()
    graph.op("ABS", graph.conv(graph.input(SHAPE), 8))
    plan = tac_opt.solve(graph.save(tmp_path), deploy=file, **ON_NPU)
    assert "on random inputs; this one avoids that at ABS." in plan.deploy.repairs[0]
    assert (plan.ops[0].device, plan.deploy.checks[-1].passed) == ("NPU", True)


def test_a_slow_model_is_left_to_verify(file, tmp_path):
    plan = tac_opt.solve(convolutions(tmp_path, 2, (1, 512, 512, 32)), deploy=file, **ON_NPU)
    assert [check.passed for check in plan.deploy.checks[-2:]] == [True, None]
    assert "skipped" in plan.deploy.checks[-1].detail


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_missing_or_broken_emulator_fails_no_plan(command, file, tmp_path, older, is_broken):
    if is_broken:
        older.onnx_runtime.parent.mkdir(parents=True)
        older.onnx_runtime.write_text("no library")
    words = "ONNX Runtime does not load" if is_broken else HOW_TO_INSTALL
    plan = tac_opt.solve(model := convolutions(tmp_path, 1, SHAPE), deploy=file, **ON_NPU)
    assert ([c.passed for c in plan.deploy.checks[-2:]], plan.deploy.repairs) == ([True, None], [])
    assert words in plan.deploy.checks[-1].detail
    result = command("verify", model, file, "--on-devices")
    assert (result.exit_code, words in result.stderr) == (2, True)


@pytest.mark.parametrize("is_folder", [False, True])
def test_verify_calls_it_an_emulation(command, file, tmp_path, is_folder):
    model, path = convolutions(tmp_path, 2, SHAPE), tmp_path / "out" if is_folder else file
    pins = ["--pin", "index:0=NPU", "--pin", "index:1=CPU", "--profile", "galaxy-s24"]
    assert command("solve", model, "-o" if is_folder else "--deploy", path, *pins).exit_code == 0
    asked = "verify", model, path, "--on-devices", "--inputs", samples(tmp_path, 1, 1, 1)
    name = f"Qualcomm's emulation of the {'SM8650' if is_folder else 'SM8750'}"
    text = " ".join(command(*asked).stdout.split())
    assert f"Verified: the plan matches the model, on the CPU and on the NPU, in {name}." in text
    assert "worst sample off by" in text
    found = json.loads(command(*asked, "--json", "-").stdout)["on_devices"]
    assert (found["npu_emulation"], found["outputs"][0]["compared"]) == (name, 3 * 8 * 8 * 8)


def test_verify_runs_the_npu_and_the_gpu_of_one_file_apart(file, tmp_path):
    require_gpu()
    model = convolutions(tmp_path, 2, SHAPE)
    tac_opt.solve(model, deploy=file, check=False, pins=["index:0=NPU", "index:1=GPU"])
    result = tac_opt.verify(model, file, on_devices=True, gpu_precision="float32")
    assert (result.ok, result.on_devices.accelerators) == (True, ["NPU", "GPU", "CPU"])
    on_npu, on_gpu = result.on_devices.outputs
    assert on_gpu.name.startswith("GPU part 1")
    assert on_gpu.agreement.error < 1e-5 < on_npu.agreement.error
