"""Models with the large and small values that training leaves, and that float16 cannot hold."""

from random import Random

import numpy as np

from tac_opt.model import Model, Tensor
from testkit.graphs import Graph

TOKENS, WIDTH = 8, 16
SHAPE, ROW = (1, TOKENS, WIDTH), (1, TOKENS, 1)
LEAST = float(np.finfo(np.float32).min)


def number(value):
    return Tensor.constant("number", np.array(value, np.float32))


def dense(graph, x, gain=1.0, outlier=1.0, **options):
    """Its first channel is so many times as large as the others."""
    weights = graph.random.normal(0, gain / np.sqrt(x.shape[-1]), (WIDTH, x.shape[-1]))
    weights[0] *= outlier
    bias = number(graph.random.normal(0, 0.1 * min(gain, 1), WIDTH))
    shape = (*x.shape[:-1], WIDTH)
    return graph.op(
        "FULLY_CONNECTED", x, number(weights), bias, shape=shape, keep_num_dims=True, **options
    )


def norm(graph, x, r, epsilon=1e-5):
    """In one of the spellings that converters give."""
    row, axis = (*x.shape[:-1], 1), graph.ints(len(x.shape) - 1)
    if r.random() < 0.5:
        mean = graph.op("MEAN", x, axis, shape=row, keep_dims=True)
        squares, x = graph.op("SQUARED_DIFFERENCE", x, mean), graph.op("SUB", x, mean)
    else:
        kind = r.choice(["SQUARE", "MUL", "POW"])
        squares = graph.op(kind, x, *{"MUL": [x], "POW": [number(2)]}.get(kind, []))
    kind, keeps = r.choice(["MEAN", "SUM"]), r.random() < 0.5
    variance = graph.op(kind, squares, axis, shape=row if keeps else row[:-1], keep_dims=keeps)
    if kind == "SUM":
        scaling, factor = r.choice([("MUL", 1 / x.shape[-1]), ("DIV", x.shape[-1])])
        variance = graph.op(scaling, variance, number(factor))
    variance = graph.op(r.choice(["ADD", "MAXIMUM"]), variance, number(epsilon))
    root = graph.op(kind := r.choice(["RSQRT", "SQRT"]), variance)
    root = root if keeps else graph.op("RESHAPE", root, graph.ints(*row), shape=row)
    return graph.op("MUL" if kind == "RSQRT" else "DIV", x, root)


def attention(graph, x, mask=None):
    queries, keys = dense(graph, x, 0.5), dense(graph, x, 0.5)
    scores = graph.op("BATCH_MATMUL", queries, keys, shape=(1, TOKENS, TOKENS), adj_y=True)
    weights = graph.op("SOFTMAX", mask(scores) if mask else scores, beta=1.0)
    return graph.op("BATCH_MATMUL", weights, dense(graph, x), shape=SHAPE)


def random_model(seed, has_outliers):
    """Residual blocks and plain layers. With outliers, it is the same function of inputs near 1,
    or a like one, whose values pass 65,504 or fall below 2^-14 on the way."""
    r, graph = Random(seed), Graph(seed=seed)
    x = dense(graph, graph.input(SHAPE))
    count = r.randint(2, 4)
    planted = {r.randrange(count), r.randrange(count)} if has_outliers else ()
    for block in range(count):
        kind, is_planted = r.choice(["residual", "detour", "gate", "pool"]), block in planted
        large = r.choice([3e5, 1e6, 1e-7, 1e-8]) if is_planted else 1.0
        if kind == "residual":
            branch = attention(graph, x) if r.random() < 0.5 else graph.op("GELU", dense(graph, x))
            x = graph.op("ADD", x, dense(graph, branch, 3000.0 if is_planted else 1.0, 2.0))
            x = graph.op("MUL", norm(graph, x, r), number(graph.random.uniform(0.5, 1.5, WIDTH)))
        elif kind == "detour":
            hidden = dense(graph, x, large, fused_activation_function=r.choice([0, 1]))
            hidden = graph.op("TRANSPOSE", hidden, graph.ints(1, 0, 2), shape=(TOKENS, 1, WIDTH))
            hidden = graph.op("RESHAPE", graph.op("ABS", hidden), graph.ints(*SHAPE), shape=SHAPE)
            x = graph.op("TANH", dense(graph, hidden, 1 / large))
        elif kind == "gate":
            halves = [dense(graph, x, large**0.5) for _ in range(2)]
            x = graph.op("TANH", dense(graph, graph.op("MUL", *halves), 1 / large))
        else:
            grown = graph.op("MUL", graph.op("LOGISTIC", x), number(large))
            total = graph.op("SUM", grown, graph.ints(1), shape=(1, 1, WIDTH), keep_dims=True)
            x = graph.op("ADD", x, graph.op("MUL", total, number(1 / (large * TOKENS))))
    return Model([graph.finish()])


def save_samples(folder, count=16, seed=0, **makers):
    """By input, a function from a generator to one sample; by default, normal values of SHAPE."""
    random, path = np.random.default_rng(seed), folder / f"samples{seed}.npz"
    makers = makers or {"input0": lambda random: random.normal(size=SHAPE).astype(np.float32)}
    arrays = {name: np.stack([make(random) for _ in range(count)]) for name, make in makers.items()}
    np.savez(path, **arrays)
    return path
