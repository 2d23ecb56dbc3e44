"""Builds the examples' graphs op by op, with seeded random weights."""

import numpy as np

from tac_opt.model import Op, Tensor


class Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.random = np.random.default_rng(0)

    def op(self, kind, name, inputs, shape=None, dtype="float32", **options) -> Tensor:
        output = Tensor(name, dtype, tuple(shape or inputs[0].shape))
        self.ops.append(Op(kind, tuple(inputs), (output,), options))
        return output

    def constant(self, name, values, dtype=np.float32) -> Tensor:
        return Tensor.constant(name, np.asarray(values, dtype))

    def reshape(self, name, x, shape) -> Tensor:
        inputs = [x, self.constant(f"{name}/shape", shape, np.int32)]
        return self.op("RESHAPE", name, inputs, shape, x.dtype)
