"""Lower bounds on what the rest of a sweep will add, with the limits priced in.

A vector of *multipliers* turns the quantities into one number, whose least value over the remaining
ops is found from the last step backwards. A table that would be too large is split (mini-buckets),
which keeps the bound valid. Several vectors are carried at once, and the best bound counts.
"""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from tac_opt.base import Array
from tac_opt.solver.sweep.course import Course, Factor

_MOST_CELLS = 1500  # of one table, for each vector


class Estimates:
    """The tables here have an entry for each vector along their last axis."""

    def __init__(self, course: Course, multipliers: Array) -> None:
        self._course, self.multipliers = course, multipliers
        count = len(course.steps)
        self._buckets = [
            [Factor(ops, table @ multipliers.T) for ops, table in self._amounts(step)]
            for step in range(count)
        ]
        # A table holds from the step at which its ops have all chosen, until the one that made it.
        self.starting: dict[int, list[tuple[int, Factor]]] = defaultdict(list)
        constants = np.zeros((count + 1, len(multipliers)))
        for step in reversed(range(count)):
            for ops, table in map(self._joined, self._split(self._buckets[step])):
                if ops and course.chooses_at[ops[-1]] == step:
                    ops, table = ops[:-1], table.min(axis=-2)
                if ops:
                    self._buckets[course.chooses_at[ops[-1]]].append(Factor(ops, table))
                    self.starting[course.chooses_at[ops[-1]]].append((step, Factor(ops, table)))
                else:
                    constants[step] += table
        self.constants = np.cumsum(constants[::-1], axis=0)[::-1]  # by step: from it on

    def _amounts(self, step: int) -> list[Factor]:
        return self._course.factors.get(step, []) + self._course.floors.get(step, [])

    def _split(self, factors: list[Factor]) -> list[list[Factor]]:
        groups: list[tuple[set[int], list[Factor]]] = []
        for factor in sorted(factors, key=lambda own: -own.table.size):
            for ops, group in groups:
                cells = math.prod(len(self._course.sites[op]) for op in ops.union(factor.ops))
                if cells <= _MOST_CELLS or ops.issuperset(factor.ops):
                    ops.update(factor.ops)
                    group.append(factor)
                    break
            else:
                groups.append((set(factor.ops), [factor]))
        return [group for _, group in groups]

    def _joined(self, factors: list[Factor]) -> Factor:
        course = self._course
        ops = sorted({op for own in factors for op in own.ops}, key=course.chooses_at.__getitem__)
        tables = (
            table.reshape([*(len(course.sites[op]) if op in own else 1 for op in ops), -1])
            for own, table in reversed(factors)
        )
        return Factor(tuple(ops), sum(tables, np.zeros(1)))

    def responses(self) -> Array:
        """[vector, quantity]: for the placement that is cheapest under each, as far as they tell."""
        course, vectors = self._course, np.arange(len(self.multipliers))
        values: dict[int, Array] = {}
        amounts = np.zeros((len(vectors), len(course.quantities)))
        for step, (op, chooses, _) in enumerate(course.steps):
            if chooses and len(course.sites[op]) > 1:
                costs = np.zeros((len(vectors), len(course.sites[op])))
                for ops, table in (own for own in self._buckets[step] if op in own.ops):
                    given = [values[other] for other in ops[:-1]]
                    costs += table[(*given, slice(None), vectors)] if given else table.T
                values[op] = costs.argmin(axis=1)
            for ops, table in self._amounts(step):
                amounts += table[tuple(values[other] for other in ops)]
        return amounts
