"""Takes out of a model what would make two right interpreters disagree."""

import math
import zlib
from dataclasses import replace

import numpy as np

from tac_opt.graph.state import StateMap, hidden_from_xnnpack, in_file_order, is_unseeded
from tac_opt.model import Model, Op, Tensor
from tac_opt.runtime.execution import ModelFile
from tac_opt.tflite.schema import DTYPE_CODES

_MOST_DRAWS = 1 << 22


def steady(file: ModelFile) -> ModelFile:
    """Made `repeatable`, with its ops held to the order of the file."""
    return file.with_model(repeatable(in_file_order(file.model)))


def repeatable(model: Model) -> Model:
    """With fixed random numbers, and variables that can resize. The same object if it is so."""
    return _with_resizable_variables(_with_fixed_draws(model))


def _with_resizable_variables(model: Model) -> Model:
    state, graphs = StateMap(model), list(model.subgraphs)
    handles = (op for op in state.ops if op.type == "VAR_HANDLE" and len(op.outputs) == 1)
    resized = [op for op in handles if any(map(state.may_resize, state.targets(op.outputs[0])))]
    if not resized:
        return model
    hidden = {op: hidden_from_xnnpack(op, graphs) for op in resized}
    graphs = [replace(g, ops=[new for op in g.ops for new in hidden.get(op, [op])]) for g in graphs]
    return replace(model, subgraphs=graphs)


def _with_fixed_draws(model: Model) -> Model:
    """A seed would not do: a subgraph that two files hold would draw its first numbers twice."""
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
