"""`--target ssh:HOST`, against a real sshd."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tac_opt
from tac_opt.base.isolation import NativeError
from tac_opt.runtime.targets.job import one_op_job
from tac_opt.runtime.targets.opening import open_target
from tac_opt.runtime.targets.target import Pace, Patience
from tac_opt.tflite.reader import read_model
from testkit.faulty_models import EAGER, odd_power, unwary_profile
from testkit.graphs import chain
from testkit.loopback_ssh import HOST, SSHD, LoopbackBoard, have_ended
from tests.resources import DETECTOR, require, require_gpu

pytestmark = pytest.mark.slow
THERE = {"target": f"ssh:{HOST}", "remote_python": sys.executable}
FLAGS = ["--target", THERE["target"], "--remote-python", sys.executable]


@pytest.fixture
def board(tmp_path, monkeypatch):
    require(SSHD and (os.geteuid() or os.path.isdir("/run/sshd")), "OpenSSH's sshd")  # noqa: PTH112
    started = LoopbackBoard(tmp_path / "board")
    monkeypatch.setenv("PATH", f"{started.path}:{os.environ['PATH']}")
    yield started
    started.stop()


def test_a_fault_is_found_and_avoided_on_the_board(board, tmp_path):
    require_gpu()
    model, file, seen = odd_power(tmp_path), tmp_path / "tuned.tflite", set()
    settings = {"overrides": EAGER, "progress": lambda _: seen.update(board.processes())}
    settings["profile"] = unwary_profile(tmp_path)
    tuning = tac_opt.tune(model, deploy=file, timing=False, **settings, **THERE).tuning
    assert (tuning.target, tuning.best.accelerators) == (HOST, ["GPU", "CPU"])
    assert [op.name for op in tuning.faults[0].places[0]] == ["power"]
    assert seen
    assert have_ended(list(seen))
    checked = tac_opt.verify(model, file, on_devices=True, **THERE)
    assert (checked.ok, checked.on_devices.target) == (True, HOST)


def test_stopping_the_server_midway_keeps_the_best_file(board, tmp_path):
    require_gpu()
    file, report = tmp_path / "tuned.tflite", tmp_path / "plan.json"
    line = [sys.executable, "-m", "tac_opt", "tune", DETECTOR, "--deploy", file, "--json", report]
    with subprocess.Popen([*line, *FLAGS], stderr=subprocess.PIPE, text=True) as tuning:
        assert "Trying plan 1\n" in tuning.stderr
        orphans, rest = board.stop(), tuning.stderr.read()
    errors = [line for line in rest.splitlines() if line.startswith(("error", "Traceback"))]
    assert (tuning.returncode, len(errors)) == (2, 1)
    assert errors[0].startswith(f"error: lost the connection to {HOST}")
    saved = json.loads(report.read_text())["tuning"]
    assert (saved["ended"], saved["winner"]) == ("lost", "cpu")
    assert all(trial["measured"] > 0 and trial["correct"] for trial in saved["trials"][:2])
    assert tac_opt.verify(DETECTOR, file).ok
    assert orphans
    assert have_ended(orphans)


def test_a_crash_on_the_board_is_no_lost_connection(board, tmp_path):
    python = tmp_path / "it's $(a) python"
    python.write_text(f'#!/bin/sh\necho welcome\nulimit -t 4\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    (op,) = read_model(chain(tmp_path, "NEG", shape=[2])).subgraphs[0].ops
    job = one_op_job(op, np.float32([1, -2]), ["CPU"])
    with open_target(THERE["target"], str(python), Patience(300, "")) as target:
        with pytest.raises(NativeError, match=r"crashed \((Killed|CPU time)"):
            target.time([job], Pace(0.01, seconds=300))
        assert target.run(job)[0][0].tolist() == [-1, 2]


def test_ops_are_measured_on_the_board(board, tmp_path, command):
    model, costs = chain(tmp_path, "ABS", "TANH", shape=[100_000]), tmp_path / "costs.json"
    assert command("measure", model, "-o", costs, "--devices", "CPU", *FLAGS).exit_code == 0
    plan = tac_opt.solve(model, costs=costs, devices="CPU")
    assert plan.measured == plan.cost.total > 0


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "has no"), (f'exec {sys.executable} -S "$@"', "No module named")],
    ids=["no python", "no litert"],
)
def test_what_the_board_lacks_is_named_with_its_remedy(board, tmp_path, script, cause):
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    with pytest.raises(tac_opt.TargetError, match=f"{cause}.*pip install ai-edge-litert"):
        tac_opt.tune(
            DETECTOR, deploy=tmp_path / "a.tflite", **THERE | {"remote_python": str(python)}
        )


@pytest.mark.parametrize("name", ["tune", "measure", "verify"])
def test_a_board_that_is_off_is_one_error(board, tmp_path, command, name):
    board.stop()
    written = tmp_path / "written.tflite"
    rest = {"tune": ["--deploy", written], "measure": ["-o", written]}
    result = command(name, DETECTOR, *rest.get(name, [DETECTOR, "--on-devices"]), *FLAGS)
    assert (result.exit_code, written.exists()) == (2, False)
    assert result.stderr.splitlines()[-1].startswith(f"error: cannot connect to {HOST}: ssh:")
