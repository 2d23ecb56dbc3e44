"""Annotates tensors with what rules must know of an op's neighbours, since they see one op."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.graph.lanes import has_clean_lanes
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import COMPARISONS, PRODUCTS, RELU, RELU6, VALID_PADDING
from tac_opt.graph.signs import positivity
from tac_opt.graph.use_def import UseDef
from tac_opt.model import HYBRID, Model, Op, Quantization, Subgraph, Tensor

ZERO_PADDED = "zero-padded"
VALUE_PADDED = "value-padded"
PADDED = frozenset({ZERO_PADDED, VALUE_PADDED})
EXPOSED = "exposed"  # a padding that is also an output
POOLED = "pooled"  # a padding that only MAX_POOL_2D reads, and never picks
ABSORBED = "absorbed"  # a padding or a clamp that XNNPACK makes part of the op beside it
REPADDED = "repadded"  # a padding of zeros, to which a MAX_POOL_2D adds its SAME padding
SOILED = "soiled"  # a padding of channels, after spare ones that may not be zero
MASKED = "masked"  # on its way to a SOFTMAX, and may hold minus infinity
DEEP = "deep"  # like MASKED, but the least float, or a mask such as -1e9, counts too
RESCALED = "rescaled"  # made by an op that `ignores_scales`
SUNKEN = "sunken"  # a pool that may see nothing but a mask or a padding far below zero
FLOODED = "flooded"  # a product of values among which a constant has put infinities
SUMMED = "summed"  # a product that an ADD reads
REJOINED = "rejoined"  # a piece of a split, in an op that reads nothing but such pieces
FOLDED_BACK = "folded back"  # a product whose rows a RESHAPE made, and the next one undoes
POSITIVE = "positive"  # read by a LOG, and never zero
GUARDED = "guarded"  # a LOG whose value at zero does not show
COPIED = "copied"  # by a QUANTIZE that changes nothing
SHIFTED = "shifted"  # a float sum with a constant of several values, which a MUL reads
SCALED = "scaled"  # an 8-bit product with a constant for each channel, which an ADD reads
CHAINED = "chained"  # a float sum or product that a TANH reads, as in a spelled-out GELU
WRAPPED = "wrapped"  # a remainder that a CUMSUM reads
IN_RANGE = "in range"  # computed starts of an update, clamped so that it fits
READ_ALONE = "read alone"  # a comparison that one op makes floats of; or that CAST, with one reader
TIED = "tied"  # a lookup's table whose bytes are a product's weights too
REPEATED = "repeated"  # the weights of an unrolled loop, whose copies overflow a CPU's cache
WIDENED = "widened"  # stored in 8 bits, and made float by the device
LEAST_FLOAT = float(np.finfo(np.float32).min)

CACHE_BYTES = 8 << 20

_LEAST_REPEATS, _FEW_ROWS = 8, 4
_PADDINGS = {"PAD": ZERO_PADDED, "PADV2": VALUE_PADDED}
_CLAMPING = PRODUCTS.union("ADD AVERAGE_POOL_2D DIV MAX_POOL_2D MUL SUB".split()) - {"BATCH_MATMUL"}
_LEAST_MAXIMUM = -10_000
_DEPTH = 1e8  # up to here, a float32 can be split into a power of 2 and the rest
_SPLITS = ("SPLIT", "SPLIT_V", "UNPACK")
_COPIES = ("EXPAND_DIMS", "QUANTIZE", "RESHAPE", "SQUEEZE")  # which an NPU merges across
# On the CPU, these never look at scales.
_COPY_INTEGERS = frozenset(
    "AVERAGE_POOL_2D BROADCAST_TO DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER "
    "GATHER_ND MAX_POOL_2D MAXIMUM MINIMUM MIRROR_PAD PACK PAD REDUCE_MAX REDUCE_MIN RESHAPE "
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_DEPTH "
    "SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNPACK".split()
)
_ABOUT_ZERO = ("NEG", "SCATTER_ND")  # nor do these, which take the stored 0 for zero
_FLOORS = ("FLOOR_DIV", "FLOOR_MOD")  # nor these, which round to whole steps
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
    """Fills in `Tensor.annotations` throughout a model."""
    types = {op.type for _, op in model.all_ops()}
    _add(TIED, _tied_tables(model))
    for graph in model.subgraphs:
        uses = UseDef([op for op in graph.ops if any(op.inputs)], graph.outputs)
        for op in (op for op in uses.ops if op.outputs):
            if op.type in _PADDINGS:
                is_pooled = "MAX_POOL_2D" in types and _is_pooled(op, uses)
                _add(POOLED if is_pooled else _PADDINGS[op.type], op.outputs[:1])
                if op.type == "PAD" and any(map(_is_same_pool, uses.readers(op.outputs[0]))):
                    _add(REPADDED, op.outputs[:1])
                if op.type == "PAD" and _frames_a_convolution(op, uses):
                    _add(ABSORBED, op.outputs[:1])
                if any(op.integers(1)[-1:]) and not has_clean_lanes(op.operands[0], uses):
                    _add(SOILED, op.outputs[:1])
            elif op.type in ("RELU", "RELU6", "RELU_N1_TO_1"):
                maker = uses.producer(op.operands[0])
                if maker and maker.type in _CLAMPING and uses.use_count(op.operands[0]) == 1:
                    _add(ABSORBED, op.outputs)
            elif op.type == "RESHAPE":  # which an accelerator may drop
                op.outputs[0].annotations |= op.operands[0].annotations & PADDED
            elif op.type == "FULLY_CONNECTED":
                if any(reader.type in ("ADD", "ADD_N") for reader in uses.readers(op.outputs[0])):
                    _add(SUMMED, op.outputs[:1])
            elif op.type == "QUANTIZE" and op.operands[0].encoding == op.outputs[0].encoding:
                _add(COPIED, op.outputs)
            elif op.type == "DYNAMIC_UPDATE_SLICE" and _is_clamped(op, uses):
                _add(IN_RANGE, op.operands[2:])
            elif _is_read_alone(op, uses):
                _add(READ_ALONE, op.outputs)
            if ignores_scales(op):
                _add(RESCALED, op.outputs)
        annotate_merged(uses)
        _add(EXPOSED, (tensor for tensor in graph.outputs if tensor.annotations & PADDED))
        if not types.isdisjoint(_SPLITS):
            _add(REJOINED, _rejoined_pieces(uses))
        if "MAX_POOL_2D" in types:
            _add(SUNKEN, _sunken_pools(graph, uses))
        if logs := [op for op in uses.ops if op.type == "LOG" and op.outputs]:
            _add(POSITIVE, filter(positivity(uses), (log.operands[0] for log in logs)))
            _add(GUARDED, (log.outputs[0] for log in logs if _is_guarded(log, uses)))
        if "SOFTMAX" in types:
            _add(MASKED, _masks(graph, -LEAST_FLOAT))
            _add(DEEP, _masks(graph, _DEPTH))
        if not types.isdisjoint(PRODUCTS):
            _add(FLOODED, _flooded_products(graph))
            _add(REPEATED, _repeated_weights(uses))


def _is_frame(amounts: list[int]) -> bool:
    """Whether they pad only an image's height and width."""
    return len(amounts) == 8 and not any(amounts[:2] + amounts[6:])


