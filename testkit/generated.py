"""Large made-up models, and made-up data."""

import sys
import zlib
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from tac_opt.model import Buffer, Model, Op, Subgraph, Tensor
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes

# Sizes at which, under the tac profile, moving a tensor costs about what an op does.
SIZES = (4_000, 12_000, 25_000, 60_000)
UNARY = ("ABS", "TANH", "NEG", "FLOOR", "ROUND")
BINARY = ("ADD", "MUL", "MAXIMUM", "FLOOR_MOD", "SQUARED_DIFFERENCE")


def generated_model(op_count: int, reach: int = 8, seed: int = 0) -> Model:
    """Each op reads the one before it, and most also read one of the last `reach`.

    Those skip edges overlap, so that no single tensor cuts the graph in two.
    """
    random = Random(seed)
    tensors, ops = [Tensor("input", "float32", (1, SIZES[0]))], []
    for number in range(op_count):
        inputs = [tensors[-1]]
        if random.random() < 0.7:
            inputs.append(random.choice(tensors[-reach:-1] or tensors))
        tensors.append(Tensor(f"layer_{number}", "float32", (1, random.choice(SIZES))))
        kind = random.choice(BINARY if inputs[1:] else UNARY)
        ops.append(Op(kind, tuple(inputs), (tensors[-1],)))
    return Model([Subgraph("main", ops, tensors[:1], tensors[-1:])])


def _weights(layer: int, width: int) -> memoryview:
    values = np.random.default_rng(layer).random(width * width, np.float32) - np.float32(0.5)
    return memoryview(values * np.float32((12 / width) ** 0.5)).cast("B")


def layered_model(layers: int, width: int, outside: bool = True) -> Model:
    """Fully connected layers, whose weights are made only as they are written."""
    tensors, ops = [Tensor("input", "float32", (1, width))], []
    for layer in range(layers):
        data = Buffer(4 * width * width, partial(_weights, layer, width), outside)
        weights = Tensor(f"weights_{layer}", "float32", (width, width), data=data)
        tensors.append(Tensor(f"layer_{layer}", "float32", (1, width)))
        ops.append(
            Op(
                "FULLY_CONNECTED",
                (tensors[-2], weights, None),
                (tensors[-1],),
                {"keep_num_dims": False},
            )
        )
    return Model([Subgraph("main", ops, tensors[:1], tensors[-1:])])


def checksums(paths: list[Path]) -> list[int]:
    """Of each layer's weights in the files, sorted."""
    ops = (op for path in paths for _, op in read_model(path).all_ops())
    layers = (op.operands[1].data for op in ops if op.type in ("FULLY_CONNECTED", "CONV_2D"))
    return sorted(zlib.crc32(data.load()) for data in layers if data)


def smooth_images(count: int, shape: tuple[int, ...], model: str) -> np.ndarray:
    """Sums of a few slow waves, in the range that the model was trained on."""
    random = np.random.default_rng(0)
    y, x = np.meshgrid(*(np.linspace(0, 1, size) for size in shape[:2]), indexing="ij")
    rates = random.normal(0, 7, (2, 6, count, 1, 1, shape[2]))
    phases = random.uniform(0, 2 * np.pi, rates.shape[1:])
    images = np.tanh(np.sin(rates[0] * y[..., None] + rates[1] * x[..., None] + phases).sum(0) / 3)
    return (127.5 * (images + 1) if model == "resnet8_f32" else images).astype(np.float32)


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(model_bytes(generated_model(int(sys.argv[1]))))
