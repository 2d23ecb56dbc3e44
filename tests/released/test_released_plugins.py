"""Plug-ins written against the first release's manual."""

import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import tac_opt

X = np.linspace(-1, 1, 1000, dtype=np.float32).reshape(1, 1000)


class Engine(tac_opt.Hardware):
    defaults: ClassVar = {"launch_cost": 50, "types": ["float32"], "widens": True}
    seen: ClassVar = []

    def refusal(self, op):
        self.seen.append(op)
        if op.type == "NEG":
            return tac_opt.Refusal(reason="it has no sign bit", hint="multiply instead")
        return None if op.inference_type == "FLOAT" else tac_opt.Refusal("it wants floats")

    def op_cost(self, op):
        return self.host.op_cost(op) / 1000

    def transfer_cost(self, source, nbytes):
        return nbytes / 100 if source is self.host else 0

    def conversion_cost(self, elements):
        return elements / 1024


class MyNegToMul(tac_opt.Rewrite):
    op_types = ("NEG",)
    lossy = False

    def mismatch(self, op):
        return None if op.inputs[0].dtype == "float32" else "it is not a float op"

    def build(self, op):
        (x,) = op.inputs
        half = tac_opt.Tensor.constant("half", np.float32([0.5]))
        minus_two = tac_opt.Tensor.constant("minus_two", np.float32([-2]))
        between = tac_opt.Tensor(name="between", dtype=x.dtype, shape=x.shape)
        return [
            tac_opt.Op(type="MUL", inputs=(x, half), outputs=(between,), options={}),
            tac_opt.Op("MUL", (between, minus_two), op.outputs),
        ]


class MyLossy(MyNegToMul):
    lossy = True


class MyMisfit(MyNegToMul):
    def mismatch(self, op):
        return "it never applies"


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    """Offers the classes above as an installed package would."""
    package = tmp_path / "site/mine-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    lines = ["[tac_opt.hardwares]", f"ENGINE = {__name__}:Engine", "[tac_opt.rewrites]"]
    lines += [f"{name} = {__name__}:{name}" for name in ("MyNegToMul", "MyLossy", "MyMisfit")]
    (package / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "path", [str(package.parent), *sys.path])
    Engine.seen.clear()


def test_a_hardware_plugin_answers_for_support_and_prices():
    plan = tac_opt.explain("chain.tflite", profile="tac", devices="ENGINE")
    assert [op.device for op in plan.ops] == ["ENGINE", "CPU", "ENGINE"]
    assert (plan.cost.ops, plan.cost.transfers, plan.cost.launches) == (1_002_000, 80, 100)
    (blocker,) = plan.explanation.blockers
    assert (blocker.reason, blocker.hint) == ("it has no sign bit", "multiply instead")

    Path("mine.toml").write_text('extends = "tac"\n[devices.MINE]\nplugin = "ENGINE"\n')
    plan = tac_opt.solve("int8.tflite", profile="mine.toml", devices="MINE")
    assert (plan.ops[0].device, plan.cost.conversions) == ("MINE", 4)


def test_what_a_plugin_sees_of_an_op():
    tac_opt.solve("half.tflite", profile="tac", devices="ENGINE")
    op = Engine.seen[0]
    assert isinstance(op, tac_opt.Op)
    assert (op.type, op.version, op.inference_type) == ("MUL", 1, "FLOAT")
    assert (op.options["fused_activation_function"], bool(op.custom_code)) == (0, False)
    (x, factor), (y,) = op.inputs, op.outputs
    assert isinstance(x, tac_opt.Tensor)
    assert (y.dtype, y.shape, y.elements, y.nbytes) == ("float32", (1, 1000), 1000, 4000)
    assert not any([x.is_constant, x.is_quantized, x.dynamic, x.is_readable])
    assert (factor.is_constant, factor.is_readable, factor.values().tolist()) == (True, True, [0.5])


def test_an_absent_input_is_none():
    tac_opt.solve("unbiased.tflite", profile="tac", devices="ENGINE")
    assert [tensor is None for tensor in Engine.seen[0].inputs] == [False, False, True]


@pytest.mark.parametrize(
    ("name", "lossy", "applies"),
    [
        ("MyNegToMul", False, True),
        ("MyMisfit", False, False),
        ("MyLossy", False, False),
        ("MyLossy", True, True),
    ],
)
def test_a_rewrite_plugin(name, lossy, applies):
    settings = {"overrides": {"NNAPI.rewrites": [name]}, "lossy_rewrites": lossy}
    plan = tac_opt.solve(
        "chain.tflite",
        profile="tac",
        devices="NNAPI",
        pins=["type:ABS=CPU"],
        **settings,
        output="p",
    )
    assert plan.ops[1].rewrite == (name if applies else None)
    runner = tac_opt.Runner("p", fallback_cpu=True)
    runner.register(plan.functions[-1].interface_name, lambda *_: list)  # or ABS hides the sign
    np.testing.assert_array_equal(runner({"x": X})["y"], -abs(X))
