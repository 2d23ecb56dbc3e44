"""Any order of launches must start a device each time that a path of ops enters it."""

from collections.abc import Iterator

from tac_opt.base import Array
from tac_opt.placement import Problem

_WINDOW = 400  # ops; those that lie between two on a path are sought no further back


def depths(predecessors: list[list[int]]) -> list[int]:
    """By op, the number of ops on the longest path that ends in it."""
    lengths: list[int] = []
    for earlier in predecessors:
        lengths.append(1 + max([lengths[op] for op in earlier], default=0))
    return lengths


def longest_paths(problem: Problem) -> list[list[int]]:
    """One for each subgraph."""
    lengths, paths = depths(problem.predecessors), []
    for ops in problem.subgraphs:
        path = [max(ops, key=lengths.__getitem__)] if ops else []
        while path and (earlier := problem.predecessors[path[-1]]):
            path.append(max(earlier, key=lengths.__getitem__))
        paths.append(path[::-1])
    return paths


def too_far_apart(
    problem: Problem, path: list[int], sizes: Array, floors: Array, most: int
) -> Iterator[tuple[int, int]]:
    """A partition with two ops has all that lie between them. For each op on the path, this gives
    the nearest one before it with which that would be too much."""
    on_path = {op: position for position, op in enumerate(path)}
    follows: dict[int, int] = {}  # by op, the last position on the path that is it or precedes it
    for op in range(path[0], path[-1] + 1) if path else ():
        before = (follows.get(earlier, -1) for earlier in problem.predecessors[op])
        follows[op] = on_path.get(op, max(before, default=-1))
    for last in path[1:]:
        ancestors = {last}
        for op in range(last, max(last - _WINDOW, path[0]) - 1, -1):
            if op in ancestors:
                ancestors.update(problem.predecessors[op])
        size = floor = 0
        between = sorted(
            (op for op in ancestors if follows.get(op, -1) >= 0), key=follows.__getitem__
        )
        for op in reversed(between):
            size, floor = size + int(sizes[op]), max(floor, int(floors[op]))
            if size + floor > most:
                if (first := path[follows[op]]) != last:
                    yield first, last
                break
