"""Copies that keep LiteRT's GPU accelerator from faults that lie between its ops.

Rules see the stored graph. Which ops really meet, and which results must leave the GPU, is known
only after passes, rewrites and the placement. None is priced: most join the kernel before them, or
precede a download.
"""

import math
from collections.abc import Collection
from itertools import starmap

import numpy as np

from tac_opt.backends.gpu.claims import ELEMENTWISE
from tac_opt.graph.annotations import LEAST_FLOAT, POOLED
from tac_opt.graph.lanes import LANES
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import PRODUCTS, TRANSPOSE_BIAS
from tac_opt.graph.use_def import UseDef
from tac_opt.hardwares.conditions.operands import as_image, working_axes
from tac_opt.model import COMPOSITE, Op, Tensor
from tac_opt.transforms.precision.widen import as_float, conversion, is_eight_bit
from tac_opt.transforms.rewrite import integers, like
from tac_opt.transforms.rewrites.broadcasting import BROADCASTING_OPS
from tac_opt.transforms.rewrites.copies import can_copy, copy_op
from tac_opt.transforms.versions import make

# No merge swallows the operands or results of these, which may be a whole cache.
_NEVER_MERGED = frozenset({COMPOSITE, "CUSTOM", "DYNAMIC_UPDATE_SLICE", "TRANSPOSE"})
_DROPPED_IF_IDLE = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SLICE", "STRIDED_SLICE")
_JOINS = ("CONCATENATION", "PACK")
_AFFINE = ("ADD", "MUL")
_FOLDING = PRODUCTS | {TRANSPOSE_BIAS}  # those, with a constant, go into the weights
_UNBOUNDED = ("EXP", "LOG", "RSQRT", "SQRT")
_CHAINED = ELEMENTWISE | {"ADD_N", "PRELU", "RESHAPE", "SELECT", "SELECT_V2"}
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_SLOPED = {"LEAKY_RELU", "PRELU"}
_THIN = 256  # channels in times channels out. An NVIDIA GPU fuses 8 by 8, and not 16 by 16
_MOST_BOUND = 7  # SwiftShader binds 13 buffers, and a quantized layer has 6 of its own


def separated(ops: list[Op], outputs: Collection[Tensor]) -> list[Op]:
    """The ops of one partition, with copies among them."""
    leaving = set(outputs)
    ops = [_finite(op) if op.type == "PADV2" and op.outputs[0] in leaving else op for op in ops]
    ops = _with_clean_lanes(_in_short_chains(_with_kernels_apart(ops), leaving))
    ops = _with_neighbours_apart(ops)
    uses = UseDef(ops, leaving)
    return _with_outputs_apart(uses) + _unread_as_floats(uses)


def separated_without_casts(ops: list[Op], outputs: Collection[Tensor]) -> list[Op]:
    """For the classic delegate, which shares those merges, and has no CAST on OpenGL."""

    def copying(op: Op) -> Op:
        is_copy = op.type == "CAST" and {tensor.dtype for tensor in op.tensors} == {"float32"}
        is_added = is_copy and op.index < 0
        return make("LEAKY_RELU", op.inputs, op.outputs[0], alpha=1.0) if is_added else op

    return _with_kernels_apart([*map(copying, separated(ops, outputs))])


def _finite(padding: Op) -> Op:
    """Apart from its pool, it needs a value that a shader can hold. No pool picks that either."""
    if POOLED not in padding.outputs[0].annotations:
        return padding
    least = Tensor.constant(f"{padding.name}/least", np.array(LEAST_FLOAT, np.float32))
    return padding.with_tensors({padding.operands[2]: least})


def _with_clean_lanes(ops: list[Op]) -> list[Op]:
    """Channels are stored in fours. A sum multiplies the spare lanes by 0, which keeps a NaN such
    as that of 0 / 0. A TILE by 1 fills them with real values."""
    tainted: set[Tensor] = set()
    clean: list[Op] = []
    for op in ops:
        if tainted and _sums_lanes(op):
            copies = {t: like(t, f"clean_for_{op.name}") for t in op.operands if t in tainted}
            clean += starmap(_tile_once, copies.items())
            op = op.with_tensors(copies) if copies else op
        clean.append(op)
        for result in op.outputs:
            if _is_real(result) and _channels(result) % LANES and _taints(op, result, tainted):
                tainted.add(result)
    return clean


def _tile_once(tensor: Tensor, copy: Tensor) -> Op:
    """A copy with a kernel of its own."""
    return make("TILE", (tensor, integers(copy, "repeats", [1] * len(tensor.shape))), copy)


