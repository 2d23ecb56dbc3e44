"""Well-formed ops of many types, over every dtype and rank, to put to a real compiler."""

import math
from collections.abc import Iterator

import numpy as np

from tac_opt.model import Model, Op, Quantization, Subgraph, Tensor
from testkit.graphs import quantization_for

# A name that starts with q is that dtype with a scale.
DTYPES = "float32 float16 qint8 quint8 qint16 int8 uint8 int16 int32 uint32 int64 bool".split()
RANKS = range(7)
_UNARY = (
    "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG LOGICAL_NOT LOGISTIC LOG_SOFTMAX NEG RELU "
    "RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH ZEROS_LIKE"
).split()
_BINARY = (
    "ADD ATAN2 DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL POW "
    "SQUARED_DIFFERENCE SUB"
).split()
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL".split()
_REDUCTIONS = "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM".split()
_PLAIN = {"fused_activation_function": 0}
_STRIDES = {"stride_h": 1, "stride_w": 1}


def tensor(dtype: str, shape, scale: float = 0.05) -> Tensor:
    quantization = quantization_for(dtype[1:], scale) if dtype[0] == "q" else None
    return Tensor("x", dtype.removeprefix("q"), tuple(shape), quantization)


def constant(dtype: str, shape, channel_axis: int | None = None) -> Tensor:
    quantization = tensor(dtype, shape).quantization
    if dtype[0] == "q" and channel_axis is not None:
        quantization = Quantization.of([0.05] * shape[channel_axis], 0, channel_axis)
    elif dtype in ("qint32", "qint64"):
        quantization = Quantization.of(0.0025)
    return Tensor.constant("c", np.ones(shape, dtype.removeprefix("q")), quantization)


def ints(values, dtype: str = "int32") -> Tensor:
    return Tensor.constant("i", np.array(values, dtype))


def op(kind: str, inputs, *outputs: Tensor, **options) -> Op:
    return Op(kind, tuple(inputs), outputs, options)


def as_model(ops: list[Op]) -> Model:
    """The ops side by side."""
    fed = dict.fromkeys(t for each in ops for t in each.operands if not t.is_constant)
    return Model([Subgraph("main", ops, list(fed), [t for each in ops for t in each.outputs])])


def zoo() -> Iterator[Op]:
    for dtype in DTYPES:
        for rank in RANKS:
            shape = (1, 2, 3, 2, 4, 6)[6 - rank :]
            yield from _elementwise(dtype, shape)
            yield from _along_axes(dtype, shape) if rank else ()
        yield from _on_images(dtype)
        for other in DTYPES:
            yield from _conversions(dtype, other)
    for dtypes in (
        ("float32", "float32", "float32"),
        ("float16", "float16", "float16"),
        ("float32", "qint8", "float32"),
        ("qint8", "qint8", "qint32"),
        ("quint8", "quint8", "qint32"),
        ("qint16", "qint8", "qint32"),
        ("qint16", "qint8", "qint64"),
    ):
        yield from _weighted(*dtypes)
    for dtype in ("float32", "qint8"):
        yield from _unusual(dtype)
    for code in range(5):
        x, y = (tensor("qint16", [4]) for _ in "xy")
        yield op("ADD", [x, constant("qint16", [4])], y, fused_activation_function=code)


