"""The search for the fastest file, on a device whose true prices are known to the test."""

import json
import time

import pytest

import tac_opt
from tac_opt.runtime.targets import opening
from tac_opt.tflite.reader import read_model
from testkit.simulated_device import SimulatedDevice, simulate
from tests.resources import DETECTOR, real_model, require_gpu

PROFILE = "galaxy-s25"
SLOW_NPU = {"NPU.op_cost_scale": 100, "NPU.launch_cost": 2000}


@pytest.fixture
def device(monkeypatch):
    made = SimulatedDevice(PROFILE, SLOW_NPU, seed=0)
    monkeypatch.setattr(opening, "open_target", lambda *_: made)
    return made


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuned.tflite"


@pytest.fixture
def tune(device, file):
    return lambda **more: tac_opt.tune(DETECTOR, deploy=file, gpu_precision="float32", **more)


def test_the_file_is_the_one_that_was_timed_and_its_plan_has_the_corrected_prices(
    tune, device, file
):
    cheap = {"overrides": {"CPU.xnnpack": False}}  # so that the CPU mends the NPU's gap
    device.__init__(PROFILE, SLOW_NPU | cheap["overrides"], seed=0)
    assert tac_opt.solve(DETECTOR, deploy=file, **cheap).deploy.accelerators == ["NPU", "CPU"]
    plan = tune(**cheap)
    best, true = plan.tuning.best, device.true_us(file.read_bytes(), plan.deploy.accelerators)
    assert (plan.deploy.accelerators, plan.tuning.ended) == (["GPU", "CPU"], "converged")
    assert best.measured == pytest.approx(true, rel=0.05)
    assert (
        plan.cost.total == pytest.approx(best.corrected, rel=0.01) == pytest.approx(true, rel=0.08)
    )
    assert plan.tuning.gain == pytest.approx(1 - best.measured / plan.tuning.best_baseline.measured)
    assert plan.tuning.corrections["NPU"]["ops"] > 30
    assert plan.tuning.corrections["GPU"]["launches"] == pytest.approx(1, abs=0.3)
    assert all(0 < trial.spread < 0.2 for trial in plan.tuning.trials)


@pytest.mark.slow
def test_a_later_solve_has_the_saved_prices(tune, tmp_path):
    plan = tune(overrides={"GPU.transfer_scale": 2})
    asked = {"costs": plan.tuning.costs_file, "overrides": {"GPU.transfer_scale": 2}}
    later = tac_opt.solve(DETECTOR, deploy=tmp_path / "later.tflite", **asked)
    assert (later.baselines, later.lower_bound) == (plan.baselines, plan.lower_bound)
    assert (later.measured, later.assumed.median_errors["GPU"]) == (0, None)
    (other := tmp_path / "mine.toml").write_text('extends = "galaxy-s25"')
    with pytest.raises(tac_opt.InputError, match="corrects the prices of profile galaxy-s25"):
        tac_opt.solve(DETECTOR, profile=other, costs=plan.tuning.costs_file)


@pytest.mark.slow
def test_tuning_starts_from_the_prices_of_its_threads_and_a_later_solve_keeps_them(tune):
    one, four = (tune(threads=threads) for threads in (1, 4))
    first = [{t.name: t.predicted for t in plan.tuning.trials}["cpu"] for plan in (one, four)]
    assert first[1] < 0.6 * first[0]
    later = tac_opt.solve(DETECTOR, costs=four.tuning.costs_file)
    assert later.assumed.cpu_threads == 4
    assert later.baselines["cpu"].total == pytest.approx(four.baselines["cpu"].total)


@pytest.mark.slow
def test_tuning_can_start_from_its_own_prices_but_not_replace_them(tune, tmp_path):
    costs = tune().tuning.costs_file
    with pytest.raises(tac_opt.InputError, match="is also an input"):
        tune(costs=costs)
    again = tune(costs=costs, save_costs=tmp_path / "new" / "again.json").tuning
    assert all(t.predicted == pytest.approx(t.measured, rel=0.2) for t in again.trials[:3])


