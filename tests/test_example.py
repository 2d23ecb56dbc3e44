"""A stock GPU splits the example and float16 breaks it, until it is deployed."""

import numpy as np
import pytest

import tac_opt
from examples.build_encoder import build, samples
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import ON_CPU, ON_GPU_ALONE, Feed, make_job
from tac_opt.runtime.targets.target import Patience
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.whole_networks import gpu_takes, peak_error
from tests.resources import ENCODER, SAMPLES, use_float16_gpu


def test_the_script_builds_the_stored_files():
    assert model_bytes(build()) == ENCODER.read_bytes()
    np.testing.assert_equal(dict(np.load(SAMPLES)), samples())


@pytest.mark.slow
def test_it_comes_out_whole_and_right_in_real_float16(tmp_path, monkeypatch):
    use_float16_gpu(monkeypatch)
    plan = tac_opt.solve(ENCODER, inputs=SAMPLES, deploy=(file := tmp_path / "fast.tflite"))
    assert plan.deploy.gpu_precision == "float16"
    assert all(member.total < member.input_total for member in plan.fleet)
    assert (taken := gpu_takes(ENCODER)).ops < taken.of / 2
    unseen = [Feed("encode", {name: rows[:1] for name, rows in samples(seed=1).items()})]
    runs = [(ENCODER, ON_CPU), (ENCODER, ("GPU", "CPU")), (file, ON_GPU_ALONE)]
    with LocalTarget(Patience(120, "")) as target:
        right, stock, deployed = (
            target.run(make_job(read_model(path), unseen, asked, float16=True))[0]
            for path, asked in runs
        )
    assert peak_error(right, deployed) < 0.02
    assert peak_error(right, stock) > 0.1
