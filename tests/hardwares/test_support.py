"""The vocabulary of support rules."""

import re

import numpy as np
import pytest

from tac_opt.base import InputError
from tac_opt.hardwares.conditions import CHECKS
from tac_opt.hardwares.spec import Operand, SupportRule
from tests.hardwares.single_ops import IMAGE, constant, device, int8, ints, op, tensor
from tests.resources import ROOT


@pytest.mark.parametrize(
    ("rule", "taken", "refused", "reason"),
    [
        ({"ops": ["ABS"]}, op("ABS", tensor()), op("NEG", tensor()), "no NEG kernel"),
        ({"types": ["int8"]}, op("ABS", int8()), op("ABS", tensor()), "in int8, not float32"),
        (
            {"types": ["float32"]},
            op("ABS", tensor()),
            op("ABS", tensor(dtype="float16")),
            "not float16",
        ),
        (
            {"types": ["int8"], "dtypes": ["int8", "int32"]},
            op("ABS", tensor(dtype="int32")),
            op("ABS", tensor(dtype="int64")),
            "no int64 tensors",
        ),
        ({"max_rank": 2}, op("ABS", tensor([2, 2])), op("ABS", tensor()), "rank 4, above 2"),
        ({"max_rank_of": {"int8": 2}}, op("ABS", tensor()), op("ABS", int8()), "rank 4, above 2"),
        ({"max_batch": 1}, op("ABS", tensor()), op("ABS", tensor([2, 1, 1, 1])), "batch of 2"),
        ({"max_dimension": 8}, op("ABS", tensor()), op("ABS", tensor([9])), "axis of 9"),
        ({"max_version": 1}, op("ABS", tensor()), op("ABS", tensor(), version=2), "version 1"),
        ({"max_inputs": 1}, op("ABS", tensor()), op("ADD", tensor(), tensor()), "1 inputs"),
        (
            {"max_runtime_inputs": 1},
            op("ADD", tensor(), constant([1])),
            op("ADD", tensor(), tensor()),
            "computed inputs",
        ),
        (
            {"max_constant_inputs": 0},
            op("ADD", tensor(), tensor()),
            op("ADD", tensor(), constant([1])),
            "constant inputs",
        ),
        (
            {"inputs": {"1": {"constant": True}}},
            op("ADD", tensor(), tensor(weight_op=op("DEQUANTIZE", constant(IMAGE, "float16")))),
            op("ADD", tensor(), tensor()),
            "input 1 to be constant",
        ),
        (
            {"inputs": {"1": {"present": True}}},
            op("ADD", tensor(), tensor()),
            op("ADD", tensor(), None),
            "input 1 to be present",
        ),
        (
            {"inputs": {"1": {"values": {"min": 1}}}},
            op("TILE", tensor([2]), ints(1)),
            op("TILE", tensor([2]), ints(0)),
            "at least 1 throughout, not 0",
        ),
        (
            {"outputs": {"0": {"ranks": [4], "max_elements": 256, "max_channels": 4}}},
            op("ABS", tensor()),
            op("ABS", tensor([1, 1, 1, 5])),
            "output 0 to be of at most 4 channels, not 5",
        ),
        (
            {"options": {"fused_activation_function": ["NONE"]}},
            op("ADD", tensor(), fused_activation_function=0),
            op("ADD", tensor(), fused_activation_function=3),
            "NONE, not RELU6",
        ),
        (
            {"options": {"alpha": [0.1]}},
            op("LEAKY_RELU", tensor(), alpha=float(np.float32(0.1))),
            op("LEAKY_RELU", tensor(), alpha=0.2),
            "0.1, not 0.2",
        ),
        (
            {"options": {"stride_h": {"max": 3}}},
            op("MAX_POOL_2D", tensor(), stride_h=3),
            op("MAX_POOL_2D", tensor(), stride_h=4),
            "at most 3, not 4",
        ),
    ],
)
def test_each_key_refuses_with_a_reason_and_a_hint(rule, taken, refused, reason):
    hardware = device(rule)
    assert hardware.refusal(taken) is None
    refusal = hardware.refusal(refused)
    assert reason in refusal.reason
    assert refusal.hint


def test_later_rules_override_only_what_they_set():
    hardware = device(
        {"max_rank": 1, "max_version": 1, "checks": ["no_computed_scalars"], "hint": "ask Kim"},
        {"ops": ["ABS", "NEG"]},
        {"ops": ["ABS"], "max_rank": 2, "skip_checks": ["no_computed_scalars"]},
    )
    assert hardware.refusal(op("ABS", tensor([2, 2]))) is None
    assert hardware.refusal(op("ABS", tensor([]))) is None
    assert hardware.refusal(op("NEG", tensor([]))).hint == "ask Kim"
    assert hardware.refusal(op("ABS", tensor([2]), version=2)).hint == "ask Kim"
    assert hardware.refusal(op("ABS", tensor())).hint != "ask Kim"


def test_a_device_extends_and_restricts_its_rule_set():
    keys = {"types": ["uint8"], "holds_floats": True, "unsupported": ["TANH"]}
    hardware = device({"ops": ["GELU"]}, rule_set="nnapi", **keys)
    small = tensor(dtype="uint8")
    assert hardware.refusal(op("GELU", small)) is None
    assert hardware.refusal(op("QUANTIZE", tensor(), to=small)) is None
    assert hardware.refusal(op("TANH", small)).reason == "no TANH kernel"
    assert "not float32" in hardware.refusal(op("RELU", tensor())).reason
    assert hardware.refusal(op("EXP", tensor())) is not None


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"checks": ["equal_dilatoin"]}, "did you mean equal_dilation"),
        ({"skip_checks": ["nothing"]}, "no check is called"),
        ({"dtypes": ["flaot32"]}, "did you mean float32"),
        ({"options": {"strides_h": [1]}}, "did you mean stride_h"),
        ({"options": {"padding": ["VALD"]}}, "did you mean VALID"),
        ({"options": {"beta": ["one"]}}, "as numbers"),
        ({"options": {"beta": {}}}, "needs `min`"),
        ({"options": {"beta": {"min": 2, "max": 1}}}, "above `max`"),
        ({"inputs": {"first": {"constant": True}}}, "inputs"),
        ({"inputs": {"0": {"constnat": True}}}, "did you mean constant"),
        ({"max_rank": -1}, "max_rank"),
        ({"max_rank_of": {"flaot32": 4}}, "did you mean float32"),
    ],
)
def test_a_wrong_rule_fails_when_the_profile_loads(rule, message):
    with pytest.raises(InputError, match=message):
        device(rule)


def test_the_manual_lists_every_key_and_check():
    pages = (ROOT / "docs/reference" / name for name in ("profiles.md", "classic-delegate.md"))
    quoted = {word for page in pages for word in re.findall(r"`(\w+)`", page.read_text())}
    assert {*SupportRule.__struct_fields__, *Operand.__struct_fields__, *CHECKS} <= quoted
