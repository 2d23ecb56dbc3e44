"""Tuning against the real GPU accelerator's faults."""

import shlex

import pytest

import tac_opt
from tac_opt.base.errors import MismatchError
from tac_opt.report.tuning import tuning_view
from tac_opt.tflite.reader import read_model
from tac_opt.transforms.rewrites.arithmetic import UnrollSoftmax
from testkit import faulty_models
from testkit.faulty_models import EAGER
from tests.resources import real_model, require_gpu, use_float16_gpu

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unrepaired")]


@pytest.fixture
def tune(tmp_path):
    require_gpu()
    usual = {"deploy": tmp_path / "tuned.tflite", "timing": False, "overrides": EAGER}
    usual["gpu_precision"] = "float16"
    usual["profile"] = faulty_models.unwary_profile(tmp_path)
    return lambda model, **settings: tac_opt.tune(model, **usual | settings)


def blamed(plan):
    return {
        op.name: (f.kind, f.remedy) for f in plan.tuning.faults for ops in f.places for op in ops
    }


def is_right(model, plan):
    return tac_opt.verify(model, plan.deploy.file, on_devices=True, seed=1, calls=1).ok


@pytest.mark.parametrize("has_float16", [False, True], ids=["as it is", "with float16"])
def test_a_sum_that_overflows_stays_on_the_cpu(tune, tmp_path, monkeypatch, has_float16):
    if has_float16:
        use_float16_gpu(monkeypatch)
    plan = tune(model := faulty_models.overflowing_sum(tmp_path))
    assert blamed(plan) == dict.fromkeys(["large sum", "root"], ("overflow", "CPU"))
    assert {op.name for op in plan.ops if op.device == "CPU"} == {"large sum", "root"}
    assert is_right(model, plan)


def test_in_float32_nothing_overflows(tune, tmp_path):
    plan = tune(faulty_models.overflowing_sum(tmp_path), gpu_precision="float32")
    assert (plan.tuning.faults, plan.accelerated) == ([], 1)
    assert "must set the GPU's precision to float32" in " ".join(tuning_view(plan.tuning).method)


@pytest.mark.parametrize(
    ("build", "remedy"), [("overflowing_norm", "SafeNorm"), ("masked_softmax", "UnrollSoftmax")]
)
def test_an_equivalent_form_comes_before_the_cpu(tune, tmp_path, build, remedy):
    plan = tune(model := getattr(faulty_models, build)(tmp_path))
    assert ({cure for _, cure in blamed(plan).values()}, plan.accelerated) == ({remedy}, 1)
    assert is_right(model, plan)
    settings = {"profile": faulty_models.unwary_profile(tmp_path), "overrides": EAGER}
    later = tac_opt.solve(model, devices="GPU", costs=plan.tuning.costs_file, **settings)
    assert (remedy in later.rewriting.ops, later.accelerated) == (True, 1)
    plain = tune(model, rewrites=False)
    assert {cure for _, cure in blamed(plain).values()} == {"CPU"}
    assert 0.5 < plain.accelerated < 1


def test_the_small_model_shows_the_fault_by_the_printed_command(tune, tmp_path, command):
    tuning = tune(faulty_models.odd_power(tmp_path)).tuning
    assert [op.type for _, op in read_model(tuning.faults[0].file).all_ops()] == ["POW"]
    ((_, line),) = tuning_view(tuning).faults
    result = command(*shlex.split(line)[1:])
    assert (result.exit_code, "Mismatch on the GPU" in result.stdout) == (1, True)


def test_a_later_solve_avoids_the_op_and_says_why(tune, tmp_path):
    costs = tune(model := faulty_models.odd_power(tmp_path)).tuning.costs_file
    profile = faulty_models.unwary_profile(tmp_path)
    power = tac_opt.solve(model, profile=profile, devices="GPU", overrides=EAGER, costs=costs).ops[
        -2
    ]
    assert (power.type, power.device) == ("POW", "CPU")
    assert "in a real run, it " in power.reason


def test_a_pin_that_holds_the_culprit_is_an_error_that_names_it(tune, tmp_path):
    with pytest.raises(tac_opt.InfeasibleError, match=r"(?s)POW.*in a real run"):
        tune(faulty_models.odd_power(tmp_path), pins=["type:POW=GPU"])
    assert not (tmp_path / "tuned.tflite").exists()


def test_a_wrong_file_is_timed_and_never_wins(tune, tmp_path):
    pins = ["type:CONV_2D=GPU"]
    plan = tune(model := faulty_models.odd_power(tmp_path), timing=True, pins=pins, max_trials=2)
    cpu, stock, *_ = plan.tuning.trials
    assert (cpu.feasible, stock.correct, stock.measured > 0) == (False, False, True)
    assert plan.tuning.best.correct
    assert {op.device for op in plan.ops if op.type == "CONV_2D"} == {"GPU"}
    assert is_right(model, plan)


def test_a_plan_that_differs_from_the_input_is_never_deployed(tune, tmp_path, monkeypatch):
    right = UnrollSoftmax.build

    def wrong(self, op):
        *ops, last = right(self, op)
        last.type = "MUL"
        return [*ops, last]

    monkeypatch.setattr(UnrollSoftmax, "build", wrong)
    with pytest.raises((MismatchError, tac_opt.InfeasibleError), match="differs from the input"):
        tune(faulty_models.masked_softmax(tmp_path), pins=["type:SOFTMAX=GPU"])


def test_composites_that_kill_the_process_are_named_and_inlined(tune):
    plan = tune(real_model("group_norm_offset_buffers"))
    (fault,) = plan.tuning.faults
    assert (fault.trial, fault.kind, len(fault.places)) == ("delegate:GPU", "crash", 1)
    assert {op.type for (op,) in fault.places} == {"odml.group_norm"}
    assert (plan.accelerated, plan.tuning.best.correct) == (1, True)
