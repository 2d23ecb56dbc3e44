"""Builds examples/encoder.tflite, a small text encoder with random weights, and its samples.

python -m examples.build_encoder

It has the two faults of real transformers. Attention passes through rank 5, as PyTorch exports it,
which a GPU refuses. And a few channels grow into the thousands, as trained ones do, so that their
squares overflow float16 in every later norm.
"""

from pathlib import Path

import numpy as np

from examples.builder import Builder
from tac_opt.model import Model, Signature, Subgraph, Tensor
from tac_opt.tflite.writer import model_bytes

TOKENS, WORDS, WIDTH, HEADS, BLOCKS, SAMPLES = 512, 256, 128, 4, 3, 16
OUTLIERS, MASK = {5: 1200, 40: -1200}, -1e4  # the first by channel


class EncoderBuilder(Builder):
    outliers = np.zeros(WIDTH)  # what the residual stream holds of them

    def scalar(self, kind, name, x, value) -> Tensor:
        return self.op(kind, name, [x, self.constant(f"{name}/value", value)])

    def dense(self, name, x, width, offset=0) -> Tensor:
        depth = x.shape[-1]
        weights = self.random.normal(0, depth**-0.5, (width, depth))
        bias = self.random.normal(offset, 0.1, width)
        inputs = [x, self.constant(f"{name}/weights", weights), self.constant(f"{name}/bias", bias)]
        return self.op("FULLY_CONNECTED", name, inputs, (*x.shape[:-1], width), keep_num_dims=True)

    def transpose(self, name, x, order) -> Tensor:
        inputs = [x, self.constant(f"{name}/order", order, np.int32)]
        return self.op("TRANSPOSE", name, inputs, [x.shape[axis] for axis in order])

    def mean(self, name, x) -> Tensor:
        inputs = [x, self.constant(f"{name}/axis", [2], np.int32)]
        return self.op("MEAN", name, inputs, (*x.shape[:-1], 1), keep_dims=True)

    def norm(self, name, x) -> Tensor:
        variance = self.mean(f"{name}/variance", self.op("MUL", f"{name}/squares", [x, x]))
        variance = self.scalar("ADD", f"{name}/epsilon", variance, 1e-5)
        x = self.op("MUL", f"{name}/unit", [x, self.op("RSQRT", f"{name}/rsqrt", [variance])])
        # As training would, the gains make up for the outliers.
        gains = np.where(self.outliers, 0.1, max(1, self.outliers.std() / 2))
        return self.op("MUL", name, [x, self.constant(f"{name}/gains", gains)])

    def gelu(self, name, x) -> Tensor:
        y = self.op("MUL", f"{name}/cube", [self.op("MUL", f"{name}/square", [x, x]), x])
        y = self.op("ADD", f"{name}/sum", [x, self.scalar("MUL", f"{name}/small", y, 0.044715)])
        y = self.op("TANH", f"{name}/tanh", [self.scalar("MUL", f"{name}/slope", y, 0.7978846)])
        y = self.op("MUL", f"{name}/gated", [x, self.scalar("ADD", f"{name}/gate", y, 1)])
        return self.scalar("MUL", name, y, 0.5)

    def attention(self, name, x, mask) -> Tensor:
        depth = WIDTH // HEADS
        qkv = self.dense(f"{name}/qkv", x, 3 * WIDTH)
        qkv = self.reshape(f"{name}/heads", qkv, (1, TOKENS, 3, HEADS, depth))
        qkv = self.transpose(f"{name}/permute", qkv, (2, 0, 3, 1, 4))

        def part(number, letter) -> Tensor:
            shape = (1, *qkv.shape[1:])
            start = self.constant(f"{name}/{letter}/start", [number, 0, 0, 0, 0], np.int32)
            size = self.constant(f"{name}/{letter}/size", shape, np.int32)
            piece = self.op("SLICE", f"{name}/{letter}/slice", [qkv, start, size], shape)
            return self.reshape(f"{name}/{letter}", piece, shape[1:])

        q, k, v = (part(number, letter) for number, letter in enumerate("qkv"))
        q = self.scalar("MUL", f"{name}/scale", q, depth**-0.5)
        k = self.transpose(f"{name}/keys", k, (0, 1, 3, 2))
        scores = self.op("BATCH_MATMUL", f"{name}/scores", [q, k], (1, HEADS, TOKENS, TOKENS))
        scores = self.op("ADD", f"{name}/masked", [scores, mask])
        scores = self.op("SOFTMAX", f"{name}/softmax", [scores], beta=1.0)
        x = self.op("BATCH_MATMUL", f"{name}/values", [scores, v], v.shape)
        x = self.transpose(f"{name}/merge", x, (0, 2, 1, 3))
        x = self.reshape(f"{name}/merged", x, (1, TOKENS, WIDTH))
        return self.dense(f"{name}/out", x, WIDTH)

    def block(self, name, x, mask, outliers) -> Tensor:
        y = self.attention(f"{name}/attention", self.norm(f"{name}/norm1", x), mask)
        x = self.op("ADD", f"{name}/residual1", [x, y])
        y = self.dense(f"{name}/up", self.norm(f"{name}/norm2", x), 2 * WIDTH)
        y = self.dense(f"{name}/down", self.gelu(f"{name}/gelu", y), WIDTH, outliers)
        self.outliers = self.outliers + outliers
        return self.op("ADD", f"{name}/residual2", [x, y])


def build() -> Model:
    b = EncoderBuilder()
    ids, present = Tensor("ids", "int32", (1, TOKENS)), Tensor("mask", "int32", (1, TOKENS))
    table = b.constant("embedding/table", b.random.normal(0, 1, (WORDS, WIDTH)))
    x = b.op(
        "EMBEDDING_LOOKUP",
        "embedding/rows",
        [b.reshape("words", ids, (TOKENS,)), table],
        (TOKENS, WIDTH),
    )
    x = b.reshape("embedding", x, (1, TOKENS, WIDTH))
    mask = b.op("CAST", "mask/floats", [present])
    mask = b.op("SUB", "mask/absent", [b.constant("mask/one", 1), mask], mask.shape)
    mask = b.reshape("mask/keys", b.scalar("MUL", "mask/scaled", mask, MASK), (1, 1, 1, TOKENS))
    outliers = np.array([OUTLIERS.get(channel, 0) for channel in range(WIDTH)])
    for number in range(BLOCKS):
        x = b.block(f"block{number}", x, mask, outliers * (number == 0))
    x = b.dense("features", b.norm("norm", x), WIDTH)
    main = Subgraph("main", b.ops, [ids, present], [x])
    return Model([main], [Signature("encode", 0, {"ids": ids, "mask": present}, {"features": x})])


def samples(seed: int = 0) -> dict[str, np.ndarray]:
    """Texts of random words and lengths, padded with the word 0."""
    random = np.random.default_rng(seed)
    mask = np.arange(TOKENS) < random.integers(8, TOKENS + 1, (SAMPLES, 1))
    ids = random.integers(1, WORDS, mask.shape) * mask
    return {"ids": ids.astype(np.int32), "mask": mask.astype(np.int32)}


if __name__ == "__main__":
    Path(__file__).with_name("encoder.tflite").write_bytes(model_bytes(build()))
    np.savez_compressed(Path(__file__).with_name("samples.npz"), **samples())
