"""Every rewrite against the op that it replaces, on the real interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import Model, Op, Quantization, Subgraph, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.rewrites import BUILT_IN
from testkit.graphs import Graph

DTYPES = st.sampled_from(["float32", "int8", "uint8", "int32"])
ACTIVATIONS = st.integers(0, 3)


def shapes(least=0, most=4):
    return st.lists(st.integers(1, 4), min_size=least, max_size=most).map(tuple)


def axes(rank):
    return st.integers(-rank, rank - 1)


def several(graph, kind, inputs, shapes, like, **options):
    outputs = tuple(
        Tensor(f"out{n}", like.dtype, shape, like.quantization) for n, shape in enumerate(shapes)
    )
    graph.subgraph.ops.append(Op(kind, inputs, outputs, options))


def pack(draw, g):
    shape, dtype, count = draw(shapes(most=3)), draw(DTYPES), draw(st.integers(1, 3))
    axis = draw(axes(len(shape) + 1))
    parts = [g.input(shape, dtype) for _ in range(count)]
    packed = np.stack([np.empty(shape)] * count, axis).shape
    g.op("PACK", *parts, shape=packed, axis=axis, values_count=count)


def split(draw, g, uneven=False):
    shape = draw(shapes(1))
    axis = draw(axes(len(shape)))
    pieces = draw(shapes(1, 3))
    pieces = pieces if uneven else pieces[:1] * len(pieces)

    def along(size):
        return tuple(size if n == axis % len(shape) else s for n, s in enumerate(shape))

    x = g.input(along(sum(pieces)), draw(DTYPES))
    sizes = g.ints(*pieces[:-1], draw(st.sampled_from([pieces[-1], -1]))) if uneven else None
    inputs = (x, sizes, g.ints(axis)) if uneven else (g.ints(axis), x)
    several(
        g, "SPLIT_V" if uneven else "SPLIT", inputs, map(along, pieces), x, num_splits=len(pieces)
    )


def unpack(draw, g):
    x = g.input(draw(shapes(1)), draw(DTYPES))
    axis = draw(axes(len(x.shape)))
    pieces = [piece.shape for piece in np.moveaxis(np.empty(x.shape), axis, 0)]
    several(g, "UNPACK", (x,), pieces, x, num=len(pieces), axis=axis)


def binary(kind, **options):
    def build(draw, g):
        shape = draw(shapes())
        other = draw(st.sampled_from([shape, shape[1:], (1,) * len(shape)]))
        y = g.weights(other) if draw(st.booleans()) else g.input(other)
        g.op(kind, g.input(shape), y, **{name: draw(values) for name, values in options.items()})

    return build


def slice_(draw, g):
    x = g.input(draw(shapes(1, 3)), draw(DTYPES))
    begin = [draw(st.integers(0, size - 1)) for size in x.shape]
    left = [size - start for size, start in zip(x.shape, begin, strict=True)]
    size = [draw(st.sampled_from([-1, *range(1, most + 1)])) for most in left]
    shape = [most if count < 0 else count for most, count in zip(left, size, strict=True)]
    g.op("SLICE", x, g.ints(*begin), g.ints(*size), shape=shape)


def strided_slice(draw, g):
    x = g.input(draw(shapes(1)), draw(DTYPES))
    masks = {
        f"{n}_mask": draw(st.integers(0, 2 ** len(x.shape) - 1))
        for n in ("begin", "end", "shrink_axis")
    }
    begin = [draw(axes(size)) for size in x.shape]
    end = [
        draw(st.sampled_from([5, start % size + 1]))
        for start, size in zip(begin, x.shape, strict=True)
    ]
    index = []
    for axis, (start, stop) in enumerate(zip(begin, end, strict=True)):
        from_start, to_end, drops = (mask >> axis & 1 for mask in masks.values())
        start = 0 if from_start else start
        index.append(start if drops else slice(start, None if to_end else stop))
    shape = np.empty(x.shape)[tuple(index)].shape
    g.op(
        "STRIDED_SLICE",
        x,
        g.ints(*begin),
        g.ints(*end),
        g.ints(*[1] * len(end)),
        shape=shape,
        **masks,
    )


def concatenation(draw, g):
    shape, dtype = draw(shapes(1, 3)), draw(st.sampled_from(["float32", "int8", "uint8"]))
    axis = draw(axes(len(shape)))
    other = g.weights(shape, dtype, 0.05) if draw(st.booleans()) else g.input(shape, dtype)
    joined = np.concatenate([np.empty(shape)] * 2, axis).shape
    g.op("CONCATENATION", g.input(shape, dtype), other, shape=joined, axis=axis)


def squeeze(draw, g):
    x = g.input(draw(shapes(1)), draw(DTYPES))
    g.op("SQUEEZE", x, shape=np.empty(x.shape).squeeze().shape, squeeze_dims=())


def expand_dims(draw, g):
    x = g.input(draw(shapes(most=3)), draw(DTYPES))
    axis = draw(axes(len(x.shape) + 1))
    g.op("EXPAND_DIMS", x, g.ints(axis), shape=np.expand_dims(np.empty(x.shape), axis).shape)


def fully_connected(draw, g, keep=None):
    dtype = draw(st.sampled_from(["float32", "int8", "uint8"]))
    x, channels = g.input(draw(shapes(2)), dtype), draw(st.integers(1, 5))
    keep = keep or draw(st.booleans())
    # Without keep_num_dims, the input is flattened, and its last axis need not be the depth.
    depth = x.shape[-1] * (1 if keep else draw(st.sampled_from([1, x.shape[-2]])))
    bias = g.weights([channels], *(["int32", 0.05 * 0.01] if x.quantization else []))
    inputs = [x, g.weights([channels, depth], dtype), draw(st.sampled_from([bias, None]))]
    shape = (*x.shape[:-1], channels) if keep else (x.elements // depth, channels)
    options = {"keep_num_dims": keep, "fused_activation_function": draw(ACTIVATIONS)}
    g.op("FULLY_CONNECTED", *inputs, shape=shape, **options)


def conv_without_bias(draw, g):
    x = g.input(draw(shapes(4)))
    g.conv(x, draw(st.integers(1, 4)), bias=False, fused_activation_function=draw(ACTIVATIONS))


def mean(draw, g, rescaled=False):
    x = g.input(draw(shapes(4)), draw(st.sampled_from(["float32", "int8", "uint8"][rescaled:])))
    over, keep = draw(st.sampled_from([(1, 2), (2, 1), (-3, -2)])), draw(st.booleans())
    shape = np.empty(x.shape).sum(over, keepdims=keep).shape
    output = Quantization.of(0.04, x.quantization.zero_points) if rescaled else None
    g.op("MEAN", x, g.ints(*over), shape=shape, quantization=output, keep_dims=keep)


CASES = {
    "LowerPackIntoConcatReshape": pack,
    "SquaredDifference": binary("SQUARED_DIFFERENCE"),
    "UnrollSplit": split,
    "UnrollSplitV": lambda draw, g: split(draw, g, uneven=True),
    "SubToAdd": binary("SUB", fused_activation_function=ACTIVATIONS),
    "EnsureBiasForConv2d": conv_without_bias,
    "PadSlice": slice_,
    "PadConcat": concatenation,
    "FullyConnectedToConv": fully_connected,
    "ReduceMeanToAvgPool": mean,
    "InsertRequantForReduceMean": lambda draw, g: mean(draw, g, rescaled=True),
    "SqueezeToReshape": squeeze,
    "ExpandDimsToReshape": expand_dims,
    "UnrollUnpack": unpack,
    "StridedSliceToSlice": strided_slice,
    "SquareToMul": lambda draw, g: g.op("SQUARE", g.input(draw(shapes()))),
    "FlattenFullyConnected": lambda draw, g: fully_connected(draw, g, keep=True),
}


def run(ops, graph, inputs):
    main = Subgraph("main", with_weight_ops(ops), graph.inputs, graph.outputs)
    return CpuModel(model_bytes(Model([main])))(inputs)


def convolved(op, image):
    """LiteRT's CPU cannot run a convolution without a bias, so numpy is the reference."""
    windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    result = np.einsum("nyxcij,oijc->nyxo", windows, op.inputs[1].values())
    bounds = [(None, None), (0, None), (-1, 1), (0, 6)][op.options["fused_activation_function"]]
    return [np.clip(result, *bounds)]


