"""Hides an op from the GPU by running it at a rank that the GPU refuses.

That holds for few types: with `use_ir_model`, it takes elementwise ops and reductions of any rank.
"""

from dataclasses import replace
from typing import NamedTuple

from tac_opt.backends.mark_ops import HIGH_RANK, can_reshape, raised, reshape
from tac_opt.model import Op, Tensor
from tac_opt.transforms.rewrite import integers
from tac_opt.transforms.versions import needed_version

_DTYPES = frozenset({"float32", "int8", "uint8", "int32", "bool"})
_TYPES = frozenset({"CONCATENATION", "FULLY_CONNECTED", "RESHAPE", "TRANSPOSE"})


class Lifted(NamedTuple):
    before: list[Op]
    op: Op
    after: list[Op]

    @property
    def ops(self) -> list[Op]:
        return [*self.before, self.op, *self.after]


def lifted(op: Op, twins: dict[Tensor, Tensor]) -> Lifted | None:
    """None if its kernel may lack that rank. `twins` holds the tensors that lifts have raised."""
    if op.type not in _TYPES or not op.operands or len(op.outputs) != 1:
        return None
    computed = op.operands if op.type == "CONCATENATION" else op.operands[:1]
    if not all(can_reshape(t) and t.dtype in _DTYPES for t in (*computed, *op.outputs)):
        return None
    if (new := _with_raised_axes(op)) is None:
        return None
    result, missing = op.outputs[0], {t: raised(t) for t in computed if t not in twins}
    twins |= missing
    high, after = {tensor: twins[tensor] for tensor in computed}, []
    if op.type != "RESHAPE" and (op.type != "FULLY_CONNECTED" or op.options.get("keep_num_dims")):
        high[result] = twins[result] = raised(result)
        after.append(reshape(high[result], result))
    new = new.with_tensors(high)
    if needed_version(new) > needed_version(op):
        new.version = max(op.version, needed_version(new))
    return Lifted([reshape(tensor, wide) for tensor, wide in missing.items()], new, after)


def _with_raised_axes(op: Op) -> Op | None:
    """With the operands and options that count axes moved along."""
    source, rank = op.operands[0], len(op.operands[0].shape)
    added = HIGH_RANK - rank
    if op.type == "CONCATENATION":
        axis = op.options.get("axis", 0) % max(rank, 1) + added
        return replace(op, options={**op.options, "axis": axis})
    if op.type != "TRANSPOSE":
        return op
    if not rank or len(order := op.integers(1)) != rank:
        return None
    order = [*range(added), *(axis % rank + added for axis in order)]
    return replace(op, inputs=(source, integers(raised(source), "axes", order)))