def _elementwise(dtype: str, shape) -> Iterator[Op]:
    def x(own=dtype):
        return tensor(own, shape)

    yield from (op(kind, [x()], x()) for kind in _UNARY)
    yield op("LEAKY_RELU", [x()], x(), alpha=0.1)
    yield op("SOFTMAX", [x()], x(), beta=1.0)
    yield op("L2_NORMALIZATION", [x()], x(), **_PLAIN)
    yield op("PRELU", [x(), constant(dtype, shape[-1:])], x())
    for kind in _BINARY:
        options = _PLAIN if kind in ("ADD", "DIV", "MUL", "SUB") else {}
        yield op(kind, [x(), x()], x(), **options)
        yield op(kind, [x(), constant(dtype, ())], x(), **options)
    yield from (op(kind, [x(), x()], x("bool")) for kind in _COMPARISONS)
    yield from (op(kind, [x("bool"), x(), x()], x()) for kind in ("SELECT", "SELECT_V2"))
    yield op("ADD_N", [x(), x(), x()], x())
    yield op("RESHAPE", [x(), ints([math.prod(shape)])], tensor(dtype, [math.prod(shape)]))
    yield op("EXPAND_DIMS", [x(), ints(0)], tensor(dtype, (1, *shape)))
    yield op("PACK", [x(), x()], tensor(dtype, (2, *shape)), axis=0, values_count=2)
    yield op("PACK", [x()], tensor(dtype, (1, *shape)), axis=0, values_count=1)
    yield op("BROADCAST_TO", [tensor(dtype, [1] * len(shape)), ints(shape)], x())
    yield op("CAST", [x()], x("int32" if dtype == "float32" else "float32"))
    on_off = [constant(dtype, ()), constant(dtype, ())]
    yield op("ONE_HOT", [x("int32"), ints(5), *on_off], tensor(dtype, (*shape, 5)), axis=-1)
    if dtype[0] == "q":
        yield op("QUANTIZE", [x("float32")], x())
        yield op("DEQUANTIZE", [x()], x("float32"))


def _along_axes(dtype: str, shape) -> Iterator[Op]:
    rank, (*outer, last) = len(shape), shape

    def x(size=last, own=dtype):
        return tensor(own, (*outer, size))

    axis, zeros, ones = rank - 1, [0] * rank, [1] * rank
    for kind in _REDUCTIONS:
        yield op(kind, [x(), ints([axis])], x(1), keep_dims=True)
        yield op(kind, [x(), ints([axis])], tensor(dtype, outer), keep_dims=False)
    yield op("SUM", [x(), ints(axis)], x(1), keep_dims=True)
    for kind in ("ARG_MAX", "ARG_MIN"):
        yield op(kind, [x(), ints(axis)], tensor("int32", outer), output_type=2)
        yield op(kind, [x(), ints(axis)], tensor("int64", outer), output_type=4)
    yield op("TOPK_V2", [x(), ints(2)], x(2), x(2, "int32"))
    yield op("CUMSUM", [x(), ints(axis)], x(), exclusive=False)
    yield op("REVERSE_V2", [x(), ints([axis])], x())
    yield op("CONCATENATION", [x(), x()], x(2 * last), axis=axis)
    yield op("SPLIT", [ints(axis), x()], x(3), x(3), num_splits=2)
    yield op("SPLIT_V", [x(), ints([2, 4]), ints(axis)], x(2), x(4), num_splits=2)
    yield op("UNPACK", [x(2)], tensor(dtype, outer), tensor(dtype, outer), axis=axis, num=2)
    yield op("TILE", [x(), ints([*ones[1:], 2])], x(2 * last))
    yield op("TRANSPOSE", [x(), ints(range(rank)[::-1])], tensor(dtype, shape[::-1]))
    yield op("SLICE", [x(), ints(zeros), ints([*outer, 2])], x(2))
    window = [ints(zeros), ints(shape), ints([*ones[1:], 2])]
    yield op("STRIDED_SLICE", [x(), *window], x(3), begin_mask=0)
    paddings = [*[[0, 0]] * axis, [1, 1]]
    yield op("PAD", [x(), ints(paddings)], x(last + 2))
    yield op("PADV2", [x(), ints(paddings), constant(dtype, ())], x(last + 2))
    yield from (op("MIRROR_PAD", [x(), ints(paddings)], x(last + 2), mode=mode) for mode in (0, 1))
    yield op("DYNAMIC_UPDATE_SLICE", [x(), x(2), tensor("int32", [rank])], x())
    for index in ("int32", "int64"):
        yield op("GATHER", [x(), tensor(index, [2])], x(2), axis=axis)
        yield op("GATHER", [x(), ints([0, 1], index)], x(2), axis=axis)
        picked = tensor(dtype, (2, *shape[1:]))
        yield op("GATHER_ND", [x(), tensor(index, [2, 1])], picked)
        updates = tensor(dtype, (2, *shape[1:]))
        yield op("SCATTER_ND", [tensor(index, [2, 1]), updates, ints(shape, index)], x())
    if rank > 1:
        rows = tensor(dtype, (2, *shape[1:]))
        yield op("EMBEDDING_LOOKUP", [tensor("int32", [2]), constant(dtype, shape)], rows)
        yield op("BATCH_MATMUL", [x(), tensor(dtype, (*shape[:-2], last, 5))], x(5), adj_x=False)
        yield op("BATCH_MATMUL", [x(), constant(dtype, (last, 5))], x(5), adj_x=False)


