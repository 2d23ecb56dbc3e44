"""Spells a result out as a sequence of ops."""

from itertools import zip_longest
from typing import Any

import numpy as np

from tac_opt.graph.op_types import COMPARISONS
from tac_opt.model import Op, Quantization, Tensor
from tac_opt.transforms.rewrite import emit, like, reshape_op
from tac_opt.transforms.versions import make


class Formula:
    """Collects ops. Their results are named after the tensor that they lead to."""

    def __init__(self, result: Tensor) -> None:
        self.ops: list[Op] = []
        self._result = result

    def __call__(self, op_type: str, *operands: Tensor | float, **options: Any) -> Tensor:
        """An elementwise op. A number becomes a constant of the last tensor's type."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        dtype = tensors[-1].dtype
        inputs = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands]
        backwards = zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
        shape = tuple(map(max, backwards))[::-1]
        result = self.tensor("bool" if op_type in COMPARISONS else dtype, shape)
        return self.add(make(op_type, inputs, result, **options))

    def add(self, op: Op) -> Tensor:
        return emit(self.ops, op)

    def tensor(
        self, dtype: str, shape: tuple[int, ...], quantization: Quantization | None = None
    ) -> Tensor:
        new = like(self._result, f"step_{len(self.ops)}")
        if shape != new.shape:
            new.shape, new.shape_signature = shape, ()
        new.dtype, new.quantization = dtype, quantization
        return new

    def constant(self, values: Any, dtype: str) -> Tensor:
        name = f"{self._result.name}/constant_{len(self.ops)}"
        return Tensor.constant(name, np.array(values, dtype))

    def cast(self, x: Tensor, dtype: str, quantization: Quantization | None = None) -> Tensor:
        """The stored numbers themselves, whatever their scale."""
        if x.dtype == dtype and quantization is None:
            return x
        return self.add(make("CAST", [x], self.tensor(dtype, x.shape, quantization)))

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if shape == x.shape:
            return x
        return self.add(reshape_op(x, self.tensor(x.dtype, shape, x.quantization)))

    def ending_in(self, last: Tensor) -> list[Op]:
        """The ops, with the result written in place of `last`."""
        if not self.ops or self.ops[-1].outputs != (last,):
            return [*self.ops, reshape_op(last, self._result)]
        return [*self.ops[:-1], self.ops[-1].with_tensors({last: self._result})]
