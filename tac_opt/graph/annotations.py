"""Marks on tensors, for the rules that depend on an op's neighbours."""

import math
from collections.abc import Container

import numpy as np

from tac_opt.graph.op_signature import single_float
from tac_opt.model import Model, Op, Quantization, Subgraph, Tensor

ZERO_PADDED = "zero-padded"
VALUE_PADDED = "value-padded"
PADDED = frozenset({ZERO_PADDED, VALUE_PADDED})
EXPOSED = "exposed"  # a padding that is also an output
POOLED = "pooled"  # a padding that only MAX_POOL_2D reads, and never picks
MASKED = "masked"  # on its way to a SOFTMAX, and may hold minus infinity
RESCALED = "rescaled"  # moved by an op that copies integers, though its scale differs
SUNKEN = "sunken"  # a pool that may see nothing but a mask or a padding far below zero
FLOODED = "flooded"  # a product of values among which a constant has put infinities
SUMMED = "summed"  # a product that an ADD reads
REJOINED = "rejoined"  # a piece of a split, in an op that reads nothing but such pieces
FOLDED_BACK = "folded back"  # a product whose rows a RESHAPE made, and the next one undoes
WIDENED = "widened"  # stored in 8 bits, and made float by the device
LEAST_FLOAT = float(np.finfo(np.float32).min)

_PADDINGS = {"PAD": frozenset({ZERO_PADDED}), "PADV2": frozenset({VALUE_PADDED})}
_LEAST_MAXIMUM = -10_000
_RELUS = (1, 3)  # the schema's codes of RELU and RELU6
_SPLITS = ("SPLIT", "SPLIT_V", "UNPACK")
# On the CPU, these never look at scales.
_COPY_INTEGERS = frozenset(
    "AVERAGE_POOL_2D BROADCAST_TO DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER "
    "GATHER_ND MAX_POOL_2D MAXIMUM MINIMUM MIRROR_PAD PACK PAD RESHAPE RESIZE_BILINEAR "
    "RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V "
    "SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNPACK".split()
)
_PRODUCTS = frozenset(
    "BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV".split()
)
# Ops that pass infinities on, and those that may drop them. Others make NaN or a finite value.
_KEEP_INFINITIES = frozenset(
    "ADD ADD_N BROADCAST_TO CAST CONCATENATION DEQUANTIZE EXPAND_DIMS MIRROR_PAD MUL NEG PACK PAD "
    "PADV2 RESHAPE REVERSE_V2 SELECT SELECT_V2 SQUEEZE SUB SUM TILE TRANSPOSE".split()
)
_KEEP_MASKS = _KEEP_INFINITIES.union(
    "DIV DYNAMIC_UPDATE_SLICE GATHER GATHER_ND LOG_SOFTMAX MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN "
    "SLICE SPLIT SPLIT_V STRIDED_SLICE TOPK_V2 UNPACK".split()
)


def annotate(model: Model) -> None:
    kinds = {op.type for _, op in model.all_ops()}
    for types, mark in (
        (_PADDINGS, _mark_paddings),
        (_SPLITS, _mark_rejoined_pieces),
        (["FULLY_CONNECTED"], _mark_folded_back),
        (["FULLY_CONNECTED"], _mark_summed_products),
        (_COPY_INTEGERS, _mark_rescaled),
    ):
        if not kinds.isdisjoint(types):
            mark([op for _, op in model.all_ops() if op.operands and op.outputs])
    for graph in model.subgraphs:
        for tensor in (tensor for tensor in graph.outputs if tensor.annotations & PADDED):
            tensor.annotations |= {EXPOSED}
        if "MAX_POOL_2D" in kinds:
            _mark_pooled_paddings(graph)
            _mark_sunken_pools(graph)
        if "SOFTMAX" in kinds:
            _mark_masks(graph)
        if not kinds.isdisjoint(_PRODUCTS):
            _mark_flooded_products(graph)


def _mark_pooled_paddings(graph: Subgraph) -> None:
    """Converters pad a pool with minus infinity, or with zeros after a RELU."""
    rectified: set[Tensor] = set()
    widths: dict[Tensor, int] = {}
    for op in (op for op in graph.ops if op.operands and op.outputs):
        for tensor in widths.keys() & op.operands:
            if op.type != "MAX_POOL_2D" or _reach(op) <= widths[tensor]:
                del widths[tensor]
        if op.type in ("RELU", "RELU6") or op.options.get("fused_activation_function") in _RELUS:
            rectified.add(op.outputs[0])
        is_least = op.type == "PADV2" and (single_float(op.input(2)) or 0) <= LEAST_FLOAT
        if is_least or (op.type == "PAD" and op.operands[0] in rectified):
            amounts = op.integers(1)
            if len(amounts) == 8 and not any(amounts[:2] + amounts[6:]):
                widths[op.outputs[0]] = max(amounts)
    for tensor in widths.keys() - graph.outputs:
        tensor.annotations = tensor.annotations - PADDED | {POOLED}


def _reach(pool: Op) -> int:
    """The fewest rows or columns of its input that a window holds. SAME padding takes some."""
    size = int(min(pool.options.get("filter_height", 0), pool.options.get("filter_width", 0)))
    return size if pool.options.get("padding") else size - size // 2


def _leading_to(
    kinds: Container[str], graph: Subgraph, through: Container[str] = _KEEP_MASKS
) -> set[Tensor]:
    """The computed floats that ops of these types read, and all that lead to those."""
    leading: set[Tensor] = set()
    for op in reversed(graph.ops):
        is_end = op.type in kinds
        if is_end or (op.type in through and leading.intersection(op.outputs)):
            floats = (tensor for tensor in op.operands if tensor.dtype.startswith("float"))
            leading.update(tensor for tensor in floats if not (is_end and tensor.is_constant))
    return leading


