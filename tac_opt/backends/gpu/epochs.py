"""The epochs of LiteRT's partitioner, as marks change them. The GPU gets the largest claimed one.

A *fence* is an unclaimed detour for a value, which makes its reader one claimed epoch later. It
must follow a claimed node to do so, so elsewhere a claimed *link* comes first.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tac_opt.backends.partitioner import epochs_of, next_epoch

INPUT = -1


class Cost(NamedTuple):
    """Of some marks. Earlier fields matter more."""

    shields: int = 0
    versions: int = 0
    marks: int = 0
    price: float = 0.0


class Value(NamedTuple):
    producer: int = INPUT
    copy_price: float = math.inf  # of each op of a fence or a link; infinite if it can have none
    can_link: bool = False

    @property
    def can_fence(self) -> bool:
        return self.copy_price < math.inf


class Node(NamedTuple):
    reads: tuple[int, ...]  # values
    claimed: bool
    planned: bool  # for the GPU
    hiding: Cost | None = None  # what it takes to make it unclaimed
    ordered: bool = False  # such nodes have side effects, and keep their order
    rides_along: bool = False  # the GPU takes it too if it claims all other nodes
    may_join: bool = False  # it does no harm among the planned nodes

    @property
    def is_shielded(self) -> bool:
        """If it is hidden. The IF that calls it then keeps its order."""
        return bool(self.hiding and self.hiding.shields)


class Graph(NamedTuple):
    nodes: list[Node]  # in an order that runs
    values: list[Value]


@dataclass
class Choice:
    """Some marks, by the numbers of their nodes and values."""

    start: int  # the first epoch: 1 if the file begins with a claimed node, else 0
    hidden: set[int] = field(default_factory=set)
    fences: dict[tuple[int, int], int] = field(default_factory=dict)  # by (reader, value)


class Epochs:
    """The epochs under some marks, worked out one node after another."""

    def __init__(self, graph: Graph, marks: Choice) -> None:
        self.graph, self.marks = graph, marks
        self.by_node: list[int] = []  # by node
        self.sizes: Counter[int] = Counter()  # of claimed epochs
        self.depths: Counter[int] = Counter()  # by value, the fences in a row that readers share
        self.links: Counter[int] = Counter()  # by value
        self._last_ordered = 0

    @classmethod
    def of(cls, graph: Graph, marks: Choice) -> "Epochs":
        epochs = cls(graph, marks)
        for _ in graph.nodes:
            epochs.advance()
        return epochs

    def made_in(self, value: int) -> int:
        producer = self.graph.values[value].producer
        return self.marks.start if producer == INPUT else self.by_node[producer]

    def new_links(self, value: int, fences: int) -> range:
        """The epochs of the links that a value still lacks for that many fences."""
        made = self.made_in(value)
        return range((made | 1) + 2 * max(self.depths[value], made & 1), (made | 1) + 2 * fences, 2)

    def next_epoch(self) -> int:
        """Of the next node, as the marks stand."""
        epochs, marks, values = self.by_node, self.marks, self.graph.values
        number, ready = len(epochs), marks.start
        node, is_hidden = self.graph.nodes[number], number in marks.hidden
        for value in node.reads:
            made = marks.start if (producer := values[value][0]) == INPUT else epochs[producer]
            if fences := marks.fences.get((number, value)):
                made = (made | 1) + 2 * fences - 1
            if made > ready:
                ready = made
        if node.ordered or (is_hidden and node.is_shielded):
            ready = max(ready, self._last_ordered)
        return next_epoch(ready, node.claimed and not is_hidden)

    def advance(self) -> None:
        number, epoch, marks = len(self.by_node), self.next_epoch(), self.marks
        node = self.graph.nodes[number]
        for value in node.reads:
            if (fences := marks.fences.get((number, value))) and fences > self.depths[value]:
                self.sizes.update(links := self.new_links(value, fences))
                self.links[value] += len(links)
                self.depths[value] = fences
        self.by_node.append(epoch)
        if epoch & 1:
            self.sizes[epoch] += 1
        if node.ordered or (number in marks.hidden and node.is_shielded):
            self._last_ordered = epoch

    @property
    def follows_plan(self) -> bool:
        nodes, values = self.graph
        if not (self.marks.hidden or self.depths) and _is_all_claimed(nodes):
            return _is_all_planned(nodes)
        if any(count and not values[value].can_link for value, count in self.links.items()):
            return False
        return _is_planned_largest(nodes, self.by_node, self.sizes)

    def fence_price(self, value: int) -> float:
        """Of all its fences and links."""
        return self.graph.values[value].copy_price * (2 * self.depths[value] + self.links[value])

    @property
    def cost(self) -> Cost:
        parts = [self.graph.nodes[number].hiding or Cost() for number in sorted(self.marks.hidden)]
        parts += [Cost(0, 0, depth, self.fence_price(v)) for v, depth in self.depths.items()]
        return Cost(*map(sum, zip(Cost(), *parts, strict=True)))


def needs_of(graph: Graph) -> dict[int, list[int]]:
    """By node, those that it waits for."""
    needs: dict[int, list[int]] = {}
    last_ordered: list[int] = []
    for number, node in enumerate(graph.nodes):
        needs[number] = [n for value in node.reads if (n := graph.values[value].producer) != INPUT]
        if node.ordered:
            needs[number] += last_ordered
            last_ordered = [number]
    return needs


def follows_plan_unmarked(graph: Graph) -> bool:
    """Whether the partitioner gives the GPU the planned nodes of the graph as it stands."""
    if _is_all_claimed(nodes := graph.nodes):
        return _is_all_planned(nodes)
    claimed = {number for number, node in enumerate(nodes) if node.claimed}
    epochs = [*epochs_of(needs_of(graph), claimed).values()]
    return _is_planned_largest(nodes, epochs, Counter(epoch for epoch in epochs if epoch & 1))


def _is_all_claimed(nodes: list[Node]) -> bool:
    return all(node.claimed or node.rides_along for node in nodes)


def _is_all_planned(nodes: list[Node]) -> bool:
    has_plan = any(node.planned for node in nodes)
    return all(n.planned or n.rides_along or (n.may_join and has_plan) for n in nodes)


def _is_planned_largest(nodes: list[Node], epochs: list[int], sizes: Counter[int]) -> bool:
    """A tie for the largest epoch will not do, as the runtime's sort is not stable."""
    planned = [epoch for node, epoch in zip(nodes, epochs, strict=True) if node.planned]
    others = {epoch: size for epoch, size in sizes.items() if size}
    if not planned:
        return not others
    joined = sum(n.may_join and epoch == planned[0] for n, epoch in zip(nodes, epochs, strict=True))
    is_exact = len(set(planned)) == 1 and others.pop(planned[0], 0) == len(planned) + joined
    return is_exact and max(others.values(), default=0) < len(planned)
