"""Small models for tests."""

import numpy as np

from tac_opt.model import Model, Op, Quantization, Subgraph, Tensor
from tac_opt.tflite.writer import model_bytes


def quantization_for(dtype, scale=0.05):
    zero_points = {"int8": 0, "uint8": 128, "int16": 0}
    return Quantization.of(scale, zero_points[dtype]) if dtype in zero_points else None


class Graph:
    def __init__(self, name="main", seed=0):
        self.subgraph = Subgraph(name, [], [], [])
        self.random = np.random.default_rng(seed)

    def input(self, shape, dtype="float32", name=None, quantization=None):
        name = name or f"input{len(self.subgraph.inputs)}"
        tensor = Tensor(name, dtype, tuple(shape), quantization or quantization_for(dtype))
        self.subgraph.inputs.append(tensor)
        return tensor

    def ints(self, *values):
        return Tensor.constant("ints", np.array(values, np.int32))

    def weights(self, shape, dtype="float32", scale=0.01):
        if dtype == "float32":
            values = self.random.normal(0, scale * 30, shape)
        else:
            values = self.random.integers(-100, 100, shape) + 128 * (dtype == "uint8")
        quantization = (
            Quantization.of(scale) if dtype == "int32" else quantization_for(dtype, scale)
        )
        return Tensor.constant("weights", np.asarray(values).astype(dtype), quantization)

    def op(self, kind, *inputs, shape=None, dtype=None, name=None, quantization=None, **options):
        first = inputs[0]
        dtype = dtype or first.dtype
        if quantization is None:
            quantization = first.quantization if dtype == first.dtype else quantization_for(dtype)
        name = name or f"{kind.lower()}{len(self.subgraph.ops)}"
        output = Tensor(name, dtype, tuple(first.shape if shape is None else shape), quantization)
        self.subgraph.ops.append(Op(kind, inputs, (output,), options))
        return output

    def conv(self, x, channels, size=3, bias=True, **options):
        weights = self.weights((channels, size, size, x.shape[3]), x.dtype, 0.002)
        inputs = [x, weights, None]
        if bias and x.quantization:
            inputs[2] = self.weights((channels,), "int32", x.quantization.scales[0] * 0.002)
        elif bias:
            inputs[2] = self.weights((channels,))
        shape = (*x.shape[:3], channels)
        return self.op("CONV_2D", *inputs, shape=shape, stride_h=1, stride_w=1, **options)

    def finish(self, *outputs):
        """By default, the outputs are the results that no op reads."""
        ops = self.subgraph.ops
        read = {tensor for op in ops for tensor in op.inputs}
        unread = [tensor for op in ops for tensor in op.outputs if tensor not in read]
        self.subgraph.outputs = list(outputs) or unread
        return self.subgraph

    def save(self, folder, *outputs):
        return save(Model([self.finish(*outputs)]), folder)


def save(model, folder, name="input.tflite"):
    path = folder / name
    path.write_bytes(model_bytes(model))
    return path


def chain(folder, *kinds, shape=(1000,), dtype="float32", names=()):
    """One unary op after another. Under the tac profile the GPU runs ABS and lacks NEG."""
    graph = Graph()
    x = graph.input(shape, dtype)
    for position, kind in enumerate(kinds):
        x = graph.op(kind, x, name=names[position] if names else None)
    return graph.save(folder)


def convolutions(folder, count, shape=(1, 8, 8, 64), dtype="float32"):
    """A chain of equal ones."""
    graph = Graph()
    x = graph.input(shape, dtype)
    for _ in range(count):
        x = graph.conv(x, shape[3])
    return graph.save(folder)


def random_graph(random, op_count):
    """A runnable mix of float and int8 ops, with fan-out, on tensors of very different sizes."""
    graph = Graph()
    shapes = [(1, 1), (150, 1), (1, 90), (150, 90)]
    pool = [
        graph.input(random.choice(shapes), random.choice(["float32", "int8"]))
        for _ in range(random.randint(1, 3))
    ]
    for _ in range(op_count):
        x = random.choice(pool[-3:])
        y = random.choice([tensor for tensor in pool if tensor.dtype == x.dtype])
        kind = random.choice(["ADD", "MUL", "SUB", "MAXIMUM", "ABS", "SQUARED_DIFFERENCE", "cast"])
        if kind == "cast":
            kind, dtype = ("DEQUANTIZE", "float32") if x.quantization else ("QUANTIZE", "int8")
            pool.append(graph.op(kind, x, dtype=dtype))
        elif kind == "ABS":
            pool.append(graph.op(kind, x))
        else:
            pool.append(graph.op(kind, x, y, shape=np.broadcast_shapes(x.shape, y.shape)))
    graph.finish()
    graph.subgraph.outputs = list(dict.fromkeys([*graph.subgraph.outputs, random.choice(pool)]))
    return graph.subgraph


def install_plugin(folder, monkeypatch, group, entries):
    """Registers entry points as an installed package would."""
    (folder / "plugin-1.dist-info").mkdir()
    (folder / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder / "plugin-1.dist-info/entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(folder)
