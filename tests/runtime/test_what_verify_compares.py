"""Values that are not numbers, random numbers, and names that are not plain."""

import json
import zipfile

import numpy as np
import pytest

import tac_opt
from tac_opt.checking.cpu_check import compare
from tac_opt.model import Model, Signature, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain, save
from testkit.stateful import SHAPE, Program, floats
from tests.resources import real_model

ROW = [64]


def verified(model, folder, inputs=None, signature=None):
    return compare(model, folder / "out", inputs, signature, seed=0, calls=2)


def export(model, folder, **settings):
    return tac_opt.solve(model, output=folder / "out", profile="tac", **settings)


def log_sum(graph, x):
    return graph.op("SUM", graph.op("LOG", x), graph.ints(0), shape=[1], keep_dims=True)


def plain(graph, factor):
    return graph.op("MUL", log_sum(graph, graph.input(ROW)), factor)


def negative(graph, factor):
    return graph.op("MUL", log_sum(graph, graph.op("NEG", graph.input(ROW))), factor)


def opposite_inputs(graph, factor):
    return graph.op("ADD", plain(graph, floats(1)), negative(graph, factor))


def beside_numbers(graph, factor):
    return graph.op("CONCATENATION", plain(graph, factor), *graph.subgraph.inputs, shape=[65])


def hidden_by_a_comparison(graph, factor):
    return graph.op("LESS", plain(graph, factor), floats(0), dtype="bool")


def overflowing(graph, factor):
    large = graph.op("EXP", graph.op("MUL", graph.input(ROW), floats(1000)))
    total = graph.op("SUM", large, graph.ints(0), shape=[1], keep_dims=True)
    return graph.op("MUL", total, graph.op("ABS", factor))


def quantized_input(graph, factor):
    x = graph.op("DEQUANTIZE", graph.input(ROW, "int8"), dtype="float32")
    return graph.op("MUL", log_sum(graph, x), factor)


def mostly_empty(graph, factor):
    high = graph.op("GREATER", graph.input(ROW), floats(2), dtype="bool")
    places = graph.op("WHERE", high, dtype="int64", shape=[1, 1])
    return graph.op("MUL", graph.op("CAST", places, dtype="float32"), factor)


def never_a_number(graph, factor):
    below = graph.op("SUB", floats(-1), graph.op("ABS", graph.input(ROW)), shape=ROW)
    return graph.op("MUL", graph.op("LOG", below), factor)


def always_infinite(graph, factor):
    return graph.op("ADD", graph.input(ROW), floats(np.inf))


def never_any_value(graph, factor):
    x = graph.input(ROW)
    return graph.op("WHERE", graph.op("LESS", x, x, dtype="bool"), dtype="int64", shape=[1, 1])


def declared_empty(graph, factor):
    return graph.op("NEG", graph.input([0]))


def built(folder, build, factor=1):
    graph = Graph()
    return save(Model([graph.finish(build(graph, floats(factor)))]), folder, f"{factor}.tflite")


@pytest.mark.parametrize(
    "build",
    [
        plain,
        negative,
        opposite_inputs,
        beside_numbers,
        hidden_by_a_comparison,
        overflowing,
        quantized_input,
        mostly_empty,
    ],
)
def test_inputs_that_give_numbers_are_found_and_tell_two_models_apart(tmp_path, build):
    export(built(tmp_path, build), tmp_path, devices="CPU")
    assert verified(built(tmp_path, build), tmp_path).ok
    wrong = verified(built(tmp_path, build, -50), tmp_path)
    assert not wrong.ok
    assert wrong.fault.error > wrong.fault.tolerance


def test_nan_that_stays_in_a_variable_does_not_spoil_the_better_inputs(tmp_path):
    def model(factor):
        program = Program()
        main = program.body("a")
        main.once(program.initializer(v=(0, 0, 0, 0)))
        step = main.op("MUL", log_sum(main, main.input(ROW)), floats(factor))
        total = main.op("ADD", main.read(handle := main.handle("v")), step)
        main.assign(handle, total)
        main.returns(total)
        return program.save(tmp_path)

    export(model(1), tmp_path, devices="CPU")
    assert verified(model(1), tmp_path).ok
    assert not verified(model(-50), tmp_path).ok


@pytest.mark.parametrize(
    "build", [never_a_number, always_infinite, never_any_value, declared_empty]
)
def test_a_model_that_gives_no_numbers_is_not_verified(tmp_path, build):
    export(model := built(tmp_path, build), tmp_path, devices="CPU")
    result = verified(model, tmp_path)
    assert [result.ok, result.outputs[0].ok, result.whole[0].ok] == [False] * 3
    assert (result.fault.compared, bool(result.fault.uncompared)) == (0, True)


