"""The memory that LiteRT's CPU kernels take besides a file's weights and activations.

By default XNNPACK runs what it can, and the builtin kernels the rest. XNNPACK's packed copy of the
weights counts as the weights: those in the mapped file are read only once.
"""

import math
from collections.abc import Collection, Sequence

from tac_opt.graph.arena import arena_bytes
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.hardwares.conditions.operands import input_shape
from tac_opt.model import DTYPE_BITS, Op, Tensor
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

_INTERPRETER_BYTES, _OPERATOR_BYTES = 128_000, 10_000
_POINTER_BYTES = 8
_TILE = 32  # the most pixels, or taps of a window, that a microkernel rounds up to
_XNNPACK_DTYPES = ("float32", "int8", "uint8")
_XNNPACK_OPS = frozenset(
    "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CEIL CONCATENATION CONV_2D COS DEPTH_TO_SPACE "
    "DEPTHWISE_CONV_2D DEQUANTIZE DIV ELU EXP EXPAND_DIMS FLOOR FULLY_CONNECTED GELU HARD_SWISH "
    "LEAKY_RELU LOG LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MUL NEG PAD PRELU QUANTIZE "
    "REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR ROUND RSQRT SIN SLICE "
    "SOFTMAX SPACE_TO_DEPTH SPLIT SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH "
    "TRANSPOSE TRANSPOSE_CONV".split()
)
_SUMMING = frozenset({"MEAN", "REDUCE_PROD", "SUM"})


def scratch_bytes(ops: Sequence[Op]) -> int:
    """Of ops that are loaded together."""
    ops = with_weight_ops(ops)
    return sum(map(lasting_scratch, ops)) + max(map(passing_scratch, ops), default=0)


def table_bytes(op_count: int) -> int:
    """The most that the interpreter and XNNPACK were seen to keep for themselves."""
    return _INTERPRETER_BYTES + _OPERATOR_BYTES * op_count


def workspace_bytes(
    ops: Sequence[Op], inputs: Collection[Tensor], outputs: Collection[Tensor]
) -> int:
    """What is lost because XNNPACK keeps the tensors between its ops in an arena of its own."""
    shared = {*outputs, *(t for op in ops if not _suits_xnnpack(op) for t in op.tensors)}
    delegated = {tensor for op in ops for tensor in op.outputs} - shared
    if not delegated:
        return 0
    return max(arena_bytes(ops, inputs, outputs, delegated) - arena_bytes(ops, inputs, outputs), 0)


def lasting_scratch(op: Op) -> int:
    """What stays while the file is loaded: XNNPACK's tables of pointers into an op's input, and
    what weights gain by being unpacked."""
    if op.is_weight_op:
        return max(op.outputs[0].nbytes - op.operands[0].nbytes, 0)
    if op.type == "CONV_3D" and op.operands and op.outputs:
        return _patch_bytes(op, input_shape(op, 1)[:-1])
    if op.kind == "TFLite_Detection_PostProcess":
        return 4 * sum(tensor.elements for tensor in op.operands)
    if not (op.outputs and len(op.outputs[0].shape) == 4 and _suits_xnnpack(op)):
        return 0
    _, height, width, _ = op.outputs[0].shape
    if op.type == "RESIZE_BILINEAR":
        return height * width * 5 * _POINTER_BYTES
    if op.type == "TRANSPOSE_CONV" or (op.type == "CONV_2D" and _gathers_patches(op)):
        return (height * width + _TILE) * math.prod(_window(op)) * _POINTER_BYTES
    if op.type in ("AVERAGE_POOL_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"):
        # Windows that overlap along a row share their pointers.
        tall, wide = _window(op)
        step = wide if op.dilations[1] > 1 else min(op.strides[1], wide)
        return (height * tall * (wide + (width - 1) * step) + _TILE) * _POINTER_BYTES
    return 0


def passing_scratch(op: Op) -> int:
    """What the op needs only while it runs."""
    if not (op.operands and op.outputs):
        return 0
    x, result = op.operands[0], op.outputs[0]
    # A hybrid kernel quantizes its input first.
    nbytes = x.elements if op.inference_type == "HYBRID" else 0
    if op.type == "CONV_2D" and _gathers_patches(op) and not _suits_xnnpack(op):
        nbytes += _patch_bytes(op, input_shape(op, 1)[1:])
    elif op.type == "TRANSPOSE_CONV" and not _suits_xnnpack(op):
        taps = math.prod(input_shape(op, 1)[:-1])
        nbytes += 4 * math.prod(input_shape(op, 2)[:-1]) * taps + 8 * result.elements
    elif op.type == "BATCH_MATMUL":
        nbytes += sum(tensor.nbytes for tensor in op.operands if not tensor.is_constant)
    elif op.type in _SUMMING:
        nbytes += 8 * result.elements
    return nbytes


def _suits_xnnpack(op: Op) -> bool:
    """By its type and tensors alone, which is how nearly every op is decided."""
    weights = op.input(1) if op.type in WEIGHTED_OPS and op.type != "FULLY_CONNECTED" else None
    if op.type not in _XNNPACK_OPS or (weights and not weights.is_constant):
        return False
    return all(t.is_constant or (t.dtype in _XNNPACK_DTYPES and not t.dynamic) for t in op.tensors)


def _patch_bytes(op: Op, patch: tuple[int, ...]) -> int:
    """A builtin convolution copies out the patch of its input under each pixel."""
    pixels = math.prod(op.outputs[0].shape[:-1])
    return pixels * math.prod(patch) * DTYPE_BITS[op.operands[0].dtype] // 8


def _window(op: Op) -> tuple[int, ...]:
    return op.pool_window if "POOL" in op.type else (*input_shape(op, 1), 1, 1, 1)[1:3]


def _gathers_patches(op: Op) -> bool:
    """Any other convolution is a plain product of matrices."""
    return {*_window(op), *op.strides} != {1}