def assert_equivalent(name, graph, input_shapes):
    (op,), rewrite = graph.ops, BUILT_IN[name]()
    assert rewrite.mismatch(op) is None
    random = np.random.default_rng(0)
    inputs = [
        random_array("int8" if t.dtype == "int32" else t.dtype, shape, random).astype(t.dtype)
        for t, shape in zip(graph.inputs, input_shapes, strict=True)
    ]
    rounds = op.type in ("MEAN", "FULLY_CONNECTED") and op.outputs[0].is_quantized
    reference = convolved(op, *inputs) if op.type == "CONV_2D" else run([op], graph, inputs)
    for actual, expected in zip(run(rewrite.build(op), graph, inputs), reference, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(
            actual.astype(float), expected, rtol=0, atol=1 if rounds else 1e-5
        )


@pytest.mark.parametrize("name", BUILT_IN)
@settings(max_examples=60)
@given(data=st.data())
def test_a_rewrite_computes_the_same(name, data):
    graph = Graph()
    CASES[name](data.draw, graph)
    main = graph.finish()
    assert_equivalent(name, main, [tensor.shape for tensor in main.inputs])


@pytest.mark.parametrize(
    "name", ["FullyConnectedToConv", "FlattenFullyConnected", "PadConcat", "ReduceMeanToAvgPool"]
)
@settings(max_examples=20)
@given(data=st.data())
def test_a_rewrite_keeps_an_open_batch_size_open(name, data):
    graph = Graph()
    CASES[name](data.draw, graph)
    main = graph.finish()
    (op,) = main.ops
    if op.type == "CONCATENATION":
        assume(len(main.inputs) == 2 and op.options["axis"] % len(op.outputs[0].shape))
    for tensor in [*main.inputs, *main.outputs]:
        tensor.shape_signature = (-1, *tensor.shape[1:])
    assert_equivalent(name, main, [(2 * t.shape[0], *t.shape[1:]) for t in main.inputs])


def open_sized(g, shape):
    return replace(g.input([abs(size) for size in shape]), shape_signature=tuple(shape))


@pytest.mark.parametrize(
    ("name", "build", "reason"),
    [
        (
            "SubToAdd",
            lambda g: g.op("SUB", g.input([2], "int32"), g.input([2], "int32")),
            "float32",
        ),
        (
            "SquaredDifference",
            lambda g: g.op("SQUARED_DIFFERENCE", *[g.input([2], "int8")] * 2),
            "float32",
        ),
        ("EnsureBiasForConv2d", lambda g: g.conv(g.input([1, 2, 2, 2]), 2), "has a bias"),
        (
            "EnsureBiasForConv2d",
            lambda g: g.conv(g.input([1, 2, 2, 2], "int8"), 2, bias=False),
            "float",
        ),
        (
            "PadSlice",
            lambda g: g.op("SLICE", g.input([2] * 4), g.ints(0, 0, 0, 0), g.ints(2, 2, 2, 2)),
            "rank",
        ),
        (
            "PadSlice",
            lambda g: g.op("SLICE", g.input([2]), g.input([1], "int32"), g.ints(2)),
            "constants",
        ),
        (
            "PadConcat",
            lambda g: g.op("CONCATENATION", open_sized(g, [-1, -1]), axis=0),
            "not fixed",
        ),
        ("UnrollSplit", lambda g: g.op("SPLIT", g.input([], "int32"), g.input([4])), "axis"),
        (
            "LowerPackIntoConcatReshape",
            lambda g: g.op("PACK", g.input([2]), shape=[1, 2], axis=2),
            "axis",
        ),
        (
            "ReduceMeanToAvgPool",
            lambda g: g.op("MEAN", g.input([1, 2, 2, 2]), g.ints(1, 3)),
            "height",
        ),
        (
            "ReduceMeanToAvgPool",
            lambda g: g.op(
                "MEAN", g.input([1, 2, 2, 2], "int8"), g.ints(1, 2), quantization=Quantization.of(1)
            ),
            "differently",
        ),
        (
            "InsertRequantForReduceMean",
            lambda g: g.op("MEAN", g.input([2], "int8"), g.ints(0)),
            "share",
        ),
        (
            "FullyConnectedToConv",
            lambda g: g.op("FULLY_CONNECTED", g.input([1, 2]), g.weights([2, 2], "int8")),
            "hybrid",
        ),
        (
            "StridedSliceToSlice",
            lambda g: g.op("STRIDED_SLICE", g.input([4]), g.ints(0), g.ints(4), g.ints(2)),
            "dense",
        ),
    ],
)
def test_cases_that_must_not_match(name, build, reason):
    graph = Graph()
    build(graph)
    assert reason in BUILT_IN[name]().mismatch(graph.subgraph.ops[0])
