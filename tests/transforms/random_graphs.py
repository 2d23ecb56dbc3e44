"""Random chains of ops at any rank. Each step adds an op that reads `x`, and returns its result."""

import math

import numpy as np

from tac_opt.model import Op, Tensor
from tac_opt.transforms.versions import needed_version
from testkit.graphs import Graph


def table(values):
    return Tensor.constant("table", np.int32(values))


def any_axis(r, x):
    return r.randrange(len(x.shape))


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def operand(r, g, shape, dtype):
    if r.random() < 0.5:
        return g.input(shape, dtype)
    return (
        g.weights(shape, dtype, 0.05) if dtype != "int32" else table(g.weights(shape).values() * 9)
    )


def reshape(r, g, x):
    sizes, left = [1] * len(x.shape), x.elements
    for prime in range(2, 100):
        while left % prime == 0:
            sizes[any_axis(r, x)] *= prime
            left //= prime
    sizes[0] *= left
    return g.op("RESHAPE", x, table(sizes), shape=sizes)


def transpose(r, g, x):
    order = r.sample(range(len(x.shape)), len(x.shape))
    return g.op("TRANSPOSE", x, table(order), shape=[x.shape[axis] for axis in order])


def slice_(r, g, x):
    begin = [r.choice([0, r.randrange(size)]) for size in x.shape]
    sizes = [size - first for size, first in zip(x.shape, begin, strict=True)]
    return g.op("SLICE", x, table(begin), table(sizes), shape=sizes)


def strided_slice(r, g, x):
    steps = [r.choice([1, 1, 2]) for _ in x.shape]
    begin = [r.choice([0, r.randrange(size)]) for size in x.shape]
    shape = [len(range(*ends)) for ends in zip(begin, x.shape, steps, strict=True)]
    return g.op("STRIDED_SLICE", x, table(begin), table(x.shape), table(steps), shape=shape)


def split(r, g, x):
    axis = any_axis(r, x)
    count = x.shape[axis] if x.shape[axis] < 4 else 1
    shape = resized(x.shape, axis, x.shape[axis] // count)
    name = f"piece{len(g.subgraph.ops)}"
    pieces = [Tensor(f"{name}_{n}", x.dtype, shape, x.quantization) for n in range(count)]
    g.subgraph.ops.append(Op("SPLIT", (table(axis), x), (*pieces,), {"num_splits": count}))
    return r.choice(pieces)


def concatenation(r, g, x):
    axis, size = any_axis(r, x), r.randint(1, 2)
    parts = r.sample([x, operand(r, g, resized(x.shape, axis, size), x.dtype)], 2)
    shape = resized(x.shape, axis, x.shape[axis] + size)
    return g.op("CONCATENATION", *parts, shape=shape, axis=axis)


def repack(r, g, x):
    axis, name = any_axis(r, x), f"layer{len(g.subgraph.ops)}"
    count, shape = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]
    if count > 4:
        return x
    layers = [Tensor(f"{name}_{n}", x.dtype, shape, x.quantization) for n in range(count)]
    g.subgraph.ops.append(Op("UNPACK", (x,), (*layers,), {"num": count, "axis": axis}))
    axis = any_axis(r, x)
    packed = (*shape[:axis], count, *shape[axis:])
    return g.op("PACK", *layers[::-1], shape=packed, axis=axis, values_count=count)


def pad(r, g, x):
    if len(x.shape) > 5:  # the CPU has no such kernel
        return reverse(r, g, x)
    rows = np.array([[r.random() < 0.25 for _ in "ab"] for _ in x.shape])
    return g.op("PAD", x, table(rows), shape=(rows.sum(1) + x.shape).tolist())


def tile(r, g, x):
    repeats = [r.choice([1, 1, 2]) for _ in x.shape]
    return g.op("TILE", x, table(repeats), shape=np.multiply(repeats, x.shape).tolist())