def _infinite(tensors: set[Tensor]) -> set[Tensor]:
    return {tensor for tensor in tensors if tensor.is_readable and np.isinf(tensor.values()).any()}


def _spread(
    masks: set[Tensor], leading: set[Tensor], graph: Subgraph, through: Container[str] = _KEEP_MASKS
) -> set[Tensor]:
    masked = set(masks)
    for op in graph.ops if masked else ():
        if op.type in through and not masked.isdisjoint(op.operands):
            masked.update(leading.intersection(op.outputs))
    return masked


def _mark_masks(graph: Subgraph) -> None:
    """A mask starts at an input, a call, a LOG, or a constant that holds an infinity."""
    leading = _leading_to(["SOFTMAX"], graph)
    starts = [t for op in graph.ops if op.type == "LOG" or op.called_subgraphs for t in op.outputs]
    masks = leading.intersection([*graph.inputs, *starts]) | _infinite(leading)
    for tensor in _spread(masks, leading, graph):
        tensor.annotations |= {MASKED}


def _mark_flooded_products(graph: Subgraph) -> None:
    leading = _leading_to(_PRODUCTS, graph, _KEEP_INFINITIES)
    flooded = _spread(_infinite(leading), leading, graph, _KEEP_INFINITIES)
    for op in graph.ops if flooded else ():
        if op.type in _PRODUCTS and not flooded.isdisjoint(op.operands):
            for tensor in op.outputs:
                tensor.annotations |= {FLOODED}


def _mark_sunken_pools(graph: Subgraph) -> None:
    """A mask starts at a large constant, which may be subtracted as well as added."""
    leading = _leading_to(["MAX_POOL_2D"], graph)
    masks = {t for t in leading if t.is_readable and (abs(t.values()) > -_LEAST_MAXIMUM).any()}
    masked = _spread(masks, leading, graph)
    paddings = {op.outputs[0]: op for op in graph.ops if op.type == "PADV2" and op.outputs}
    for pool in (op for op in graph.ops if op.type == "MAX_POOL_2D" and op.operands):
        source = pool.operands[0]
        if (padding := paddings.get(source)) and padding.operands:
            # Each window reaches past a padding that is narrower than itself.
            is_narrow = max(padding.integers(1), default=_reach(pool)) < _reach(pool)
            source = padding.operands[0] if is_narrow else source
        for tensor in pool.outputs if source in masked else ():
            tensor.annotations |= {SUNKEN}


def _mark_rescaled(ops: list[Op]) -> None:
    for op in (op for op in ops if op.type in _COPY_INTEGERS):
        scalings = [tensor.quantization for tensor in op.tensors if tensor.quantization]
        if not all(_is_near(scalings[0], other) for other in scalings[1:]):
            for tensor in op.outputs:
                tensor.annotations |= {RESCALED}


def _is_near(a: Quantization, b: Quantization) -> bool:
    """Within a step over the whole range of 8 bits."""
    if a.scales.shape != (1,) or b.scales.shape != (1,):
        return True
    is_shifted = a.zero_points.sum() != b.zero_points.sum()
    return not is_shifted and math.isclose(a.scales[0], b.scales[0], rel_tol=1 / 256)


def _mark_summed_products(ops: list[Op]) -> None:
    products = {op.outputs[0] for op in ops if op.type == "FULLY_CONNECTED"}
    for op in ops:
        for tensor in products.intersection(op.operands) if op.type in ("ADD", "ADD_N") else ():
            tensor.annotations |= {SUMMED}


def _mark_paddings(ops: list[Op]) -> None:
    """The mark passes through a RESHAPE, which an accelerator may drop."""
    for op in ops:
        if op.type in _PADDINGS:
            op.outputs[0].annotations |= _PADDINGS[op.type]
        elif op.type == "RESHAPE":
            op.outputs[0].annotations |= op.operands[0].annotations & PADDED


def _mark_folded_back(ops: list[Op]) -> None:
    origins: dict[Tensor, tuple[int, ...]] = {}  # of rows: the shape that they were cut from
    products: dict[Tensor, tuple[int, ...]] = {}
    for op in ops:
        source, result = op.operands[0], op.outputs[0]
        if op.type == "FULLY_CONNECTED" and source in origins:
            products[result] = origins[source]
        elif op.type == "RESHAPE":
            if products.get(source) == result.shape:
                source.annotations |= {FOLDED_BACK}
            if source.shape[-1:] != result.shape[-1:]:
                origins[result] = source.shape


def _mark_rejoined_pieces(ops: list[Op]) -> None:
    splits: dict[Tensor, Op] = {}  # by piece
    pieces: dict[Tensor, Tensor] = {}  # by that piece, or by a function of it alone
    for op in ops:
        if op.type in _SPLITS:
            splits |= dict.fromkeys(op.outputs, op)
            pieces |= {piece: piece for piece in op.outputs}
        elif pieces and all(t in pieces for t in op.operands if not t.is_constant):
            read = {pieces[tensor] for tensor in op.operands if tensor in pieces}
            if len(read) == 1 and not op.type.endswith(("CONV_2D", "CONNECTED")):
                pieces[op.outputs[0]] = read.pop()
            elif len(read) > 1 and len({splits[piece] for piece in read}) == 1:
                for piece in read:
                    piece.annotations |= {REJOINED}
