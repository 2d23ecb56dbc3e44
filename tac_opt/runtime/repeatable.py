"""Stand-ins for unseeded random ops, so that two interpreters can be compared.

A seed would not do: a subgraph that two files hold would draw its first numbers twice.
"""

import math
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from tac_opt.graph.state import is_unseeded
from tac_opt.model import Model, Op, Tensor
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.schema import DTYPE_CODES

_MOST_DRAWS = 1 << 22


def open_repeatable(path: Path) -> tuple[Model, Path | None]:
    """A file's model `with_fixed_draws`, and the path if the file holds just that."""
    stored = read_model(path)
    model = with_fixed_draws(stored)
    return model, path if model is stored else None


def with_fixed_draws(model: Model) -> Model:
    """The same object if it has no unseeded op."""
    if not any(is_unseeded(op) for _, op in model.all_ops()):
        return model
    graphs = [replace(g, ops=[new for op in g.ops for new in _fixed(op)]) for g in model.subgraphs]
    return replace(model, subgraphs=graphs)


def _fixed(op: Op) -> list[Op]:
    if not is_unseeded(op) or len(op.outputs) != 1:
        return [op]
    if op.type == "MULTINOMIAL":
        return _likeliest(*op.tensors) if len(op.operands) == 2 else [op]
    random = np.random.default_rng(zlib.crc32(op.name.encode()))
    draw = random.random if op.type == "RANDOM_UNIFORM" else random.standard_normal
    sizes = op.integers(0)
    if sizes and 0 < (count := math.prod(sizes)) <= _MOST_DRAWS:
        draws = Tensor.constant("draws", draw(count, np.float32))
        return [Op("RESHAPE", (draws, *op.inputs), op.outputs)]
    one = Tensor.constant("draw", draw(1, np.float32).reshape(()))
    return [Op("FILL", (*op.inputs, one), op.outputs)]


def _likeliest(logits: Tensor, count: Tensor, samples: Tensor) -> list[Op]:
    one = Tensor.constant("one", np.array(1, np.int32))
    best = Tensor("best", samples.dtype, logits.shape[:1])
    column = Tensor("column", samples.dtype, (*best.shape, 1))
    repeats = Tensor("repeats", "int32", (2,))
    return [
        Op("ARG_MAX", (logits, one), (best,), {"output_type": DTYPE_CODES[samples.dtype]}),
        Op("EXPAND_DIMS", (best, one), (column,)),
        Op("PACK", (one, count), (repeats,), {"values_count": 2}),
        Op("TILE", (column, repeats), (samples,)),
    ]
