"""Large made-up models. Skip edges overlap, so that no single tensor cuts the graph in two."""

import sys
from pathlib import Path
from random import Random

from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.tflite.writer import model_bytes

# Sizes at which, under the tac profile, moving a tensor costs about what an op does.
SIZES = (4_000, 12_000, 25_000, 60_000)
UNARY = ("ABS", "TANH", "NEG", "FLOOR", "ROUND")
BINARY = ("ADD", "MUL", "MAXIMUM", "FLOOR_MOD", "SQUARED_DIFFERENCE")


def generated_model(op_count: int, reach: int = 8, seed: int = 0) -> Model:
    """Each op reads the one before it, and most also read one of the last `reach`."""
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


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(model_bytes(generated_model(int(sys.argv[1]))))
