"""Minimizes a factor graph exactly, by eliminating its variables.

Eliminating a variable replaces its factors by one table over its neighbours, which holds its best
response to each of their choices. The cost is exponential in the number of neighbours, so this
works where the graph is narrow, as neural networks mostly are.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from tac_opt.base import Array, Clock

UNSOLVED = -1
_BATCH_CELLS = 250  # the largest table that is built for thousands of variables at once
_WORTH_A_ROUND = 40  # variables; fewer go faster one by one
_LARGEST_CELLS = 1 << 23
_MEAN_CELLS = 60_000  # for each variable; beyond that CP-SAT is the faster


class FactorGraph:
    """A sum of small tables over variables with few values each.

    Every axis of every table has `width` entries, so that tables of one arity stack into one
    array. A value beyond a variable's size is ruled out by an infinite `unary` cost.
    """

    def __init__(self, sizes: Array, width: int) -> None:
        self.sizes, self.width = sizes, width
        self.unary = np.where(np.arange(width) < sizes[:, None], 0.0, np.inf)
        self._batches: dict[int, list[tuple[Array, Array]]] = defaultdict(list)

    def add_switches(self, count: int) -> Array:
        """New variables with two values."""
        added = np.where(np.arange(self.width) < 2, 0.0, np.inf)
        self.unary = np.vstack([self.unary, np.broadcast_to(added, (count, self.width))])
        self.sizes = np.append(self.sizes, np.full(count, 2))
        return np.arange(len(self.sizes) - count, len(self.sizes))

    def add(self, scopes: Array, tables: Array) -> None:
        """Adds factors of one arity: `scopes` is [factor, variable] and `tables` [factor, *values].
        Variables with only one value are filled in."""
        tables = tables.reshape(len(scopes), *[self.width] * scopes.shape[1])
        for position in range(scopes.shape[1]):
            if (is_fixed := self.sizes[scopes[:, position]] == 1).any():
                rest = np.delete(scopes[is_fixed], position, axis=1)
                self.add(rest, tables[is_fixed].take(0, axis=position + 1))
                scopes, tables = scopes[~is_fixed], tables[~is_fixed]
        if scopes.shape[1] == 1:
            np.add.at(self.unary, scopes[:, 0], tables)
        elif scopes.size:
            self._batches[scopes.shape[1]].append((scopes, tables.reshape(len(scopes), -1)))

    def take_factors(self) -> Iterator[tuple[Array, Array]]:
        """Removes and returns all factors, one batch for each arity, with flat tables."""
        batches, self._batches = self._batches, defaultdict(list)
        for _, parts in sorted(batches.items()):
            yield np.concatenate([s for s, _ in parts]), np.concatenate([t for _, t in parts])


@dataclass(frozen=True)
class _Responses:
    variables: Array
    neighbours: Array  # [variable, neighbour]
    best: Array  # [variable, the neighbours' values as one number]


def minimize(graph: FactorGraph, clock: Clock) -> Array:
    """Each variable's value in an optimum; UNSOLVED throughout the components that are too wide."""
    values = np.where(graph.sizes == 1, 0, UNSOLVED)
    remaining = graph.sizes > 1
    responses: list[_Responses] = []
    while not clock.expired and (done := _eliminate_many(graph, remaining)):
        responses += done
    _eliminate_one_by_one(graph, np.flatnonzero(remaining), values, clock)
    for step in reversed(responses):
        given = values[step.neighbours]
        known = (given != UNSOLVED).all(axis=1)
        cells = given[known] @ graph.width ** np.arange(given.shape[1])[::-1]
        values[step.variables[known]] = step.best[np.flatnonzero(known), cells]
    return values


