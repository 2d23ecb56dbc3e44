"""Computes in int32 what the file computes in int64, wherever the values are proved to fit."""

from dataclasses import replace

import numpy as np

from tac_opt.model import Op, Tensor
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.passes.intervals import KNOWN_OPS, Intervals
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.versions import make, needed_version

_INT32_CODE = 2  # in the schema
# Besides those whose results have known intervals, these have int32 kernels.
_NARROWABLE = KNOWN_OPS | {"ONE_HOT", "SCATTER_ND", "DYNAMIC_UPDATE_SLICE", "MIRROR_PAD", "MEAN"}


def narrow_integers(draft: Draft) -> None:
    """Narrows each op whose int64 values fit. Inputs and outputs stay int64, behind a CAST."""
    intervals, limits = Intervals(draft.ops), np.iinfo(np.int32)
    narrow: dict[Tensor, Tensor] = {}

    def fits(tensor: Tensor) -> bool:
        low, high = intervals.of(tensor)
        return limits.min <= low and high <= limits.max and not tensor.is_quantized

    def narrowed(op: Op) -> list[Op] | None:
        wide = [tensor for tensor in dict.fromkeys(op.tensors) if tensor.dtype == "int64"]
        if not wide or not all(map(fits, wide)) or (op.type == "MEAN" and op.input(0) in wide):
            return None
        if op.type == "CAST" and (source := op.operands[0]).dtype == "int32":
            narrow[op.outputs[0]] = source
            return None
        if op.type == "CAST" and source in wide and source not in narrow:
            return None
        before, after = [], []
        for tensor in (tensor for tensor in wide if tensor not in narrow):
            if tensor.is_readable:
                narrow[tensor] = Tensor.constant(tensor.name, tensor.values().astype(np.int32))
                continue
            narrow[tensor] = replace(like(tensor, "int32"), dtype="int32")
            if tensor in op.outputs:
                after.append(make("CAST", [narrow[tensor]], tensor))
            else:
                before.append(make("CAST", [tensor], narrow[tensor]))
        op = op.with_tensors({tensor: narrow[tensor] for tensor in wide})
        if op.type == "CAST":
            op = make("CAST", op.inputs, op.outputs[0])
            if op.operands[0].dtype == op.outputs[0].dtype and op.outputs[0] not in draft.roots:
                draft.substitute(op.outputs[0], op.operands[0])
                narrow.update(dict.fromkeys(wide, op.operands[0]))
        elif "output_type" in op.options:
            op = replace(op, options={**op.options, "output_type": _INT32_CODE})
        op.version = needed_version(op)
        return [*before, op, *after]

    draft.replace_each(_NARROWABLE, narrowed)
