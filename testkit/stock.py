"""Runs models and exported folders with nothing but the stock interpreter and plan.json."""

import json

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def invoke(interpreter, inputs):
    for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]


def load(path, inputs=()):
    interpreter = Interpreter(model_path=str(path), num_threads=1)
    for details, value in zip(interpreter.get_input_details(), inputs, strict=False):
        if tuple(details["shape"]) != value.shape:
            interpreter.resize_tensor_input(details["index"], value.shape)
    interpreter.allocate_tensors()
    return interpreter


class Original:
    def __init__(self, path):
        self.interpreter = load(path)

    def __call__(self, signature, inputs):
        if self.interpreter.get_signature_list():
            return self.interpreter.get_signature_runner(signature["key"])(**inputs)
        outputs = invoke(self.interpreter, inputs.values())
        return {p["name"]: v for p, v in zip(signature["outputs"], outputs, strict=True)}


class Chain:
    def __init__(self, folder):
        self.folder = folder
        self.plan = json.loads((folder / "plan.json").read_text())
        self.interpreters = {}
        self.state = {entry["id"]: np.load(folder / entry["file"]) for entry in self.plan["state"]}

    def __call__(self, signature, inputs):
        values = {port["id"]: inputs[port["name"]] for port in signature["inputs"]} | self.state
        for entry in self.plan["constants"]:
            if entry["subgraph"] == signature["subgraph"]:
                values[entry["id"]] = np.load(self.folder / entry["file"])
        for function in self.plan["functions"]:
            if function["subgraph"] == signature["subgraph"]:
                arguments = [values[number] for number in function["inputs"]]
                if function["file"] not in self.interpreters:
                    self.interpreters[function["file"]] = load(
                        self.folder / function["file"], arguments
                    )
                results = invoke(self.interpreters[function["file"]], arguments)
                values.update(zip(function["outputs"], results, strict=True))
        self.state = {number: values[number] for number in self.state}
        return {port["name"]: values[port["id"]] for port in signature["outputs"]}


def sample(port, random):
    if port["dtype"] == "string":
        return np.full(port["shape"], b"word")
    high = {"int8": 127, "uint8": 255, "int16": 9000, "float32": 1}.get(port["dtype"], 2)
    return np.asarray(random.uniform(0, high, port["shape"])).astype(port["dtype"])


def assert_same_outputs(model, folder, calls=2):
    """Both the chained functions and model.tflite give the original's outputs."""
    original, whole, chain = Original(model), Original(folder / "model.tflite"), Chain(folder)
    random = np.random.default_rng(1)
    for signature in chain.plan["signatures"] * calls:
        inputs = {port["name"]: sample(port, random) for port in signature["inputs"]}
        expected = original(signature, inputs)
        for actual in (chain(signature, inputs), whole(signature, inputs)):
            assert actual.keys() == expected.keys()
            for name, value in expected.items():
                if value.dtype.kind == "f":
                    np.testing.assert_allclose(actual[name], value, rtol=0, atol=1e-5)
                else:
                    np.testing.assert_array_equal(actual[name], value)
