"""`--io-type`: quantized inputs and outputs."""

import numpy as np
import pytest

import tac_opt
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph
from testkit.stock import invoke, load

SHAPE = (1, 32, 32, 16)
FAST_NPU = {"overrides": {"CPU.op_cost_scale": 100, "NPU.conversion_per_element": 0.001}}


@pytest.fixture
def files(tmp_path):
    g = Graph()
    g.conv(g.conv(g.input(SHAPE, name="x"), 16), 8)
    samples = np.random.default_rng(0).uniform(-1, 3, (4, *SHAPE[1:])).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=samples)
    return g.save(tmp_path), tmp_path / "data.npz", samples


@pytest.mark.slow
@pytest.mark.checks
@pytest.mark.parametrize("profile", ["galaxy-s25", "ethos-u55"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_an_app_that_uses_the_reported_scales_gets_the_measured_error(
    files, tmp_path, dtype, profile
):
    (model, data, samples), file, folder = files, tmp_path / "fast.tflite", tmp_path / "out"
    settings = {"calibration": data, "io_type": dtype, "profile": profile, **FAST_NPU}
    plan = tac_opt.solve(model, **settings, deploy=file, output=folder)
    (_, fed), (_, read) = plan.quantized_ports()
    assert (fed.name, fed.dtype, read.dtype) == ("x", dtype, dtype)

    limits = np.iinfo(dtype)
    stored = np.clip(np.rint(samples / fed.scale) + fed.zero_point, limits.min, limits.max)
    actual = np.array([invoke(load(file), [x[None].astype(dtype)])[0] for x in stored], float)
    expected = np.array([invoke(load(model), [x[None]])[0] for x in samples])
    gap = (actual - read.zero_point) * read.scale - expected
    error = np.linalg.norm(gap) / np.linalg.norm(expected)
    assert plan.accuracy.measured_error == pytest.approx(error, rel=0.01)

    assert plan.deploy.checks[0].passed
    assert not plan.deploy.repairs
    for tested in (file, folder):
        assert tac_opt.verify(model, tested).ok
        assert tac_opt.verify(model, tested, inputs=data).ok


@pytest.mark.slow
def test_int8_ports_move_fewer_bytes_and_leave_no_conversion(files, tmp_path):
    (model, data, _), file = files, tmp_path / "fast.tflite"
    usual = tac_opt.solve(model, calibration=data, **FAST_NPU)
    assert not usual.quantized_ports()
    plan = tac_opt.solve(model, calibration=data, io_type="int8", deploy=file, **FAST_NPU)
    assert plan.cost.transfers < usual.cost.transfers / 2
    assert plan.cost.conversions == 0
    assert [op.type for _, op in read_model(file).all_ops()] == ["CONV_2D"] * 2


@pytest.mark.slow
def test_the_report_and_the_page_give_scales_and_agreement(command, files, tmp_path):
    (model, data, _), page = files, tmp_path / "plan.html"
    result = command("solve", model, "--calibration", data, "--io-type", "uint8", "--html", page)
    for text in (" ".join(text.split()) for text in (result.stdout, page.read_text())):
        assert "is uint8, with the scale 0.0156" in text
        assert "and the zero point 64." in text
        assert "Its outputs: worst sample off by" in text
        assert "% in int16" in text


@pytest.mark.slow
def test_the_ports_own_rounding_counts_against_the_budget(files):
    with pytest.raises(tac_opt.InfeasibleError, match="--io-type"):
        tac_opt.solve(files[0], calibration=files[1], io_type="int8", max_error=1e-4)


@pytest.mark.slow
def test_tuning_keeps_the_new_ports(files, tmp_path):
    (model, data, _), file = files, tmp_path / "fast.tflite"
    settings = {"calibration": data, "io_type": "uint8", "devices": "CPU", "timing": False}
    tac_opt.tune(model, **settings, deploy=file)
    (graph,) = read_model(file).subgraphs
    assert [port.dtype for port in graph.inputs + graph.outputs] == ["uint8"] * 2


def test_bad_use(command, files, tmp_path):
    model, data, _ = files
    assert "--io-type needs --calibration" in command("solve", model, "--io-type", "int8").stderr
    unknown = command("solve", model, "--calibration", data, "--io-type", "int4")
    assert (unknown.exit_code, "there is no 'int4'" in unknown.stderr) == (2, True)
    g = Graph()
    g.conv(g.input(SHAPE, "int8", "x"), 8)
    np.savez(data, x=np.zeros(SHAPE, np.int8))
    quantized = command("solve", g.save(tmp_path), "--calibration", data, "--io-type", "int8")
    assert "has no float input or output" in quantized.stderr
