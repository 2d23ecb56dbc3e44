"""`--target adb`, against stand-in programs."""

import json

import pytest

import tac_opt
from tac_opt.model import Model, Signature
from tac_opt.runtime.targets.android import timed_us
from testkit.faulty_models import EAGER, overflowing_sum
from testkit.graphs import Graph, chain, save
from tests.resources import DETECTOR


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuned.tflite"


def said(text):
    return " ".join(text.split())


def test_tuning_times_files_and_says_that_it_checked_none(phone, file, command, tmp_path):
    report = tmp_path / "plan.json"
    result = command("tune", DETECTOR, "--deploy", file, "--target", "ADB", "--json", report, "-v")
    plan = tac_opt.Plan.load(report)
    assert plan.deploy.accelerators == ["GPU", "CPU"]
    assert [(t.name, t.measured) for t in plan.tuning.trials[:2]] == [
        ("cpu", 9000),
        ("delegate:GPU", 2000),
    ]
    assert {trial.correct for trial in plan.tuning.trials} == {None}
    assert "Correctness was not checked on the phone R5CX" in said(result.stdout)
    assert "no NPU libraries" in result.stderr
    assert phone.files == ["benchmark_model"]
    assert any("precision" in flag for flag in phone.flags)  # nothing shows float16 to be safe


@pytest.mark.slow
def test_an_op_that_kills_the_process_is_found_without_outputs(phone, file, tmp_path):
    model = chain(tmp_path, *["ABS", "TANH"] * 4, names=[*"abcdefg", "poison"])
    plan = tac_opt.tune(model, deploy=file, target="adb", timing=False, overrides=EAGER)
    (fault,) = plan.tuning.faults
    assert (fault.kind, fault.remedy, fault.places[0][0].name) == ("crash", "CPU", "poison")
    assert [op.device for op in plan.ops] == ["GPU"] * 7 + ["CPU"]


@pytest.mark.slow
def test_an_overflow_is_found_without_outputs(phone, file, tmp_path, unrepaired):
    settings = {"target": "adb", "timing": False, "overrides": EAGER, "gpu_precision": "float16"}
    tuning = tac_opt.tune(overflowing_sum(tmp_path), deploy=file, **settings).tuning
    assert (tuning.faults[0].kind, tuning.faults[0].places[0][0].name) == ("overflow", "large sum")
    assert (tuning.checked, tuning.float16_emulated, tuning.best.correct) == (False, True, None)


@pytest.mark.slow
def test_a_baseline_with_a_known_fault_cannot_win_unchecked(phone, file, tmp_path):
    graph = Graph()
    graph.op("SOFTMAX", graph.op("ABS", graph.input([4096])), beta=1.0)
    tuning = tac_opt.tune(graph.save(tmp_path), deploy=file, target="adb").tuning
    stock = tuning.trials[1]
    assert (stock.measured, stock.feasible) == (2000, False)
    assert "SOFTMAX" in stock.problem
    assert tuning.winner != stock.name


def test_a_signatures_key_reaches_the_phone_as_text(phone, file, tmp_path):
    graph, key = Graph(), f"a 'b' \"c\" $(touch {tmp_path / 'run'}); `d` *"
    y = graph.op("ABS", x := graph.input([8]))
    model = save(Model([graph.finish()], [Signature(key, 0, {"x": x}, {"y": y})]), tmp_path)
    asked = {"gpu_precision": "float32", "threads": 3, "timing": False}
    tac_opt.tune(model, deploy=file, target="adb:R5CX", **asked)
    assert {
        f"--signature_to_run_for={key}",
        "--gpu-precision=fp32",
        "--num_threads=3",
    } <= phone.flags
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_npu_is_tried_where_its_libraries_are(phone, file):
    for name in ("Dispatch", "CompilerPlugin"):
        (phone.home / f"libLiteRt{name}_Qualcomm.so").touch()
    tuning = tac_opt.tune(DETECTOR, deploy=file, target="adb", timing=False).tuning
    assert [t.name for t in tuning.trials[:4]] == [
        "cpu",
        "delegate:NPU",
        "delegate:GPU",
        "delegate",
    ]
    assert {"--use_npu=true", f"--dispatch_library_path={phone.home}"} <= phone.flags


