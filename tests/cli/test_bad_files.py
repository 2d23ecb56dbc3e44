"""Seeded damage to every other file that the tool reads. Only its own errors may come out."""

import io
import json
import os
import re
import shutil
from collections import Counter
from random import Random

import numpy as np
import pytest

import tac_opt
from tac_opt.base import TacOptError
from tac_opt.checking.cpu_check import compare
from tac_opt.formulation.constraints.filter_file import read_filter_file
from tac_opt.formulation.cost_file import file_sha256
from tac_opt.hardwares.profile import profile_text
from tac_opt.runtime.calibration import Calibration
from tac_opt.runtime.timing import time_plan
from tac_opt.schemas.costs import Costs, DeviceCosts, OpCost
from tac_opt.schemas.plan import to_json
from tac_opt.tflite.reader import read_model
from testkit.fuzz_trials import PROFILES, run_quietly
from testkit.fuzzing import damage_bytes
from testkit.graphs import Graph
from tests.resources import EXAMPLES, real_model

TRIALS = int(os.environ.get("FUZZ_TRIALS", "60"))
NUMBERS = ["0", "-1", "1", "3", "99", "1e-320", "1e18", "1e308", "nan", "inf", "9" * 30, "9" * 5000]
WORDS = ['""', '"CPU"', '"cpu"', '"("', '"\\u0000"', '"../x"', '"int8"', "[]", "{}", "true"]
JSON_VALUES = [None, 0, 1, -1, 3, 99, 2**40, 10**30, 0.5, "", "CPU", "int8", "func_0", [], [0], {}]


def damage_text(content, random):
    text = content.decode()
    if random.random() < 0.2:
        return damage_bytes(content, random)
    if random.random() < 0.2:
        lines = text.split("\n")
        lines[random.randrange(len(lines))] = random.choice(["", *lines])
        return "\n".join(lines).encode()
    value = random.choice(list(re.finditer(r'(?<=[=:] )(?:"[^"]*"|[\w.-]+)', text)))
    new = random.choice(WORDS if value[0].startswith('"') else NUMBERS)
    return (text[: value.start()] + new + text[value.end() :]).encode()


def damage_json(content, random, keys):
    """Replaces, drops or repeats one value somewhere under one of the keys."""
    document = json.loads(content)
    parent, key = document, random.choice(keys)
    while isinstance(parent[key], list | dict) and parent[key] and random.random() < 0.9:
        parent = parent[key]
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    alike = [value for value in JSON_VALUES if type(value) is type(parent[key])]
    if isinstance(parent, list) and random.random() < 0.5:
        parent[key : key + 1] = parent[key : key + 1] * random.choice([0, 2])
    else:
        parent[key] = random.choice(JSON_VALUES + alike * 5)
    return json.dumps(document).encode()


def check_trials(trial):
    """`trial` says whether its damaged file was accepted. The trials must see both outcomes."""
    ends = Counter()
    for seed in range(TRIALS):
        print("seed", seed)
        try:
            ends[trial(Random(seed))] += 1
        except TacOptError:
            ends[False] += 1
    assert ends[True]
    assert ends[False]


def solves(model, flag, content):
    path = model.with_name("damaged")
    path.write_bytes(content)
    return run_quietly("solve", model, flag, path, "--json", model.with_name("plan.json")) == 0


@pytest.fixture
def model(tmp_path):
    graph = Graph()
    x = graph.op("RELU", graph.conv(graph.input([1, 8, 8, 4]), 4), name="backbone/relu")
    x = graph.op("FLOOR_MOD", x, x, name="decode/wrap")
    graph.conv(graph.op("QUANTIZE", x, dtype="int8"), 4)
    return graph.save(tmp_path)


def test_filter_files(model):
    text = (EXAMPLES / "filters.pbtxt").read_bytes()
    binary = read_filter_file(EXAMPLES / "filters.pbtxt").filters.SerializeToString()

    def trial(random):
        damage, content = random.choice([(damage_text, text), (damage_bytes, binary)])
        return solves(model, "--filters", damage(content, random))

    check_trials(trial)


