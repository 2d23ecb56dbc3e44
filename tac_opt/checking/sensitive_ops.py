"""Where a model turns a harmless rounding error into a large one.

Outputs behind such a place may differ on a right accelerator. So its ops are then judged in
stages, each of which starts again from the CPU's values.
"""

from collections.abc import Collection

import numpy as np

from tac_opt.base import Array
from tac_opt.model import Op, Subgraph, Tensor

_DECIDING = frozenset(
    "ARG_MAX ARG_MIN TOPK_V2 EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL FLOOR CEIL "
    "ROUND SIGN FLOOR_DIV FLOOR_MOD NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 WHERE UNIQUE "
    "TFLite_Detection_PostProcess".split()
)
_LAYERS = frozenset("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL".split())
_SATURATING = frozenset({"LOGISTIC", "SOFTMAX", "EXP"})  # their tails are exponential


def stage_ends(graph: Subgraph, is_rounded: bool) -> set[Tensor]:
    """`is_rounded` says that errors are large enough for a last softmax or sigmoid to matter."""
    ends: set[Tensor] = set()
    unpadded: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        if _decides(op):
            ends.update(op.tensors)
        elif op.type in _LAYERS and any(tensor.is_quantized for tensor in op.operands):
            # A layer's weights multiply a step that was rounded the other way. A GPU merges a
            # padding into the layer, so that stays in its stage.
            ends.update(unpadded.get(tensor, tensor) for tensor in op.operands)
        elif op.type in ("PAD", "PADV2"):
            unpadded[op.outputs[0]] = op.operands[0]
    before_weights: set[Tensor] = set()
    for op in reversed(graph.ops) if is_rounded else ():
        if op.type in _LAYERS or not before_weights.isdisjoint(op.outputs):
            before_weights.update(op.operands)
        elif op.type in _SATURATING:
            ends.update(op.operands)
    return {tensor for tensor in ends if not tensor.is_constant}


def behind(graph: Subgraph, ends: Collection[Tensor]) -> set[Tensor]:
    """The tensors that are computed from any of the `ends`."""
    reached: set[Tensor] = set()
    for op in graph.ops:
        if any(tensor in ends or tensor in reached for tensor in op.operands):
            reached.update(op.outputs)
    return reached


def tie_breaks(ops: Collection[Op]) -> set[Tensor]:
    """Equal values may come in any order."""
    return {tensor for op in ops if op.type == "TOPK_V2" for tensor in op.outputs[1:]}


def chosen_values(op: Op, data: Array, positions: Array) -> Array:
    """What an ARG_MAX or ARG_MIN points at. Of equal values, it may point at any."""
    axis = op.integers(1)[0]
    shape = np.expand_dims(data.sum(axis), axis).shape
    return np.take_along_axis(data, positions.reshape(shape).clip(0, data.shape[axis] - 1), axis)


def _decides(op: Op) -> bool:
    is_real = any(
        not t.is_constant and (t.dtype.startswith("float") or t.is_quantized) for t in op.operands
    )
    truncates = op.type == "CAST" and not op.outputs[0].dtype.startswith("float")
    return is_real and (op.kind in _DECIDING or truncates)
