"""Finds groups of ops by a pattern, which is written like the expression that they compute.

    Node("MUL", "x", Node("LOGISTIC", Node("MUL", "x", 1.702)))

In the place of an operand, a name stands for any tensor, and for the same one wherever it recurs.
A number stands for a constant of that one value, and a function for a tensor that it accepts.
A value that the expression uses twice is one `Node` in both places.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tac_opt.graph.use_def import UseDef
from tac_opt.model import Op, Tensor

PREVIOUS = "previous"  # in a step of a `Chain`, the operand by which the chain goes on
_COMMUTATIVE = frozenset({"ADD", "MAXIMUM", "MINIMUM", "MUL", "SQUARED_DIFFERENCE"})


class Match(NamedTuple):
    """What a pattern found."""

    ops: tuple[Op, ...] = ()  # each once, as the pattern lists them: the one that ends it is first
    tensors: Mapping[str, Tensor] = {}  # by name
    shared: tuple[Op, ...] = ()  # those of the ops whose results others may need


class Node:
    """An op of one of some types, with one result and no fused activation.

    Its first operands match `operands`, in either order if the op commutes. Nothing outside the
    match may need its result, unless it is `shared` or ends the pattern.
    """

    def __init__(self, types: str | Collection[str], *operands: Pattern, shared: bool = False):
        self.types = [types] if isinstance(types, str) else types
        self.operands, self.shared = operands, shared


class OneOf:
    """Alternatives, in the order in which they are tried. `OneOf(Node(t, p), p)` is optional."""

    def __init__(self, *alternatives: Pattern) -> None:
        self.alternatives = alternatives


class Chain(NamedTuple):
    """Any number of ops like `step`, after `start`. Each value on the way has a single use."""

    step: Pattern
    start: Pattern


Pattern: TypeAlias = Node | OneOf | Chain | str | float | Callable[[Tensor], bool]


def matches(pattern: Node, op: Op, uses: UseDef) -> Iterator[Match]:
    """Each way in which the pattern ends in this op, with no inner value needed elsewhere."""
    for match in _match_op(pattern, op, Match(), uses):
        inner = (part.outputs[0] for part in match.ops[1:] if part not in match.shared)
        reused = (tensor for tensor in inner if uses.use_count(tensor) > 1)
        if all(uses.use_count(t) <= sum(t in part.inputs for part in match.ops) for t in reused):
            yield match


def _match(pattern: Pattern, tensor: Tensor | None, found: Match, uses: UseDef) -> Iterator[Match]:
    """Each way to extend what is `found`, so that the tensor matches the pattern."""
    if tensor is None:
        return
    if isinstance(pattern, str):
        if found.tensors.get(pattern, tensor) is tensor:
            yield Match(found.ops, {**found.tensors, pattern: tensor}, found.shared)
    elif isinstance(pattern, Node):
        if (producer := uses.producer(tensor)) is not None:
            yield from _match_op(pattern, producer, found, uses)
    elif isinstance(pattern, OneOf):
        for alternative in pattern.alternatives:
            yield from _match(alternative, tensor, found, uses)
    elif isinstance(pattern, Chain):
        yield from _match_chain(pattern, tensor, found, uses)
    elif pattern(tensor) if callable(pattern) else _is_number(tensor, pattern):
        yield found


def _match_op(node: Node, op: Op, found: Match, uses: UseDef) -> Iterator[Match]:
    is_plain = len(op.outputs) == 1 and len(op.inputs) >= len(node.operands)
    if op.type not in node.types or not is_plain or op.activation:
        return
    ops = found.ops if op in found.ops else (*found.ops, op)
    found = Match(ops, found.tensors, (*found.shared, op) if node.shared else found.shared)
    yield from _match_each(node.operands, op.inputs, found, uses)
    if op.type in _COMMUTATIVE and len(set(op.inputs)) == 2:
        yield from _match_each(node.operands, op.inputs[::-1], found, uses)


def _match_chain(chain: Chain, tensor: Tensor, found: Match, uses: UseDef) -> Iterator[Match]:
    steps: list[Op] = []
    while uses.use_count(tensor) <= 1:
        for match in _match(chain.start, tensor, found, uses):
            yield match._replace(ops=(*dict.fromkeys([*found.ops, *steps, *match.ops]),))
        if (step := next(_match(chain.step, tensor, Match(), uses), None)) is None:
            return
        steps += step.ops
        tensor = step.tensors[PREVIOUS]


def _match_each(
    patterns: Sequence[Pattern], tensors: Sequence[Tensor | None], found: Match, uses: UseDef
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for extended in _match(patterns[0], tensors[0], found, uses):
        yield from _match_each(patterns[1:], tensors[1:], extended, uses)


def _is_number(tensor: Tensor, number: float) -> bool:
    """A float constant is compared at its own precision."""
    is_single = tensor.is_readable and tensor.elements == 1 and not tensor.is_quantized
    return is_single and bool(tensor.values().flat[0] == number)
