"""Verifying in slices, which a model does if it would not fit."""

import subprocess
import sys
from pathlib import Path

import pytest

import tac_opt
from tac_opt.checking import recording
from tac_opt.checking.cpu_check import compare
from tac_opt.runtime import execution
from tac_opt.tflite.writer import write_model
from testkit.generated import layered_model
from testkit.stateful import random_program
from tests.resources import real_model
from tests.runtime.test_run_and_verify import lost_explicit_clamp, tampered, wrong_scale

PEAK = """
import re, sys
from tac_opt.checking.cpu_check import compare
assert compare(sys.argv[1], sys.argv[2], None, None, 0, 1).ok
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def whole_and_sliced(model, folder, monkeypatch, slice_bytes=0):
    whole = compare(model, folder, None, None, 0, 2)
    monkeypatch.setattr(recording, "memory_for", lambda *_: 0)
    monkeypatch.setattr(execution, "SLICE_BYTES", slice_bytes)
    return whole, compare(model, folder, None, None, 0, 2)


@pytest.mark.parametrize("change", [wrong_scale, lost_explicit_clamp])
def test_slices_find_the_same_fault(tmp_path, monkeypatch, change):
    whole, sliced = whole_and_sliced(*tampered(tmp_path, change), monkeypatch)
    assert not whole.ok
    assert sliced.fault == whole.fault


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_slices_share_their_state(tmp_path, monkeypatch, seed):
    model = random_program(seed).save(tmp_path)
    tac_opt.solve(model, output=tmp_path / "out", profile="tac", pins=["name:^gpu=GPU"])
    whole, sliced = whole_and_sliced(model, tmp_path / "out", monkeypatch, slice_bytes=200)
    assert (whole.fault, sliced.fault) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["face_detect_short_f16", "wakeword_okay_nabu", "dtln_fused_lstm_int8"]
)
def test_slices_of_real_models_compare_the_same_values(tmp_path, monkeypatch, name):
    tac_opt.solve(real_model(name), output=tmp_path, profile="tac")
    whole, sliced = whole_and_sliced(real_model(name), tmp_path, monkeypatch, slice_bytes=200_000)
    assert (whole.fault, sliced.fault) == (None, None)
    assert [c.compared for c in sliced.functions] == [c.compared for c in whole.functions]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
def test_memory_follows_the_weights(tmp_path):
    layers, width = 10, 2048
    with (model := tmp_path / "layers.tflite").open("wb") as file:
        write_model(layered_model(layers, width), file)
    tac_opt.solve(model, output=tmp_path / "out", profile="tac", pins=["index:4=CPU"])
    command = [sys.executable, "-c", PEAK, model, tmp_path / "out"]
    peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert peak < 2.5 * (4 * layers * width**2) + 0.4e9  # the command's own process is not here