def test_verify_runs_the_file_and_claims_no_more(phone, file, command):
    tac_opt.solve(DETECTOR, devices="GPU", deploy=file)
    result = command("verify", DETECTOR, file, "--on-devices", "--target", "adb")
    assert result.exit_code == 0
    assert "Verified on the CPU only" in said(result.stdout)
    assert "Correctness was not checked" in said(result.stdout)
    assert phone.files == ["benchmark_model"]


@pytest.mark.slow
def test_measure_leaves_transfers_to_the_profile(phone, tmp_path, command):
    result = command("measure", chain(tmp_path, "ABS"), "-o", "-", "--target", "adb")
    devices = json.loads(result.stdout)["devices"]
    assert devices["CPU"]["source"] == "timed on Stand-in with benchmark_model, 1 thread"
    assert "launch_cost" in devices["GPU"]
    assert "upload_per_byte" not in devices["GPU"]
    assert {"--use_cpu=false", "--require_full_delegation=true"} <= phone.flags
    assert phone.files == ["benchmark_model"]


def test_a_gpu_that_does_not_work_is_an_error_only_if_named(phone, file):
    phone.takes(gpu="none")
    plan = tac_opt.tune(DETECTOR, deploy=file, target="adb")
    assert plan.deploy.accelerators == ["CPU"]
    assert any("GPU is left out" in w and "Failed to compile" in w for w in plan.warnings)
    with pytest.raises(tac_opt.TargetError, match="--devices GPU"):
        tac_opt.tune(DETECTOR, deploy=file, target="adb", devices="GPU")


@pytest.mark.slow
def test_an_unplugged_phone_leaves_the_best_file(phone, file):
    def unplug(message):
        if message == "Trying plan 1":
            phone.connect()

    with pytest.raises(tac_opt.TargetError, match="lost the connection to the phone R5CX"):
        tac_opt.tune(DETECTOR, deploy=file, target="adb", progress=unplug)
    assert tac_opt.Runner(file).plan.devices == ["GPU", "CPU"]


@pytest.mark.parametrize(
    ("states", "target", "cause"),
    [
        ({}, "adb", "sees no phone"),
        ({"A": "device", "B": "device"}, "adb", r"several phones \(A, B\).*adb:SERIAL"),
        ({"A": "device"}, "adb:10.0.0.2:5555", "no phone '10.0.0.2:5555', only A"),
        ({"A": "unauthorized"}, "adb", "allow USB debugging"),
        ({"A": "no permissions (missing udev rules?)"}, "adb:A", "udev"),
    ],
)
def test_the_phone_must_be_one_and_ready(phone, file, states, target, cause):
    phone.connect(**states)
    with pytest.raises(tac_opt.TargetError, match=cause):
        tac_opt.tune(DETECTOR, deploy=file, target=target)
    assert not file.exists()


def test_missing_programs_come_with_the_way_to_get_them(phone, file, monkeypatch):
    (phone.home / "benchmark_model").unlink()
    with pytest.raises(tac_opt.TargetError, match="tac-opt setup-phone --target adb:R5CX"):
        tac_opt.tune(DETECTOR, deploy=file, target="adb")
    monkeypatch.setenv("PATH", str(phone.home))
    for target, remedy in (("adb", "Platform-Tools"), ("ssh:board", "OpenSSH")):
        with pytest.raises(tac_opt.TargetError, match=remedy):
            tac_opt.tune(DETECTOR, deploy=file, target=target)


@pytest.mark.parametrize(
    ("last", "us"),
    [
        ("INFO: count=50 first=9 curr=8 min=7 max=9 avg=8.5 std=1 p5=7 median=8 p95=9\r", 8),
        ("count=3 first=1234000 curr=1 min=1 max=1 avg=1.23457e+06 std=1", 1234570),
        ("INFO: count=3 curr=41(all same)", 41),
    ],
)
def test_the_last_line_of_statistics_counts(last, us):
    assert timed_us(f"INFO: count=1 curr=777\n\n{last}\nMemory (bytes): count=0\n") == us
    assert timed_us("INFO: STARTING!") is None
