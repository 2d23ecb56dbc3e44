"""A trained model from Hugging Face, from its download to real float16."""

import os
import subprocess

import numpy as np
import pytest

import tac_opt
from tests.float16.judging import calls_of, on_cpu
from tests.resources import ROOT, require


@pytest.mark.slow
def test_t5_is_wrong_as_converted_and_right_as_deployed(tmp_path, real_error):
    python = os.environ.get("CONVERTER_PYTHON")
    require(python, "CONVERTER_PYTHON, a Python with litert-torch and transformers, as in .ci/run")
    script = ROOT / "benchmarks/convert_trained.py"
    subprocess.run([python, script, tmp_path, "t5_encoder"], check=True, capture_output=True)
    model, seen, unseen = (
        tmp_path / f"t5_encoder.{suffix}" for suffix in ("tflite", "seen.npz", "unseen.npz")
    )
    plan = tac_opt.solve(model, devices="GPU", inputs=seen, deploy=(file := tmp_path / "a.tflite"))
    assert (plan.accelerated, plan.deploy.gpu_precision) == (1, "float16")
    assert plan.float16.as_stored.error > 0.3
    calls = [[column[None] for column in call] for call in calls_of(unseen)[:8]]
    assert real_error(model, file, calls) < 0.03
    expected = on_cpu(model, calls)
    np.testing.assert_allclose(on_cpu(file, calls), expected, atol=1e-5 * np.abs(expected).max())
