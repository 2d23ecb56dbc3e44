"""Sizes that the file leaves open: dynamic inputs, and tensors shaped while the model runs."""

from tac_opt.model import OPEN, Model, Op, Tensor

# The inputs whose values, not only whose shapes, decide the shape of an op's result.
SHAPE_OPERANDS = {
    **dict.fromkeys(["FILL", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "SPLIT"], (0,)),
    **dict.fromkeys(
        "RESHAPE EXPAND_DIMS BROADCAST_TO TILE PAD PADV2 MIRROR_PAD TRANSPOSE TOPK_V2 ONE_HOT "
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD "
        "REDUCE_ANY REDUCE_ALL ARG_MAX ARG_MIN SPARSE_TO_DENSE SEGMENT_SUM".split(),
        (1,),
    ),
    **dict.fromkeys(["SLICE", "SPLIT_V", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"], (1, 2)),
    **dict.fromkeys(["WHERE", "UNIQUE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"], (0,)),
    "SCATTER_ND": (2,),
    "STRIDED_SLICE": (1, 2, 3),
    "RANGE": (0, 1, 2),
}


def shape_operands(op: Op) -> list[Tensor]:
    """The inputs whose values decide the shape of the op's result."""
    operands = (op.input(position) for position in SHAPE_OPERANDS.get(op.type, ()))
    return [tensor for tensor in operands if tensor is not None]


def mark_dynamic(model: Model) -> None:
    """An op with a computed shape operand has a dynamic result. If that operand depends on data,
    and not only on the inputs' sizes, later tensors with an open size are dynamic too."""
    from_sizes: set[Tensor] = set()
    data_shaped: set[Tensor | None] = set()
    for _, op in model.all_ops():
        inherits = bool(data_shaped) and not data_shaped.isdisjoint(op.inputs)
        if not inherits and _is_size_arithmetic(op, from_sizes):
            from_sizes.update(op.outputs)
        computed = op.type in SHAPE_OPERANDS and [
            t for t in shape_operands(op) if not t.is_constant
        ]
        if computed or inherits:
            for tensor in op.outputs:
                tensor.dynamic = bool(computed) or OPEN in tensor.shape_signature
                if tensor.dynamic and (inherits or not from_sizes.issuperset(computed or ())):
                    data_shaped.add(tensor)


def _is_size_arithmetic(op: Op, from_sizes: set[Tensor]) -> bool:
    """Whether the op's result follows from constants and other tensors' shapes."""
    if op.type in ("SHAPE", "RANK"):
        return True
    return bool(from_sizes) and all(t.is_constant or t in from_sizes for t in op.operands)


def open_inputs(model: Model) -> dict[str, Tensor]:
    """The inputs with a size that the caller may change."""
    inputs = (item for entry in model.entries() for item in entry.inputs.items())
    return {name: tensor for name, tensor in inputs if OPEN in tensor.shape_signature}


def close_open_sizes(ops: list[Op]) -> None:
    """Closes the sizes that now follow from the inputs' shapes alone."""
    known: set[Tensor] = set()  # values computed from constants and settled shapes
    for op in ops:
        if op.called_subgraphs or any(OPEN in t.shape_signature for t in op.operands):
            continue
        if _is_size_arithmetic(op, known):
            known.update(op.outputs)
        if all(tensor.is_constant or tensor in known for tensor in shape_operands(op)):
            for tensor in op.outputs:
                tensor.shape_signature = ()