def test_profiles(model):
    texts = [profile_text(name).encode() for name in (*PROFILES, EXAMPLES / "dsp.toml")]
    check_trials(lambda r: solves(model, "--profile", damage_text(r.choice(texts), r)))


def test_cost_files(model):
    ops = [OpCost(0, 0, 5.0), OpCost(0, 1, refusal="no"), OpCost(0, 4, 2.0, widened=True)]
    devices = {"CPU": DeviceCosts("test", ops[:1]), "GPU": DeviceCosts("test", ops, 10.0, 1.0)}
    text = to_json(Costs(model="m", model_sha256=file_sha256(model), devices=devices)).encode()

    def trial(random):
        if random.random() < 0.5:
            return solves(model, "--costs", damage_text(text, random))
        return solves(model, "--costs", damage_json(text, random, ["devices"]))

    check_trials(trial)


def test_array_files(model, tmp_path):
    def trial(random):
        stream = io.BytesIO()
        save = random.choice([np.savez, np.savez_compressed])
        save(stream, input0=np.ones((2, 8, 8, 4), np.float32))
        content = stream.getvalue()
        headers = [*range(min(200, len(content))), *range(len(content) - 100, len(content))]
        (tmp_path / "data.npz").write_bytes(damage_bytes(content, random, headers))
        return bool(Calibration.load(read_model(model), tmp_path / "data.npz").samples)

    check_trials(trial)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.slow
def test_exported_folders(model, tmp_path, stateful):
    """In this process, where a traceback shows; the commands would report it as a crash."""
    model = real_model("wakeword_okay_nabu") if stateful else model
    intact, folder = tmp_path / "intact", tmp_path / "damaged"
    tac_opt.solve(model, output=intact, pins=["type:CONV_2D=GPU"], devices="GPU")
    keys = ["functions", "functions", "signatures", "signatures", "state", "devices", "ops"]

    def trial(random):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(intact, folder)
        arrays = sorted(folder.glob("*.npy"))
        if arrays and random.random() < 0.3:
            path = random.choice(arrays)
            path.write_bytes(damage_bytes(path.read_bytes(), random, range(128)))
        else:
            path = folder / "plan.json"
            path.write_bytes(damage_json(path.read_bytes(), random, keys))
        if random.random() < 0.5:
            return compare(model, folder, None, None, seed=0, calls=1).ok
        path = folder / "plan.json"
        path.write_text(path.read_text().replace('"device": "GPU"', '"device": "CPU"'))
        return bool(time_plan(folder, repeat=1))

    check_trials(trial)


def test_a_result_that_claims_to_be_a_weight_is_refused(model, tmp_path):
    tac_opt.solve(model, output=tmp_path / "out", devices="CPU")
    (function,) = (plan := json.loads((tmp_path / "out/plan.json").read_text()))["functions"]
    graph = read_model(model).subgraphs[0]
    weights, result = graph.ops[0].inputs[1].index, graph.outputs[0].index
    function["origins"] = [
        [own, weights if its == result else its] for own, its in function["origins"]
    ]
    (tmp_path / "out/plan.json").write_text(json.dumps(plan))
    with pytest.raises(TacOptError, match="does not match its plan"):
        compare(model, tmp_path / "out", None, None, seed=0, calls=1)


@pytest.mark.parametrize("name", ["model.tflite", "func_0_CPU_FLOAT.tflite"])
def test_a_truncated_file_of_an_export_is_named(model, command, tmp_path, name):
    tac_opt.solve(model, output=tmp_path / "out", devices="CPU")
    path = tmp_path / "out" / name
    path.write_bytes(path.read_bytes()[:100])
    result = command("verify", model, tmp_path / "out")
    assert result.exit_code == 2
    assert name in result.stderr