def broadcast_to(r, g, x):
    shape = [r.randint(1, 3) if size == 1 else size for size in x.shape]
    return g.op("BROADCAST_TO", x, table(shape), shape=shape)


def reverse(r, g, x):
    return g.op("REVERSE_V2", x, table([any_axis(r, x)]))


def gather(r, g, x):
    axis = any_axis(r, x)
    picks = r.choices(range(x.shape[axis]), k=r.randint(1, 3))
    return g.op("GATHER", x, table(picks), shape=resized(x.shape, axis, len(picks)), axis=axis)


def broadcast_shape(r, shape):
    return [r.choice([size, 1]) for size in shape[r.choice([0, r.randint(0, len(shape))]) :]]


def binary(r, g, x):
    pair = r.sample([x, operand(r, g, broadcast_shape(r, x.shape), x.dtype)], 2)
    return g.op(r.choice(["ADD", "MUL", "SUB", "MAXIMUM"]), *pair, shape=x.shape)


def select(r, g, x):
    shape = broadcast_shape(r, x.shape) or [1]
    mask = g.op("GREATER", g.input(shape), g.weights([1]), dtype="bool")
    if r.random() < 0.5:
        g.subgraph.ops.pop(), g.subgraph.inputs.pop()
        mask = Tensor.constant("mask", g.random.random(shape) > 0.5)
    pair = r.sample([x, operand(r, g, broadcast_shape(r, x.shape), x.dtype)], 2)
    return g.op("SELECT_V2", mask, *pair, shape=x.shape, dtype=x.dtype)


def reduction(r, g, x):
    axes = {any_axis(r, x) for _ in range(r.randint(1, 3))}
    keeps = len(axes) > 1 or len(x.shape) == 1 or r.random() < 0.7
    shape = np.empty(x.shape).sum((*axes,), keepdims=keeps).shape
    kind = r.choice(["SUM", "REDUCE_MAX", *["MEAN"] * (x.dtype == "float32")])
    return g.op(kind, x, table([*axes]), shape=shape, keep_dims=keeps)


def matmul(r, g, x):
    if len(x.shape) < 2:
        return x
    columns, batch = r.randint(1, 3), broadcast_shape(r, x.shape[:-2])
    right = operand(r, g, (*batch, x.shape[-1], columns), x.dtype)
    return g.op("BATCH_MATMUL", x, right, shape=(*x.shape[:-1], columns))


def fully_connected(r, g, x):
    channels = r.randint(1, 4)
    weights, bias = g.weights([channels, x.shape[-1]]), g.weights([channels])
    shape = (*x.shape[:-1], channels)
    return g.op("FULLY_CONNECTED", x, weights, bias, shape=shape, keep_num_dims=True)


def softmax(r, g, x):
    return g.op("SOFTMAX", x, beta=1.0)


def cumsum(r, g, x):
    return g.op("CUMSUM", x, table(any_axis(r, x)))


MOVES = [reshape, transpose, transpose, slice_, strided_slice, split, concatenation, repack]
MOVES += [pad, tile, broadcast_to, reverse, gather]
ARITHMETIC = [binary, binary, select, reduction, matmul, fully_connected, softmax, cumsum]


def random_chain(r, steps, count, rank, dtype="float32", sizes=(1, 2, 3)):
    """The inputs and outputs may be above any limit on rank too."""
    g = Graph(seed=r.getrandbits(32))
    x = g.input(r.choices(sizes, k=rank), dtype)
    for _ in range(count):
        x = r.choice(steps if math.prod(x.shape) < 5000 else [slice_])(r, g, x)
    for op in g.subgraph.ops:
        op.version = needed_version(op)
    return g


def random_inputs(graph):
    """Integers are small, so that sums and products of them do not overflow."""
    random = np.random.default_rng(0)
    return [
        np.asarray(random.normal(0, 1 if t.dtype == "float32" else 20, t.shape)).astype(t.dtype)
        for t in graph.inputs
    ]
