"""Signatures that list other tensors than their subgraph's inputs and outputs."""

import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter

import tac_opt
from tac_opt.checking.cpu_check import compare
from tac_opt.model import Model, Op, Signature, Subgraph, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, save

X, W = np.linspace(-3, 4, 8, dtype=np.float32), np.arange(8, dtype=np.float32)
STATE = np.full(8, 10, np.float32)
Y = -np.abs(X + W)
# The signature as stored, by tensor name; then the inputs and the results that it should have.
CASES = {
    "extra inner output": (
        {"in": "x"},
        {"out": "y", "z": "sum"},
        {"in": X},
        {"out": Y, "z": X + W},
    ),
    "only an inner output": ({"in": "x"}, {"out": "abs"}, {"in": X}, {"out": -Y, "y": Y}),
    "unread result": ({"in": "x"}, {"out": "y", "z": "dead"}, {"in": X}, {"out": Y, "z": -X}),
    "input as output": ({"in": "x"}, {"out": "y", "z": "x"}, {"in": X}, {"out": Y, "z": X}),
    "constant as output": ({"in": "x"}, {"out": "y", "z": "w"}, {"in": X}, {"out": Y, "z": W}),
    "variable as input": (
        {"in": "x", "s": "state"},
        {"out": "y"},
        {"in": X, "s": STATE},
        {"out": -np.abs(X + W + STATE)},
    ),
    "constant as input": ({"in": "x", "z": "w"}, {"out": "y"}, {"in": X}, {"out": Y}),
    "result as input": ({"in": "sum"}, {"out": "y"}, {"x": X}, {"out": Y}),
    "sides swapped": ({"in": "y"}, {"out": "x"}, {"x": X}, {"out": X, "y": Y}),
    "left over": ({"in": "unused"}, {"out": "unused"}, {"x": X}, {"y": Y}),
    "a port's name is taken": ({"in": "x"}, {"y": "abs"}, {"in": X}, {"y": -Y, "y_": Y}),
}


def stray_model(folder, inputs, outputs):
    graph = Graph()
    x, w = graph.input([8], name="x"), Tensor.constant("w", W)
    total, unused = graph.op("ADD", x, w, name="sum"), Tensor("unused", "float32", (8,))
    if "state" in inputs.values():
        total = graph.op("ADD", total, Tensor("state", "float32", (8,), is_variable=True))
    y = graph.op("NEG", graph.op("ABS", total, name="abs"), name="y")
    graph.op("NEG", x, name="dead")
    main = graph.finish(y)
    main.tensors = [unused]
    tensors = {t.name: t for op in main.ops for t in op.tensors} | {"unused": unused}
    sides = ({name: tensors[own] for name, own in side.items()} for side in (inputs, outputs))
    return save(Model([main], [Signature("key", 0, *sides)]), folder)


@pytest.fixture(params=CASES)
def exported(request, tmp_path):
    inputs, outputs, *values = CASES[request.param]
    path = stray_model(tmp_path, inputs, outputs)
    Interpreter(str(path)).allocate_tensors()  # LiteRT takes it
    tac_opt.solve(
        path, output=tmp_path / "out", devices="GPU", pins=["type:ABS=GPU", "type:ADD=CPU"]
    )
    return path, tmp_path / "out", *values


def test_the_export_returns_the_listed_tensors(exported):
    _, folder, inputs, expected = exported
    runner = tac_opt.Runner(folder)
    runner.register("GPU", lambda _, path: CpuModel(path))
    whole = Interpreter(str(folder / "model.tflite")).get_signature_runner("key")
    np.testing.assert_equal(runner(inputs), expected)
    np.testing.assert_equal(whole(**inputs), expected)
    if "s" not in inputs:  # CompiledModel takes no variable tensor
        offered = CompiledModel.from_file(str(folder / "model.tflite")).get_signature_list()["key"]
        assert set(offered["outputs"]) == set(expected)


def test_verify_passes_the_export(exported):
    path, folder, _, expected = exported
    result = compare(path, folder, None, None, seed=0, calls=2)
    assert result.ok
    assert {check.name for check in result.outputs} == set(expected)


def test_left_over_names_give_way_as_in_compiled_model(tmp_path):
    path = stray_model(tmp_path, {"in": "unused"}, {"out": "unused"})
    theirs = CompiledModel.from_file(str(path)).get_signature_list()["key"]
    (ours,) = read_model(path).signatures
    assert ([*ours.inputs], [*ours.outputs]) == (theirs["inputs"], theirs["outputs"])


def test_a_called_subgraph_keeps_its_ports(tmp_path):
    branch = Graph("branch")
    inner = branch.op("ABS", branch.input([8]))
    branch.op("NEG", inner, name="y")
    flag, x, y = Tensor("flag", "bool", (1,)), *(Tensor(name, "float32", (8,)) for name in "xy")
    call = Op("IF", (flag, x), (y,), {"then_subgraph_index": 1, "else_subgraph_index": 1})
    signature = Signature("branch", 1, {"in": branch.subgraph.inputs[0]}, {"out": inner})
    model = Model([Subgraph("main", [call], [flag, x], [y]), branch.finish()], [signature])
    tac_opt.solve(save(model, tmp_path), output=tmp_path / "out", devices="CPU")
    runner = tac_opt.Runner(tmp_path / "out")
    np.testing.assert_equal(runner({"flag": np.array([True]), "x": X}), {"y": -np.abs(X)})
    np.testing.assert_equal(runner({"in": X}, "branch"), {"y": -np.abs(X)})
