"""The predicted division and price of a given file, against its plan and the real accelerator."""

from random import Random

import pytest

import tac_opt
from tac_opt.planner import marking
from tac_opt.planner.prediction import predict
from tac_opt.runtime.true_shapes import read_sized_model
from testkit.deployed_files import (
    FREE_GPU,
    FREE_NPU,
    branching_graph,
    deploy_with_random_pins,
    on_real_gpu,
)
from testkit.graphs import chain
from tests.resources import DETECTOR, require_gpu

FREE = {"overrides": FREE_GPU | FREE_NPU}


def names_on(prediction, device):
    placed = zip(prediction.instance.flow.ops, prediction.devices, strict=True)
    return [op.name for op, home in placed if prediction.instance.devices[home].name == device]


@pytest.mark.parametrize("profile", ["galaxy-s25", "pixel-9", "phone"])
def test_an_input_costs_what_its_delegate_baseline_does(profile):
    baseline = tac_opt.solve(DETECTOR, profile=profile).baselines["delegate:GPU"]
    prediction = predict(read_sized_model(DETECTOR), {"profile": profile, "devices": "GPU"})
    assert prediction.score.total == pytest.approx(baseline.total)
    assert len(names_on(prediction, "GPU")) == baseline.devices.count("GPU") > 0


def test_the_runtime_decides_what_the_accelerators_take(tmp_path):
    model = read_sized_model(chain(tmp_path, "ABS", "ABS"))
    assert names_on(predict(model, {"runtime": "compiled-model"}), "NPU") == ["abs0", "abs1"]
    assert names_on(predict(model, {"runtime": "interpreter"}), "GPU") == ["abs0", "abs1"]
    assert names_on(predict(model, {"runtime": "micro"}), "CPU") == ["abs0", "abs1"]


@pytest.mark.sampled
@pytest.mark.parametrize("devices", [["GPU"], ["NPU"], ["NPU", "GPU"]], ids="+".join)
@pytest.mark.parametrize("seed", range(20))
def test_a_deployed_file_is_divided_as_its_plan_says(seed, devices, tmp_path, monkeypatch):
    monkeypatch.setattr(marking, "_MOST_PLACEMENTS", 0)  # the first placement has the most marks
    random, file = Random(seed), tmp_path / "deployed.tflite"
    model = branching_graph(random, tmp_path, 8)
    outcome = deploy_with_random_pins(random, model, file, [*devices, "CPU"], **FREE)
    asked = outcome.plan.deploy.accelerators
    prediction = predict(read_sized_model(file), {"devices": asked, **FREE})
    for device in devices:
        stages = (stage for stage in outcome.file.stages[0] if stage.device == device)
        planned = [op.name for stage in stages for op in stage.ops if not op.is_weight_op]
        assert sorted(names_on(prediction, device)) == sorted(planned)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(10))
def test_the_real_accelerator_takes_as_many_ops_as_predicted(seed, tmp_path):
    require_gpu()
    model = branching_graph(Random(seed), tmp_path, 12)
    prediction = predict(read_sized_model(model), {"devices": "GPU"})
    real = on_real_gpu(model, None)
    whole = len(prediction.devices) * real.partitions
    assert len(names_on(prediction, "GPU")) == (sum(real.counts) or whole)
