"""Tuning keeps whichever form is faster on a device that the prices misjudge."""

import numpy as np
import pytest

import tac_opt
from tac_opt.model import Tensor
from tac_opt.runtime.targets import opening
from tac_opt.tflite.reader import parse_model, read_model
from testkit.faulty_models import constant
from testkit.graphs import Graph
from testkit.simulated_device import SimulatedDevice

SHAPE = (1, 32, 32, 16)


class Quirky(SimulatedDevice):
    """As the profile says, but for one type of op."""

    def __init__(self, slow_type):
        super().__init__("galaxy-s25", {}, seed=0, noise=0.01)
        self._slow_type = slow_type

    def true_us(self, content, accelerators):
        ops = parse_model(memoryview(content), "the file").all_ops()
        slow = sum(op.type == self._slow_type for _, op in ops)
        return super().true_us(content, accelerators) + 1e4 * slow


def spelled_out_swish(graph):
    """Its MIRROR_PAD gains by a rewrite, so that the input cannot win."""
    margins = Tensor.constant("margins", np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    x = graph.op("RESHAPE", graph.input((14400,)), graph.ints(1, 30, 30, 16), shape=(1, 30, 30, 16))
    x = graph.op("MIRROR_PAD", x, margins, shape=SHAPE)
    gate = graph.op("RELU6", graph.op("ADD", x, constant(3)))
    return graph.op("MUL", graph.op("MUL", x, gate), constant(1 / 6))


@pytest.mark.parametrize(
    ("slow_type", "form"),
    [
        ("HARD_SWISH", "without fusions"),
        ("GATHER", "without MirrorPadToGather"),
        ("CONV_2D", None),
    ],
)
@pytest.mark.sampled
def test_the_faster_form_wins(slow_type, form, tmp_path, monkeypatch, command):
    spelled_out_swish(graph := Graph())
    model, file = graph.save(tmp_path), tmp_path / "tuned.tflite"
    monkeypatch.setattr(opening, "open_target", lambda *_: Quirky(slow_type))

    def types():
        return {op.type for _, op in read_model(file).all_ops()}

    tac_opt.solve(model, devices="CPU", deploy=file)
    assert (untuned := types()) >= {"HARD_SWISH", "GATHER"}
    tuning = tac_opt.tune(model, devices="CPU", deploy=file).tuning
    assert (tuning.best.form, tuning.best.is_baseline) == (form, False)
    assert types() & {"HARD_SWISH", "GATHER"} == untuned & {"HARD_SWISH", "GATHER"} - {slow_type}
    assert len([trial for trial in tuning.trials if trial.form]) == 2
    assert tac_opt.verify(model, file).ok
    shown = command("tune", model, "--devices", "CPU", "--deploy", file, "-v").stdout
    assert "is the best plan without fusions" in " ".join(shown.split())


@pytest.mark.slow
def test_a_form_without_fusions_is_repaired_for_float16_on_its_own_ranges(tmp_path, monkeypatch):
    graph = Graph()
    x = graph.op("MUL", spelled_out_swish(graph), constant(50))
    x = graph.op("SQUARE", graph.op("SQUARE", graph.conv(x, 64)))
    graph.op("TANH", graph.op("MUL", x, constant(1e-6)))
    model, file = graph.save(tmp_path), tmp_path / "tuned.tflite"
    monkeypatch.setattr(opening, "open_target", lambda *_: Quirky("HARD_SWISH"))
    plan = tac_opt.tune(model, devices="NPU", pins=["type:SQUARE=NPU"], deploy=file)
    assert plan.tuning.best.form == "without fusions"
    assert "Rescale" in plan.rewriting.ops
    assert tac_opt.verify(model, file).ok
