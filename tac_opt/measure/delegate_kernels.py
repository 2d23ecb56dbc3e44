"""Ties a delegate's own kernels, whose rows name no op, to ops by their type and order."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from tac_opt.measure.profile_rows import Row
from tac_opt.model import Op

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
# One family, because XNNPACK may run a 1x1 convolution as a fully connected kernel.
WEIGHTED = (*_CONVOLUTIONS, "FULLY_CONNECTED")
# The op types that a kernel may stand for, by how its name starts. The first match counts.
_FAMILIES: dict[str, tuple[str, ...]] = {
    "deconvolution": ("TRANSPOSE_CONV",),
    "convolution transposed": ("TRANSPOSE_CONV",),
    "convolution": WEIGHTED,
    "depthwise convolution": WEIGHTED,
    "fully connected": WEIGHTED,
    "batch matrix multiply": ("BATCH_MATMUL",),
    "average pooling": ("AVERAGE_POOL_2D",),
    "max pooling": ("MAX_POOL_2D",),
    "subtract": ("SUB",),
    "multiply": ("MUL",),
    "divide": ("DIV",),
    "sigmoid": ("LOGISTIC",),
    "hardswish": ("HARD_SWISH",),
    "hard swish": ("HARD_SWISH",),
    "constant pad": ("PAD",),
    "resize bilinear": ("RESIZE_BILINEAR",),
    "static reshape": ("RESHAPE",),
    **{name: (name.upper(),) for name in ("add", "mean", "softmax", "tanh", "prelu", "transpose")},
}


def is_kernel(row: Row) -> bool:
    """Whether the row is one of a delegate's own kernels, and not a whole partition."""
    return any(text.casefold().startswith("delegate/") for text in (row.name, row.type))


def kernel_name(row: Row) -> str:
    text = row.name if row.name.casefold().startswith("delegate/") else row.type
    return text.casefold().removeprefix("delegate/").replace("_", " ")


def family(row: Row) -> tuple[str, ...]:
    """The op types that the kernel may stand for."""
    name = kernel_name(row)
    return next((types for start, types in _FAMILIES.items() if name.startswith(start)), ())


def tie_kernels(rows: Sequence[Row], ops: Iterable[Op]) -> dict[Row, Op]:
    """A family is tied only if it has as many kernels as ops. `ops` are those with no row."""
    ops = list(ops)
    tied: dict[Row, Op] = {}
    for types in dict.fromkeys(_FAMILIES.values()):
        kernels = [row for row in rows if family(row) == types]
        candidates = [op for op in ops if op.type in types]
        if len(kernels) == len(candidates) and all(map(_may_run, kernels, candidates)):
            tied.update(zip(kernels, candidates, strict=True))
    # XNNPACK runs some fused activations as a kernel of their own.
    return tied | {
        row: tied[before]
        for before, row in pairwise(rows)
        if kernel_name(row).startswith("clamp")
        and before in tied
        and tied[before].options.get("fused_activation_function")
    }


def _may_run(row: Row, op: Op) -> bool:
    name = kernel_name(row)
    if "depthwise" in name or "dwconv" in name:
        return op.type in _CONVOLUTIONS
    if name.startswith("fully connected") and op.type in _CONVOLUTIONS:
        weights = op.input(1)
        return weights is not None and weights.shape[1:3] == (1, 1)
    return True
