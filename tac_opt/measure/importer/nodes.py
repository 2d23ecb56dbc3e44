"""A subgraph as LiteRT runs it: composites inlined, and each op with those that it waits for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tac_opt.model import COMPOSITE, Model, Op, Subgraph, Tensor

_MAX_NODES = 200_000  # nested composites can double the count at each level
_CONTROL_FLOW = ("IF", "WHILE", "CALL_ONCE")


@dataclass(slots=True, eq=False)
class Node:
    """One op at one place. An op in a composite's body is a node at each of its callers."""

    path: tuple[Op, ...]  # the composites around the op, outermost first, and then the op
    number: int  # as the profiler prints it
    position: int = 0  # in the order of the file
    after: list["Node"] = field(default_factory=list)
    readers: list["Node"] = field(default_factory=list)

    @property
    def op(self) -> Op:
        return self.path[-1]


def nodes_of(model: Model, graph: Subgraph, is_kept: Callable[[Op], bool]) -> list[Node]:
    """`is_kept` names the composites that ran whole. Inlined ops are numbered after the others."""
    nodes = [Node((op,), number) for number, op in enumerate(graph.ops)]
    count, seen = len(nodes), 0
    while seen < count:
        inlined, seen = [], count
        for node in nodes:
            body = _body(model, node.op)
            if body is None or is_kept(node.op) or count > _MAX_NODES or node.op in node.path[:-1]:
                inlined.append(node)
            else:
                inlined += [Node((*node.path, op), count + n) for n, op in enumerate(body.ops)]
                count += len(body.ops)
        nodes = inlined
    _link(model, nodes)
    return nodes


def _body(model: Model, op: Op) -> Subgraph | None:
    called = op.called_subgraphs if op.type == COMPOSITE else []
    return model.subgraphs[called[0]] if called else None


def _link(model: Model, nodes: list[Node]) -> None:
    """Weights link nothing, since delegates unpack them once."""
    # A body's input or output is another name for its caller's.
    aliases: dict[Op, dict[Tensor, Tensor | None]] = {}
    for caller in {op for node in nodes for op in node.path[:-1]}:
        body = model.subgraphs[caller.called_subgraphs[0]]
        aliases[caller] = dict(zip(body.outputs, caller.outputs, strict=False))
        aliases[caller] |= zip(body.inputs, caller.inputs, strict=False)

    def value(callers: tuple[Op, ...], tensor: Tensor) -> tuple[tuple[Op, ...], Tensor]:
        while callers and (outer := aliases[callers[-1]].get(tensor)):
            callers, tensor = callers[:-1], outer
        return callers, tensor

    producers: dict[tuple[tuple[Op, ...], Tensor], Node] = {}
    last_effect = None
    for position, node in enumerate(nodes):
        op, callers, node.position = node.op, node.path[:-1], position
        if op.is_weight_op:
            continue
        before = [producers.get(value(callers, tensor)) for tensor in op.operands]
        if op.type in _CONTROL_FLOW or any(t.dtype == "resource" for t in op.tensors):
            before.append(last_effect)
            last_effect = node
        node.after = [other for other in dict.fromkeys(before) if other]
        for other in node.after:
            other.readers.append(node)
        producers |= {value(callers, tensor): node for tensor in op.outputs}


def placed_ops(nodes: Iterable[Node]) -> list[Op]:
    """Their distinct ops, without those that only unpack weights."""
    return list(dict.fromkeys(node.op for node in nodes if not node.op.is_weight_op))
