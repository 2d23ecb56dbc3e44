"""Files that the first release wrote open whole, and mean what they meant."""

import json
from pathlib import Path

import numpy as np
import pytest

import tac_opt

MODEL = "kept/input.tflite"
EXPORT = "kept/export"
RULES = "--filters kept/filters.pbtxt --pin index:1=GPU"
# Another GPU may round the widened convolution the other way, by one step of 0.1 in each call.
STEP = 0.101


def leaves(document, path=()):
    """Every value by its path. Lists also give their length, so only objects may grow."""
    if isinstance(document, dict):
        children, found = document.items(), {}
    elif isinstance(document, list):
        children, found = enumerate(document), {path: len(document)}
    else:
        return {path: document}
    for key, child in children:
        found |= leaves(child, (*path, key))
    return found


def lost(kept, now):
    return leaves(kept).items() - leaves(now).items()


def fields(document):
    return {tuple(key for key in path if isinstance(key, str)) for path in leaves(document)}


def as_attributes(value, like):
    """Reads from a Python object what the JSON `like` holds."""
    if isinstance(like, dict):
        get = value.get if isinstance(value, dict) else lambda key: getattr(value, key)
        return {key: as_attributes(get(key), child) for key, child in like.items()}
    if isinstance(like, list):
        return [as_attributes(*pair) for pair in zip(value, like, strict=True)]
    return value


@pytest.mark.parametrize("path", ["kept/plan.json", f"{EXPORT}/plan.json"])
def test_a_plan_survives_loading_and_saving(path, read_json):
    plan = tac_opt.Plan.load(path)
    plan.save("again.json")
    assert not lost(read_json(path), read_json("again.json"))
    assert not lost(read_json(path), json.loads(plan.to_json()))


@pytest.mark.parametrize("path", ["kept/plan.json", f"{EXPORT}/plan.json"])
def test_every_field_of_a_plan_is_an_attribute(path, read_json):
    kept = read_json(path)
    for function in kept["functions"]:
        if function["custom_options"]:
            function["custom_options"]["value"] = b"\x08\x01"  # base64 only in JSON
    assert as_attributes(tac_opt.Plan.load(path), kept) == kept


@pytest.mark.parametrize(
    ("profile", "devices", "total"),
    [
        ("tac", None, 7_004_366.4),
        ("kept/tac.toml", None, 7_004_366.4),
        ("kept/tac.toml", "GPU,NNAPI", 6_203_575.12),
        ("kept/extends.toml", None, 6_000_532.925),
    ],
)
def test_a_profile_gives_the_releases_total(profile, devices, total):
    plan = tac_opt.solve(MODEL, profile=profile, devices=devices)
    assert plan.cost.total == pytest.approx(total, abs=0.01)


def test_a_profile_with_rule_sets_opens():
    # Rule sets get corrected, so only the price that the file itself states is pinned.
    plan = tac_opt.solve("half.tflite", profile="kept/phone.toml", pins=["index:0=GPU"])
    assert (plan.devices, plan.unit, plan.cost.launches) == (["GPU", "NNAPI", "CPU"], "us", 500)


@pytest.mark.parametrize(
    ("device", "pin", "total", "measured"),
    [
        ("CPU", "index:1=CPU", 2.745, 2.745),
        ("GPU", "index:1-4=GPU", 561.971, 561.971),
        ("NPU", "index:1=NPU", 40.258, 0.442),  # the release also counted Vela's estimate
    ],
)
def test_the_cost_file_gives_the_releases_total(device, pin, total, measured):
    settings = {"profile": "kept/extends.toml", "costs": "kept/costs.json"}
    plan = tac_opt.solve(MODEL, **settings, devices=device, pins=[pin])
    assert (plan.cost.total, plan.measured) == pytest.approx((total, measured), abs=0.01)
    assert plan.signatures[1].inputs[0].shape == [3, 4]


