"""Small models of situations from public bug reports. Each docstring names its report."""

from tac_opt.model import Tensor
from testkit.graphs import Graph

IMAGE = (1, 64, 64, 32)


def refused(graph, x):
    """An op that neither the GPU delegate nor the Edge TPU runs, in any form."""
    return graph.op("ROUND", x, name=f"refused{len(graph.subgraph.ops)}")


def convs(graph, x, count, channels=32):
    for _ in range(count):
        x = graph.conv(x, channels)
    return x


def heavy_then_many_cheap():
    """google-ai-edge/LiteRT#66"""
    graph = Graph()
    x = refused(graph, convs(graph, graph.input(IMAGE), 3, channels=64))
    for _ in range(8):
        x = graph.op("RELU", x)
    return graph


def convolutions_between_refused_ops():
    """google-coral/edgetpu#342"""
    graph = Graph()
    x = graph.input((1, 32, 32, 16), "int8")
    for _ in range(10):
        x = refused(graph, graph.conv(x, 16))
    return graph


def small_int8_network():
    """tensorflow/tensorflow#48407"""
    graph = Graph()
    convs(graph, graph.input((1, 28, 28, 4), "int8"), 3, channels=16)
    return graph


def cheap_op_on_large_tensors():
    """tensorflow/tensorflow#47859"""
    graph = Graph()
    graph.op("ADD", graph.input((1, 1024, 1024, 4)), graph.input((1, 1024, 1024, 4)))
    return graph


def float16_weights():
    """ARM-software/armnn#719"""
    graph = Graph()
    x = graph.input(IMAGE)
    for _ in range(3):
        x = graph.conv(x, 32)
        conv = graph.subgraph.ops.pop()
        halves = [Tensor.constant("half", t.values().astype("float16")) for t in conv.inputs[1:]]
        conv.inputs = (
            conv.inputs[0],
            *(graph.op("DEQUANTIZE", t, dtype="float32") for t in halves),
        )
        graph.subgraph.ops.append(conv)
    return graph


def detector_with_one_refused_head():
    """google-coral/edgetpu#601"""
    graph = Graph()
    features = convs(graph, graph.input((1, 32, 32, 64), "int8"), 3, channels=64)
    refused(graph, graph.conv(features, 8, name="head0"))
    graph.conv(features, 8, name="head1")
    graph.conv(features, 8, name="head2")
    return graph


def one_early_refused_op():
    """google-coral/edgetpu#461"""
    graph = Graph()
    x = graph.op("LEAKY_RELU", graph.conv(graph.input(IMAGE, "int8"), 32), name="early", alpha=0.1)
    convs(graph, x, 4)
    return graph


def reshape_to_a_computed_shape():
    """tensorflow/tensorflow#48553"""
    graph = Graph()
    x = convs(graph, graph.input(IMAGE), 4)
    graph.op("RESHAPE", x, graph.input([2], "int32"), shape=(4096, 32), name="flat")
    return graph


def sum_that_overflows():
    """google-ai-edge/LiteRT#9249"""
    graph = Graph()
    x = convs(graph, graph.input(IMAGE), 4)
    convs(graph, graph.op("SUM", x, graph.ints(3), shape=(1, 64, 64, 1), keep_dims=True), 4)
    return graph


def blocks_with_one_refused_op_each():
    """google-ai-edge/LiteRT#5141"""
    graph = Graph()
    x = graph.input(IMAGE)
    for depth in (2, 5, 1, 4, 3):
        x = refused(graph, convs(graph, x, depth))
    return graph
