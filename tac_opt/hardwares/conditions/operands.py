"""What checks read from an op. A malformed op gets an answer too."""

from tac_opt.graph.op_types import REDUCTIONS
from tac_opt.model import DTYPE_BITS, Op, Tensor

_NAMING_AXES = REDUCTIONS | {"ARG_MAX", "ARG_MIN", "CUMSUM", "REVERSE_V2"}


def activations(op: Op) -> list[Tensor]:
    """The op's tensors that are not constants."""
    return [t for t in (*op.inputs, *op.outputs) if t is not None and not t.is_constant]


def input_shape(op: Op, position: int = 0) -> tuple[int, ...]:
    """The shape of one input; empty if it is absent."""
    tensor = op.input(position)
    return tensor.shape if tensor else ()


def result_shape(op: Op) -> tuple[int, ...]:
    """The shape of the first output; empty if there is none."""
    return op.outputs[0].shape if op.outputs else ()


def as_image(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A GPU's batch, height, width and channels: the first axis is always the batch."""
    return (*(shape[:1] or (1,)), *[1] * (4 - max(len(shape), 1)), *shape[1:])


def stored_dtype(tensor: Tensor | None) -> str | None:
    """The type that the file holds, even if the device has widened it."""
    return min(tensor.annotations & DTYPE_BITS.keys(), default=tensor.dtype) if tensor else None


def ends_in_width(op: Op) -> bool:
    """Whether the input's last size is the weights' width. A GPU reads a vector as a batch."""
    shape = input_shape(op)
    return input_shape(op, 1)[-1:] == (shape[-1] if len(shape) > 1 else 1,)


def working_axes(op: Op) -> tuple[set[int], int]:
    """The axes that the op works along, and the rank in which they count."""
    rank = len(input_shape(op))
    if op.type in _NAMING_AXES:
        axes = op.integers(1)
    elif op.type in ("PAD", "PADV2", "MIRROR_PAD"):
        axes = [i // 2 for i, size in enumerate(op.integers(1)) if size]
    elif op.type == "SPLIT":
        axes, rank = op.integers(0), len(input_shape(op, 1))
    elif op.type == "SPLIT_V":
        axes = op.integers(2)
    else:
        axes, rank = [op.options.get("axis", 0)], rank + (op.type == "PACK")
    return {axis + rank * (axis < 0) for axis in axes}, rank
