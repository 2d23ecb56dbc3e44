"""Whether running a graph would take time or memory out of all proportion to its size."""

from tac_opt.base import MIB
from tac_opt.base.text import size
from tac_opt.graph.extraction import weight_bytes
from tac_opt.hardwares.pricing import work_of
from tac_opt.model import Model
from tac_opt.runtime.shapes import CHILD_BYTES

# Any model may take these, and a larger one so many times the bytes of its weights and inputs.
_BYTES, _BYTES_PER_BYTE = 64 * MIB, 256
_OPERATIONS, _OPERATIONS_PER_BYTE = 10**10, 10**6
_BYTES_PER_FED_BYTE = 64


def operations(model: Model) -> float:
    """By its shapes, with each op run once."""
    return sum(work_of(op).operations for _, op in model.all_ops())


def memory_to_run(model: Model) -> int:
    """A bound for the process that runs it, which stops a model whose shapes claim too little."""
    results = sum(tensor.nbytes for _, op in model.all_ops() for tensor in op.outputs)
    given = _given_bytes(model)
    return CHILD_BYTES + 8 * given + min(4 * results, _BYTES + 4 * _BYTES_PER_BYTE * given)


def memory_to_inspect(model: Model, fed_bytes: int) -> int:
    """The same for one that keeps its tensors and works on them, with samples of that size."""
    return CHILD_BYTES + 4 * (memory_to_run(model) - CHILD_BYTES) + _BYTES_PER_FED_BYTE * fed_bytes


def too_costly_to_run(model: Model) -> str | None:
    """Why it should not be run, if its shapes show that already."""
    given = _given_bytes(model)
    largest = max((t.nbytes for _, op in model.all_ops() for t in op.outputs), default=0)
    if largest > _BYTES + _BYTES_PER_BYTE * given:
        return f"it makes a tensor of {size(largest)} from {size(given)} of weights and inputs"
    if (count := operations(model)) > _OPERATIONS + _OPERATIONS_PER_BYTE * given:
        return f"it takes {count:.1e} operations on {size(given)} of weights and inputs"
    return None


def _given_bytes(model: Model) -> int:
    inputs = {tensor for entry in model.entries() for tensor in entry.inputs.values()}
    return weight_bytes(op for _, op in model.all_ops()) + sum(tensor.nbytes for tensor in inputs)