def _frames_a_convolution(pad: Op, uses: UseDef) -> bool:
    readers = uses.readers(pad.outputs[0])
    if not (_is_frame(pad.integers(1)) and len(readers) == 1 == uses.use_count(pad.outputs[0])):
        return False
    (reader,) = readers
    is_convolution = reader.type in ("CONV_2D", "DEPTHWISE_CONV_2D")
    is_valid = reader.options.get("padding") == VALID_PADDING
    return is_convolution and is_valid and reader.inference_type != HYBRID


def _repeated_weights(uses: UseDef) -> list[Tensor]:
    """XNNPACK packs a copy for each op, where a loop would read one again and again."""
    layers = (op for op in uses.ops if op.type == "FULLY_CONNECTED" and op.operands[1].is_constant)
    narrow = (op for op in layers if math.prod(op.outputs[0].shape[:-1]) <= _FEW_ROWS)
    counts = Counter(op.operands[1] for op in narrow)
    repeated = [weights for weights, count in counts.items() if count >= _LEAST_REPEATS]
    return repeated * (sum(t.nbytes * counts[t] for t in repeated) > CACHE_BYTES)


def annotate_merged(uses: UseDef) -> None:
    """The tensors between ops that an NPU merges. Any pass may bring such ops together. Other
    forms share the tensor, and grow as wary."""
    for op in (op for op in uses.ops if op.outputs):
        if op.type == "TANH":
            _add(CHAINED, (t for t in op.operands if _is_term(uses.producer(t))))
        # An ADD_N becomes ADDs once it is rewritten.
        if op.type in ("ADD", "ADD_N") and _is_shift(op):
            _add(SHIFTED, _read_by("MUL", op.outputs[0], uses))
        # A float product may be narrowed.
        elif op.type == "MUL" and any(map(_is_vector_constant, op.operands)):
            _add(SCALED, _read_by("ADD", op.outputs[0], uses))
        elif op.type == "FLOOR_MOD":
            _add(WRAPPED, _read_by("CUMSUM", op.outputs[0], uses))
        elif op.type == "FULLY_CONNECTED" and _is_folded_back(op, uses):
            _add(FOLDED_BACK, op.outputs[:1])