def _on_images(dtype: str) -> Iterator[Op]:
    def x(size=8, channels=4, batch=1):
        return tensor(dtype, (batch, size, size, channels))

    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
        yield op(kind, [x()], x(), filter_height=3, filter_width=3, **_STRIDES)
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for corners, centers in ((False, False), (True, False), (False, True)):
            options = {"align_corners": corners, "half_pixel_centers": centers}
            yield op(kind, [x(), ints([16, 16])], x(16), **options)
    yield op("DEPTH_TO_SPACE", [x()], x(16, 1), block_size=2)
    yield op("SPACE_TO_DEPTH", [x()], x(4, 16), block_size=2)
    blocks = [ints([2, 2]), ints([[0, 0], [0, 0]])]
    yield op("SPACE_TO_BATCH_ND", [x(), *blocks], x(4, 4, 4))
    yield op("BATCH_TO_SPACE_ND", [x(4, 4, 4), *blocks], x())


def _conversions(source: str, target: str) -> Iterator[Op]:
    if "q" not in source + target:
        yield op("CAST", [tensor(source, [4])], tensor(target, [4]))
    if source[0] in "fq" and target[0] == "q":
        yield op("QUANTIZE", [tensor(source, [4])], tensor(target, [4], 0.1))
    if (source[0] == "q" or source == "float16") and target == "float32":
        yield op("DEQUANTIZE", [tensor(source, [4])], tensor(target, [4]))


def _weighted(dtype: str, weights: str, bias: str) -> Iterator[Op]:
    def x(*shape):
        return tensor(dtype, shape or (1, 8, 8, 4))

    window = {**_STRIDES, "dilation_h_factor": 1, "dilation_w_factor": 1}
    for by_channel in (False, True)[: 1 + (weights == "qint8")]:

        def w(*shape, axis=0, by_channel=by_channel):
            return constant(weights, shape, axis if by_channel else None)

        for b in (None, constant(bias, [4], 0 if by_channel else None)):
            yield op("CONV_2D", [x(), w(4, 3, 3, 4), b], x(), **window)
            yield op("CONV_2D", [x(), w(4, 3, 3, 2), b], x(), **window)
            depthwise = [x(), w(1, 3, 3, 4, axis=3), b]
            yield op("DEPTHWISE_CONV_2D", depthwise, x(), depth_multiplier=1, **window)
            yield op("TRANSPOSE_CONV", [ints([1, 8, 8, 4]), w(4, 3, 3, 4), x(), b], x(), **_STRIDES)
            volume = [x(1, 4, 8, 8, 4), w(3, 3, 3, 4, 4, axis=4), b]
            yield op("CONV_3D", volume, x(1, 4, 8, 8, 4), stride_d=1, **_STRIDES)
            for rank in RANKS[1:]:
                outer = (1, 2, 3, 2, 4)[6 - rank :]
                inputs = [x(*outer, 6), w(4, 6), b]
                yield op("FULLY_CONNECTED", inputs, x(*outer, 4), keep_num_dims=True)
        yield op("EMBEDDING_LOOKUP", [tensor("int32", [2]), w(9, 4)], x(2, 4))
        yield op("BATCH_MATMUL", [x(2, 3, 6), w(6, 4, axis=1)], x(2, 3, 4), adj_x=False)
    yield op("FULLY_CONNECTED", [x(2, 6), tensor(weights, (4, 6)), None], x(2, 4), **_PLAIN)
    wide_bias = [x(2, 6), constant(weights, (4, 6)), constant(bias, (1, 4))]
    yield op("FULLY_CONNECTED", wide_bias, x(2, 4), **_PLAIN)
    yield op("CONV_2D", [x(), tensor(weights, (4, 3, 3, 4)), constant(bias, [4])], x(), **window)


