"""The values that a plan needs besides its functions: constant outputs and initial state."""

from dataclasses import replace

import numpy as np

from tac_opt.base import MIB, Array, InputError, shorten
from tac_opt.base.isolation import run_isolated
from tac_opt.graph.extraction import extract
from tac_opt.graph.state import StateMap, in_file_order
from tac_opt.model import Model, Op, Tensor
from tac_opt.planner.lowering.resources import new_handle
from tac_opt.planner.lowering.state import Variable
from tac_opt.runtime.litert import evaluate
from tac_opt.runtime.samples import MAX_ARRAY_BYTES
from tac_opt.tflite.writer import model_bytes

_SECONDS = 120


def constant_value(model: Model, tensor: Tensor) -> Array:
    """An output that no op computes."""
    if tensor.is_readable:
        return tensor.values()
    if not tensor.is_constant:
        return _zeros(tensor)
    return _computed(model, [], [tensor])[0]


def initial_values(model: Model, variables: list[Variable]) -> list[Array]:
    """What the early initializers leave in each variable; zeros where they leave nothing."""
    if not variables:
        return []
    state = StateMap(model)
    ops = list(state.early.values())
    assigned = state.effects(ops).writes
    reads = {v: replace(v.after) for v in variables if v.resource in assigned}
    for variable, tensor in reads.items():
        handle = new_handle(variable)
        ops += [handle, Op("READ_VARIABLE", handle.outputs, (tensor,))]
    computed = _computed(in_file_order(model), ops, [*reads.values()]) if reads else []
    values = dict(zip(reads, computed, strict=True))
    return [values[v] if v in values else _zeros(v.before) for v in variables]


def _zeros(tensor: Tensor) -> Array:
    """Only a shape vouches for their number, so they take no memory and have a limit."""
    if tensor.nbytes > MAX_ARRAY_BYTES:
        raise InputError(
            f"cannot export: the value of {shorten(tensor.name)!r}, {tensor.describe()}, "
            f"is over {MAX_ARRAY_BYTES // MIB} MiB; give the tensor its real shape"
        )
    zero = np.zeros((), tensor.dtype if tensor.dtype in np.sctypeDict else bytes)
    return np.broadcast_to(zero, tensor.shape)


def _computed(model: Model, ops: list[Op], tensors: list[Tensor]) -> list[Array]:
    content = model_bytes(extract(model, ops, tensors, inputs={}))
    return run_isolated(evaluate, content, seconds=_SECONDS, what="computing initial values")
