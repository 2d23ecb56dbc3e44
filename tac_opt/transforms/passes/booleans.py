"""Computes masks as zeros and ones, for a GPU that takes booleans only from one op to the next."""

from dataclasses import replace

import numpy as np

from tac_opt.graph.annotations import READ_ALONE
from tac_opt.graph.op_types import COMPARISONS
from tac_opt.model import OPEN, Op, Tensor
from tac_opt.transforms.axes import FULL_RANK
from tac_opt.transforms.passes.draft import Draft, Parts
from tac_opt.transforms.reshapes import unreshapable
from tac_opt.transforms.rewrite import emit, like, reshape_op
from tac_opt.transforms.rewrites.broadcasting import (
    MAX_BROADCAST_BYTES,
    BroadcastOperands,
    PadOperands,
    SelectToSelectV2,
)
from tac_opt.transforms.rewrites.matmuls import computed_copy
from tac_opt.transforms.versions import make, remake

_MOVING = (
    "BROADCAST_TO CONCATENATION EXPAND_DIMS GATHER GATHER_ND PACK RESHAPE SLICE SQUEEZE "
    "STRIDED_SLICE TILE TRANSPOSE"
)
# By an op on booleans, the one that does the same to zeros and ones.
_IN_FLOAT = {
    **{kind: kind for kind in _MOVING.split()},
    "LOGICAL_AND": "MINIMUM",
    "LOGICAL_OR": "MAXIMUM",
    "LOGICAL_NOT": "SUB",
    "REDUCE_ALL": "REDUCE_MIN",
    "REDUCE_ANY": "REDUCE_MAX",
}
_GATHERS = ("GATHER", "GATHER_ND")
_RESHAPINGS = (SelectToSelectV2, PadOperands, BroadcastOperands)  # each on top of the last
_LONGEST_CHAIN = 100  # of ops on booleans, which are followed by recursion


def booleans_to_floats(draft: Draft) -> None:
    """From each comparison of floats, or a constant, to the selects and CASTs that it leads to.
    A mask from integers stays until it is gathered, which other devices do only in float too."""
    masks = _Masks(draft)
    draft.replace_each(("CAST", "SELECT", "SELECT_V2"), masks.reader)


class _Masks:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._floats: dict[Tensor, Tensor] = {}
        self._depths: dict[Tensor, int] = {}  # of the booleans that come from floats
        self._hindered: set[Tensor] = set()  # those with a refused op on the way
        for op in draft.ops:
            if len(op.outputs) != 1 or (result := op.outputs[0]).dtype != "bool":
                continue
            depths = [self._depths[t] for t in op.operands if t in self._depths]
            is_step = op.type in _IN_FLOAT and 0 < max(depths, default=0) < _LONGEST_CHAIN
            is_step |= op.type in _GATHERS and not (depths or op.operands[0].is_constant)
            is_start = op.type in (*COMPARISONS, "CAST") and _reads_floats(op)
            if (is_step or is_start) and self._is_plain(op):
                self._depths[result] = 1 + max(depths, default=0)
                if is_step or draft.is_refused(op):
                    self._hindered.add(result)

    def _is_plain(self, op: Op) -> bool:
        stored = (tensor for tensor in op.operands if tensor.is_constant and tensor.dtype == "bool")
        is_small = all(t.is_readable and 4 * t.elements <= MAX_BROADCAST_BYTES for t in stored)
        return (
            is_small and self._draft.unsure.isdisjoint(op.tensors) and not unreshapable(*op.tensors)
        )

    def reader(self, op: Op) -> Parts:
        """A select or CAST that makes floats, on the float form of its mask."""
        mask, is_refused = op.input(0), self._draft.is_refused
        if not (mask and [t.dtype for t in op.outputs] == ["float32"] and self._is_plain(op)):
            return None
        is_stored = mask.dtype == "bool" and mask.is_constant
        if not (mask in self._hindered or ((is_stored or mask in self._depths) and is_refused(op))):
            return None
        ops, floats = list[Op](), {**self._floats}
        if is_stored and mask not in floats:
            branches = [t for t in op.operands[1:] if not t.is_constant and OPEN not in t.sizes]
            if not branches or any(len(t.shape) > FULL_RANK for t in op.tensors):
                return None
            floats[mask] = computed_copy(_as_numbers(mask), branches[0], f"for_{op.name}", ops)
        reading = op.with_tensors({mask: self._as_floats(mask, floats, ops)})
        if op.type == "CAST":
            last: Parts = [reshape_op(reading.operands[0], op.outputs[0])]
        else:
            last = self._selecting(reading)
        if last is not None:
            self._floats = floats
        return last and [*ops, *last]

    def _selecting(self, select: Op) -> Parts:
        """The select in a shape that is taken, after a comparison of its own."""
        before, after = list[Op](), list[Op]()
        for rewrite in (kind() for kind in _RESHAPINGS):
            if select.type in rewrite.op_types and not rewrite.mismatch(select):
                parts = rewrite.build(select)
                at = [part.type for part in parts].index("SELECT_V2")
                before, select, after = before + parts[:at], parts[at], parts[at + 1 :] + after
            numbers = select.operands[0]
            test = _comparison("GREATER", (numbers, _number(numbers, 0.5)), numbers, select.name)
            pair = [test, remake(select, (*test.outputs, *select.inputs[1:]), select.outputs)]
            if not any(map(self._draft.is_refused, pair)):
                return [*before, *pair, *after]
        return None

    def _as_floats(self, mask: Tensor, floats: dict[Tensor, Tensor], ops: list[Op]) -> Tensor:
        if mask in floats or mask.is_constant:
            return floats.get(mask) or _as_numbers(mask)
        result = replace(like(mask, "as_float"), dtype="float32")
        op = self._draft.uses.producer(mask) if mask in self._depths else None
        if op is None or op.type not in _IN_FLOAT:
            if op is not None and op.type == "CAST":
                mask = emit(ops, _comparison("NOT_EQUAL", (*op.operands, _number(mask, 0)), mask))
            elif op is not None:
                mask = emit(ops, _comparison(op.type, (*op.operands,), mask))
            if op is None and len(self._draft.uses.readers(mask)) == 1:
                result.annotations |= {READ_ALONE}
                ops.append(make("CAST", [mask], result))
            else:  # unlike a CAST, a select may have any number of readers
                ops.append(make("SELECT_V2", (mask, _number(mask, 1), _number(mask, 0)), result))
        else:
            inputs = [
                self._as_floats(t, floats, ops) if t.dtype == "bool" else t for t in op.operands
            ]
            inputs[:0] = [_number(mask, 1)] * (op.type == "LOGICAL_NOT")
            options = {} if op.type.startswith("LOGICAL_") else op.options
            ops.append(make(_IN_FLOAT[op.type], inputs, result, **options))
        return floats.setdefault(op.outputs[0] if op else mask, result)


def _reads_floats(op: Op) -> bool:
    return {tensor.dtype for tensor in op.operands} == {"float32"}


def _number(beside: Tensor, value: float) -> Tensor:
    return Tensor.constant(f"{beside.name}/{value}", np.array(value, np.float32))


def _as_numbers(mask: Tensor) -> Tensor:
    return Tensor.constant(f"{mask.name}/as_float", mask.values().astype(np.float32))


def _comparison(kind: str, operands: tuple[Tensor, ...], shaped: Tensor, reader: str = "") -> Op:
    result = like(shaped, f"for_{reader or 'floats'}")
    result.dtype, result.annotations = "bool", frozenset({READ_ALONE})
    return make(kind, operands, result)
