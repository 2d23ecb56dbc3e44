import shutil
import tempfile

import tac_opt
from tac_opt.base import Clock
from tac_opt.formulation.request import load_request
from tac_opt.planner.pipeline import make_plan
from tac_opt.planner.whatif import gather
from tests.resources import EXAMPLES


def test_no_stage_reads_an_input_again_or_makes_a_temporary_file(tmp_path, monkeypatch):
    inputs = shutil.copytree(EXAMPLES, tmp_path / "inputs")
    (inputs / "own.toml").write_text('extends = "phone"')
    settings = {"filters": inputs / "filters.pbtxt", "profile": inputs / "own.toml"}
    expected = tac_opt.explain(inputs / "detector.tflite", ops=[3], **settings)

    request = load_request(inputs / "detector.tflite", settings)
    shutil.rmtree(inputs)
    monkeypatch.setattr(tempfile, "tempdir", str(inputs))
    outcome = make_plan(request, Clock())
    outcome.plan.explanation = gather(outcome.found, [request.flow.numbers()[0, 3]], Clock())
    assert outcome.plan.explanation.prices
    assert outcome.plan == expected
