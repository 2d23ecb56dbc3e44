"""The memory that some ops take as a model of their own, by the rules of LiteRT's arena planner."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tac_opt.graph.extraction import weight_bytes, with_weight_ops
from tac_opt.graph.state import with_callees
from tac_opt.model import Model, Op, Tensor

_ALIGNMENT = 64
_VIEWS = frozenset({"BITCAST", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"})  # which copy nothing
# How many of its first inputs an op may overwrite with its result.
_OVERWRITES = {"ADD": 2, "DIV": 2, "MUL": 2, "SUB": 2, "DYNAMIC_UPDATE_SLICE": 1}
_SCALAR_BYTES = 4
_MOST_PACKED = 100_000  # lifetimes, summed in ops; beyond that, gaps between tensors are ignored


class Footprint(NamedTuple):
    """The bytes of memory that some ops take."""

    weights: int
    activations: int
    scratch: int = 0  # of a CPU's kernels


def footprint(
    model: Model, ops: Sequence[Op], inputs: Collection[Tensor], outputs: Collection[Tensor]
) -> Footprint:
    """What the ops take as a model. Each subgraph that they call adds an arena."""
    called = (model.subgraphs[index] for index in model.called_by(ops))
    activations = arena_bytes(ops, inputs, outputs)
    activations += sum(arena_bytes(graph.ops, graph.inputs, graph.outputs) for graph in called)
    return Footprint(weight_bytes(with_weight_ops(with_callees(model, ops))), activations)


def arena_bytes(
    ops: Sequence[Op],
    inputs: Collection[Tensor],
    outputs: Collection[Tensor],
    delegated: Collection[Tensor] = (),
) -> int:
    """The size of the arena for activations and variable tensors, without kernels' scratch space.
    The `delegated` tensors lie in a second arena, which is a delegate's."""
    placed = [op for op in ops if not op.is_weight_op]
    arenas: dict[bool, list[_Lifetime]] = {}
    for tensor, lifetime in _lifetimes(placed, set(inputs), set(outputs), delegated).items():
        arenas.setdefault(tensor in delegated, []).append(lifetime)
    return sum(_span(lifetimes, len(ops)) for lifetimes in arenas.values())


def least_arena_bytes(op: Op, views: Collection[Tensor]) -> int:
    """What any arena with the op needs. The `views` may lie in other tensors' memory."""
    read = {t for t in op.operands if not t.is_constant}
    apart = sum(t.nbytes for t in read if t not in views)
    held = max([apart, *(t.nbytes for t in read)])
    written = sum(t.nbytes for t in op.outputs)
    return max(held, written) if op.type in _VIEWS or op.type in _OVERWRITES else held + written


def views_in(ops: Sequence[Op]) -> set[Tensor]:
    """The results that may lie in their input's memory."""
    return {t for op in ops if op.type in _VIEWS for t in op.outputs}


def overwritten_too_soon(
    ops: Sequence[Op], inputs: Collection[Tensor], outputs: Collection[Tensor]
) -> dict[Op, Tensor]:
    """By op, the input that LiteRT would overwrite with the result while another view of the same
    memory is still to be read. It counts the readers of the first and last of a chain alone."""
    uses = Counter([*(tensor for op in ops for tensor in op.operands), *outputs])
    last_read = {tensor: step for step, op in enumerate(ops) for tensor in op.operands}
    pinned, found = {*inputs, *outputs}, dict[Op, Tensor]()
    owners: dict[Tensor, Tensor] = {}
    needed_until: dict[Tensor, int] = {}  # by owner
    for step, op in enumerate(ops):
        shareable = op.operands[: _OVERWRITES.get(op.type, op.type in _VIEWS)]
        for source, result in product(shareable, op.outputs[:1]):
            owner = owners.get(source, source)
            if owner in pinned or owner.is_constant or result in pinned:
                continue
            if op.type not in _VIEWS:
                if uses[source] > 1 or uses[owner] > 1 or source.nbytes != result.nbytes:
                    continue
                if needed_until.get(owner, step) > step:
                    found[op] = source
                    break
            owners[result] = owner
            needed_until[owner] = max(needed_until.get(owner, 0), last_read.get(result, 0))
            break
    return found


class _Lifetime(NamedTuple):
    first: int
    last: int
    size: int


def _lifetimes(
    ops: Sequence[Op], inputs: set[Tensor], outputs: set[Tensor], delegated: Collection[Tensor]
) -> dict[Tensor, _Lifetime]:
    """Inputs last throughout, and outputs to the end. Neither shares its memory."""
    operands = [tensor for op in ops for tensor in op.operands]
    uses, end = Counter([*operands, *outputs]), len(ops)
    pinned = [t for t in dict.fromkeys([*operands, *inputs]) if t in inputs or t.is_variable]
    spans = {tensor: [0, end] for tensor in pinned}
    owners: dict[Tensor, Tensor] = {}  # by tensor that lies in another's memory

    def owner_for(op: Op, result: Tensor) -> Tensor | None:
        for source in op.operands[: _OVERWRITES.get(op.type, op.type in _VIEWS)]:
            owner = owners.get(source, source)
            if (owner in delegated) != (result in delegated):
                continue
            if owner not in spans or source in inputs or source.is_variable:
                continue
            is_spent = uses[source] == uses[owner] == 1
            if op.type in _VIEWS or (is_spent and source.nbytes == result.nbytes > _SCALAR_BYTES):
                return owner
        return None

    for step, op in enumerate(ops):
        for span in filter(None, (spans.get(owners.get(t, t)) for t in op.operands)):
            span[1] = max(span[1], step)
        for result in op.outputs:
            if result not in outputs and (owner := owner_for(op, result)) is not None:
                owners[result] = owner
            else:
                spans[result] = [step, end if result in outputs else step]
    return {t: _Lifetime(first, last, t.nbytes) for t, (first, last) in spans.items()}


def _span(lifetimes: list[_Lifetime], end: int) -> int:
    if sum(last - first for first, last, _ in lifetimes) <= _MOST_PACKED:
        return _packed(lifetimes, end)
    changes = np.zeros(end + 2, np.int64)
    for first, last, size in lifetimes:
        changes[first] += _aligned(size)
        changes[last + 1] -= _aligned(size)
    return int(changes.cumsum().max())


def _packed(lifetimes: list[_Lifetime], end: int) -> int:
    """Those that last throughout go first, then the largest, each into the tightest gap."""
    live: list[list[tuple[int, int]]] = [[] for _ in range(end + 1)]  # by step: ranges of bytes
    starting: list[list[tuple[int, int]]] = [[] for _ in range(end + 1)]
    top = 0
    for first, last, size in sorted(lifetimes, key=lambda t: (t[:2] != (0, end), -t.size, t.first)):
        taken = live[first] + [block for step in starting[first + 1 : last + 1] for block in step]
        free, gaps = 0, []
        for start, stop in sorted(taken):
            if start - free >= size:
                gaps.append((start - free, free))
            free = max(free, stop)
        offset = min(gaps)[1] if gaps else free
        starting[first].append(block := (offset, _aligned(offset + size)))
        for step in live[first : last + 1]:
            step.append(block)
        top = max(top, offset + size)
    return top


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
