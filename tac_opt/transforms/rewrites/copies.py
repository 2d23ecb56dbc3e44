"""Rewrites that take an op's operands apart from each other, or its activation from it."""

from dataclasses import replace

import numpy as np

from tac_opt.model import Op, Tensor
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.rewrite import Rewrite, ending_in, like
from tac_opt.transforms.rewrites.broadcasting import BROADCASTING_OPS
from tac_opt.transforms.versions import make, remake

# By the schema's code: the op that it stands for, and its bounds.
_ACTIVATIONS = {1: ("RELU", 0, None), 2: ("RELU_N1_TO_1", -1, 1), 3: ("RELU6", 0, 6)}


def can_copy(tensor: Tensor) -> bool:
    return is_eight_bit(tensor) or tensor.dtype in ("float32", "int32", "bool")


def copy_op(source: Tensor, target: Tensor) -> Op:
    """An op that changes nothing, holds no shape, and is one that accelerators do not drop."""
    return make("QUANTIZE" if source.is_quantized else "CAST", [source], target)


class CopyRepeatedInput(Rewrite):
    """An op that reads one tensor twice -> the same on that tensor and a copy."""

    op_types = (*BROADCASTING_OPS, "BATCH_MATMUL", "DYNAMIC_UPDATE_SLICE", "PACK", "SELECT")

    def mismatch(self, op: Op) -> str | None:
        computed = [tensor for tensor in op.operands if not tensor.is_constant]
        if len(set(computed)) == len(computed):
            return "it reads no tensor twice"
        return None if all(map(can_copy, computed)) else "its type has no copy"

    def build(self, op: Op) -> list[Op]:
        inputs, ops = list(op.inputs), []
        for position, tensor in enumerate(op.inputs):
            if tensor and not tensor.is_constant and tensor in op.inputs[:position]:
                ops.append(copy_op(tensor, like(tensor, f"{position}_for_{op.name}")))
                inputs[position] = ops[-1].outputs[0]
        return [*ops, replace(op, inputs=tuple(inputs), index=-1)]


class UnfuseActivation(Rewrite):
    """An op with a fused activation -> one without, and a RELU, or MAXIMUM and MINIMUM."""

    op_types = ("ADD", "DIV", "MUL", "SUB", "FULLY_CONNECTED", "TRANSPOSE_CONV")

    def mismatch(self, op: Op) -> str | None:
        if op.activation not in _ACTIVATIONS:
            return "it has no activation that clamps"
        output = op.outputs[0]
        is_plain = output.dtype in ("float32", "int32") or is_eight_bit(output)
        return None if is_plain and len(op.outputs) == 1 else "it is not float32, int32 or 8-bit"

    def build(self, op: Op) -> list[Op]:
        output, raw = op.outputs[0], like(op.outputs[0], "unclamped")
        activation, low, high = _ACTIVATIONS[op.activation]
        ops = [remake(op, op.inputs, [raw], fused_activation_function=0)]
        if output.dtype != "int32":
            return [*ops, make(activation, [raw], output)]
        for kind, bound in (("MAXIMUM", low), ("MINIMUM", high)):
            if bound is not None:
                limit = Tensor.constant(f"{op.name}/{bound}", np.array(bound, np.int32))
                ops.append(make(kind, (*ops[-1].outputs, limit), like(output, kind.lower())))
        return ending_in(ops, output)
