"""Takes marks away from a choice that follows the plan, for as long as it still does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tac_opt.backends.gpu.epochs import Choice, Epochs, Graph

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
    for value, some in dict.fromkeys(
        (value, tuple(nodes)) for (value, _), nodes in readers.items()
    ):
        if graph.values[value].can_fence:
            added = {(n, value): marks.fences.get((n, value), 0) + 1 for n in some}
            yield replace(marks, fences=marks.fences | added)
