"""The arena that TFLite Micro needs for a file, with its reference kernels.

Tensors and scratch space share the arena's head, as its greedy planner lays them out. Records that
last, variables and per-channel factors fill its tail. Their sizes are those of a 64-bit build,
rounded up, and so hold for a 32-bit one too.
"""

import math
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from tac_opt.model import Model, Op, Tensor
from tac_opt.tflite.writer import number_tensors
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

MEMORY_PLAN = "OfflineMemoryAllocation"  # a record with an offset for each tensor, as Vela writes
_UNPLANNED = -1
_ALIGNMENT = 16
_ALLOCATOR_BYTES = 512
_SUBGRAPH_BYTES = 32
_TENSOR_BYTES = 24
_PORT_BYTES = 112  # the full record of an input or output
_NODE_BYTES = 64
_HANDLE_BYTES = 8  # of a scratch buffer
_SOFTMAX_TABLES = 2 * 1040
_SIGNAL_OPS_WITH_STATE = {
    f"Signal{name}"
    for name in "Delay FilterBank FilterBankSpectralSubtraction Framer Irfft OverlapAdd Rfft "
    "Stacker".split()
}
# While it plans, the head holds these instead: for each tensor, and for each buffer to place.
_PLANNING_BYTES, _PLACING_BYTES = 32, 40
_REQUEST_BYTES, _SPARE_REQUESTS = 16, 14  # for scratch space
# An op's options and its kernel's data.
_KERNEL_BYTES = {
    op_type: nbytes
    for nbytes, op_types in {
        16: "ASSIGN_VARIABLE "
        "ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_TO CAST CEIL COS DYNAMIC_UPDATE_SLICE EXP "
        "EXPAND_DIMS FLOOR FLOOR_DIV FLOOR_MOD LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAXIMUM "
        "MINIMUM NEG PACK READ_VARIABLE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND "
        "SHAPE SIN SLICE SPLIT SPLIT_V SQRT SQUARE TRANSPOSE UNPACK ZEROS_LIKE",
        48: "CALL_ONCE DEQUANTIZE LOGISTIC QUANTIZE RELU RELU6 RESHAPE TANH VAR_HANDLE",
        96: "ADD AVERAGE_POOL_2D CONCATENATION L2_POOL_2D MAX_POOL_2D PAD PADV2 SOFTMAX SUB SVDF",
        128: "BATCH_MATMUL CONV_2D CUSTOM DEPTHWISE_CONV_2D FULLY_CONNECTED SQUARED_DIFFERENCE "
        "STRIDED_SLICE TRANSPOSE_CONV",
        288: "ELU",
        1024: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    }.items()
    for op_type in op_types.split()
}
_OTHER_KERNEL_BYTES = 64


class _Buffer(NamedTuple):
    first: int
    last: int
    size: int
    offset: int = _UNPLANNED


def micro_arena_bytes(model: Model) -> int:
    """An upper bound, but for what a custom op of the app's asks for."""
    tensors = [list(number_tensors(graph)) for graph in model.subgraphs]
    ops, main = [op for _, op in model.all_ops()], model.subgraphs[0]
    buffers, count = _buffers(model, tensors), sum(map(len, tensors))
    tail = _ALLOCATOR_BYTES + _SUBGRAPH_BYTES * len(tensors) + _TENSOR_BYTES * count
    tail += _PORT_BYTES * len([*main.inputs, *main.outputs]) + sum(map(lasting_bytes, ops))
    tail += sum(_aligned(t.nbytes) for of_graph in tensors for t in of_graph if t.is_variable)
    tail += _resource_bytes(model)
    requests = sum(len(scratch_requests(op)) for op in ops)
    planning = _PLANNING_BYTES * (count + requests) + _PLACING_BYTES * len(buffers)
    loading = max([planning, *map(_preparing_bytes, ops)])
    loading += _REQUEST_BYTES * (requests + _SPARE_REQUESTS)
    return _aligned(tail + max(_head(buffers), loading))


