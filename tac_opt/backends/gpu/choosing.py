"""Chooses few marks under which LiteRT's partitioner gives the GPU the planned nodes.

For each of a few epochs in which the planned nodes might meet, one pass adds a mark wherever a node
would go astray. The best results are then thinned. That is not always the least number of marks.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

from tac_opt.backends.gpu.epochs import INPUT, Choice, Cost, Epochs, Graph, Node, Value, needs_of

_NEVER = 1 << 40 | 1
_EARLY_EPOCHS = (1, 3, 5, 7)
_PRUNED_TRIES = 2
_TRYING_EFFORT = 12_000  # in node visits; beyond it, the tries so far must do if one has worked


def choose_marks(graph: Graph, start: int, hidden: set[int]) -> Epochs | None:
    """`start` is the file's own, and `hidden` are nodes that must be. None if no marks will do."""
    return _chosen(tuple(graph.nodes), tuple(graph.values), start, frozenset(hidden))


@lru_cache(maxsize=32)  # a fleet marks the same placement for several phones
def _chosen(
    nodes: tuple[Node, ...], values: tuple[Value, ...], start: int, must_hide: frozenset[int]
) -> Epochs | None:
    graph, hidden = Graph([*nodes], [*values]), set(must_hide)
    starts = (start, 1 - start)
    for first in starts:
        if (plain := Epochs.of(graph, Choice(first, set(hidden)))).follows_plan:
            return plain
    by_cost: dict[Cost, Epochs] = {}
    tries = (epochs for first in starts for epochs in _Chooser(graph, first, hidden).tries())
    for count, epochs in enumerate(tries, 1):
        if epochs.follows_plan:
            by_cost.setdefault(epochs.cost, epochs)
        has_no_shield = any(not cost.shields for cost in by_cost)
        if by_cost and count * len(graph.nodes) > _TRYING_EFFORT * (1 if has_no_shield else 3):
            break
    thinned = (pruned(by_cost[cost], hidden) for cost in sorted(by_cost)[:_PRUNED_TRIES])
    best = min(thinned, key=lambda epochs: epochs.cost, default=None)
    return best and traded(best, hidden)


class _Chooser:
    def __init__(self, graph: Graph, start: int, hidden: set[int]) -> None:
        self._graph, self._start, self._hidden = graph, start, hidden
        self._planned = [n for n, node in enumerate(graph.nodes) if node.planned]
        self._before, self._after = _relatives(graph)
        self._readers = Counter((v, node.planned) for node in graph.nodes for v in node.reads)

    def tries(self) -> Iterator[Epochs]:
        nodes = self._graph.nodes
        entries = {v for n in self._planned for v in nodes[n].reads if not self._is_inner(v)}
        # The links that delay the planned nodes need room in earlier epochs.
        for reserve in sorted({0, 1, len(entries)}, reverse=True):
            unbounded = self._pass(_NEVER, reserve).by_node
            before = max((unbounded[n] for n in self._before), default=0)
            beside = max((e for n, e in enumerate(unbounded) if n not in self._after), default=0)
            late = [(epoch | 1) + step for epoch in (before, beside) for step in (0, 2)]
            # The likeliest come first: the planned nodes wait for no more than they need.
            for goal in dict.fromkeys([*late, *_EARLY_EPOCHS]) if self._planned else [1]:
                yield self._pass(goal, reserve)

    def _is_inner(self, value: int) -> bool:
        producer = self._graph.values[value].producer
        return producer != INPUT and self._graph.nodes[producer].planned

    def _pass(self, goal: int, reserve: int) -> Epochs:
        """Aims the planned nodes at the epoch `goal`."""
        epochs = Epochs(self._graph, Choice(self._start, set(self._hidden)))
        for number, node in enumerate(self._graph.nodes):
            if node.planned:
                if epochs.next_epoch() < goal < _NEVER:
                    self._delay(epochs, goal, goal)
            elif node.may_join and self._planned and epochs.next_epoch() == goal:
                pass
            elif node.claimed and number not in self._hidden:
                room = len(self._planned) - 1 - reserve * (epochs.next_epoch() < goal)
                if not self._find_room(epochs, goal, room) and node.hiding is not None:
                    epochs.marks.hidden.add(number)
                    for value in node.reads:
                        epochs.marks.fences.pop((number, value), None)
            epochs.advance()
        return epochs

    def _find_room(self, epochs: Epochs, goal: int, room: int) -> bool:
        """Delays the next node until it is in an epoch that it may share."""
        latest = goal - 2 if len(epochs.by_node) in self._before else math.inf
        while room > 0 and (epoch := epochs.next_epoch()) <= latest:
            if epoch != goal and epochs.sizes[epoch] < room:
                return True
            if not self._delay(epochs, epoch + 2, goal):
                break
        return False

    def _delay(self, epochs: Epochs, epoch: int, goal: int) -> bool:
        """Fences the input of the next node that brings it to an epoch most cheaply."""
        number, options = len(epochs.by_node), []
        for value in self._graph.nodes[number].reads:
            source, fences = self._graph.values[value], (epoch - (epochs.made_in(value) | 1)) // 2
            links = epochs.new_links(value, fences)
            fit = (e != goal and epochs.sizes[e] < len(self._planned) - 1 for e in links)
            if source.can_fence and (not links or (source.can_link and all(fit))):
                added = max(fences - epochs.depths[value], 0)
                sharers = self._readers[value, self._graph.nodes[number].planned]
                price = source.copy_price * (2 * added + len(links))
                options.append((added, -sharers, price, value, fences))
        if options:
            *_, value, fences = min(options)
            epochs.marks.fences[number, value] = fences
        return bool(options)


