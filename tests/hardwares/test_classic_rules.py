"""The classic GPU delegate's rules: what it claims, and what it then gets wrong."""

from dataclasses import replace

import numpy as np
import pytest

from tac_opt.backends.claims import stock_device, takes, unwary
from tac_opt.graph.annotations import annotate
from tac_opt.model import Model, Op, Tensor
from testkit.graphs import Graph
from tests.hardwares.single_ops import IMAGE, constant, int8, ints, op, tensor

RIGHT, WRONG, UNCLAIMED = "right", "claimed, and fails or is wrong", "not claimed"
STRIDES = {"stride_h": 1, "stride_w": 1}
DEVICES = {name: stock_device(name) for name in ("gpu-delegate", "gpu-delegate-opengl")}
CLAIMS = {name: unwary(device) for name, device in DEVICES.items()}


def verdict(subject, rule_set="gpu-delegate"):
    if takes(DEVICES[rule_set], subject):
        return RIGHT
    return WRONG if takes(CLAIMS[rule_set], subject) else UNCLAIMED


def binary(kind, left, right):
    return op(kind, left, right, to=tensor(np.broadcast_shapes(left.shape, right.shape)))


def matmul(left, right, **options):
    shape = (np.empty(left.shape) @ np.empty(right.shape)).shape
    return op("BATCH_MATMUL", left, right, to=tensor(shape), **options)


def mean(shape, axes, keep=False):
    result = tensor(np.zeros(shape).sum(axes, keepdims=keep).shape)
    return op("MEAN", tensor(shape), ints(*axes), to=result, keep_dims=keep)


def dense(shape, result, weights=None, version=1):
    weights = weights or constant([result[-1], shape[-1]])
    return op("FULLY_CONNECTED", tensor(shape), weights, to=tensor(result), version=version)


def conv(weights, kind="CONV_2D", channels=4, **options):
    result = tensor([*IMAGE[:3], weights.shape[0 if kind == "CONV_2D" else 3]])
    return op(kind, tensor([*IMAGE[:3], channels]), weights, to=result, **STRIDES, **options)


def depthwise(channels, multiplier):
    weights = constant([1, 3, 3, channels * multiplier])
    return conv(weights, "DEPTHWISE_CONV_2D", channels, depth_multiplier=multiplier)


def pad(shape, rows, value=None):
    result = tensor(np.add(shape, np.sum(rows, axis=1)).tolist())
    values = [Tensor.constant("value", np.float32(value))] * (value is not None)
    return op("PADV2" if values else "PAD", tensor(shape), ints(*rows), *values, to=result)


def select(condition, branch):
    return op("SELECT_V2", condition, constant([1]), branch, to=tensor(branch.shape))


def unpacked(shape, version):
    weights = tensor(shape)
    weights.weight_op = Op("DEQUANTIZE", (constant(shape, "int8"),), (weights,), version=version)
    return weights


def cell(**options):
    gates = tuple(tensor([1, size]) for size in (4, 4, 8, 16))
    options |= {"kernel_type": 1, "fused_activation_function": 4}
    return Op("LSTM", (tensor([1, 4]),), gates, options, version=2)


def resize(size):
    return op("RESIZE_BILINEAR", tensor(), ints(size, size), to=tensor([1, size, size, 4]))