def least_micro_bytes(op: Op) -> int:
    """What any arena with the op needs while it runs, besides the ops' `lasting_bytes`."""
    held = sum(_aligned(t.nbytes) for t in set(op.tensors) if not t.data)
    return _ALLOCATOR_BYTES + held + sum(scratch_requests(op))


def lasting_bytes(op: Op) -> int:
    """What the op adds to the tail."""
    nbytes = _NODE_BYTES + _KERNEL_BYTES.get(op.type, _OTHER_KERNEL_BYTES)
    nbytes += _HANDLE_BYTES * len(scratch_requests(op))
    if op.type in WEIGHTED_OPS and (weights := op.input(1)) and weights.shape:
        if op.type != "FULLY_CONNECTED" or weights.scale_count > 1:
            channels = weights.shape[-1 if op.type == "DEPTHWISE_CONV_2D" else 0]
            nbytes += 2 * _aligned(4 * channels)
    elif op.type == "BATCH_MATMUL":
        are_transposed = op.options.get("adj_x"), not op.options.get("adj_y")
        copied = (t for t, is_copied in zip(op.operands, are_transposed, strict=False) if is_copied)
        nbytes += sum(64 + _aligned(tensor.nbytes) for tensor in copied)
    elif op.type == "SOFTMAX" and any(tensor.dtype == "int16" for tensor in op.operands):
        nbytes += _SOFTMAX_TABLES
    elif op.custom_code in _SIGNAL_OPS_WITH_STATE:
        nbytes += _signal_state_bytes(op)
    return nbytes


