import re
from importlib.util import find_spec

import numpy as np
import pytest

import tac_opt
from tac_opt.backends.compiler import CompileError
from tac_opt.backends.ethos_u.compiler import Vela
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain
from tests.resources import require


@pytest.fixture(autouse=True)
def _has_vela():
    require(find_spec("ethosu"), "the vela extra")


@pytest.mark.slow
def test_vela_gives_refusals_and_cycles_whatever_the_names(measure, command, tmp_path, output):
    graph = Graph()
    x = graph.conv(graph.input([1, 8, 8, 4], "int8"), 4, name="same")
    graph.op("DEQUANTIZE", x, dtype="float32", name="same")
    graph.op("CONCATENATION", x, x, shape=[1, 3, 3, 8], axis=3)  # stops the whole compilation
    model = graph.save(tmp_path)
    conv, dequantize, malformed = measure(model, "--vela")[0]["NPU"].ops
    assert conv.us > 0
    assert dequantize.refusal == "Vela: Unsupported opType"
    assert "dimension" in malformed.refusal
    slower = measure(model, "--vela", "--clock-mhz", 250)[0]["NPU"].ops[0]
    assert slower.us == pytest.approx(2 * conv.us)
    assert "by the compiler's estimates" in command("measure", model, "-o", output, "--vela").stdout
    result = command("measure", model, "-o", output, "--vela", "--accelerator-config", "u55-128")
    assert "did you mean ethos-u55-128" in result.stderr


@pytest.mark.slow
def test_an_op_that_stops_vela_unnamed_is_found(measure, tmp_path, monkeypatch):
    real = Vela.judge

    def crashing(self, model):
        if any(op.type == "TANH" for _, op in model.all_ops()):
            raise CompileError("it crashes")
        return real(self, model)

    monkeypatch.setattr(Vela, "judge", crashing)
    model = chain(tmp_path, "ABS", "TANH", "ABS", shape=(1, 16), dtype="int8")
    devices, stderr = measure(model, "--vela")
    assert [op.refusal is not None for op in devices["NPU"].ops] == [False, True, False]
    assert "stops on op 1 TANH" in stderr


@pytest.mark.slow
def test_a_float_model_is_priced_by_vela_as_the_plan_narrows_it(measure, command, tmp_path, output):
    graph = Graph()
    x = graph.conv(graph.conv(graph.input([1, 32, 32, 8]), 16), 16)
    graph.op("ADD", x, graph.conv(x, 16), fused_activation_function=1)
    model, data, folder = graph.save(tmp_path), tmp_path / "data.npz", tmp_path / "plan"
    np.savez(data, input0=graph.random.uniform(-7, 30, (4, 32, 32, 8)).astype(np.float32))
    assert all(op.refusal for op in measure(model, "--vela")[0]["NPU"].ops)

    plan = tac_opt.solve(model, profile="ethos-u55", costs=output, calibration=data, output=folder)
    assert {(op.device, op.inference_type) for op in plan.ops} == {("NPU", "QUANTIZED_INT8")}
    assert plan.compiler_estimate == pytest.approx(plan.cost.ops)
    (piece,) = folder.glob("func_*_NPU_*")
    compiled = Vela("ethos-u55-128", 500, 30).judge(read_model(piece))
    assert sum(verdict.us for verdict in compiled) == pytest.approx(plan.cost.ops, rel=0.05)

    result = command("solve", model, "--costs", output)
    assert result.exit_code == 2
    assert re.search("from Vela .* galaxy-s25 is another maker's", result.stderr)