def _in_short_chains(ops: list[Op], outputs: Collection[Tensor]) -> list[Op]:
    """Elementwise ops in a row become one kernel, which writes nothing if it reads more tensors
    than the driver can bind."""
    uses, short = UseDef(ops, outputs), list[Op]()
    bound: dict[Tensor, int] = {}  # by result: the further tensors that its kernel reads
    for op in ops:
        if op.type in _CHAINED and op.outputs:
            links = [t for t in op.operands if t in bound and uses.use_count(t) == 1]
            added = sum(not (t.is_constant and t.elements == 1) for t in op.operands) - 1
            added *= op.type != "RESHAPE"
            full = (t for t in links if bound[t] + added > _MOST_BOUND and t.shape and _is_real(t))
            copies = {t: like(t, f"stored_for_{op.name}") for t in full}
            short += starmap(_tile_once, copies.items())
            before = max((bound[t] for t in links if t not in copies), default=0)
            bound[op.outputs[0]] = before + max(added, 0)
            op = op.with_tensors(copies) if copies else op
        short.append(op)
    return short


def _with_kernels_apart(ops: list[Op]) -> list[Op]:
    """Elementwise ops join the kernel of the op before, and so may a pointwise layer."""
    kernels: dict[Tensor, tuple[Op, ...]] = {}  # by result, the ops of its kernel that may clash
    apart: list[Op] = []
    for op in ops:
        clashing = (t for t in op.operands if any(_clash(met, op) for met in kernels.get(t, ())))
        copies = {t: like(t, f"stored_for_{op.name}") for t in clashing if t.shape}
        apart += [*starmap(_tile_once, copies.items()), op.with_tensors(copies) if copies else op]
        joined = (t for t in op.operands if op.type in _CHAINED and t not in copies)
        members = [met for t in joined for met in kernels.get(t, ())]
        members += [op] * (op.type in (*_LAYERS, *_SLOPED, "ABS"))
        kinds = {(met.type, _is_thin_line(met)): met for met in members}  # one of each will do
        kernels |= dict.fromkeys(op.outputs, tuple(kinds.values()))
    return apart


def _clash(earlier: Op, op: Op) -> bool:
    if {earlier.type, op.type} == _SLOPED:  # their shaders share a name, and do not compile
        return True
    if (earlier.type, op.type) == ("ABS", "MAXIMUM"):  # NVIDIA's driver drops the first
        return op.outputs[0].dtype == "int32"
    is_pointwise = op.type == "FULLY_CONNECTED" or (op.type == "CONV_2D" and 1 in _window(op))
    return earlier.type in _LAYERS and is_pointwise and any(map(_is_thin_line, (earlier, op)))


def _window(convolution: Op) -> tuple[int, ...]:
    return convolution.operands[1].shape[1:3]


def _is_thin_line(op: Op) -> bool:
    """A real GPU fuses thin layers, and then takes a window of one row or column for a point."""
    if op.type != "CONV_2D" or _window(op).count(1) != 1:
        return False
    return op.operands[1].shape[0] * op.operands[1].shape[-1] < _THIN


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype == "float32" or tensor.is_quantized


def _channels(tensor: Tensor) -> int:
    return as_image(tensor.shape)[-1]


def _sums_lanes(op: Op) -> bool:
    if op.type in ("MEAN", "REDUCE_PROD", "SUM"):
        axes, rank = working_axes(op)
        return rank > 1 and rank - 1 in axes
    return op.kind in _FOLDING and op.kind != "DEPTHWISE_CONV_2D"


def _taints(op: Op, result: Tensor, tainted: set[Tensor]) -> bool:
    """Whether the result's spare lanes may not be finite. One value that is broadcast fills all."""
    if any(math.isinf(single_float(tensor) or 0) for tensor in op.operands):
        return True
    if op.type not in BROADCASTING_OPS:
        return op.type in _UNBOUNDED or not tainted.isdisjoint(op.operands)
    by_lane = [t for t in op.operands if math.prod(t.shape[-1:]) > 1 or _channels(result) == 1]
    by_lane = [t for t in by_lane if not (t.is_constant and t.elements == 1)]
    divides = op.type in ("DIV", "FLOOR_DIV", "FLOOR_MOD") and op.operands[1] in by_lane
    return divides or op.type == "POW" or not tainted.isdisjoint(by_lane)


def _unread_as_floats(uses: UseDef) -> list[Op]:
    """It crashes on an 8-bit result that nothing needs, but not on such a float."""
    results = (tensor for op in uses.ops for tensor in op.outputs if is_eight_bit(tensor))
    return [conversion(t, as_float(t)) for t in results if not uses.use_count(t)]