def scratch_requests(op: Op) -> list[int]:
    """The sizes of the buffers that its kernel needs while it runs."""
    if not (op.operands and op.outputs):
        return []
    x, result, second = op.operands[0], op.outputs[0], op.input(1) or op.operands[0]
    match op.kind:
        case "ADD_N":
            return [8 * len(op.operands)]
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" if second.dtype == "int4":
            return [second.elements]
        case "TRANSPOSE_CONV" if result.dtype in ("int8", "int16"):
            return [4 * result.nbytes]
        case "MEAN" | "SUM" if x.dtype in ("int8", "int16"):
            return [4 * result.elements, 4 * len(x.shape), 4 * second.elements]
        case "MEAN" | "SUM" | "REDUCE_ALL" | "REDUCE_ANY" | "REDUCE_MAX" | "REDUCE_MIN":
            return [4 * len(x.shape), 4 * second.elements]
        case "MIRROR_PAD":
            return [4 * len(x.shape)] * 2
        case "SVDF":
            sums = 4 * math.prod(x.shape[:1] + second.shape[:1])
            return [sums, 4 * result.elements] if x.dtype == "int8" else [sums]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" if cell := op.input(19):
            return [cell.nbytes] * 4
        case "TFLite_Detection_PostProcess":
            boxes, most = math.prod(x.shape[1:2]), _option(op, "max_detections")
            counts = [4, 1, 1, most, most, 1, most, *[max(_option(op, "num_classes"), most)] * 2]
            sizes = [4 * boxes * count for count in counts]
            return [boxes, sizes[0], 4 * second.elements, *sizes[1:]]
        case "SignalRfft":
            return [_option(op, "fft_length") * x.nbytes // max(x.elements, 1)]
    return []


def _signal_state_bytes(op: Op) -> int:
    """A generous bound on the tables and ring buffers of its audio ops."""
    factors = {"delay_length": 4, "fft_length": 12, "frame_size": 8, "num_channels": 8}
    rows = max((math.prod(tensor.shape[:-1]) for tensor in op.operands[:1]), default=1)
    by_options = sum(factor * _option(op, name) for name, factor in factors.items())
    by_tensors = 2 * max((tensor.nbytes for tensor in op.tensors if not tensor.data), default=0)
    return 384 + rows * (128 + by_options) + by_tensors


def _option(op: Op, name: str) -> int:
    """Of a custom op; 0 if it lacks it."""
    options = bytes(op.custom_options.load()) if op.custom_options else b""
    try:
        return int(flexbuffers.GetRoot(options).AsMap[name].AsInt)
    except Exception:  # damaged options fail in any way
        return 0


def _resource_bytes(model: Model) -> int:
    """Each resource variable has a record, and room for the largest value that it is given."""
    ops = [op for _, op in model.all_ops()]
    names = {op.outputs[0]: op.options.get("shared_name") for op in ops if op.type == "VAR_HANDLE"}
    sizes = dict.fromkeys(names.values(), 0)
    for handle, value in (op.operands for op in ops if op.type == "ASSIGN_VARIABLE"):
        name = names.get(handle, handle)
        sizes[name] = max(sizes.get(name, 0), value.nbytes)
    return sum(48 + _aligned(nbytes) for nbytes in sizes.values()) + 16 * bool(sizes)


def _preparing_bytes(op: Op) -> int:
    """A kernel gets full records of its tensors for a moment, with every zero point. Many ask
    twice."""
    times = 1 if op.type == "UNIDIRECTIONAL_SEQUENCE_LSTM" else 2
    return times * sum(112 + 4 * tensor.scale_count for tensor in op.tensors)


def _buffers(model: Model, tensors: list[list[Tensor]]) -> list[_Buffer]:
    """In the planner's order. A tensor that nothing reaches lives at step -1."""
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    scratch: dict[Op, tuple[int, int]] = {}
    step = 0

    def mark(made: list[Tensor], used: list[Tensor]) -> None:
        first.update({tensor: step for tensor in made if tensor not in first})
        last.update(dict.fromkeys(used, step))

    def walk(number: int, callers: tuple[int, ...]) -> None:
        nonlocal step
        graph = model.subgraphs[number]
        mark(graph.inputs, graph.inputs)
        for op in graph.ops:
            start = step = step + 1
            mark(list(op.outputs), [])
            for callee in (callee for callee in op.called_subgraphs if callee not in callers):
                step += 1
                walk(callee, (*callers, callee))
            mark([], op.tensors)
            scratch[op] = scratch.get(op, (start,))[0], step
        mark(graph.outputs, graph.outputs)

    walk(0, (0,))
    record = dict(model.metadata).get(MEMORY_PLAN)
    offsets = np.frombuffer(record.load(), "<i4", record.size // 4)[3:].tolist() if record else []
    buffers = [
        _Buffer(first.get(t, -1), last.get(t, -1), _aligned(t.nbytes), offset)
        for t, offset in zip(chain(*tensors), chain(offsets, repeat(_UNPLANNED)), strict=False)
        if t.nbytes and not (t.data or (t.is_variable and offset == _UNPLANNED))
    ]
    for _, op in model.all_ops():
        life = scratch.get(op, (-1, -1))
        buffers += [_Buffer(*life, _aligned(size)) for size in scratch_requests(op)]
    return buffers


def _head(buffers: list[_Buffer]) -> int:
    """After those with an offset, the largest go first, and the later of equals, each into the
    lowest gap that holds it."""
    ordered = sorted(buffers, key=lambda buffer: (buffer.offset != _UNPLANNED, buffer.size))[::-1]
    firsts, lasts = (np.array([buffer[side] for buffer in ordered]) for side in (0, 1))
    places: list[tuple[int, int]] = []
    for count, (first, last, size, given) in enumerate(ordered):
        if given != _UNPLANNED:
            places.append((given, given + size))
            continue
        offset, neighbours = 0, np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
        for start, stop in sorted(places[neighbour] for neighbour in neighbours.tolist()):
            if start - offset >= size:
                break
            offset = max(offset, stop)
        places.append((offset, offset + size))
    return max((stop for _, stop in places), default=0)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
