"""The one file of --deploy, as a user meets it."""

import importlib.util
import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import tac_opt
from tac_opt.graph.entry_points import signature_ports
from tac_opt.model import Buffer, Model, Tensor
from tac_opt.runtime.samples import save_arrays
from tac_opt.schemas.stamp import Stamp, read_stamp, stamped
from tac_opt.tflite.containers.opening import locate_model
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.containers import MODEL_SECTION, TOKENIZER_SECTION, litertlm_of, task_of
from testkit.graphs import Graph, chain, save
from tests.resources import DETECTOR, real_model, real_model_names, require

ON_NPU = ["index:0-2=NPU", "index:3=CPU"]
ON_GPU = ["index:0-2=GPU", "index:3-14=CPU"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "fast.tflite"


def records(model):
    return [(name, bytes(data.load())) for name, data in model.metadata]


@pytest.mark.parametrize("device", ["GPU", "NPU"])
def test_it_keeps_the_interface_the_metadata_and_the_labels(device, file):
    model = real_model("mobilenet_v1_f32_metadata")
    pins = ["index:0-4=CPU", f"index:5-21={device}", "index:22-30=CPU"]
    plan = tac_opt.solve(model, pins=pins, deploy=file)
    old, new = read_model(model), read_model(file)
    assert plan.deploy.accelerators == [device, "CPU"]
    assert len(plan.deploy.marks) == 2
    assert signature_ports(new) == signature_ports(old)
    assert records(new) == records(old)
    assert zipfile.ZipFile(file).read("labels.txt") == zipfile.ZipFile(model).read("labels.txt")
    assert plan.deploy.size == file.stat().st_size < 1.01 * model.stat().st_size
    assert tac_opt.verify(model, file, calls=1).outputs[0].error == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", real_model_names(runnable=True))
def test_every_runnable_model_deploys_and_verifies(name, file):
    free = {f"{device}.launch_cost": 0 for device in ("NPU", "GPU")}
    tac_opt.solve(real_model(name), overrides=free, deploy=file)
    if name != "nested_while":  # it never ends on random inputs
        assert tac_opt.verify(real_model(name), file, calls=2).ok


def test_the_terminal_the_json_and_the_page_tell_the_app_what_to_ask_for(command, tmp_path, file):
    flags = ["--profile", "galaxy-s25", *(word for pin in ON_GPU for word in ("--pin", pin))]
    views = ["--json", tmp_path / "p.json", "--html", tmp_path / "p.html", "-o", tmp_path / "out"]
    shown = command("solve", DETECTOR, *flags, "--deploy", file, *views, "-v").stdout
    deployed = json.loads((tmp_path / "p.json").read_text())["deploy"]
    assert (deployed["file"], deployed["accelerators"]) == (str(file), ["GPU", "CPU"])
    assert tac_opt.Plan.load(tmp_path / "out/plan.json").deploy.marks
    for text in (shown, (tmp_path / "p.html").read_text()):
        assert ", Accelerator.GPU) ?: load(" in text
        assert ", Hw::kGpu)) return made;" in text
        assert "Hw.GPU | Hw.CPU" in text
    assert command("verify", DETECTOR, file).exit_code == 0
    assert command("verify", DETECTOR, tmp_path / "out").exit_code == 0


def test_a_plan_for_the_cpu_says_so_and_changes_nothing(command, tmp_path, file):
    model = chain(tmp_path, "ABS", "NEG")
    shown = command("solve", model, "--deploy", file, "--compile", "-v").stdout
    assert "CPU only" in " ".join(shown.split())
    assert file.read_bytes() == model.read_bytes()
    assert " CPU " in command("run", file).stdout


def test_a_file_for_an_npu_runs_here_only_on_the_cpu(command, tmp_path, file):
    tac_opt.solve(DETECTOR, pins=ON_NPU, deploy=file)
    assert "this machine has no NPU; pass --fallback-cpu" in command("run", file).stderr
    result = command("run", file, "--fallback-cpu", "--outputs", tmp_path / "y.npz")
    assert "CPU (fallback)" in result.stdout
    assert sorted(np.load(tmp_path / "y.npz")) == ["boxes", "classes"]
    assert "is also an input" in command("run", file, "--json", file).stderr


def test_an_npu_and_a_gpu_never_touch_one_tensor(tmp_path, file):
    graph = Graph()
    x = graph.input((1, 8, 8, 4))
    graph.op("ADD", graph.conv(graph.conv(x, 4), 4), x)
    pins = ["index:0=NPU", "index:1-2=GPU"]
    plan = tac_opt.solve(graph.save(tmp_path), pins=pins, deploy=file)
    assert plan.deploy.accelerators == ["NPU", "GPU", "CPU"]
    marks = [(mark.kind, mark.name) for mark in plan.deploy.marks]
    assert marks[:2] == [("fence", "conv_2d0"), ("fence", "input0")]
    assert [op.kind for op in read_model(file).subgraphs[0].ops] == ["CONV_2D", "odml.cpu_call"]


def test_the_body_of_a_call_has_no_absent_input_and_the_weights_are_stored_once(tmp_path, file):
    graph = Graph()
    x, weights = graph.input((1, 256)), graph.weights((256, 256))
    graph.op("FULLY_CONNECTED", graph.op("FULLY_CONNECTED", x, weights, None), weights, None)
    model = graph.save(tmp_path)
    tac_opt.solve(model, pins=["index:0=NPU", "index:1=CPU"], deploy=file)
    assert [len(op.inputs) for op in read_model(file).subgraphs[1].ops] == [2]
    assert file.stat().st_size < 1.01 * model.stat().st_size
    assert tac_opt.verify(model, file).ok


def test_the_record_of_the_oldest_runtime_rises_only_with_the_need(tmp_path, file):
    graph = Graph()
    graph.conv(graph.conv(graph.conv(graph.input((1, 4, 4, 4)), 4), 4), 4)
    record = [("min_runtime_version", Buffer.of(b"1.5.0".ljust(16, b"\0")))]
    model = save(Model([graph.finish()], metadata=record), tmp_path)
    for last, needed in ((1, "1.10.0"), (0, "2.11.0")):
        pins = [f"index:0-{last}=GPU", f"index:{last + 1}-2=CPU"]
        deployed = tac_opt.solve(model, pins=pins, deploy=file).deploy
        assert (deployed.oldest_runtime, deployed.input_oldest_runtime) == (needed, "1.5.0")
        assert records(read_model(file))[0][1].rstrip(b"\0").decode() == needed


def test_a_stamp_of_format_1_is_read_and_a_later_one_refused():
    stamp = Stamp(["NPU", "GPU", "CPU"], [12.5, 1.5e6], "us")
    text = "Converted. [tac-opt 1 NPU,GPU,CPU 12.5,1.5e+06 us]"
    assert stamped(stamped("Converted.", Stamp(["GPU", "CPU"], [1], "tac")), stamp) == text
    assert read_stamp(text, "x") == stamp
    with pytest.raises(tac_opt.InputError, match="format 2; upgrade"):
        read_stamp("[tac-opt 2 anything]", "x")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--compile"], "--compile needs --deploy"),
        (["--deploy", "input.tflite"], "is also an input"),
        (["--deploy", "."], "is not a file"),
        (["--deploy", "-"], "is not a file"),
        (["--deploy", "a.task"], "is not inside a .task file"),
        (["--deploy", "a", "--json", "a"], "named for two outputs"),
        (["--deploy", "out/model.tflite", "-o", "out"], "is a part of the export"),
    ],
)
def test_bad_flags_get_one_error_and_write_nothing(
    flags, complaint, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = command("solve", chain(tmp_path, "ABS").name, *flags)
    assert (result.exit_code, complaint in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["input.tflite"]


@pytest.mark.parametrize("flag", ["--deploy", "--json", "-o"])
def test_a_loop_of_links_gets_one_error(flag, command, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    result = command("solve", chain(tmp_path, "ABS"), flag, tmp_path / "loop/x")
    assert (result.exit_code, "check the path" in result.stderr) == (2, True)


def test_a_missing_file_is_not_taken_for_a_folder(command, file):
    assert "cannot read the model" in command("run", file).stderr


def with_scaled_weights(path, factor):
    """The file with a fault in its last convolution."""
    model = read_model(path)
    op = [op for _, op in model.all_ops() if op.type == "CONV_2D"][-1]
    weights = op.inputs[1]
    wrong = replace(weights, data=Buffer.of(weights.values() * np.float32(factor)))
    if weights.quantization:
        wrong = replace(weights, quantization=replace(weights.quantization))
        wrong.quantization.scales = weights.quantization.scales * np.float32(factor)
    op.inputs = (op.inputs[0], wrong, *op.inputs[2:])
    return save(model, path.parent, "wrong.tflite")


@pytest.mark.sampled
@pytest.mark.parametrize("case", ["as stored", "widened", "narrowed", "float weights"])
def test_verify_passes_the_file_and_finds_a_fault_in_it(case, command, tmp_path, file):
    graph, settings = Graph(), {"pins": ["index:0-3=NPU", "index:4=CPU"]}
    x = graph.input((1, 8, 8, 4), "int8" if case == "widened" else "float32")
    for _ in range(5):
        x = graph.conv(x, 4, size=1 if case == "narrowed" else 3)
    if case == "float weights":
        for number, op in enumerate(graph.subgraph.ops):
            weights = replace(graph.weights((4, 3, 3, 4), "int8", 0.003), name=f"w{number}")
            op.inputs, op.version = (op.inputs[0], weights, op.inputs[2]), 2
    elif case == "widened":
        settings["overrides"] = {"NPU.types": ["float32"]}
    elif case == "narrowed":
        with (data := tmp_path / "data.npz").open("wb") as stream:
            save_arrays(
                {"input0": np.random.default_rng(0).normal(size=(8, 8, 8, 4)).astype("f")}, stream
            )
        settings |= {"calibration": data, "overrides": {"NPU.types": ["int8"]}}
    model = graph.save(tmp_path)
    tac_opt.solve(model, deploy=file, **settings)
    result = tac_opt.verify(model, file)
    assert result.ok
    assert bool(result.functions) == (case in ("widened", "narrowed"))
    shown = command("verify", model, with_scaled_weights(file, 1.2))
    assert (shown.exit_code, "Mismatch" in shown.stdout) == (1, True)


def test_a_file_that_was_solved_for_other_sizes_or_one_signature_verifies(tmp_path, file):
    graph = Graph()
    x = graph.input((1, 4))
    graph.op("NEG", graph.op("ABS", x))
    for tensor in (x, *(op.outputs[0] for op in graph.subgraph.ops)):
        tensor.shape_signature = (-1, 4)
    model, pins = graph.save(tmp_path), ["index:0=GPU", "index:1=CPU"]
    tac_opt.solve(model, pins=pins, input_shapes={"input0": (3, 4)}, deploy=file)
    assert tac_opt.verify(model, file, calls=1).outputs[0].compared == 12
    model = real_model("shared_weights_two_sigs")
    tac_opt.solve(model, signature=read_model(model).signatures[1].key, deploy=file)
    assert "Signatures that the plan does not hold" in tac_opt.verify(model, file).notes[0]


def test_a_file_whose_ops_are_as_stored_must_give_the_very_same_integers(tmp_path, file):
    graph = Graph()
    graph.conv(graph.conv(graph.input((1, 8, 8, 4), "int8"), 4), 4)
    model = graph.save(tmp_path)
    tac_opt.solve(model, pins=["index:0=NPU", "index:1=CPU"], rewrites=False, deploy=file)
    assert tac_opt.verify(model, with_scaled_weights(file, 1.005)).fault.error == 1


def test_verify_refuses_the_file_of_another_model(command, tmp_path):
    result = command("verify", DETECTOR, chain(tmp_path, "ABS"))
    assert (result.exit_code, "was not deployed from" in result.stderr) == (2, True)


def test_state_lasts_between_calls_of_a_deployed_file(file):
    model = real_model("wakeword_okay_nabu")
    tac_opt.solve(model, devices="CPU", deploy=file)
    runners = [tac_opt.Runner(path) for path in (model, file)]
    (port,), random = runners[0].signature().inputs, np.random.default_rng(0)
    for _ in range(30):
        inputs = {port.name: random.integers(-128, 127, port.shape).astype(port.dtype)}
        np.testing.assert_equal(*(runner(inputs) for runner in runners))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_task_is_written_back_with_its_other_members(method, command, tmp_path, file):
    inner = task_of([("é.txt", b"labels"), ("detector.tflite", DETECTOR.read_bytes())], method)
    bundle, new = tmp_path / "in.task", tmp_path / "out.task"
    bundle.write_bytes(task_of([("a.txt", b"first"), ("inner.task", inner), ("z", b"last")]))
    for target in (new, file):
        tac_opt.solve(bundle, pins=ON_NPU, deploy=target)
    with (
        zipfile.ZipFile(new) as outer,
        zipfile.ZipFile(io.BytesIO(outer.read("inner.task"))) as own,
    ):
        assert outer.namelist() == ["a.txt", "inner.task", "z"]
        assert (outer.read("a.txt"), outer.read("z"), own.read("é.txt")) == (
            b"first",
            b"last",
            b"labels",
        )
        assert own.read("detector.tflite") == file.read_bytes()
        assert own.getinfo("detector.tflite").compress_type == method
    if method == zipfile.ZIP_STORED:
        assert new.read_bytes().index(file.read_bytes()) % 16 == 0
    assert command("verify", bundle, new).exit_code == 0
    assert command("run", new, "--fallback-cpu").exit_code == 0


@pytest.mark.parametrize("grows", [False, True])
def test_a_litertlm_keeps_its_sections_on_their_blocks(grows, tmp_path, file):
    graph = Graph()
    graph.op("ABS", graph.input([4]))
    unused = Tensor.constant("unused", np.zeros(20_000, np.float32))
    graph.subgraph.tensors.append(unused)
    graph.op("NEG", graph.subgraph.ops[0].outputs[0])
    first = model_bytes(Model([graph.finish()])) if not grows else DETECTOR.read_bytes()
    other = chain(tmp_path, "TANH").read_bytes()
    sections = [("a", first, MODEL_SECTION), (None, b"words", TOKENIZER_SECTION)]
    old, new = tmp_path / "in.litertlm", tmp_path / "out.litertlm"
    old.write_bytes(litertlm_of([*sections, ("b", other, MODEL_SECTION)], block=16384))
    for target in (new, file):
        tac_opt.solve(
            old / "a", pins=["index:0=NPU", "index:1=CPU"], deploy=target, runtime="compiled-model"
        )
    assert (file.stat().st_size > len(first)) == grows
    assert bytes(locate_model(new / "a").data) == file.read_bytes()
    assert bytes(locate_model(new / "b").data) == other
    assert [new.read_bytes().index(part) % 16384 for part in (b"words", other)] == [0, 0]


def test_its_makers_tools_read_a_litertlm_that_was_written_back(tmp_path, file):
    require(importlib.util.find_spec("litert_lm_builder"), "litert-lm-builder")
    from litert_lm_builder.litertlm_builder import LitertLmFileBuilder, TfLiteModelType
    from litert_lm_builder.litertlm_peek import peek_litertlm_file

    builder, old, new = LitertLmFileBuilder(), tmp_path / "in.litertlm", tmp_path / "out.litertlm"
    builder.add_tflite_model(str(DETECTOR), TfLiteModelType.PREFILL_DECODE)
    builder.add_tflite_model(str(other := chain(tmp_path, "ABS")), TfLiteModelType.EMBEDDER)
    with old.open("wb") as stream:
        builder.build(stream)
    for target in (new, file):
        tac_opt.solve(old / "tf_lite_prefill_decode", deploy=target)
    peek_litertlm_file(str(new), str(tmp_path / "dump"), io.StringIO())
    dumped = {path.read_bytes() for path in (tmp_path / "dump").glob("*.tflite")}
    assert dumped == {file.read_bytes(), other.read_bytes()}
