"""Forms for moving values, where a kernel is absent or lacks their type."""
# ruff: noqa: N802

import math

import numpy as np

from tac_opt.graph.op_types import CLAMPS
from tac_opt.model import Op, Tensor
from tac_opt.transforms.axes import resized
from tac_opt.transforms.reshapes import unreshapable_ends
from tac_opt.transforms.rewrite import Built, Formula, integers, rewrite
from tac_opt.transforms.versions import make, remake

_MOST_JOINED = 10
_HALF = 2**16
# The positions of the operands whose values reach the result.
_MOVED = {
    **dict.fromkeys(
        "BATCH_TO_SPACE_ND DEPTH_TO_SPACE GATHER GATHER_ND MIRROR_PAD PAD RESIZE_NEAREST_NEIGHBOR "
        "SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH STRIDED_SLICE TRANSPOSE ZEROS_LIKE".split(),
        slice(1),
    ),
    **dict.fromkeys(["CONCATENATION", "PACK"], slice(None)),
    **dict.fromkeys(["EMBEDDING_LOOKUP", "FILL", "SELECT_V2"], slice(1, None)),
    "DYNAMIC_UPDATE_SLICE": slice(2),
    "PADV2": slice(0, None, 2),
}
_HEEDING_SCALES = ("CONCATENATION", "PAD", "SPACE_TO_BATCH_ND")
_PICKING = dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN"], slice(1))
_PICKING |= dict.fromkeys(["MAXIMUM", "MINIMUM"], slice(2))


@rewrite(*_MOVED, *_PICKING)
def MoveAsFloats(op: Op) -> Built:
    """An op that moves integers or booleans -> the same on floats, between CASTs.

    A float cannot hold every int32, so those move in two halves.
    """
    result, f = op.outputs[0], Formula(op.outputs[0])
    positions = range(len(op.inputs))[_MOVED.get(op.type) or _PICKING[op.type]]
    sources = {n: x for n in positions if (x := op.inputs[n])}
    if any(x.dtype != result.dtype for x in sources.values()):
        return "it converts what it moves"
    if result.is_quantized and op.type in _HEEDING_SCALES:
        return "its kernel heeds the scale"
    if result.dtype not in ("bool", "int8", "uint8", "int16", *["int32"] * (op.type in _MOVED)):
        return "it has no integers"
    parts, moved = {n: _as_floats(f, x) for n, x in sources.items()}, []
    for half in range(1 + (result.dtype == "int32")):
        inputs = [parts[n][half] if n in parts else x for n, x in enumerate(op.inputs)]
        floats = f.add(remake(op, inputs, [f.tensor("float32", result.shape)]))
        moved.append(f.cast(floats, result.dtype))
    return f.ending_in(f("ADD", moved[0], f("MUL", moved[1], _HALF)) if moved[1:] else moved[0])


def _as_floats(f: Formula, x: Tensor) -> list[Tensor]:
    if x.is_readable:
        halves = [x.values() % _HALF, x.values() // _HALF] if x.dtype == "int32" else [x.values()]
        return [f.constant(half, "float32") for half in halves]
    if x.dtype != "int32":
        return [f.cast(x, "float32")]
    high = f("DIV", x, _HALF)
    return [f.cast(half, "float32") for half in (f("SUB", x, f("MUL", high, _HALF)), high)]


@rewrite("CONCATENATION")
def NestConcatenation(op: Op) -> Built:
    """A CONCATENATION of over ten tensors -> one of those of ten each. An activation follows."""
    parts, result, f = op.operands, op.outputs[0], Formula(op.outputs[0])
    ranks, clamp = {len(tensor.shape) for tensor in op.tensors}, CLAMPS.get(op.activation)
    if len(ranks) > 1 or 0 in ranks or (op.activation and not clamp):
        return "it has no common axis, or an unknown activation"
    if not clamp and len(parts) <= _MOST_JOINED:
        return "it is simple already"
    axis = op.options.get("axis", 0) % len(result.shape)

    def joined(parts: list[Tensor]) -> Tensor:
        shape = resized(result.shape, {axis: sum(part.shape[axis] for part in parts)})
        whole = f.tensor(result.dtype, shape, result.quantization)
        return f.add(remake(op, parts, [whole], fused_activation_function=0))

    while len(parts) > _MOST_JOINED:
        parts = [joined(parts[n : n + _MOST_JOINED]) for n in range(0, len(parts), _MOST_JOINED)]
    return f.ending_in(f(clamp.op_type, joined(parts)) if clamp else joined(parts))


@rewrite("TILE", unless=unreshapable_ends)
def TileToBroadcast(op: Op) -> Built:
    """TILE(x) -> for each repeated axis, a BROADCAST_TO between RESHAPEs."""
    x, result, f = op.operands[0], op.outputs[0], Formula(op.outputs[0])
    if len(op.integers(1)) != len(shape := x.shape):
        return "its multiples are computed"
    for axis, times in enumerate(op.integers(1)):
        if times > 1:
            outer, inner = math.prod(result.shape[:axis]), math.prod(shape[axis:])
            inputs = [f.reshape(x, (outer, 1, inner)), integers(x, "to", [outer, times, inner])]
            repeated = f.tensor(x.dtype, (outer, times, inner), x.quantization)
            x = f.add(make("BROADCAST_TO", inputs, repeated))
    return f.ending_in(f.reshape(x, result.shape))


@rewrite("SPACE_TO_BATCH_ND")
def PadBeforeSpaceToBatch(op: Op) -> Built:
    """SPACE_TO_BATCH_ND(x, paddings) -> the same op with none, after a PAD."""
    x, spatial, f = op.operands[0], op.integers(2), Formula(op.outputs[0])
    if not any(spatial) or len(spatial) > 2 * len(x.shape) - 2:
        return "it has no constant padding"
    amounts = np.zeros((len(x.shape), 2), np.int32)
    amounts.flat[2 : 2 + len(spatial)] = spatial
    padded = f.tensor(x.dtype, tuple((x.shape + amounts.sum(axis=1)).tolist()), x.quantization)
    f.add(make("PAD", [x, Tensor.constant(f"{padded.name}/amounts", amounts)], padded))
    zeros = Tensor.constant(f"{padded.name}/none", np.zeros((len(spatial) // 2, 2), np.int32))
    return [*f.ops, remake(op, [padded, op.operands[1], zeros], op.outputs)]
