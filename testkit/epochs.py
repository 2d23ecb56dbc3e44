"""Small graphs for the model of the GPU's partitioner, and the fewest marks by enumeration."""

from collections.abc import Iterator
from itertools import combinations, combinations_with_replacement
from random import Random

from tac_opt.backends.gpu.epochs import INPUT, Choice, Cost, Epochs, Graph, Node, Value


def random_epoch_graph(random: Random, count: int) -> Graph:
    """Any claimed node can be hidden, by a version. The planned nodes can be one partition."""
    values, nodes = [Value(INPUT, 1.0, True)], []
    first = random.randrange(count)
    last, blocked = random.randint(first, count - 1), set()
    for number in range(count):
        reads = {random.randrange(max(0, len(values) - 3), len(values))}
        reads |= {random.randrange(len(values))} if random.random() < 0.4 else set()
        makers = [values[value].producer for value in reads if value]
        claimed = number == first or random.random() < 0.85
        is_wanted = number == first or (first < number <= last and random.random() < 0.8)
        planned = claimed and is_wanted and blocked.isdisjoint(makers)
        if not planned and any(nodes[n].planned or n in blocked for n in makers):
            blocked.add(number)
        hiding = Cost(0, 1, 1) if claimed and not planned else None
        nodes.append(Node(tuple(sorted(reads)), claimed, planned, hiding))
        values.append(Value(number, 1.0, True))
    return Graph(nodes, values)


def fewest_fences(graph: Graph, most: int) -> int | None:
    """With no node hidden; None if it takes more than `most`."""
    readers = [
        [n for n, node in enumerate(graph.nodes) if node.claimed and value in node.reads]
        for value in range(len(graph.values))
    ]
    fences = [(v, some) for v, nodes in enumerate(readers) for some in _subsets(nodes)]
    for count in range(most + 1):
        for chosen in combinations_with_replacement(fences, count):
            depths: dict[tuple[int, int], int] = {}
            for key in ((reader, value) for value, some in chosen for reader in some):
                depths[key] = depths.get(key, 0) + 1
            if any(Epochs.of(graph, Choice(start, set(), depths)).follows_plan for start in (0, 1)):
                return count
    return None


def _subsets(items: list[int]) -> Iterator[tuple[int, ...]]:
    return (some for size in range(1, len(items) + 1) for some in combinations(items, size))
