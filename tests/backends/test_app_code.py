"""The code that loads a deployed file. test_web.py runs the JavaScript."""

import ast
import os
import subprocess
import sys

import pytest

from tac_opt.backends.app_code import app_lines
from tac_opt.backends.app_code.choices import Choice, app_for
from tac_opt.backends.runtimes import COMPILED_MODEL
from tac_opt.schemas.fleet import Ask
from testkit.graphs import chain
from tests.resources import require_gpu

NPU, GPU, CPU = Choice(("NPU",), 4), Choice(("GPU",), 4), Choice((), 4)
RUNTIMES = ("compiled-model", "interpreter", "mediapipe", "web")


def ask(phone, wanted="", runtime="compiled-model", **fields):
    fields = {"threads": 4, "socs": [phone.upper()], **fields}
    return Ask(profile=phone, runtime=runtime, accelerators=[*wanted.split(), "CPU"], **fields)


def routes(*asks):
    """By chip, with None for any other."""
    app = app_for("a.tflite", COMPILED_MODEL, asks, False)
    return {None: app.default} | {soc: b.route for b in app.branches for soc in b.socs}


def test_an_unknown_chip_gets_the_weightiest_choice_without_an_npu():
    flagship, light = (
        ask("a", "NPU", weight=9),
        [ask("b", "GPU", weight=2), ask("c", "GPU", weight=2)],
    )
    assert routes(flagship, *light, ask("d", weight=3)) == {
        None: (GPU, CPU),
        "A": (NPU, GPU, CPU),
        "D": (CPU,),
    }
    assert routes(*light, ask("d", weight=5)) == {None: (CPU,), "B": (GPU, CPU), "C": (GPU, CPU)}
    assert routes(flagship, ask("b", "NPU GPU"))[None] == (CPU,)


def test_phones_that_agree_are_not_told_apart():
    assert routes(ask("a", "NPU"), ask("b", "NPU")) == {None: (NPU, CPU)}
    assert "SOC_MODEL" not in app_lines("a", [ask("a", "GPU"), ask("b", "GPU")], False)["Kotlin"]


def test_an_npu_falls_back_on_what_that_phone_does_without_it():
    assert routes(ask("a", "NPU"), ask("a", weight=2), ask("b", "GPU", weight=3))["A"] == (NPU, CPU)


def test_the_gpu_is_no_fallback_unless_the_file_is_planned_for_it_alone():
    assert routes(ask("a", "NPU GPU")) == {None: (Choice(("NPU", "GPU"), 4), CPU)}
    assert routes(ask("a", "NPU"), ask("b"))["A"] == (NPU, CPU)


def test_the_cpu_as_a_fallback_gets_the_most_threads():
    assert routes(ask("a", "GPU", threads=1), ask("b"))[None] == (Choice(("GPU",), 1), CPU)


def test_kotlin_chooses_by_chip_and_catches_all_but_the_last_failure():
    asks = [ask("a", "NPU", socs=["A1", "A2"]), ask("b", "GPU", weight=2), ask("c", threads=2)]
    assert app_lines("a.tflite", asks, False)["Kotlin"].split("\n")[-6:] == [
        "}.getOrElse { if (wanted.isEmpty()) throw it else null }",
        'val model = when (if (Build.VERSION.SDK_INT >= 31) Build.SOC_MODEL else "") {',
        '  "A1", "A2" -> load(4, Accelerator.NPU) ?: load(4, Accelerator.GPU) ?: load(4)',
        '  "C" -> load(2)',
        "  else -> load(4, Accelerator.GPU) ?: load(4)",
        "}!!",
    ]


@pytest.mark.parametrize(
    ("runtime", "platform", "languages"),
    [
        ("compiled-model", "android", ["Kotlin", "C++", "Python"]),
        ("compiled-model", "linux", ["C++", "Python"]),
        ("interpreter", "android", ["Kotlin (Interpreter)", "Swift"]),
        ("interpreter", "ios", ["Swift"]),
        ("interpreter", "linux", ["Swift", "Python (Interpreter)"]),
        ("mediapipe", "android", ["Kotlin (MediaPipe)", "Swift (MediaPipe)"]),
        ("web", "ios", ["JavaScript"]),
        ("litert-lm", "android", []),
    ],
)
def test_each_runtime_has_its_languages(runtime, platform, languages):
    assert list(app_lines("a", [ask("a", "GPU", runtime, platform=platform)], False)) == languages


