"""A deployed file loads on the runtime that loaded its input: the real ones judge."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tac_opt
from tac_opt.backends.language_models import magic_numbers
from tac_opt.base.isolation import run_isolated
from tac_opt.model import COMPOSITE, Buffer, Model, Signature, Tensor
from tac_opt.runtime import litert_lm
from tac_opt.tflite.containers.opening import locate_model
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.containers import MODEL_SECTION, litertlm_of, task_of
from testkit.graphs import Graph, convolutions, save
from testkit.mediapipe_tasks import ask_mediapipe
from tests.resources import (
    DETECTOR,
    real_model,
    require,
    require_mediapipe,
    shared,
    use_float16_gpu,
)

EAGER = {"overrides": {"CPU.op_cost_scale": 1e6}}
ON_GPU = {"devices": "GPU", **EAGER}


def with_record(model, name, folder):
    stored = read_model(model)
    return save(replace(stored, metadata=[(name, Buffer.of(b"anything"))]), folder, "noted.tflite")


def devices_of(plan):
    return {op.device for op in plan.ops}


@pytest.mark.parametrize(
    ("name", "settings", "runtimes"),
    [
        ("bare.tflite", {}, ["compiled-model", "interpreter"]),
        ("bare.tflite", {"profile": "pixel-9"}, ["compiled-model"]),
        ("bare.tflite", {"profile": "iphone-15-pro"}, ["interpreter"]),
        ("bare.tflite", {"profile": "ethos-u55"}, ["micro"]),
        ("bare.tflite", {"runtime": ["Web", "interpreter"]}, ["web", "interpreter"]),
        ("noted.tflite", {}, ["compiled-model", "interpreter", "mediapipe"]),
        ("noted.tflite", {"runtime": "compiled-model"}, ["compiled-model"]),
        ("vision.task", {}, ["mediapipe"]),
        ("vision.task", {"pins": ["index:0=CPU"]}, ["compiled-model", "interpreter", "mediapipe"]),
        ("vision.task", {"pins": ["index:0=NPU"]}, ["compiled-model"]),
        ("language.task", {}, ["litert-lm"]),
        ("a.litertlm", {}, ["litert-lm"]),
    ],
)
def test_the_input_tells_what_will_load_it(tmp_path, name, settings, runtimes):
    model = convolutions(tmp_path, 2).rename(tmp_path / "bare.tflite")
    with_record(model, "TFLITE_METADATA", tmp_path)
    content = model.read_bytes()
    (tmp_path / "vision.task").write_bytes(task_of([("detector.tflite", content)]))
    (tmp_path / "language.task").write_bytes(task_of([("TF_LITE_PREFILL_DECODE", content)]))
    (tmp_path / "a.litertlm").write_bytes(litertlm_of([("a", content, MODEL_SECTION)]))
    plan = tac_opt.solve(tmp_path / name, deploy=tmp_path / f"fast_{name}", **settings)
    assert plan.deploy.runtimes == runtimes


def test_a_misspelt_runtime_is_named(tmp_path, command):
    result = command("solve", DETECTOR, "--runtime", "mediapip", "--deploy", tmp_path / "a.tflite")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "did you mean mediapipe?" in result.stderr


@pytest.mark.parametrize("runtime", ["mediapipe", "web", "litert-lm"])
def test_a_gpu_with_no_cpu_to_fall_back_on_gets_every_op_or_none(tmp_path, runtime):
    model, settings = convolutions(tmp_path, 3), {"deploy": tmp_path / "a.tflite", **EAGER}
    assert devices_of(tac_opt.solve(model, runtime=runtime, **settings)) == {"GPU"}
    held = tac_opt.solve(model, runtime=runtime, pins=["index:2=CPU"], **settings)
    assert (devices_of(held), held.deploy.marks) == ({"CPU"}, [])
    assert not any("gpu" in code.lower() for code in held.deploy.snippets.values())
    with pytest.raises(tac_opt.InfeasibleError, match="all ops on the GPU, or none"):
        tac_opt.solve(model, runtime=runtime, pins=["index:2=CPU", "index:0=GPU"], **settings)


def test_the_classic_interpreter_gets_only_what_its_delegate_takes(tmp_path):
    graph = Graph()
    x = graph.conv(graph.input((1, 8, 8, 8)), 8)
    graph.op("ROUND", graph.conv(x, 8))
    model, settings = graph.save(tmp_path), {"deploy": tmp_path / "a.tflite", "rewrites": False}
    plans = [tac_opt.solve(model, runtime=r, **settings, **ON_GPU) for r in (None, "interpreter")]
    assert [plan.ops[2].device for plan in plans] == ["GPU", "CPU"]


def test_what_the_file_needs_beyond_the_input_is_said(tmp_path):
    model, settings = convolutions(tmp_path, 3), {"deploy": tmp_path / "a.tflite", **EAGER}
    plan = tac_opt.solve(model, pins=["index:1=CPU"], devices="NPU", **settings)
    assert len(read_model(settings["deploy"]).subgraphs) > 1
    assert any("several subgraphs, which MediaPipe refuses" in note for note in plan.notes)
    noted = with_record(model, "TFLITE_METADATA", tmp_path)
    plan = tac_opt.solve(noted, pins=["index:2=CPU"], devices="GPU", **settings)
    assert len(read_model(settings["deploy"]).subgraphs) == 1
    assert any("MediaPipe's GPU takes the input whole, but not" in text for text in plan.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("ImageSegmenter", "deeplabv3_f32"),
        ("ImageClassifier", "mobilenet_v1_f32_metadata"),
        ("ObjectDetector", "ssd_mobilenet_v1_uint8"),
    ],
)
def test_real_mediapipe_tasks_load_deployed_models(tmp_path, task, name):
    require_mediapipe()
    calls = [{}, {"devices": "GPU", "pins": ["index:3=CPU"]}, {"runtime": "mediapipe"}]
    files = [tmp_path / f"{number}.tflite" for number in range(len(calls))]
    for file, settings in zip(files, calls, strict=True):
        plan = tac_opt.solve(real_model(name), deploy=file, **settings, **EAGER)
        assert plan.accelerated > 0.5 or "runtime" in settings
    expected, *answers = ask_mediapipe(task, real_model(name), *files)
    assert len(expected) > 2
    assert answers == [pytest.approx(expected, abs=1e-4)] * len(files)


@pytest.mark.slow
def test_real_mediapipe_loads_a_deployed_task(tmp_path):
    """The landmarks' model is real. The detector is made up, and finds a pose everywhere."""
    require_mediapipe()
    graph = Graph()
    mean = graph.op("MEAN", graph.input((1, 224, 224, 3)), graph.ints(1, 2), shape=(1, 3))
    outputs = []
    for width, bias in ((12, [0, 0, 90, 90, 0, 0, 0, -60, 0, 0, 0, 0]), (1, [5])):
        weights = graph.weights((2254 * width, 3))
        offsets = Tensor.constant("bias", np.tile(np.float32(bias), 2254))
        rows = graph.op("FULLY_CONNECTED", mean, weights, offsets, shape=(1, 2254 * width))
        outputs.append(
            graph.op("RESHAPE", rows, graph.ints(1, 2254, width), shape=(1, 2254, width))
        )
    scaling = [r for r in read_model(real_model("deeplabv3_f32")).metadata if r[0].isupper()]
    landmarks = read_model(real_model("pose_landmark_lite_f16"))
    members = {
        "pose_detector.tflite": Model([graph.finish(*outputs)], metadata=scaling),
        "pose_landmarks_detector.tflite": replace(landmarks, metadata=scaling),
    }
    files = [tmp_path / f"{number}.task" for number in range(3)]
    files[0].write_bytes(task_of([(name, model_bytes(own)) for name, own in members.items()]))
    for old, new, member in zip(files, files[1:], members, strict=False):
        plan = tac_opt.solve(old / member, profile="galaxy-s25", deploy=new)
    assert (plan.deploy.runtimes, devices_of(plan)) == (["mediapipe"], {"GPU"})
    expected, *answers = ask_mediapipe("PoseLandmarker", *files)
    assert len(expected) == 66
    assert answers == [pytest.approx(expected, abs=1e-3)] * 2