def _eliminate_many(graph: FactorGraph, remaining: Array) -> list[_Responses]:
    """Eliminates variables with few neighbours, no two of them adjacent, in one go."""
    count, width = len(remaining), graph.width
    batches = list(graph.take_factors())
    links = [
        s[:, a] * count + s[:, b] for s, _ in batches for a, b in permutations(range(s.shape[1]), 2)
    ]
    keys = _distinct(np.concatenate([np.zeros(0, np.int64), *links]))
    sources, targets = np.divmod(keys, count)
    degrees = np.bincount(sources, minlength=count)
    most = max(2, int(math.log(_BATCH_CELLS, width)) - 1)
    chosen = _independent(remaining & (degrees <= most), degrees, sources, targets)
    if chosen.sum() < max(_WORTH_A_ROUND, remaining.sum() // 50):
        chosen[:] = False
    remaining &= ~chosen

    starts = np.cumsum(degrees) - degrees
    groups = {
        k: np.flatnonzero(chosen & (degrees == k)) for k in _distinct(degrees[chosen]).tolist()
    }
    totals = {k: np.repeat(graph.unary[group], width**k, axis=1) for k, group in groups.items()}
    for scopes, tables in batches:
        touches = chosen[scopes]
        is_used = touches.any(axis=1)
        graph.add(scopes[~is_used], tables[~is_used])
        scopes, tables, touches = scopes[is_used], tables[is_used], touches[is_used]
        owners = scopes[touches]
        # Each factor variable's axis in its owner's table: the owner first, then its neighbours.
        ranks = np.searchsorted(keys, owners[:, None] * count + scopes) - starts[owners][:, None]
        axes = np.where(touches, 0, ranks + 1)
        for k, group in groups.items():
            if (in_group := degrees[owners] == k).any():
                rows = np.searchsorted(group, owners[in_group])
                _accumulate(totals[k], rows, axes[in_group], tables[in_group], width, k + 1)

    responses = []
    for k, group in groups.items():
        total = totals[k].reshape(len(group), width, -1)
        neighbours = targets[starts[group][:, None] + np.arange(k)]
        graph.add(neighbours, total.min(axis=1))
        responses.append(_Responses(group, neighbours, total.argmin(axis=1).astype(np.int8)))
    return responses


def _distinct(numbers: Array) -> Array:
    """Several times faster than numpy.unique, which hashes."""
    numbers = np.sort(numbers)
    return np.asarray(numbers[np.diff(numbers, prepend=-1) != 0])


def _independent(candidates: Array, degrees: Array, sources: Array, targets: Array) -> Array:
    """Candidates of which no two are adjacent, preferring those with fewer neighbours."""
    scrambled = np.arange(len(degrees)) * 2654435761 % 2**32
    is_later = (degrees << 32 | scrambled)[sources] > (degrees << 32 | scrambled)[targets]
    chosen = np.zeros_like(candidates)
    for _ in range(3):
        winners = candidates.copy()
        winners[sources[is_later & candidates[targets]]] = False
        chosen |= winners
        candidates = candidates & ~winners
        candidates[targets[winners[sources]]] = False
    return chosen


def _accumulate(
    totals: Array, rows: Array, axes: Array, tables: Array, width: int, rank: int
) -> None:
    """Adds each table to a row of `totals`, spread over the axes that it lacks."""
    digits = np.indices([width] * rank).reshape(rank, -1)
    codes = axes @ rank ** np.arange(axes.shape[1])
    _, firsts, layouts = np.unique(codes, return_index=True, return_inverse=True)
    cells = np.tensordot(digits[axes[firsts]], width ** np.arange(axes.shape[1])[::-1], (1, 0))
    spread = np.take_along_axis(tables, cells[layouts], axis=1)
    order = np.argsort(rows, kind="stable")
    heads = np.flatnonzero(np.diff(rows[order], prepend=-1))
    totals[rows[order][heads]] += np.add.reduceat(spread[order], heads)


_Order = list[tuple[int, set[int]]]  # each variable, with its neighbours when its turn comes


def _eliminate_one_by_one(
    graph: FactorGraph, variables: Array, values: Array, clock: Clock
) -> None:
    batches, sizes = list(graph.take_factors()), graph.sizes.tolist()
    order = _good_order(variables.tolist(), batches, sizes) if not clock.expired else []
    ranks = np.full(len(sizes), len(order))
    ranks[[variable for variable, _ in order]] = np.arange(len(order))
    rank_of = ranks.tolist()

    # A factor waits in the bucket of its first variable, with its axes in elimination order.
    buckets: list[list[tuple[list[int], Array]]] = [[] for _ in range(len(order) + 1)]
    for scopes, tables in batches:
        tables = tables.reshape(len(scopes), *[graph.width] * scopes.shape[1])
        turns = np.argsort(ranks[scopes], axis=1)
        scopes = np.take_along_axis(scopes, turns, axis=1)
        for scope, table, turn in zip(scopes.tolist(), tables, turns.tolist(), strict=True):
            table = table.transpose(turn)[tuple([slice(sizes[v]) for v in scope])]
            buckets[rank_of[scope[0]]].append((scope, table))

    steps = []
    for (variable, neighbours), bucket in zip(order, buckets, strict=False):
        if clock.expired:
            return
        later = sorted(neighbours, key=rank_of.__getitem__)
        total = graph.unary[variable, : sizes[variable]].reshape([-1] + [1] * len(later))
        for scope, table in sorted(bucket, key=lambda factor: factor[1].size):
            total = total + table.reshape([-1] + [sizes[v] if v in scope else 1 for v in later])
        bucket.clear()
        least, best = _least(total)
        steps.append((variable, later, best))
        if later:
            buckets[rank_of[later[0]]].append((later, least))
    found = values.tolist()
    for variable, later, best in reversed(steps):
        found[variable] = best[tuple([found[v] for v in later])]
    values[:] = found


def _least(table: Array) -> tuple[Array, Array]:
    """The minimum over the first axis, and where it is. numpy's argmin would copy the table."""
    best = np.asarray(table[1] < table[0]).view(np.int8)
    least = np.minimum(table[0], table[1])
    for value in range(2, len(table)):
        best = np.maximum(best, (table[value] < least) * np.int8(value))
        least = np.minimum(least, table[value])
    return least, best


def _good_order(
    variables: list[int], batches: list[tuple[Array, Array]], sizes: list[int]
) -> _Order:
    """Eliminates on the graph alone, smallest table first, for the components that allow it."""
    adjacent: dict[int, set[int]] = {variable: {variable} for variable in variables}
    for scopes, _ in batches:
        for scope in scopes.tolist():
            for variable in scope:
                adjacent[variable].update(scope)

    def cells(variable: int) -> int:
        scope = adjacent[variable]
        return math.prod(map(sizes.__getitem__, scope)) if len(scope) < 32 else 1 << 32

    latest = {variable: cells(variable) for variable in variables}
    queue = sorted((size, variable) for variable, size in latest.items())
    order: _Order = []
    allowance = _MEAN_CELLS * len(sizes) + _LARGEST_CELLS
    while queue and queue[0][0] <= min(_LARGEST_CELLS, allowance):
        size, variable = heapq.heappop(queue)
        if variable not in adjacent or size != latest[variable]:
            continue
        allowance -= size
        neighbours = adjacent.pop(variable) - {variable}
        order.append((variable, neighbours))
        for other in neighbours:
            adjacent[other] |= neighbours
            adjacent[other].remove(variable)
            latest[other] = cells(other)
            heapq.heappush(queue, (latest[other], other))

    left = set(adjacent)
    for variable, neighbours in reversed(order) if left else ():
        if not left.isdisjoint(neighbours):
            left.add(variable)
    return [step for step in order if step[0] not in left]
