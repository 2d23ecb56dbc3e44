"""The interface of a rewrite, and the pieces from which rewrites build."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import OPEN, Model, Op, Tensor
from tac_opt.transforms.versions import make

_INT32 = range(-(2**31), 2**31)


class Rewrite(ABC):
    """Replaces one op by others that compute the same outputs from the same inputs."""

    op_types: ClassVar[tuple[str, ...]] = ()
    lossy: ClassVar[bool] = False  # if so, it is offered only with --lossy-rewrites
    retypes: ClassVar[bool] = False  # if so, it runs in float32, and --keep-types forbids it

    def mismatch(self, op: Op) -> str | None:
        """Why it does not apply to this op of one of its types, or None if it does."""
        return None

    @abstractmethod
    def build(self, op: Op) -> list[Op]:
        """The new ops in order. They must write the very tensors of `op.outputs`."""


def rewritten(model: Model, choose: Callable[[int, Op], Rewrite | None]) -> Model:
    """Each op in the form that is chosen for it and its subgraph's number, if that applies."""

    def parts(subgraph: int, op: Op) -> list[Op]:
        rewrite = choose(subgraph, op)
        return rewrite.build(op) if rewrite and not rewrite.mismatch(op) else [op]

    graphs = []
    for number, graph in enumerate(model.subgraphs):
        ops = [new for op in graph.ops if not op.is_weight_op for new in parts(number, op)]
        graphs.append(replace(graph, ops=with_weight_ops(ops, also=graph.outputs)))
    return replace(model, subgraphs=graphs)


def integers(owner: Tensor, role: str, values: Sequence[int]) -> Tensor:
    """A constant operand, such as a shape, named after the tensor that it serves."""
    return Tensor.constant(f"{owner.name}/{role}", np.array(values, np.int32))


def like(
    tensor: Tensor, role: str, reshape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple
) -> Tensor:
    """A new activation of the same type. `reshape` is applied to its shape and its signature."""
    return Tensor(
        f"{tensor.name}/{role}",
        tensor.dtype,
        reshape(tensor.shape),
        tensor.quantization,
        shape_signature=reshape(tensor.shape_signature) if tensor.shape_signature else (),
        dynamic=tensor.dynamic,
        stored_signature=None if tensor.stored_signature is None else (),
    )


def reshape_op(source: Tensor, target: Tensor) -> Op:
    """The RESHAPE from one tensor to another."""
    if not target.sizes:  # older runtimes take an empty constant for no constant
        return make("RESHAPE", (source,), target, new_shape=())
    return make("RESHAPE", (source, integers(target, "shape", target.sizes)), target)


def ending_in(ops: list[Op], target: Tensor) -> list[Op]:
    """The ops, with the last one's result written to `target`: by a RESHAPE, if that needs one."""
    result = ops[-1].outputs[0]
    if result.sizes == target.sizes:
        return [*ops[:-1], ops[-1].with_tensors({result: target})]
    return [*ops, reshape_op(result, target)]


def reshaped(
    source: Tensor, reshape: Callable[[tuple[int, ...]], tuple[int, ...]], ops: list[Op]
) -> Tensor:
    """`source` in another shape. Unless it is a constant, this appends a RESHAPE to `ops`."""
    shape = reshape(source.shape)
    if shape == source.shape and reshape(source.sizes) == source.sizes:
        return source
    if source.data is not None and not (source.sparse or source.companions):
        return replace(source, shape=shape, shape_signature=(), index=-1, extras=None)
    target = like(source, "reshaped", reshape)
    target.annotations = source.annotations
    weight_op = source.weight_op
    if weight_op is not None and weight_op.operands[0].is_readable:
        halves = reshaped(weight_op.operands[0], reshape, ops)
        target.weight_op = replace(weight_op, inputs=(halves,), outputs=(target,), index=-1)
    else:
        ops.append(reshape_op(source, target))
    return target


def unreshapable(*tensors: Tensor) -> str | None:
    """Why a RESHAPE with a constant shape cannot yield these tensors' shapes, if so."""
    for tensor in tensors:
        if tensor.dynamic or tensor.sizes.count(OPEN) > 1:
            return "its sizes are not fixed"
        if not tensor.elements or len(tensor.sizes) != len(tensor.shape):
            return "a tensor is empty or has no recorded shape"
        if tensor.elements not in _INT32 or math.prod(tensor.sizes) not in _INT32:
            return "a tensor has more elements than one axis can hold"
        if tensor.quantization is not None and len(tensor.quantization.scales) > 1:
            return "a tensor is quantized per channel"
    return None
