"""Any order of launches must start a device each time that a path of ops enters it."""

from tac_opt.placement import Problem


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
