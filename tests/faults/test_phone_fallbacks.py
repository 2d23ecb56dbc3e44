"""A phone's CPU times are never taken for an accelerator's. The log lines are LiteRT's own."""

import pytest

import tac_opt
from tac_opt.runtime.targets.android import fallback_in
from testkit.graphs import chain, convolutions


def replacing(delegate, count=1):
    return (
        f"VERBOSE: Replacing {count} out of 9 node(s) with delegate ({delegate}) node, "
        "yielding 1 partitions for subgraph 0 (main).\n"
    )


ON_CPU = replacing("TfLiteXNNPackDelegate")
APPLIED = "INFO: [compiled_model.cc:1323] {} compiler plugins were applied successfully: \n"
NPU_FAILURES = [
    "WARNING: [compiled_model.cc:741] Failed to load compiler plugins: No plugin found",
    "WARNING: [compiled_model.cc:1319] Failed to apply compiler plugins: Compilation failed",
    APPLIED.format(0),
    APPLIED.format(1) + "ERROR: [compiled_model.cc:1327] Plugin errs: Qualcomm failed",
    APPLIED.format(1) + ON_CPU,
    "WARN: Unconsumed cmdline flags: --use_npu=true --dispatch_library_path=/data/local/tmp",
]
GPU_FAILURES = [
    "WARNING: [gpu_registry.cc:1] GPU accelerator could not be loaded and registered.",
    "INFO: Though GPU delegate is explicitly applied, the model graph will not be executed by the "
    "delegate.",
    ON_CPU,
]


@pytest.fixture
def phone(phone):
    """With the libraries of an NPU."""
    for name in ("Dispatch", "CompilerPlugin"):
        (phone.home / f"libLiteRt{name}_Qualcomm.so").touch()
    return phone


@pytest.mark.parametrize("log", NPU_FAILURES)
def test_an_npu_that_falls_back_is_an_error(log, phone, tmp_path):
    phone.logs("--use_npu=true", log)
    with pytest.raises(tac_opt.TargetError, match=r"the NPU of the phone .* fell back to the CPU"):
        tac_opt.tune(chain(tmp_path, "ABS"), deploy=tmp_path / "tuned.tflite", target="adb")
    assert [path.name for path in tmp_path.glob("tuned*")] == []


@pytest.mark.parametrize("log", GPU_FAILURES)
def test_a_gpu_that_falls_back_is_not_timed(log, phone, tmp_path):
    phone.logs("--use_gpu=true", log)
    file = tmp_path / "tuned.tflite"
    with pytest.raises(tac_opt.TargetError, match=r"--devices GPU: .* fell back to the CPU"):
        tac_opt.tune(chain(tmp_path, "ABS"), deploy=file, target="adb", devices="GPU")


@pytest.mark.slow
def test_a_plug_in_that_fails_on_just_this_model_gives_no_time(phone, tmp_path):
    program = phone.home / "benchmark_model"
    fails = '[ "$(wc -c < "$graph")" -gt 9999 ] && echo "$@" | grep -q use_npu'
    program.write_text(f"{program.read_text()}{fails} && echo '{NPU_FAILURES[1]}'\nexit 0\n")
    plan = tac_opt.tune(convolutions(tmp_path, 2), deploy=tmp_path / "tuned.tflite", target="adb")
    with_npu = [trial for trial in plan.tuning.trials if trial.name == "delegate:NPU"]
    assert [(trial.measured, "fell back" in trial.problem) for trial in with_npu] == [(None, True)]
    assert "NPU" not in plan.deploy.accelerators


@pytest.mark.parametrize(
    ("accelerators", "log"),
    [
        (("NPU", "CPU"), APPLIED.format(10) + replacing("DispatchDelegate") + ON_CPU),
        (("NPU", "GPU", "CPU"), APPLIED.format(1) + replacing("DispatchDelegate") + ON_CPU),
        (("GPU", "CPU"), NPU_FAILURES[0] + "\n" + replacing("LITERT_CL") + ON_CPU),
        (("GPU", "CPU"), "WARN: Unconsumed cmdline flags: --gpu-precision=fp32"),
        (("GPU",), replacing("TfLiteGpuDelegateV2")),
        (("CPU",), ON_CPU),
    ],
)
def test_an_accelerator_that_runs_is_believed(accelerators, log):
    assert fallback_in(log, accelerators) is None
