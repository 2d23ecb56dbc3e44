"""Rewrites of casts."""
# ruff: noqa: N802

from tac_opt.model import Op
from tac_opt.transforms.rewrite import Built, Formula, rewrite


@rewrite("CAST")
def CastThroughInt32(op: Op) -> Built:
    """A CAST of plain uint8 values to float32 -> one to int32, and one from there."""
    x, output, f = op.operands[0], op.outputs[0], Formula(op.outputs[0])
    if (x.dtype, output.dtype) != ("uint8", "float32") or x.is_quantized:
        return "it does not cast plain uint8 values to float32"
    return f.ending_in(f.cast(f.cast(x, "int32"), "float32"))


@rewrite("CAST")
def CastToNotEqual(op: Op) -> Built:
    """A CAST to booleans -> NOT_EQUAL(x, 0)."""
    x, output, f = op.operands[0], op.outputs[0], Formula(op.outputs[0])
    if x.dtype not in ("float32", "int32") or output.dtype != "bool":
        return "it does not cast float32 or int32 to booleans"
    return f.ending_in(f("NOT_EQUAL", x, 0))