def _relatives(graph: Graph) -> tuple[set[int], set[int]]:
    """The other nodes that a planned node needs; and the planned ones with all that need them."""
    needs, after = needs_of(graph), set[int]()
    for number, node in enumerate(graph.nodes):
        if node.planned or not after.isdisjoint(needs[number]):
            after.add(number)
    before: set[int] = set()
    for number in reversed(range(len(needs))):
        if graph.nodes[number].planned or number in before:
            before.update(needs[number])
    return before - after, after


# In node visits. Only small graphs get to try every trade.
_PRUNING_EFFORT = 30_000
_TRADING_EFFORT = 15_000


def pruned(epochs: Epochs, kept: set[int]) -> Epochs:
    """Without the marks that it can do without. The nodes in `kept` stay hidden."""
    position = failures = 0
    removals = _removals(epochs.graph, epochs.marks, kept)
    for _ in range(_PRUNING_EFFORT // len(epochs.by_node)):
        if failures >= len(removals):
            break
        fewer = Epochs.of(epochs.graph, removals[position % len(removals)]())
        if fewer.follows_plan:
            epochs, failures = fewer, 0
            removals = _removals(epochs.graph, epochs.marks, kept)
        else:
            position, failures = position + 1, failures + 1
    return epochs


def traded(epochs: Epochs, kept: set[int]) -> Epochs:
    """With one fence in the place of a worse mark or of two, wherever that works."""
    graph, effort = epochs.graph, _TRADING_EFFORT
    while len(graph.nodes) ** 2 < _TRADING_EFFORT * 10:
        for marks in _trades(graph, epochs.marks, kept):
            if (effort := effort - len(graph.nodes)) < 0:
                return epochs
            if (other := Epochs.of(graph, marks)).follows_plan and other.cost < epochs.cost:
                epochs = pruned(other, kept)
                break
        else:
            break
    return epochs


def _removals(graph: Graph, marks: Choice, kept: set[int]) -> list[Callable[[], Choice]]:
    """Each gives the marks without one. The worst go first."""

    def shown(number: int) -> Choice:
        return replace(marks, hidden=marks.hidden - {number})

    def shortened(value: int, depth: int) -> Choice:
        fences = marks.fences.items()
        return replace(marks, fences={k: n - (k[1] == value and n == depth) for k, n in fences})

    hidden = sorted(marks.hidden - kept, key=lambda n: (graph.nodes[n].hiding, n), reverse=True)
    depths = {value: n for (_, value), n in sorted(marks.fences.items(), key=lambda f: f[1]) if n}
    return [*(partial(shown, n) for n in hidden), *(partial(shortened, *d) for d in depths.items())]


def _with_one_less(graph: Graph, marks: Choice, kept: set[int]) -> Iterator[Choice]:
    return (removal() for removal in _removals(graph, marks, kept))


def _trades(graph: Graph, marks: Choice, kept: set[int]) -> Iterator[Choice]:
    for fewer in _with_one_less(graph, marks, kept):
        unhidden = (graph.nodes[number].hiding for number in marks.hidden - fewer.hidden)
        if any(cost and (cost.shields or cost.versions) for cost in unhidden):
            yield from _with_one_more(graph, fewer)
    for fewer in _with_one_less(graph, marks, kept):
        for fewest in _with_one_less(graph, fewer, kept):
            yield from _with_one_more(graph, fewest)


def _with_one_more(graph: Graph, marks: Choice) -> Iterator[Choice]:
    """A fence for a value's claimed readers on the CPU, for its planned ones, or for both."""
    readers: dict[tuple[int, bool | None], list[int]] = {}
    for number, node in enumerate(graph.nodes):
        for value in node.reads if node.claimed and number not in marks.hidden else ():
            for side in (node.planned, None):
                readers.setdefault((value, side), []).append(number)
    for value, some in dict.fromkeys((v, tuple(nodes)) for (v, _), nodes in readers.items()):
        if graph.values[value].can_fence:
            added = {(n, value): marks.fences.get((n, value), 0) + 1 for n in some}
            yield replace(marks, fences=marks.fences | added)