@pytest.mark.slow
def test_the_command_says_that_nothing_was_compared_and_which_checks_passed(command, tmp_path):
    graph = Graph()
    model = graph.save(tmp_path, plain(graph, floats(1)), graph.op("NEG", *graph.subgraph.inputs))
    export(model, tmp_path, devices="CPU")
    np.savez(tmp_path / "in.npz", np.full(ROW, -1, np.float32))
    files = ["--inputs", tmp_path / "in.npz", "--json", tmp_path / "checks.json"]
    result = command("verify", model, tmp_path / "out", *files)
    assert result.exit_code == 1
    assert "Not verified: func_0_CPU_FLOAT gave only NaN" in result.stdout
    outputs = json.loads((tmp_path / "checks.json").read_text())["outputs"]
    counts = [(check["ok"], check["compared"], check["skipped"]) for check in outputs]
    assert counts == [(False, 0, 3), (True, 192, 0)]


def test_an_output_that_is_partly_masked_passes_and_says_how_much_was_left_out(tmp_path):
    graph = Graph()
    graph.op("ADD", graph.input(SHAPE), floats(0, -np.inf, 0, 0))
    export(model := graph.save(tmp_path), tmp_path, devices="CPU")
    result = verified(model, tmp_path)
    assert (result.ok, result.outputs[0].compared, result.outputs[0].skipped) == (True, 6, 2)
    assert "2 values of 'add0'" in result.notes[0]


def test_an_output_that_is_empty_by_its_shape_does_not_fail_the_others(tmp_path):
    graph = Graph()
    model = graph.save(tmp_path, declared_empty(graph, None), graph.op("NEG", graph.input(ROW)))
    export(model, tmp_path, devices="CPU")
    assert verified(model, tmp_path).ok


def test_a_signature_without_outputs_is_not_verified_on_its_own(tmp_path):
    program = Program()
    setter, getter = program.body("set"), program.body("get")
    setter.assign(setter.handle("v"), setter.input(SHAPE))
    getter.returns(getter.op("ADD", getter.input(SHAPE), getter.read(getter.handle("v"))))
    export(model := program.save(tmp_path), tmp_path, devices="CPU")
    assert verified(model, tmp_path).ok
    assert not verified(model, tmp_path, signature="set").ok


@pytest.mark.parametrize("calls", [0, -1])
def test_no_calls_is_an_error(tmp_path, calls):
    export(model := chain(tmp_path, "ABS"), tmp_path)
    with pytest.raises(tac_opt.InputError, match="would compare nothing"):
        tac_opt.verify(model, tmp_path / "out", calls=calls)


@pytest.mark.slow
def test_a_model_on_which_xnnpack_fails_for_some_inputs_verifies(tmp_path):
    export(real_model("dynamic_shapes"), tmp_path)
    assert verified(real_model("dynamic_shapes"), tmp_path).ok


def uniform(program, body, x):
    return body.draw()


def of_a_computed_shape(program, body, x):
    shape = body.op("ABS", body.ints(4))
    return body.add("RANDOM_STANDARD_NORMAL", [shape], [("float32", SHAPE)], seed=0)[0]


def multinomial(program, body, x):
    logits = body.op("RESHAPE", x, body.ints(1, 4), shape=[1, 4])
    count = Tensor.constant("count", np.array(4, np.int32))
    (samples,) = body.add("MULTINOMIAL", [logits, count], [("int64", (1, 4))], seed=0)
    return body.op("RESHAPE", body.op("CAST", samples, dtype="float32"), body.ints(4), shape=SHAPE)


def in_a_body_that_two_functions_call(program, body, x):
    noisy = program.body()
    noisy.returns(noisy.op("ADD", noisy.input(SHAPE), noisy.draw()))
    return body.composite(noisy, body.away(*body.composite(noisy, x)))[0]


def in_an_initializer(program, body, x):
    start = program.body()
    start.assign(start.handle("v"), start.draw())
    body.once(start)
    handle = body.handle("v")
    body.assign(handle, body.away(body.read(handle)))
    return body.read(handle)


@pytest.mark.parametrize(
    "noise",
    [
        uniform,
        of_a_computed_shape,
        multinomial,
        in_a_body_that_two_functions_call,
        in_an_initializer,
    ],
)
def test_unseeded_random_ops_are_named_and_the_rest_is_compared(tmp_path, noise):
    def model(factor):
        program = Program()
        main = program.body("a")
        x = main.input(SHAPE)
        y = main.away(main.op("ADD", x, noise(program, main, x)))
        main.returns(main.op("MUL", y, floats(factor)))
        return program.save(tmp_path)

    export(model(1), tmp_path, pins=["name:^gpu=GPU"])
    result = verified(model(1), tmp_path)
    assert result.ok
    assert "Unseeded random numbers cannot be compared" in result.notes[0]
    assert not verified(model(2), tmp_path).ok


