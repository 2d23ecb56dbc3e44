"""Outputs over adb, and `setup-phone`, against stand-in programs and a loopback server."""

import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

import tac_opt
from tac_opt.model import Model, Signature
from tac_opt.runtime.targets import android_tools
from tac_opt.runtime.targets.android import AndroidTarget
from tac_opt.runtime.targets.job import Feed, make_job
from tac_opt.runtime.targets.target import Patience
from testkit.faulty_models import EAGER
from testkit.graphs import Graph, chain

pytestmark = pytest.mark.slow
PROGRAMS = pytest.mark.parametrize("program", ["run_model", "tflite_benchmark_model"])


@PROGRAMS
def test_outputs_come_back_in_order_whatever_the_ports_are_called(phone, program):
    phone.install(program)
    graph = Graph()
    x, n, scalar = graph.input([2, 3]), graph.input([4], "int32"), graph.input([])
    results = {
        "z/../a": graph.op("MUL", x, scalar),
        "b,c:d": graph.op("NEG", n),
        "": graph.op("CAST", n, dtype="int8"),
    }
    ports = {"../x": x, "n:0,1": n, "a": scalar}
    model = Model([graph.finish()], [Signature("key", 0, ports, results)])
    values = np.float32([[1.5, -2e-9, np.inf], [0, 3e20, 7]]), np.int32([1, -2, 3, 100])
    feed = Feed("key", dict(zip(ports, [*values, np.array(2, np.float32)], strict=True)))
    with AndroidTarget(Patience(60, "")) as target:
        ((doubled, negated, narrow),) = target.run(make_job(model, [feed]))
    np.testing.assert_allclose(doubled, 2 * values[0], rtol=1e-5)
    assert (negated.tolist(), narrow.tolist()) == ([-1, 2, -3, -100], [1, -2, 3, 100])
    assert phone.files == ["benchmark_model", program]


@PROGRAMS
@pytest.mark.parametrize(("name", "code"), [("honest", 0), ("liar", 1)])
def test_verify_notices_a_wrong_gpu(phone, program, name, code, tmp_path, command):
    phone.install(program)
    model = chain(tmp_path, "ABS", "TANH", shape=(20,), names=["a", name])
    flags = "--on-devices --devices GPU --target adb --calls 1 --gpu-precision float32".split()
    result = command("verify", model, model, *flags)
    assert result.exit_code == code
    assert "the GPU of the phone R5CX" in " ".join(result.stdout.split())
    assert "not checked" not in result.stdout


def test_tuning_takes_the_runtime_that_the_phone_can_check(phone, tmp_path):
    phone.install("tflite_benchmark_model")
    model = chain(tmp_path, "ABS", "TANH", shape=(20,))
    asked = {"deploy": tmp_path / "a.tflite", "target": "adb", "timing": False, "overrides": EAGER}
    plan = tac_opt.tune(model, **asked)
    assert (plan.deploy.runtimes, plan.tuning.best.correct) == (["interpreter"], True)
    assert tac_opt.tune(model, **asked, runtime="compiled-model").tuning.best.correct is None


def test_an_output_that_is_not_returned_is_named(phone, tmp_path):
    phone.install("run_model")
    graph = Graph()
    graph.op("CAST", graph.op("ABS", graph.input([5])), dtype="int64")
    model = graph.save(tmp_path)
    result = tac_opt.verify(model, model, on_devices=True, devices="GPU", target="adb", calls=1)
    assert any("returns no int64 outputs" in note for note in result.notes)
    assert [check.compared for check in result.on_devices.outputs] == [0]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that stands for the makers' server."""
    (folder := tmp_path / "served").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    urls = {
        name: f"http://127.0.0.1:{server.server_port}/{name}"
        for name in android_tools.DOWNLOADS["arm64-v8a"]
    }
    monkeypatch.setattr(android_tools, "DOWNLOADS", {"Stand-in": urls})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in urls:
        (folder / name).write_bytes(b"\x7fELF" + name.encode())
    yield folder
    server.shutdown()
    server.server_close()


def test_one_command_pushes_only_what_is_missing(phone, served, tmp_path, command):
    own = (phone.home / "benchmark_model").read_bytes()
    result = command("setup-phone")
    assert (result.exit_code, phone.files) == (0, sorted(f.name for f in served.iterdir()))
    assert (phone.home / "benchmark_model").read_bytes() == own
    assert os.access(phone.home / "tflite_benchmark_model", os.X_OK)
    assert "run_model, which checks CompiledModel's outputs: missing" in result.stdout
    (built := tmp_path / "built").mkdir()
    for name in ("run_model", "libQnnHtp.so", "notes.txt"):
        (built / name).write_text(name)
    again = command("setup-phone", "--target", "adb:R5CX", "--from", built).stdout
    assert ("Fetching" in again, "missing" in again) == (False, False)
    assert {"run_model", "libQnnHtp.so", "notes.txt"} - {*phone.files} == {"notes.txt"}


def test_a_failed_download_leaves_no_program(phone, served, command):
    (served / "libLiteRtClGlAccelerator.so").write_text("<html>Log in to the network")
    result = command("setup-phone")
    assert (result.exit_code, phone.files) == (2, ["benchmark_model"])
    assert "no program; save it as libLiteRtClGlAccelerator.so" in result.stderr