def composites_of(path):
    return [op.kind for _, op in read_model(path).all_ops() if op.type == COMPOSITE]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llm_default", "llm_gpu_composites"])
def test_real_litert_lm_writes_the_same_text_on_both_backends(tmp_path, monkeypatch, name):
    require(litert_lm.is_installed(), "LiteRT-LM, from the extra lm")
    use_float16_gpu(monkeypatch)
    model, files = shared(f"cases/{name}.litertlm"), {}
    for settings in ({}, {"rewrites": False}, ON_GPU, {"pins": ["index:0:0-20=GPU"]}):
        plan = tac_opt.solve(model, deploy=(file := tmp_path / "fast.litertlm"), **settings)
        assert (plan.deploy.marks, composites_of(file)) == ([], composites_of(model))
        assert devices_of(plan) == {"GPU"} or not settings.keys() & {"pins", "devices"}
        # Files that differ only in their stamp need one run.
        graph = model_bytes(replace(read_model(file), description=""))
        files[graph] = file.rename(tmp_path / f"{len(files)}.litertlm")
    for backend in ("CPU", "GPU"):
        paths = dict.fromkeys(map(str, [model, *files.values()]))
        expected, *texts = (run_isolated(litert_lm.likeliest_text, p, backend) for p in paths)
        assert expected
        assert set(texts) == {expected}