ROWS, NONE = tensor([1, 8, 4]), [0, 0]
# Each op, with the verdicts on OpenCL and on OpenGL.
CASES = {
    "mean of an image": (mean(IMAGE, (1, 2)), RIGHT, RIGHT),
    "mean that keeps its axes": (mean([1, 8, 4], (2,), keep=True), RIGHT, WRONG),
    "mean whose other axes move": (mean([1, 8, 4], (2,)), WRONG, WRONG),
    "dense layer on tokens": (dense([1, 8, 4], [1, 8, 5]), RIGHT, RIGHT),
    "dense layer on a batch": (dense([8, 4], [8, 5]), RIGHT, WRONG),
    "dense layer that merges axes": (dense([1, 8, 4], [8, 5]), WRONG, WRONG),
    "the same with computed weights": (dense([1, 8, 4], [8, 5], tensor([5, 4])), RIGHT, WRONG),
    "dense layer of a late version": (dense([1, 4], [1, 5], version=12), UNCLAIMED, UNCLAIMED),
    "dequantized dense weights": (dense([1, 4], [1, 5], unpacked([5, 4], 2)), WRONG, WRONG),
    "dequantized filters": (conv(unpacked([4, 1, 1, 4], 2)), RIGHT, WRONG),
    "filters behind a late DEQUANTIZE": (conv(unpacked([4, 1, 1, 4], 5)), WRONG, WRONG),
    "groups": (conv(constant([4, 1, 1, 2])), RIGHT, WRONG),
    "groups of one channel": (conv(constant([4, 3, 3, 1])), RIGHT, RIGHT),
    "multiplier of one channel": (depthwise(1, 2), RIGHT, RIGHT),
    "multiplier of several": (depthwise(4, 2), WRONG, WRONG),
    "ranks 3 and 2": (binary("ADD", ROWS, tensor([8, 4])), UNCLAIMED, UNCLAIMED),
    "the same in a SUB": (binary("SUB", ROWS, tensor([8, 4])), WRONG, WRONG),
    "computed vector": (binary("MUL", ROWS, tensor([4])), WRONG, WRONG),
    "constant vector": (binary("MUL", ROWS, constant([4])), RIGHT, RIGHT),
    "constant along a batch": (binary("MUL", tensor([8, 4]), constant([8, 1])), WRONG, WRONG),
    "constant image": (binary("DIV", tensor(), constant(IMAGE)), RIGHT, WRONG),
    "column second": (binary("ADD", ROWS, tensor([1, 8, 1])), RIGHT, WRONG),
    "column first": (binary("ADD", tensor([1, 8, 1]), ROWS), WRONG, WRONG),
    "column first in a MUL": (binary("MUL", tensor([1, 8, 1]), ROWS), RIGHT, WRONG),
    "row first": (binary("ADD", tensor([1, 1, 4]), ROWS), RIGHT, RIGHT),
    "batch first": (binary("ADD", tensor([2, 8, 4]), ROWS), WRONG, WRONG),
    "batch second": (binary("ADD", ROWS, tensor([2, 8, 4])), RIGHT, WRONG),
    "constant that enlarges": (binary("ADD", tensor([1, 1, 4]), constant([1, 8, 4])), WRONG, WRONG),
    "batches of matrices": (matmul(tensor([2, 3, 4]), tensor([2, 4, 5])), RIGHT, WRONG),
    "plain matrices": (matmul(tensor([3, 4]), tensor([4, 5])), WRONG, WRONG),
    "broadcast matrices": (matmul(tensor([2, 3, 4]), tensor([1, 4, 5])), WRONG, WRONG),
    "transposed matrix": (matmul(ROWS, constant([4, 4]), adj_y=True), WRONG, WRONG),
    "constant matrix": (matmul(ROWS, constant([4, 4])), RIGHT, RIGHT),
    "floor": (op("FLOOR", tensor()), WRONG, RIGHT),
    "steep leak": (op("LEAKY_RELU", tensor(), alpha=2.0), WRONG, WRONG),
    "float16 tensor": (op("ABS", tensor(dtype="float16")), WRONG, WRONG),
    "int8 without a scale": (op("ABS", replace(int8(), quantization=None)), WRONG, WRONG),
    "power": (binary("POW", tensor(), constant([])), RIGHT, WRONG),
    "log": (op("LOG", tensor()), RIGHT, WRONG),
    "padded image": (pad(IMAGE, [NONE, [1, 1], NONE, NONE]), RIGHT, RIGHT),
    "padded rows": (pad([1, 8, 4], [NONE, [1, 1], NONE]), RIGHT, WRONG),
    "padded batch of rows": (pad([2, 8, 4], [NONE, [1, 1], NONE]), WRONG, WRONG),
    "padding of ones": (pad(IMAGE, [NONE, [1, 1], NONE, NONE], 1), RIGHT, WRONG),
    "padding of a tiny value": (pad(IMAGE, [NONE, [1, 1], NONE, NONE], 1e-8), WRONG, WRONG),
    "ones after three channels": (pad([1, 8, 8, 3], [NONE] * 3 + [[0, 2]], 1), WRONG, WRONG),
    "condition for each pixel": (
        select(tensor([1, 8, 1], "bool"), tensor([1, 8, 5])),
        RIGHT,
        WRONG,
    ),
    "the same for four channels": (select(tensor([1, 8, 1], "bool"), ROWS), WRONG, WRONG),
    "stored condition": (select(constant([1, 8, 4], "bool"), ROWS), WRONG, WRONG),
    "branch of rank 2": (select(tensor([2, 2], "bool"), tensor([2, 2])), UNCLAIMED, UNCLAIMED),
    "stored batch as a branch": (select(tensor([1], "bool"), constant([2, 2, 2])), WRONG, WRONG),
    "running sum of a batch": (op("CUMSUM", tensor([8, 4]), ints(0)), WRONG, WRONG),
    "negative axis of a transpose": (op("TRANSPOSE", tensor([4, 4]), ints(-1, 0)), WRONG, WRONG),
    "transpose": (op("TRANSPOSE", tensor(), ints(0, 2, 1, 3)), RIGHT, WRONG),
    "split": (op("SPLIT", ints(3), tensor(), to=tensor(), num_splits=1), RIGHT, UNCLAIMED),
    "stored table": (op("GATHER", constant([4, 4]), tensor([4], "int32")), WRONG, WRONG),
    "joined constant": (op("CONCATENATION", tensor(), constant(IMAGE)), RIGHT, WRONG),
    "larger image": (resize(16), RIGHT, RIGHT),
    "smaller image": (resize(4), RIGHT, WRONG),
    "basic cell": (cell(), RIGHT, RIGHT),
    "basic cell that clips": (cell(cell_clip=1.0), UNCLAIMED, UNCLAIMED),
}