def _is_term(op: Op | None) -> bool:
    return op is not None and op.type in ("ADD", "MUL") and op.outputs[0].dtype == "float32"


def is_channel_constant(tensor: Tensor) -> bool:
    """Whether it has several 8-bit values, all along its last axis."""
    return _is_vector_constant(tensor) and tensor.dtype in ("int8", "uint8")


def _is_vector_constant(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.elements > 1 and tensor.shape[-1] == tensor.elements


def _read_by(op_type: str, source: Tensor, uses: UseDef) -> Iterator[Tensor]:
    """The tensor and its copies in other shapes, where an op of that type reads them."""
    pending = [source]
    while pending:
        tensor = pending.pop()
        for op in uses.readers(tensor):
            if op.type == op_type:
                yield tensor
            elif op.type in _COPIES and op.operands[0] is tensor:
                pending += (copy for copy in op.outputs if copy.dtype == tensor.dtype)


def _add(annotation: str, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.annotations |= {annotation}


def _tied_tables(model: Model) -> Iterator[Tensor]:
    ops = [op for _, op in model.all_ops()]
    layers = (op.input(1) for op in ops if op.type == "FULLY_CONNECTED")
    weights = {(tensor.data, tensor.shape) for tensor in layers if tensor and tensor.data}
    for op in (op for op in ops if op.type in ("EMBEDDING_LOOKUP", "GATHER")):
        yield from (tensor for tensor in op.operands if (tensor.data, tensor.shape) in weights)


def _is_pooled(padding: Op, uses: UseDef) -> bool:
    """Converters pad a pool with minus infinity, or with zeros after a RELU."""
    result, amounts = padding.outputs[0], padding.integers(1)
    if result in uses.outputs or not uses.readers(result):
        return False
    if not all(op.type == "MAX_POOL_2D" and _reaches(op, amounts) for op in uses.readers(result)):
        return False
    if padding.type == "PADV2":
        return (single_float(padding.input(2)) or 0) <= LEAST_FLOAT
    before = uses.producer(padding.operands[0])
    return bool(before and (before.type in ("RELU", "RELU6") or before.activation in (RELU, RELU6)))


def _is_same_pool(op: Op) -> bool:
    return op.type == "MAX_POOL_2D" and not op.options.get("padding")


def _is_folded_back(product: Op, uses: UseDef) -> bool:
    """The compiler sees a row of RESHAPEs as one."""
    rows = source = product.operands[0]
    undone = [tensor.shape for tensor in _reshaped(product.outputs[0], uses)]
    while (cutting := uses.producer(source)) and cutting.type == "RESHAPE":
        shape = (source := cutting.operands[0]).shape
        is_image = len(shape) == 4 or (len(shape) == 3 and shape[0] > 1)  # its channels may differ
        is_undone = any(each == shape or (is_image and each[:-1] == shape[:-1]) for each in undone)
        if is_undone and shape[-1:] != rows.shape[-1:]:
            return True
    return False


def _reshaped(tensor: Tensor, uses: UseDef) -> Iterator[Tensor]:
    """What one RESHAPE or several make of it."""
    waiting = [tensor]
    while waiting:
        made = [t for op in uses.readers(waiting.pop()) if op.type == "RESHAPE" for t in op.outputs]
        waiting += made
        yield from made


def _is_read_alone(op: Op, uses: UseDef) -> bool:
    source, result = op.operands[0], op.outputs[0]
    if result in uses.outputs:  # it may get a copy, or outlive its reader
        return False
    if op.type == "CAST" and source.dtype == "bool" and uses.producer(source):
        return len(uses.readers(source)) == len(uses.readers(result)) == 1
    if op.type not in COMPARISONS or len(readers := uses.readers(result)) != 1:
        return False
    is_float = all(tensor.dtype.startswith("float") for tensor in readers[0].outputs)
    return is_float and readers[0].type in ("CAST", "SELECT", "SELECT_V2")


def _is_shift(addition: Op) -> bool:
    if not addition.outputs[0].dtype.startswith("float") or addition.activation:
        return False
    return any(tensor.is_constant and tensor.elements > 1 for tensor in addition.operands)


def _is_guarded(log: Op, uses: UseDef) -> bool:
    """Its result saturates, or is read only as in LOG(x) / SIGN(x)."""
    result = log.outputs[0]

    def divides_by_sign(op: Op) -> bool:
        divisor = uses.producer(op.operands[-1]) if op.type == "DIV" else None
        return bool(divisor and divisor.type == "SIGN" and divisor.operands == log.operands)

    is_inner = result not in uses.outputs
    return result.is_quantized or (is_inner and all(map(divides_by_sign, uses.readers(result))))


def ignores_scales(op: Op) -> bool:
    """Whether the CPU computes on the stored integers, where real values give another result."""
    if op.type not in _COPY_INTEGERS and op.type not in (*_ABOUT_ZERO, *_FLOORS):
        return False
    scalings = [tensor.quantization for tensor in op.tensors if tensor.quantization]
    if op.type in _FLOORS:
        return bool(scalings)
    if op.type in _ABOUT_ZERO and any(scaling.zero_points.any() for scaling in scalings):
        return True
    return not all(_is_near(scalings[0], other) for other in scalings[1:])


def last_starts(update: Op) -> list[int]:
    """The greatest at which a DYNAMIC_UPDATE_SLICE fits."""
    whole, part = update.operands[0].shape, update.operands[1].shape
    return [size - width for size, width in zip(whole, part, strict=False)]


def _is_clamped(update: Op, uses: UseDef) -> bool:
    """As `ClampStarts` leaves it."""
    upper = uses.producer(update.operands[-1]) if len(update.operands) == 3 else None
    lower = uses.producer(upper.operands[0]) if upper and upper.type == "MINIMUM" else None
    if not (upper and lower and lower.type == "MAXIMUM" and {*lower.integers(1)} == {0}):
        return False
    readers = uses.readers(upper.outputs[0])
    return len(readers) == 1 and [*upper.integers(1)] == last_starts(update)


def _is_near(a: Quantization, b: Quantization) -> bool:
    """Within a step over the whole range of 8 bits."""
    if a.scales.shape != (1,) or b.scales.shape != (1,):
        return True
    is_shifted = a.zero_points.sum() != b.zero_points.sum()
    return not is_shifted and math.isclose(a.scales[0], b.scales[0], rel_tol=1 / 256)


def _reaches(pool: Op, amounts: list[int]) -> bool:
    """Whether each window reaches past a padding of height and width. SAME padding takes some of
    a window's rows and columns."""
    sizes = [size if pool.options.get("padding") else size - size // 2 for size in pool.pool_window]
    return _is_frame(amounts) and max(amounts[2:4]) < sizes[0] and max(amounts[4:6]) < sizes[1]


def _masked(
    graph: Subgraph, ends: Container[str], via: Container[str], is_mask: Callable[[Tensor], bool]
) -> set[Tensor]:
    """Of the floats that lead to `ends` by way of ops in `via`: the masks, and all they reach."""
    leading: set[Tensor] = set()
    for op in reversed(graph.ops):
        is_end = op.type in ends
        if is_end or (op.type in via and leading.intersection(op.outputs)):
            floats = (tensor for tensor in op.operands if tensor.dtype.startswith("float"))
            leading.update(tensor for tensor in floats if not (is_end and tensor.is_constant))
    masked = set(filter(is_mask, leading))
    for op in graph.ops if masked else ():
        if op.type in via and not masked.isdisjoint(op.operands):
            masked.update(leading.intersection(op.outputs))
    return masked


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.is_readable and bool(np.isinf(tensor.values()).any())


def _exceeds(limit: float, tensor: Tensor) -> bool:
    return tensor.is_readable and bool((abs(tensor.values()) > np.float32(limit)).any())


def _masks(graph: Subgraph, depth: float) -> set[Tensor]:
    """A mask starts at an input, a call, a LOG, or a constant that holds a value beyond `depth`.
    It ends at a MAXIMUM that keeps it within that."""

    def is_mask(tensor: Tensor) -> bool:
        return tensor in starts or _exceeds(depth, tensor)

    def is_floor(op: Op) -> bool:
        bounds = map(single_float, op.inputs if op.type == "MAXIMUM" else ())
        return any(bound is not None and bound >= -depth for bound in bounds)

    starts = {t for op in graph.ops if op.type == "LOG" or op.called_subgraphs for t in op.outputs}
    starts.update(graph.inputs)
    unfloored = replace(graph, ops=[op for op in graph.ops if not is_floor(op)])
    return _masked(unfloored, ["SOFTMAX"], _KEEP_MASKS, is_mask)


def _flooded_products(graph: Subgraph) -> Iterator[Tensor]:
    flooded = _masked(graph, PRODUCTS, _KEEP_INFINITIES, _has_infinity)
    for op in graph.ops if flooded else ():
        if op.type in PRODUCTS and not flooded.isdisjoint(op.operands):
            yield from op.outputs


def _sunken_pools(graph: Subgraph, uses: UseDef) -> Iterator[Tensor]:
    """A mask starts at a large constant, which may be subtracted as well as added."""
    masked = _masked(graph, ["MAX_POOL_2D"], _KEEP_MASKS, partial(_exceeds, -_LEAST_MAXIMUM))
    for pool in (op for op in uses.ops if masked and op.type == "MAX_POOL_2D"):
        image, amounts = _unpadded(pool.operands[0], uses)
        if (image if _reaches(pool, amounts) else pool.operands[0]) in masked:
            yield from pool.outputs


def _unpadded(image: Tensor, uses: UseDef) -> tuple[Tensor, list[int]]:
    """Behind a PADV2, or behind joins with constants, and the amounts that those add."""
    if (op := uses.producer(image)) and op.type == "PADV2":
        return op.operands[0], op.integers(1)
    amounts = [0] * 8
    while op and op.type == "CONCATENATION" and (axis := op.options.get("axis")) in (1, 2):
        inner = [n for n, part in enumerate(op.operands) if not part.is_constant]
        if len(inner) != 1 or any(len(part.shape) != 4 for part in op.operands):
            break
        for side, parts in enumerate((op.operands[: inner[0]], op.operands[inner[0] + 1 :])):
            amounts[2 * axis + side] += sum(part.shape[axis] for part in parts)
        op = uses.producer(image := op.operands[inner[0]])
    return image, amounts


def _rejoined_pieces(uses: UseDef) -> Iterator[Tensor]:
    pieces: dict[Tensor, Tensor] = {}  # by that piece, or by a function of it alone
    # A product has a kernel of its own, which never joins that of the split.
    for op in (op for op in uses.ops if op.outputs and op.type != "BATCH_MATMUL"):
        if op.type in _SPLITS:
            pieces |= {piece: piece for piece in op.outputs}
        elif pieces and all(t in pieces for t in op.operands if not t.is_constant):
            read = {pieces[tensor] for tensor in op.operands if tensor in pieces}
            if len(read) == 1 and not op.type.endswith(("CONV_2D", "CONNECTED")):
                pieces[op.outputs[0]] = read.pop()
            elif len(read) > 1 and len(set(map(uses.producer, read))) == 1:
                yield from read