def signature_and_branch(folder, factor=1):
    program = Program()
    main, both = program.body("a"), program.body("b")
    y = both.op("NEG", both.away(both.op("NEG", both.input(SHAPE))))
    both.returns(both.op("MUL", y, floats(factor)))
    x = main.input(SHAPE)
    main.returns(*main.branch(main.is_positive(x), both, both, main.away(x)))
    return program.save(folder)


def test_a_subgraph_that_is_a_signature_and_a_branch_verifies(tmp_path):
    export(signature_and_branch(tmp_path), tmp_path, pins=["name:^gpu=GPU"])
    assert verified(signature_and_branch(tmp_path), tmp_path).ok
    assert not any(c.ok for c in verified(signature_and_branch(tmp_path, 2), tmp_path).outputs)


def test_only_the_signatures_that_the_plan_lists_are_verified(tmp_path):
    plan = export(model := signature_and_branch(tmp_path), tmp_path, pins=["name:^gpu=GPU"])
    del plan.signatures[0]
    plan.ops = [op for op in plan.ops if op.subgraph == 1]
    plan.functions = [function for function in plan.functions if function.subgraph == 1]
    plan.save(tmp_path / "out/plan.json")
    result = verified(model, tmp_path)
    assert (result.ok, [check.name for check in result.outputs]) == (True, ["y0"])
    assert result.notes == ["Signatures that the plan does not hold: 'a'."]


def test_of_two_signatures_with_one_key_the_first_is_verified(tmp_path):
    model = read_model(signature_and_branch(tmp_path))
    model.signatures[1] = Signature("a", 1, {"other": model.subgraphs[1].inputs[0]}, {})
    export(twins := save(model, tmp_path, "twins.tflite"), tmp_path)
    assert verified(twins, tmp_path).ok


def with_names(folder, key, inputs, outputs):
    graph = Graph()
    x, y = graph.input([2]), graph.input([2])
    results = [
        graph.op("SUB", x, y),
        *(graph.op("MUL", x, floats(n)) for n in range(1, len(outputs))),
    ]
    ports = dict(zip(inputs, (x, y), strict=True)), dict(zip(outputs, results, strict=True))
    return save(Model([graph.finish()], [Signature(key, 0, *ports)]), folder)


@pytest.mark.parametrize("name", ["a\0b", "a\nerror: b", "", "self", "\x1b[2J", "not UTF-8"])
def test_signatures_and_ports_may_have_any_name(tmp_path, name):
    model = with_names(tmp_path, name, [name, f"{name}\0"], [name, f"{name}\0"])
    model.write_bytes(model.read_bytes().replace(b"not UTF-8", b"not UTF\xff8"))
    export(model, tmp_path)
    result = verified(model, tmp_path)
    assert (result.ok, [check.compared for check in result.outputs]) == (True, [4, 4])


def test_the_interpreter_is_called_with_ports_that_hold_a_nul(tmp_path):
    model = with_names(tmp_path, "k", ["x\0a", "x\0b"], ["y\0"])
    (entry,) = read_model(model).signatures
    inputs = {"x\0a": np.float32([5, 7]), "x\0b": np.float32([1, 2])}
    assert CpuModel(model).call(entry, inputs)["y\0"].tolist() == [4, 5]


@pytest.mark.slow
def test_saved_outputs_stay_inside_their_archive(command, tmp_path):
    names = [
        "head/y:0",
        "../up",
        "..%2Fup",
        "/root",
        "a\\..\\b",
        "C:x",
        "a\0b",
        "a\0c",
        "a\nb",
        "a//b",
    ]
    export(with_names(tmp_path, "k", ["x\0", "../y"], names), tmp_path, devices="CPU")
    np.savez(tmp_path / "in.npz", **{"x%00": np.float32([1, 1]), "..%2Fy": np.float32([1, 1])})
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    result = command("run", tmp_path / "out", *files, "--repeat", 1)
    assert all(line.startswith("warning: output") for line in result.stderr.splitlines())
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        assert archive.namelist()[:3] == ["head/y:0.npy", "..%2Fup_.npy", "..%2Fup.npy"]
        assert not any(set(name) & set("/\\:\n") for name in archive.namelist()[1:])
    assert [value[0] for value in np.load(tmp_path / "out.npz").values()] == [*range(len(names))]
