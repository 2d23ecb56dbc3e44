"""Forms for moving values, where a kernel is absent or lacks their type."""

import math

from tac_opt.model import Op, Tensor
from tac_opt.transforms.rewrite import Rewrite, integers, unreshapable
from tac_opt.transforms.substitutes.formula import Formula
from tac_opt.transforms.versions import make, remake

_MOST_JOINED = 10
_HALF = 2**16
_ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}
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


class MoveAsFloats(Rewrite):
    """An op that moves integers or booleans -> the same on floats, between CASTs.

    A float cannot hold every int32, so those move in two halves.
    """

    op_types = (*_MOVED, *_PICKING)

    def mismatch(self, op: Op) -> str | None:
        result = op.outputs[0]
        dtypes = ("bool", "int8", "uint8", "int16", *["int32"] * (op.type in _MOVED))
        if any(x and x.dtype != result.dtype for x in op.inputs[(_MOVED | _PICKING)[op.type]]):
            return "it converts what it moves"
        if result.is_quantized and op.type in _HEEDING_SCALES:
            return "its kernel heeds the scale"
        return None if result.dtype in dtypes else "it has no integers"

    def build(self, op: Op) -> list[Op]:
        result, f = op.outputs[0], Formula(op.outputs[0])
        positions = range(len(op.inputs))[(_MOVED | _PICKING)[op.type]]
        parts = {n: self._parts(f, x) for n in positions if (x := op.inputs[n])}
        moved = []
        for half in range(1 + (result.dtype == "int32")):
            inputs = [parts[n][half] if n in parts else x for n, x in enumerate(op.inputs)]
            floats = f.add(remake(op, inputs, [f.tensor("float32", result.shape)]))
            moved.append(f.cast(floats, result.dtype))
        return f.ending_in(f("ADD", moved[0], f("MUL", moved[1], _HALF)) if moved[1:] else moved[0])

    def _parts(self, f: Formula, x: Tensor) -> list[Tensor]:
        if x.is_readable:
            values = (
                [x.values() % _HALF, x.values() // _HALF] if x.dtype == "int32" else [x.values()]
            )
            return [f.constant(own, "float32") for own in values]
        if x.dtype != "int32":
            return [f.cast(x, "float32")]
        high = f("DIV", x, _HALF)
        return [f.cast(own, "float32") for own in (f("SUB", x, f("MUL", high, _HALF)), high)]


class NestConcatenation(Rewrite):
    """A CONCATENATION of over ten tensors -> one of those of ten each. An activation follows."""

    op_types = ("CONCATENATION",)

    def mismatch(self, op: Op) -> str | None:
        fused = op.activation
        ranks = {len(tensor.shape) for tensor in op.tensors}
        if len(ranks) > 1 or 0 in ranks or (fused and fused not in _ACTIVATIONS):
            return "it has no common axis, or an unknown activation"
        return None if fused or len(op.operands) > _MOST_JOINED else "it is simple already"

    def build(self, op: Op) -> list[Op]:
        result, f = op.outputs[0], Formula(op.outputs[0])
        axis = op.options.get("axis", 0) % len(result.shape)

        def joined(parts: list[Tensor]) -> Tensor:
            size = sum(part.shape[axis] for part in parts)
            shape = (*result.shape[:axis], size, *result.shape[axis + 1 :])
            whole = f.tensor(result.dtype, shape, result.quantization)
            return f.add(remake(op, parts, [whole], fused_activation_function=0))

        parts = op.operands
        while len(parts) > _MOST_JOINED:
            parts = [
                joined(parts[n : n + _MOST_JOINED]) for n in range(0, len(parts), _MOST_JOINED)
            ]
        whole, fused = joined(parts), op.activation
        return f.ending_in(f(_ACTIVATIONS[fused], whole) if fused else whole)


class TileToBroadcast(Rewrite):
    """TILE(x) -> for each repeated axis, a BROADCAST_TO between RESHAPEs."""

    op_types = ("TILE",)

    def mismatch(self, op: Op) -> str | None:
        if len(op.integers(1)) != len(op.operands[0].shape):
            return "its multiples are computed"
        return unreshapable(op.operands[0], op.outputs[0])

    def build(self, op: Op) -> list[Op]:
        x, result, f = op.operands[0], op.outputs[0], Formula(op.outputs[0])
        for axis, times in enumerate(op.integers(1)):
            if times > 1:
                outer, inner = (
                    math.prod(result.shape[:axis]),
                    math.prod(op.operands[0].shape[axis:]),
                )
                inputs = [f.reshape(x, (outer, 1, inner)), integers(x, "to", [outer, times, inner])]
                repeated = f.tensor(x.dtype, (outer, times, inner), x.quantization)
                x = f.add(make("BROADCAST_TO", inputs, repeated))
        return f.ending_in(f.reshape(x, result.shape))