def _unusual(dtype: str) -> Iterator[Op]:
    """Options and operands beside the usual ones."""

    def x(*shape):
        return tensor(dtype, shape or (1, 8, 8, 4))

    def w(*shape):
        return constant(dtype, shape)

    window = {**_STRIDES, "dilation_h_factor": 1, "dilation_w_factor": 1}
    for code in range(6):
        yield op("ADD", [x(), x()], x(), fused_activation_function=code)
        yield op("CONV_2D", [x(), w(4, 1, 1, 4)], x(), fused_activation_function=code, **window)
    strided = {**window, "stride_h": 2, "stride_w": 2, "dilation_h_factor": 2}
    yield op("CONV_2D", [x(), w(4, 3, 3, 4)], x(1, 4, 4, 4), **strided)
    yield op("DEPTHWISE_CONV_2D", [x(), w(1, 3, 3, 8)], x(1, 8, 8, 8), depth_multiplier=2, **window)
    yield op("DEPTHWISE_CONV_2D", [x(), x(1, 3, 3, 4)], x(), depth_multiplier=1, **window)
    yield op("FULLY_CONNECTED", [x(), w(5, 256)], x(1, 5), **_PLAIN)
    yield op("FULLY_CONNECTED", [x(1, 2, 8, 8, 4), w(5, 4)], x(128, 5), **_PLAIN)
    yield op("FULLY_CONNECTED", [w(2, 4), x(5, 4)], x(2, 5), **_PLAIN)
    yield op("BATCH_MATMUL", [x(2, 3, 8), x(1, 8, 4)], x(2, 3, 4), adj_x=False)
    yield op("BATCH_MATMUL", [x(2, 8, 3), x(2, 4, 8)], x(2, 3, 4), adj_x=True, adj_y=True)
    yield op("BATCH_MATMUL", [w(3, 8), x(2, 8, 4)], x(2, 3, 4), adj_x=False)
    yield op("ADD", [w(4), w(4)], x(4), **_PLAIN)
    yield op("ADD", [x(8, 1, 4), x(1, 1, 8, 1)], x(), **_PLAIN)
    yield op("ADD", [x(0, 4), x(0, 4)], x(0, 4), **_PLAIN)
    yield op("POW", [w(), x()], x())
    yield op("SOFTMAX", [x()], x(), beta=0.5)
    yield op("GELU", [x()], x(), approximate=True)
    yield op("PRELU", [x(), x(4)], x())
    yield op("PRELU", [x(), w(8, 8, 4)], x())
    yield op("CONCATENATION", [x()], x(), axis=0)
    yield op("CONCATENATION", [x(), tensor(dtype, (1, 8, 8, 4), 0.1)], x(2, 8, 8, 4), axis=0)
    for kind, rest in (("RESHAPE", [ints([1, 8, 8, 4])]), ("TRANSPOSE", [ints([0, 2, 1, 3])])):
        yield op(kind, [x(), *rest], tensor(dtype, (1, 8, 8, 4), 0.1))
    yield op("SELECT_V2", [tensor("bool", [4]), x(), w()], x())
    yield op("GATHER", [x(2, 4), tensor("int32", [2, 3])], x(2, 3), axis=1, batch_dims=1)
    yield op("GATHER", [x(9, 4), tensor("int32", [])], x(4), axis=0)
    yield op("GATHER", [w(9, 4), tensor("int32", [1, 3])], x(1, 3, 4), axis=0)
    yield op("GATHER", [x(), tensor("int32", [1, 2, 3])], x(1, 1, 2, 3, 8, 4), axis=1)
    for data, indices, result in (
        ((9, 4), (3, 2), (3,)),
        ((9, 4), (1, 3, 1), (1, 3, 4)),
        ((9, 4), (1, 3, 2), (1, 3)),
        ((9, 4), (1,), (4,)),
        ((2, 9, 4), (1, 3, 3, 2), (1, 3, 3, 4)),
        ((2, 9, 4), (1, 1, 3, 3, 3), (1, 1, 3, 3)),
    ):
        yield op("GATHER_ND", [x(*data), tensor("int32", indices)], x(*result))
        yield op("GATHER_ND", [w(*data), tensor("int32", indices)], x(*result))
    yield op("REVERSE_V2", [x(), ints([1, 2])], x())
    yield op("CUMSUM", [x(), ints(1)], x(), exclusive=True)
    yield op("CUMSUM", [x(), ints(1)], x(), reverse=True)
    yield op("ARG_MAX", [x(), ints([1])], tensor("int32", (1, 8, 4)), output_type=2)
    for shape, update in (((1, 8, 2, 4), (1, 1, 2, 4)), ((8, 4), (1, 4))):
        starts = tensor("int32", [len(shape)])
        yield op("DYNAMIC_UPDATE_SLICE", [x(*shape), x(*update), starts], x(*shape))
    whole = [ints([0] * 4), ints([1, 8, 8, 4]), ints([1] * 4)]
    yield op("STRIDED_SLICE", [x(), *whole], x(8, 8, 4), shrink_axis_mask=1)
    yield op("STRIDED_SLICE", [x(), *whole], x(1, 1, 8, 8, 4), new_axis_mask=1)
    yield op("STRIDED_SLICE", [x(), *whole], x(), ellipsis_mask=1)
    yield op(
        "STRIDED_SLICE", [x(4), *map(ints, ([0], [1], [1]))], tensor(dtype, ()), shrink_axis_mask=1
    )
    yield op("STRIDED_SLICE", [x(4), ints([3]), ints([0]), ints([-1])], x(3), begin_mask=0)
    for parameter in (lambda v: ints(v, "int64"), lambda v: tensor("int32", np.shape(v))):
        yield op("RESHAPE", [x(), parameter([256])], x(256))
        yield op("TRANSPOSE", [x(), parameter([0, 2, 1, 3])], x())
        yield op("TILE", [x(), parameter([2, 1, 1, 1])], x(2, 8, 8, 4))
        yield op("BROADCAST_TO", [x(4), parameter([1, 8, 8, 4])], x())
        yield op("PAD", [x(4), parameter([[1, 1]])], x(6))
        yield op("MIRROR_PAD", [x(4), parameter([[1, 1]])], x(6), mode=0)
        yield op("SLICE", [x(4), parameter([0]), parameter([2])], x(2))
        yield op("STRIDED_SLICE", [x(4), *map(parameter, ([0], [2], [1]))], x(2), begin_mask=0)
        yield op("SUM", [x(), parameter([1, 2])], x(1, 4), keep_dims=False)
        yield op("ARG_MAX", [x(), parameter(1)], tensor("int32", (1, 8, 4)), output_type=2)
        yield op("CUMSUM", [x(), parameter(1)], x(), exclusive=False)
        yield op("REVERSE_V2", [x(), parameter([1])], x())
        yield op("SPLIT_V", [x(6), parameter([2, 4]), ints(0)], x(2), x(4), num_splits=2)
        yield op("RESIZE_BILINEAR", [x(), parameter([8, 8])], x(), align_corners=False)