@pytest.mark.slow
@pytest.mark.checks
def test_the_check_asks_litert_lm_itself(tmp_path, command):
    require(litert_lm.is_installed(), "LiteRT-LM, from the extra lm")
    model, file = shared("cases/llm_default.litertlm"), tmp_path / "fast.litertlm"
    checks = json.loads(command("solve", model, "--deploy", file, "--json", "-").stdout)
    found = [(c["runtime"], c["device"], c["passed"]) for c in checks["deploy"]["checks"]]
    assert found == [
        ("interpreter", "CPU", True),
        *(("litert-lm", d, True) for d in ("CPU", "GPU")),
    ]


@pytest.mark.parametrize(("length", "is_magic"), [(256, False), (257, True), (7, False)])
def test_ops_on_a_cache_that_litert_lm_resizes_keep_their_form(tmp_path, length, is_magic):
    """It would not find the length in a pooling's window, or in the slices of a rank reduction."""
    graph = Graph()
    mask = graph.input((1, 1, 2, length), name="mask")
    high = graph.op("RESHAPE", mask, graph.ints(1, 1, 1, 2, length), shape=(1, 1, 1, 2, length))
    total = graph.op("ABS", high)
    graph.op("RESHAPE", total, graph.ints(2, length), shape=(2, length))
    main = graph.finish()
    entry = Signature("decode", 0, {"mask": mask}, {"out": main.outputs[0]})
    model = save(Model([main], [entry]), tmp_path)
    assert magic_numbers(read_model(model)) == ({length} if is_magic else set())
    plan = tac_opt.solve(model, deploy=tmp_path / "a.tflite", runtime="litert-lm", **EAGER)
    assert any(op.rewrite for op in plan.ops) != is_magic


@pytest.mark.parametrize(("constraint", "device"), [(b"cpu", "CPU"), (b"gpu", "GPU")])
def test_a_sections_backend_constraint_holds(tmp_path, constraint, device):
    content = convolutions(tmp_path, 2).read_bytes()
    packed = litertlm_of([("a", content, MODEL_SECTION)]).replace(b"cpu", constraint, 1)
    (model := tmp_path / "a.litertlm").write_bytes(packed)
    # At these prices, the other device would win.
    overrides = {f"{device}.op_cost_scale": 1e6}
    plan = tac_opt.solve(model, deploy=(file := tmp_path / "b.litertlm"), overrides=overrides)
    assert devices_of(plan) == {device}
    assert locate_model(file).route[0].backend_constraint == constraint.decode()