def test_a_baseline_that_wins_is_deployed_as_it_is(device, tune, file):
    device.prices |= {"GPU.launch_cost": 1e6, "NPU.launch_cost": 1e6}
    plan = tune(rewrites=False)
    assert (plan.tuning.winner, plan.tuning.gain, plan.deploy.marks) == ("cpu", 0, [])
    kinds = [[op.type for _, op in read_model(path).all_ops()] for path in (file, DETECTOR)]
    assert kinds[0] == kinds[1] == [op.type for op in plan.ops]


@pytest.mark.slow
def test_a_faster_baseline_that_breaks_a_pin_does_not_win(tune):
    plan = tune(pins=["index:3=CPU"])
    assert [t.name for t in plan.tuning.trials if t.is_baseline and t.feasible] == ["cpu"]
    assert plan.ops[3].device == "CPU"


@pytest.mark.parametrize(
    ("step", "winner"), [("Trying plan 1", "delegate:GPU"), ("Trying delegate:NPU", "cpu")]
)
@pytest.mark.slow
def test_ctrl_c_keeps_the_best_file(tune, file, step, winner):
    def interrupt(message):
        if message == step:
            raise KeyboardInterrupt

    tuning = tune(progress=interrupt).tuning
    assert (tuning.ended, tuning.winner) == ("interrupted", winner)
    assert tac_opt.verify(DETECTOR, file).ok


def test_the_time_limit_keeps_the_best_file(tune, monkeypatch):
    def run_out(message):
        if message == "Trying plan 1":
            monkeypatch.setattr("time.monotonic", lambda now=time.monotonic: now() + 1e4)

    assert tune(time_limit=1000, progress=run_out).tuning.ended == "time limit"


def test_with_no_time_at_all_nothing_is_written(file):
    with pytest.raises(tac_opt.TimeLimitError):
        tac_opt.tune(DETECTOR, deploy=file, time_limit=0)
    assert list(file.parent.iterdir()) == []


def test_trials_stop_at_their_limit(tune):
    tuning = tune(max_trials=2).tuning
    assert (len(tuning.trials), tuning.ended) == (2, "trials")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["conformer", "mobilenet_v1_f32_metadata", "vww_int8"])
def test_it_comes_close_to_the_true_optimum(name, seed):
    result = simulate(real_model(name), PROFILE, seed)
    assert (result.tuned <= 1.03, result.trials <= 12) == (True, True)


@pytest.mark.slow
def test_this_machine_times_and_checks_every_trial(file, command, tmp_path):
    require_gpu()
    result = command("tune", DETECTOR, "--deploy", file, "--json", "-", "-o", tmp_path / "export")
    plan = json.loads(result.stdout)
    trials = {t["name"]: t for t in plan["tuning"]["trials"]}
    assert all(t["correct"] and t["measured"] > 0 < t["predicted"] for t in trials.values())
    assert {"cpu", "delegate:GPU", "plan 1"} <= trials.keys()
    assert trials[plan["tuning"]["winner"]]["accelerators"] == plan["deploy"]["accelerators"]
    assert "Trying plan 1" in result.stderr
    assert tac_opt.verify(DETECTOR, tmp_path / "export").ok


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "needs --deploy"),
        ("--deploy {a} --profile tac", "--no-timing"),
        ("--deploy {a} --devices NPU", "has no NPU"),
        ("--deploy {a} --remote-python p", "needs --target ssh"),
        ("--deploy {a} --save-costs {a}", "two outputs"),
        ("--deploy {a} --json {folder}/a.costs.json", "two outputs"),
        ("--deploy {a} --inputs {folder}/a.fault1.npz", "is also an input"),
        ("--deploy {a} --save-costs {folder}", "is a folder"),
        ("--deploy {folder}/a.fault1.npz/a.tflite", "cannot write"),
        ("--deploy {a} --run-time-limit nan", "not a number of seconds"),
        ("--deploy {a} --inputs {folder}/absent.npz", "absent.npz"),
    ],
)
def test_bad_usage_is_one_error_and_writes_nothing(command, tmp_path, flags, cause):
    (kept := tmp_path / "a.fault1.npz").write_text("kept")
    result = command(
        "tune", DETECTOR, *flags.format(a=tmp_path / "a.tflite", folder=tmp_path).split()
    )
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [kept])
    assert cause in result.stderr.splitlines()[-1]