def _with_neighbours_apart(ops: list[Op]) -> list[Op]:
    # The ops that a reader may meet, once RESHAPEs are dropped and paddings merged.
    origins: dict[Tensor, list[tuple[Op, int]]] = {}
    apart: list[Op] = []
    for op in ops:
        copies = {
            tensor: like(tensor, f"apart_for_{op.name}")
            for tensor in op.operands
            if not tensor.is_constant and can_copy(tensor)
            if is_idle(op) or any(_merges_wrongly(*met, op) for met in origins.get(tensor, ()))
        }
        apart += [copy_op(tensor, copy) for tensor, copy in copies.items()]
        apart.append(op.with_tensors(copies) if copies else op)
        if not _only_reshapes(op):
            before = (met for t in op.operands for met in origins.get(t, ()) if t not in copies)
            scalings = [met for met in before if met[0].type in _AFFINE] if _pads(op) else []
            origins |= {tensor: [(op, n), *scalings] for n, tensor in enumerate(op.outputs)}
        elif op.operands[0] in origins:
            origins[op.outputs[0]] = origins[op.operands[0]]
    return apart


def _only_reshapes(op: Op) -> bool:
    return op.type == "RESHAPE" or (op.type in ("PACK", "UNPACK") and len(op.tensors) == 2)


def is_idle(op: Op) -> bool:
    """Dropping it could leave an op with one tensor twice, or lose an output."""
    return op.type in _DROPPED_IF_IDLE and op.operands[0].shape == op.outputs[0].shape


def _merges_wrongly(producer: Op, position: int, reader: Op) -> bool:
    if len(producer.outputs) > 1:  # it would read one piece in the kernel that writes them all
        computed = [tensor for tensor in reader.operands if not tensor.is_constant]
        return position > 0 and len(computed) > 1 and reader.type in (*BROADCASTING_OPS, *_JOINS)
    if _pads(producer):
        return _misreads_padding(producer, reader)
    if reader.type in ("REDUCE_MAX", "REDUCE_MIN"):  # it would add within the reduction, wrongly
        held = (t for t in producer.operands if t.is_constant)  # in the kernel, unless integers
        return producer.type == "ADD" and all(t.dtype == "int32" and t.elements > 1 for t in held)
    # One fold leads to the next, so an ADD or MUL may meet a layer beyond its neighbour.
    if not {producer.kind, reader.kind} <= {*_AFFINE, *_FOLDING}:
        return False
    is_grouped = reader.type == "CONV_2D" and len({t.shape[-1:] for t in reader.operands[:2]}) > 1
    return _enlarges(producer) or _enlarges(reader) or (is_grouped and producer.type == "MUL")


def _pads(op: Op) -> bool:
    """It makes a padding of a join with zeros."""
    if op.type in _JOINS:
        return len(op.inputs) == 2 and any(map(_may_be_zeros, op.operands))
    return op.type in ("PAD", "PADV2")


def _misreads_padding(padding: Op, reader: Op) -> bool:
    """Once merged, a padding is zeros to a layer or an ADD, and nothing to a pool."""
    if reader.type.endswith("POOL_2D"):
        return POOLED not in padding.outputs[0].annotations
    if _pads(reader):  # which may be merged first
        return "PADV2" in (padding.type, reader.type)
    if padding.type == "PADV2":
        return reader.type in (*PRODUCTS, "ADD") and reader.type != "TRANSPOSE_CONV"
    computed = {tensor for tensor in reader.operands if not tensor.is_constant}
    is_plain = len(computed) == 2 and len({tensor.shape for tensor in reader.tensors}) == 1
    return reader.type == "ADD" and not is_plain


def _enlarges(op: Op) -> bool:
    """Whether it is an ADD or MUL whose constant broadcasts its one computed operand."""
    computed = [t for t in op.operands if op.type in _AFFINE and not t.is_constant]
    return len(computed) == 1 and as_image(computed[0].shape) != as_image(op.outputs[0].shape)


def _may_be_zeros(tensor: Tensor) -> bool:
    is_plain = tensor.is_readable and not tensor.is_quantized
    return tensor.is_constant and not (is_plain and tensor.values().any())


def _with_outputs_apart(uses: UseDef) -> list[Op]:
    """A merge forgets that a tensor between its ops is an output too, unless a copy reads it."""
    inner: dict[Tensor, Tensor] = {}
    apart: list[Op] = []
    for op in uses.ops:
        is_safe = op.type in _NEVER_MERGED or op.type == "RESHAPE"
        leaving = [] if is_safe else [t for t in op.outputs if t in uses.outputs]
        exposed = [t for t in leaving if any(r.type not in _NEVER_MERGED for r in uses.readers(t))]
        exposed = [tensor for tensor in exposed if tensor.dtype == "float32"]
        inner |= {tensor: like(tensor, "inner") for tensor in exposed}
        apart.append(op if inner.keys().isdisjoint(op.tensors) else op.with_tensors(inner))
        apart += [copy_op(inner[tensor], tensor) for tensor in exposed]
    return apart