def test_each_language_follows_the_phones_of_its_platform():
    asks = [ask("a", "", "interpreter", weight=9), ask("b", "GPU", "interpreter", platform="ios")]
    lines = app_lines("a", asks, False)
    assert "MetalDelegate" in lines["Swift"]
    assert "Gpu" not in lines["Kotlin (Interpreter)"]
    assert "Metal" not in app_lines("a", asks[:1], False)["Swift"]


def test_one_thread_of_the_cpu_gets_code_that_asks_for_no_accelerator():
    asks = [ask("a", "", runtime, threads=None) for runtime in RUNTIMES]
    assert app_lines("a", asks, False)["Kotlin"].endswith("}\nval model = load(1)")


@pytest.mark.parametrize(
    ("language", "half", "full"),
    [
        ("Kotlin", "Precision.FP16", "Precision.FP32"),
        ("C++", "kFp16", "kFp32"),
        ("Python", "enforce_f32 = False", "enforce_f32 = True"),
        ("Kotlin (Interpreter)", "LossAllowed(true)", "LossAllowed(false)"),
        ("Swift", "LossAllowed = true", "LossAllowed = false"),
        ("JavaScript", 'half ? "fp16"', 'precision: "fp32"'),
    ],
)
def test_the_precision_is_never_left_to_a_default(language, half, full):
    asks = [ask("a", "GPU", runtime) for runtime in RUNTIMES]
    assert half in app_lines("a", asks, False)[language]
    assert full in app_lines("a", asks, True)[language]


def test_mediapipe_gets_no_gpu_for_a_file_that_needs_float32():
    asks = [ask("a", "GPU", "mediapipe")]
    assert "Delegate.GPU" in app_lines("a", asks, False)["Kotlin (MediaPipe)"]
    assert "Delegate.GPU" not in app_lines("a", asks, True)["Kotlin (MediaPipe)"]


def test_names_stay_text():
    name = 'é"$\\(\f\n\U000e0001?#\\'
    asks = [ask("a", "GPU", runtime, weight=2) for runtime in RUNTIMES]
    lines = app_lines(name, [*asks, ask(name, socs=[name])], False)
    kotlin = r'"é\"\$\\(\u000c\u000a\udb40\udc01?#\\"'
    cpp = r'"é\"$\\(\014\012\363\240\200\201\?#\\"'
    assert (lines["Kotlin"].count(kotlin), lines["C++"].count(cpp)) == (2, 3)
    assert kotlin in lines["Kotlin (Interpreter)"]
    assert kotlin in lines["Kotlin (MediaPipe)"]
    assert r'"é\"$\\(\u{c}\u{a}\u{e0001}?#\\"' in lines["Swift"]
    assert '"%C3%A9%22%24%5C%28%0C%0A%F3%A0%80%81%3F%23%5C"' in lines["JavaScript"]
    assert name in [getattr(node, "value", None) for node in ast.walk(ast.parse(lines["Python"]))]


def run_python(code, folder, **environment):
    """In a process of its own, since LiteRT looks for a GPU once."""
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("has_gpu", [True, False])
def test_the_python_lines_take_the_gpu_or_fall_back(tmp_path, has_gpu):
    require_gpu()
    code = app_lines(chain(tmp_path, "ABS").name, [ask("a", "GPU", threads=2)], True)["Python"]
    code += """
import numpy as np
inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
inputs[0].write(np.full(1000, -3, np.float32))
model.run_by_index(0, inputs, outputs)
print(Hw.GPU in wanted, options.cpu_options.num_threads, outputs[0].read(1000, np.float32).sum())
"""
    no_driver = {} if has_gpu else {"VK_ICD_FILENAMES": str(tmp_path / "none.json")}
    result = run_python(code, tmp_path, **no_driver)
    assert result.stdout.split() == [str(has_gpu), "2", "3000.0"], result.stderr


@pytest.mark.slow
def test_the_python_lines_do_not_hide_a_failure_on_the_cpu(tmp_path):
    result = run_python(app_lines("missing.tflite", [ask("a", "GPU")], False)["Python"], tmp_path)
    assert result.returncode == 1
    assert "RuntimeError" in result.stderr


def test_the_python_lines_for_the_interpreter_run(tmp_path):
    asks = [ask("a", "", "interpreter", platform="linux", threads=2)]
    code = app_lines(str(chain(tmp_path, "ABS")), asks, False)["Python (Interpreter)"]
    exec(code, names := {})
    names["interpreter"].invoke()
    assert "num_threads=2" in code