def test_the_cost_file_survives_a_merge(succeed, read_json):
    kept = read_json("kept/costs.json")
    Path("profile.csv").write_text(
        "Operator-wise Profiling Info for Regular Benchmark Runs:\n===== Run Order =====\n"
        "node type, first, avg_ms, %, cdf%, mem KB, times called, name\n"
        "TfLiteNnapiDelegate, 1, 1, 100%, 100%, 0, 1, [head/sum]:9\n"
    )
    source = "--import profile.csv --devices NNAPI --input-shape rows=3,4"
    succeed(f"measure {MODEL} -o kept/costs.json --merge {source}")
    merged = read_json("kept/costs.json")
    assert "NNAPI" in merged["devices"]
    assert not lost(kept, merged)


def test_the_export_verifies():
    result = tac_opt.verify(MODEL, EXPORT)
    assert result.ok
    assert {"func_1_GPU_FLOAT", "func_4_GPU_FLOAT"} <= {check.name for check in result.functions}


@pytest.mark.slow
def test_the_export_runs_and_keeps_its_state():
    runner = tac_opt.Runner(EXPORT, fallback_cpu=True)
    inputs, expected = dict(np.load("kept/inputs.npz")), dict(np.load("kept/outputs.npz"))
    for calls, call in enumerate(["first", "second"], 1):
        outputs = runner(inputs, signature="step")
        np.testing.assert_allclose(outputs["sum"], expected[call], atol=calls * STEP)
        np.testing.assert_array_equal(outputs["labels"], expected["labels"], strict=True)
    rows = np.float32([[-1, 2, -3, 4]] * 2)
    np.testing.assert_array_equal(runner({"rows": rows}, signature="peek")["sizes"], abs(rows))


@pytest.mark.slow
def test_the_command_runs_the_export(succeed):
    succeed(f"run {EXPORT} --fallback-cpu --inputs kept/inputs.npz --outputs out.npz --repeat 1")
    outputs, expected = dict(np.load("out.npz")), dict(np.load("kept/outputs.npz"))
    np.testing.assert_allclose(outputs["sum"], expected["first"], atol=STEP)
    np.testing.assert_array_equal(outputs["labels"], expected["labels"], strict=True)


def test_a_new_export_replaces_it_and_spares_other_files():
    Path(EXPORT, "notes.txt").write_text("mine")
    plan = tac_opt.solve(MODEL, profile="tac", devices="CPU", output=EXPORT)
    functions = {path.name for path in Path(EXPORT).glob("func_*")}
    assert functions == {function.file for function in plan.functions if function.file}
    assert Path(EXPORT, "notes.txt").read_text() == "mine"
    outputs = tac_opt.Runner(EXPORT)(dict(np.load("kept/inputs.npz")))
    np.testing.assert_allclose(outputs["sum"], np.load("kept/outputs.npz")["first"], atol=STEP)


def test_the_same_command_still_writes_every_file_and_field(succeed, read_json):
    succeed(f"solve {MODEL} --profile tac {RULES} -o new")
    for name in ("plan.json", "handoff.json"):
        assert fields(read_json(f"{EXPORT}/{name}")) <= fields(read_json(f"new/{name}"))
    for pattern in ("model.tflite", "model.rtmeta", "func_*.tflite", "state_*.npy", "constant_*"):
        assert any(Path("new").glob(pattern)), pattern
    kept, new = read_json(f"{EXPORT}/plan.json"), read_json("new/plan.json")
    assert new["cost"]["total"] == pytest.approx(kept["cost"]["total"])
    assert not lost(kept["signatures"], new["signatures"])

    def options(plan):
        return next(f["custom_options"] for f in plan["functions"] if f["custom_options"])

    assert not lost(options(kept), options(new))


def test_explain_still_writes_every_field(succeed, read_json):
    costs = "--profile kept/extends.toml --costs kept/costs.json"
    succeed(f"explain {MODEL} {costs} {RULES} --op head/sum --op 2 --json new.json")
    kept = read_json("kept/plan.json")
    del kept["accuracy"]  # slow to get, and checked with --calibration
    assert fields(kept) <= fields(read_json("new.json"))
