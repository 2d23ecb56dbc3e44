"""Streams through a pipeline. Tests wait for events, and time nothing."""

import json
import threading
from itertools import count, islice

import numpy as np
import pytest

import tac_opt
from tac_opt.runtime.litert import CpuModel
from testkit.graphs import chain, convolutions
from testkit.stateful import Program
from testkit.stock import invoke, load

TWO_CPUS = {"objective": "throughput", "devices": "CPU", "overrides": {"CPU.count": 2}}


@pytest.fixture
def runner(tmp_path):
    """Three functions, on CPU0, CPU1 and CPU0, which together negate their input."""
    pins = ["index:0=CPU0", "index:1=CPU1", "index:2=CPU0"]
    model = chain(tmp_path, "NEG", "NEG", "NEG", shape=(1,))
    tac_opt.solve(model, **TWO_CPUS, pins=pins, rewrites=False, output=tmp_path / "out")
    return tac_opt.Runner(tmp_path / "out")


def frames(numbers):
    return ({"input0": np.float32([number])} for number in numbers)


def numbers(results):
    return (-int(*result["neg2"]) for result in results)


def negating(before):
    """A loader whose function first passes the size of its input to `before`."""
    return lambda *_: lambda inputs: (before(abs(int(inputs[0][0]))), [-inputs[0]])[1]


@pytest.mark.parametrize("depth", [None, 1, 2, 50])
def test_results_come_in_order(runner, depth):
    assert list(numbers(runner.stream(frames(range(200)), depth=depth))) == list(range(200))
    assert list(runner.stream([])) == []


def test_two_devices_work_at_once(runner):
    meeting = threading.Barrier(2, timeout=30)
    runner.register("func_0", negating(lambda number: number == 1 and meeting.wait()))
    runner.register("CPU1", negating(lambda number: number == 0 and meeting.wait()))
    assert list(numbers(runner.stream(frames(range(3))))) == [0, 1, 2]


def test_one_device_does_one_thing_at_a_time(runner):
    threads = set()
    runner.register("CPU0", negating(lambda _: threads.add(threading.get_ident())))
    list(runner.stream(frames(range(20))))
    assert len(threads) == 1


def test_an_endless_source_is_read_only_so_far_ahead(runner):
    source, before = count(), threading.active_count()
    stream = runner.stream(frames(source), depth=3)
    assert list(islice(numbers(stream), 5)) == list(range(5))
    assert next(source) <= 4 + 3
    with pytest.raises(tac_opt.InputError, match="in use"):
        runner(next(frames([0])))
    stream.close()
    assert threading.active_count() == before
    assert runner(next(frames([7])))["neg2"] == -7


def test_the_caller_may_reuse_its_array(runner):
    def refilled():
        array = np.zeros(1, np.float32)
        for array[0] in range(30):
            yield {"input0": array}

    assert list(numbers(runner.stream(refilled()))) == list(range(30))


@pytest.mark.parametrize("failing", ["func_0", "func_1", "func_2", "the source", "a shape"])
def test_a_failure_ends_the_stream_with_its_error_after_the_results_before_it(runner, failing):
    def check(number):
        if number == 4:
            raise OSError("unplugged")
        return number

    source, error = frames(count()), pytest.raises(OSError, match="unplugged")
    if failing == "the source":
        source = frames(map(check, count()))
    elif failing == "a shape":
        source, error = frames([0, 1, 2, 3, [4, 4], 5]), pytest.raises(tac_opt.InputError)
    else:
        runner.register(failing, negating(check))
    results, before = [], threading.active_count()
    with error:
        results.extend(numbers(runner.stream(source)))
    assert (results, threading.active_count()) == ([0, 1, 2, 3], before)


def test_state_that_passes_between_stages_is_as_in_the_stock_interpreter(tmp_path):
    program = Program()
    main = program.body("main")
    main.once(program.initializer(total=[1, 2, 3, 4]))
    handle = main.handle("total")
    x = main.away(main.op("ADD", main.read(handle), main.input((4,))))
    main.assign(handle, main.op("ADD", x, x))
    main.returns(x)
    model, out = program.save(tmp_path), tmp_path / "out"
    assert tac_opt.solve(model, **TWO_CPUS, pins=["name:^gpu=CPU1"], output=out).state
    inputs = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    stock, runner = load(model), tac_opt.Runner(out)
    expected = [invoke(stock, [sample])[0] for sample in inputs]
    source = ({"arr_0": sample} for sample in inputs)
    stream = runner.stream(source)
    found = [np.array(*result.values()) for result in islice(stream, 30)]
    stream.close()
    np.testing.assert_allclose(found, expected[:30], atol=1e-6)
    # The inputs that were under way have been finished, so the rest follow on.
    rest = [np.array(*runner(sample).values()) for sample in source]
    np.testing.assert_allclose(rest, expected[-len(rest) :], atol=1e-6)


def test_a_kind_of_device_is_registered_at_once(tmp_path):
    model = convolutions(tmp_path, 2, dtype="int8")
    settings = {"profile": "coral", "overrides": {"EDGETPU.count": 2}}
    pins = ["index:0=EDGETPU0", "index:1=EDGETPU1"]
    tac_opt.solve(model, **settings, pins=pins, output=tmp_path / "out")
    runner, loaded = tac_opt.Runner(tmp_path / "out"), []
    inputs = [{"input0": np.ones((1, 8, 8, 64), np.int8)}]
    with pytest.raises(tac_opt.TacOptError, match="no EDGETPU0"):
        list(runner.stream(inputs))
    runner.register("EDGETPU", lambda f, path: (loaded.append(f.device), CpuModel(path))[1])
    (result,) = runner.stream(inputs)
    assert loaded == ["EDGETPU0", "EDGETPU1"]
    np.testing.assert_array_equal(*result.values(), invoke(load(model), [*inputs[0].values()])[0])


def test_run_reports_inputs_a_second_beside_the_prediction(command, tmp_path):
    plan = tac_opt.solve(convolutions(tmp_path, 4), **TWO_CPUS, output=tmp_path / "out")
    result = command("run", tmp_path / "out", "--json", tmp_path / "run.json")
    stream = json.loads((tmp_path / "run.json").read_text())["stream"]
    assert (stream["inputs"], stream["predicted_period"]) == (50, plan.period)
    assert stream["predicted_inputs_per_second"] == pytest.approx(1e6 / plan.period)
    assert stream["inputs_per_second"] == pytest.approx(1e6 / stream["measured_period_us"])
    assert "inputs a second, against" in result.stdout