@pytest.mark.parametrize("name", CASES)
def test_each_backend_has_its_verdict(name):
    subject, *expected = CASES[name]
    assert [verdict(subject, rule_set) for rule_set in DEVICES] == expected


def verdicts(graph):
    annotate(Model([main := graph.finish()]))
    return [verdict(each) for each in main.ops]


@pytest.mark.parametrize(
    ("casts", "readers", "expected"),
    [(1, 1, [RIGHT, RIGHT]), (1, 2, [RIGHT, UNCLAIMED]), (2, 1, [UNCLAIMED, UNCLAIMED])],
)
def test_booleans_pass_only_from_one_op_to_the_next(casts, readers, expected):
    graph = Graph()
    mask = graph.op("LESS", graph.input(IMAGE), graph.weights([]), dtype="bool")
    for numbers in [graph.op("CAST", mask, dtype="float32") for _ in range(casts)]:
        for _ in range(readers):
            graph.op("ABS", numbers)
    assert verdicts(graph)[:2] == expected


@pytest.mark.parametrize(
    ("depth", "floor", "expected"),
    [(-1e4, None, RIGHT), (-1e9, None, WRONG), (-np.inf, -3e38, WRONG), (-np.inf, -1e4, RIGHT)],
)
def test_a_softmax_takes_only_shallow_masks(depth, floor, expected):
    graph = Graph()
    mask = Tensor.constant("mask", np.float32([0, 0, 0, depth]))
    scores = graph.op("ADD", graph.op("TANH", graph.input(IMAGE)), mask)
    if floor:
        scores = graph.op("MAXIMUM", scores, Tensor.constant("floor", np.float32(floor)))
    graph.op("SOFTMAX", scores, beta=1.0)
    assert verdicts(graph)[-1] == expected


@pytest.mark.parametrize(
    ("before", "channels", "expected"),
    [
        ([], 6, RIGHT),
        (["RELU", "TANH"], 6, RIGHT),
        (["LOGISTIC"], 6, WRONG),
        (["LOGISTIC"], 8, RIGHT),
        (["EXP", "RELU"], 6, WRONG),
        (["shift"], 6, WRONG),
        (["LOGISTIC", "conv", "RELU"], 6, RIGHT),
    ],
)
def test_a_padding_of_channels_needs_zeros_in_the_spare_ones(before, channels, expected):
    graph = Graph()
    x = graph.input([1, 4, 4, channels])
    steps = {
        "conv": lambda x: graph.conv(x, channels),
        "shift": lambda x: graph.op("ADD", x, graph.weights([])),
    }
    for kind in before:
        x = steps[kind](x) if kind in steps else graph.op(kind, x)
    amounts = Tensor.constant("amounts", np.int32([[0, 0]] * 3 + [[0, 4]]))
    graph.op("PAD", x, amounts, shape=[1, 4, 4, channels + 4])
    assert verdicts(graph)[-1] == expected
