"""Some of a subgraph's ops on their own: what crosses their boundary, and a model of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tac_opt.model import SUBGRAPH_OPTIONS, Model, Op, Signature, Subgraph, Tensor


class Interface(NamedTuple):
    """The activations that enter and leave a group of ops, in the order of the ops."""

    inputs: list[Tensor]
    outputs: list[Tensor]


def interfaces(graph: Subgraph, groups: Sequence[Sequence[Op]]) -> list[Interface]:
    """What enters and leaves each of some disjoint groups, which need not cover the graph."""
    grouped = {op for group in groups for op in group}
    *reads, others = map(_reads, [*groups, [op for op in graph.ops if op not in grouped]])
    made = {t for op in graph.ops for t in op.outputs if t.weight_op is None}.union(graph.inputs)
    needed = set(graph.outputs).union(others, *reads)
    entering = ([tensor for tensor in read if tensor in made] for read in reads)
    leaving = ([t for op in ops for t in op.outputs if t in needed and t in made] for ops in groups)
    return list(map(Interface, entering, leaving))


def _reads(ops: Sequence[Op]) -> list[Tensor]:
    """What the ops read but do not make."""
    made = {tensor for op in ops for tensor in op.outputs}
    return list(dict.fromkeys([t for op in ops for t in op.inputs if t and t not in made]))


def is_fed(tensor: Tensor) -> bool:
    """Whether a caller can supply or read it."""
    return not (tensor.is_constant or tensor.is_variable or tensor.dtype in ("resource", "variant"))


def free_inputs(ops: Sequence[Op]) -> list[Tensor]:
    """What a caller must supply for the ops to run on their own."""
    return list(filter(is_fed, _reads(ops)))


def extract(
    source: Model,
    ops: Sequence[Op],
    outputs: dict[str, Tensor] | Iterable[Tensor],
    inputs: dict[str, Tensor] | None = None,
    key: str = "main",
) -> Model:
    """A model of the ops, with the weights and subgraphs of `source` that they need.

    By default its inputs are the `free_inputs`, and ports are named by number.
    """
    if inputs is None:
        inputs = {f"input_{n}": tensor for n, tensor in enumerate(free_inputs(ops))}
    if not isinstance(outputs, dict):
        outputs = {f"output_{n}": tensor for n, tensor in enumerate(dict.fromkeys(outputs))}
    called = source.called_by(ops)
    numbers = {old: new for new, old in enumerate(called, 1)}
    ops = with_weight_ops(ops, also=outputs.values())
    graphs = [Subgraph(key, ops, list(inputs.values()), list(outputs.values()))]
    graphs += [source.subgraphs[index] for index in called]
    return Model(
        [replace(graph, ops=[_renumbered(op, numbers) for op in graph.ops]) for graph in graphs],
        [Signature(key, 0, inputs, outputs)],
        extras={**(source.extras or {}), "metadataBuffer": []},
    )


def _renumbered(op: Op, numbers: dict[int, int]) -> Op:
    if not op.called_subgraphs:
        return op
    calls = {
        key: tuple(map(numbers.get, value)) if isinstance(value, tuple) else numbers[value]
        for key, value in op.options.items()
        if key in SUBGRAPH_OPTIONS and value is not None
    }
    return replace(op, options={**op.options, **calls})


def handle_makers(ops: Iterable[Op]) -> dict[Tensor, Op]:
    """The handles that any function can make again for itself."""
    return {t: op for op in ops if not op.inputs for t in op.outputs if t.dtype == "resource"}


def with_weight_ops(ops: Iterable[Op], also: Iterable[Tensor] = ()) -> list[Op]:
    """The ops, each after the unplaced weight ops that it needs, then those that yield `also`."""
    ordered: dict[Op, None] = {}

    def add_sources(tensor: Tensor) -> None:
        chain = []
        while (source := tensor.weight_op) is not None and source not in ordered:
            chain.append(source)
            tensor = source.operands[0]
        ordered.update(dict.fromkeys(reversed(chain)))

    for op in ops:
        for tensor in op.operands:
            add_sources(tensor)
        ordered[op] = None
    for tensor in also:
        add_sources(tensor)
    return list(ordered)


def weight_bytes(ops: Iterable[Op]) -> int:
    """The size of the stored constants that the ops read, with shared ones counted once."""
    tensors = [tensor for op in ops for tensor in op.operands if tensor.data]
    tensors += [other for tensor in tensors for other in tensor.companions if other]
    return sum(buffer.size for buffer in {tensor.data for tensor in tensors} if buffer)


def densified(tensor: Tensor) -> Tensor | None:
    """The result of the DENSIFY behind a constant, if there is one."""
    while tensor.weight_op is not None and tensor.weight_op.type != "DENSIFY":
        tensor = tensor.packed
    return tensor if tensor.weight_op is not None else None
