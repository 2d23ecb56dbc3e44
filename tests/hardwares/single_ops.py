"""Single ops, and a device to put them to."""

from dataclasses import replace

import numpy as np

from tac_opt.hardwares.profile import load_profile
from tac_opt.model import Op, Tensor
from testkit.graphs import quantization_for

IMAGE = (1, 8, 8, 4)


def tensor(shape=IMAGE, dtype="float32", **fields):
    return Tensor("secret", dtype, tuple(shape), quantization_for(dtype), **fields)


def constant(shape, dtype="float32"):
    return Tensor.constant("secret", np.ones(shape, dtype), quantization_for(dtype))


def ints(*values):
    return Tensor.constant("secret", np.array(values, np.int32))


def op(kind, *inputs, to=None, version=1, **options):
    return Op(kind, inputs, (to or replace(inputs[0], data=None),), options, version)


def device(*rules, **keys):
    overrides = {f"NNAPI.{key}": value for key, value in {"rules": list(rules), **keys}.items()}
    return load_profile("tac", overrides).devices["NNAPI"]


def int8(shape=IMAGE):
    return tensor(shape, "int8")
