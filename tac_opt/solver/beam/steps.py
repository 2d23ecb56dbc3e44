"""The problem as the beam search meets it: an order of the ops, and tables for each step.

The order is one in which few of the ops that are done still matter to those that are not. An op's
*value* numbers its candidates. Most amounts depend on the values of one op or two, and are
*factors*. What several ops share and pay for once needs a column of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import Boundaries, Problem, Together
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.schedule import depths
from tac_opt.placement.weights import Item
from tac_opt.solver.beam.quantities import Pool, Quantities

_JOINS = (3, 8, 1 << 30)  # from so many predecessors on, an op chooses early; each is tried
_SLIGHT = 1 / 500  # of its limit; below that, an item with many users is first left unwatched
_CELLS, _MOST_READERS = 1000, 4  # of a tensor with more readers, estimates know the first two
_NEARBY = 16  # steps


class Step(NamedTuple):
    """An op *chooses* its site, and *settles* into a stage once its predecessors have.

    An op with many predecessors chooses before they do, so that they need not wait for it.
    """

    op: int
    chooses: bool
    settles: bool


def step_order(problem: Problem) -> dict[int, list[Step]]:
    """By subgraph that has ops. The largest comes first, where estimates know most of the rest.

    In a stream it comes last, since only there can a device be known to have finished.
    """
    lengths = depths(problem.predecessors)
    by_size = sorted(
        enumerate(problem.subgraphs), key=lambda item: len(item[1]), reverse=not ledger_of(problem)
    )
    return {
        subgraph: min(
            (list(_steps(ops, problem.predecessors, lengths, join)) for join in _JOINS),
            key=lambda steps: frontier_size(steps, problem.predecessors),
        )
        for subgraph, ops in by_size
        if ops
    }


def _steps(
    ops: range, predecessors: list[list[int]], lengths: list[int], join: int
) -> Iterator[Step]:
    """Depth first and deepest first, so that a side input is made just when it is needed."""
    feeds: dict[int, list[int]] = {}  # by op, its successors that choose early
    for op in (op for op in ops if len(predecessors[op]) >= join):
        for earlier in predecessors[op]:
            feeds.setdefault(earlier, []).append(op)
    followed = {earlier for op in ops for earlier in predecessors[op]}
    ends = sorted((op for op in ops if op in feeds or op not in followed), key=lengths.__getitem__)
    chosen, settled, stack = set[int](), set[int](), ends[::-1]
    while stack:
        if waiting := [earlier for earlier in predecessors[stack[-1]] if earlier not in settled]:
            stack += sorted(waiting, key=lengths.__getitem__)
        elif (op := stack.pop()) not in settled:
            yield from (
                Step(later, True, False) for later in feeds.get(op, ()) if later not in chosen
            )
            yield Step(op, op not in chosen, True)
            chosen.update(feeds.get(op, ()))
            settled.add(op)


def frontier_size(steps: list[Step], predecessors: list[list[int]]) -> float:
    """A soft maximum of how many ops wait for a neighbour. Rows grow exponentially with it."""
    firsts = {step.op: number for number, step in enumerate(steps) if step.chooses}
    lasts = dict(firsts)
    for op, first in firsts.items():
        for earlier in predecessors[op]:
            lasts[earlier], lasts[op] = max(lasts[earlier], first), max(lasts[op], firsts[earlier])
    opened, closed = (np.bincount([*at.values()], minlength=len(steps)) for at in (firsts, lasts))
    return float(np.logaddexp2.reduce(1.5 * (opened - closed).cumsum()) / 1.5)


class Factor(NamedTuple):
    """The amounts that some ops' values add."""

    ops: tuple[int, ...]  # those with a choice, in the order in which they choose
    table: Array  # [*values, quantity]


class Read(NamedTuple):
    """One read of a tensor with several readers."""

    tensor: int
    producer: int
    reader: int
    due: Array  # [the producer's value, the reader's]: a bit for each charge
    prices: Array  # [the producer's value, charge, quantity]
    is_last: bool


@dataclass(frozen=True, eq=False)
class Shared:
    """An item that several ops use."""

    pool: Pool
    item: Item
    takes: dict[int, Array]  # by op and its value


class StepTables:
    """By step, what the choices so far add to each quantity."""

    def __init__(
        self,
        problem: Problem,
        order: dict[int, list[Step]],
        quantities: Quantities,
        watched: Collection[int],
    ) -> None:
        """`watched` has the ids of the slight items that must be counted in full."""
        self.problem, self.order, self.quantities = problem, order, quantities
        self.steps = [step for steps in order.values() for step in steps]
        self.paths = problem.longest_paths()
        self.chooses_at = {s.op: number for number, s in enumerate(self.steps) if s.chooses}
        self.chooses_at[problem.op_count] = -1
        distinct = cache(lambda usable: np.flatnonzero(np.frombuffer(usable, bool)))
        self.sites = [distinct(usable.tobytes()) for usable in problem.usable]  # by op and value
        self.sites.append(np.array([Boundaries.of(problem).caller_site]))
        # By step. `floors` stand in for the reads, shared items and launches in estimates.
        self.factors: dict[int, list[Factor]] = defaultdict(list)
        self.floors: dict[int, list[Factor]] = defaultdict(list)
        self.reads: dict[int, list[Read]] = defaultdict(list)
        self._debts: dict[int, list[tuple[int, Array]]] = defaultdict(list)  # changes to `owed`
        self.shared: list[Shared] = []
        self.unwatched: list[Shared] = []

        self._by_op = quantities.of_ops()
        for pool in quantities.pools:
            for item in pool.items:
                self._add_item(pool, item, id(item) in watched)
        for op in range(problem.op_count):
            self._add(self.factors, (op,), self._by_op[op, self.sites[op]])
        self._add_tensors()
        self._add_entries()
        for ops in (pair for term in problem.find(Together) for pair in pairwise(term.ops)):
            one, other = (problem.site_devices[self.sites[op]] for op in ops)
            self._add(self.factors, ops, self._only(quantities.apart, one[:, None] != other))
        self.factors = {step: self._merged(factors) for step, factors in self.factors.items()}

    @cached_property
    def amounts(self) -> list[list[Factor]]:
        """By step, what an estimate counts."""
        steps = range(len(self.steps))
        return [self._merged(self.factors.get(n, []) + self.floors.get(n, [])) for n in steps]

    @cached_property
    def users(self) -> dict[int, list[Shared]]:
        """By op."""
        users = defaultdict(list)
        for item in self.shared:
            for op in item.takes:
                users[op].append(item)
        return users

    @cached_property
    def owed(self) -> list[dict[int, Array]]:
        """By step and producer, [device, value]: the most that its later readers add to loads."""
        owed: list[dict[int, Array]] = [{}]
        for step in range(len(self.steps)):
            debts = dict(owed[-1])
            for producer, change in self._debts.get(step, ()):
                debts[producer] = debts.get(producer, 0) + change
            owed.append({producer: table for producer, table in debts.items() if table.any()})
        return owed[1:]

    @cached_property
    def last_uses(self) -> dict[int, int]:
        """By op, the step after which its value adds to no amount."""
        lasts: dict[int, int] = {}
        for step, (op, _, _) in enumerate(self.steps):
            lasts[op] = step
            lasts |= {
                member: step for factor in self.factors.get(step, ()) for member in factor.ops
            }
            lasts |= {end: step for r in self.reads.get(step, ()) for end in (r.producer, r.reader)}
            lasts |= {producer: step for producer, _ in self._debts.get(step, ())}
        return lasts

    @cached_property
    def harmless(self) -> Array:
        """[step, quantity]: so little that the rest cannot break the limit. Less is no better."""
        quantities = self.quantities
        most = np.zeros((len(self.steps) + 1, len(quantities)))
        for step, (op, _, settles) in enumerate(self.steps):
            for _, table in self.factors.get(step, ()):
                most[step] += table.reshape(-1, len(quantities)).max(axis=0)
            for item in self.users.get(op, ()) if settles else ():
                most[step, item.pool.quantity] += item.item.size
        counted = [pool.quantity for pool in quantities.pools]
        counted += [quantity for quantity, _, _ in quantities.sizes]
        harmless = np.zeros((len(self.steps), len(quantities)))
        harmless[:, counted] = (quantities.limits - most[::-1].cumsum(axis=0)[-2::-1])[:, counted]
        return harmless

    def _add(self, by_step: dict[int, list[Factor]], ops: tuple[int, ...], table: Array) -> None:
        if table.any():
            axes = sorted(range(len(ops)), key=lambda axis: self.chooses_at[ops[axis]])
            free = tuple(ops[axis] for axis in axes if table.shape[axis] > 1)
            shape = [*(len(self.sites[op]) for op in free), -1]
            step = max(0, self.chooses_at[ops[axes[-1]]])
            by_step[step].append(Factor(free, table.transpose(*axes, -1).reshape(shape)))

    def _merged(self, factors: list[Factor]) -> list[Factor]:
        """Fewer tables are quicker. Each joins one that has all its ops, if there is one."""
        merged: list[Factor] = []
        for ops, table in sorted(factors, key=lambda factor: -len(factor.ops)):
            for position, wider in enumerate(merged):
                if set(ops).issubset(wider.ops):
                    shape = [len(self.sites[op]) if op in ops else 1 for op in wider.ops]
                    merged[position] = Factor(wider.ops, wider.table + table.reshape(*shape, -1))
                    break
            else:
                merged.append(Factor(ops, table))
        return merged

    def _only(self, quantity: int | None, amounts: Array) -> Array:
        return np.asarray(amounts[..., None] * (np.arange(len(self.quantities)) == quantity), float)

    def _takes(self, uses: Collection[tuple[int, int]]) -> dict[int, Array]:
        """By op that may, in the order in which they choose."""
        takes: dict[int, Array] = {}
        for op, site in sorted(uses, key=lambda use: self.chooses_at[use[0]]):
            if self.problem.usable[op, site]:
                takes[op] = takes.get(op, False) | (self.sites[op] == site)
        return takes

    def _add_item(self, pool: Pool, item: Item, is_watched: bool) -> None:
        if not (takes := self._takes(item.uses)):
            return
        first, *others = takes
        if item.readers:  # the first one stands for all
            for reader, reads in list(self._takes(item.readers).items())[:1]:
                both = self._only(pool.quantity, (takes[first][:, None] & reads) * item.size)
                if reader != first:
                    self._add(self.factors, (first, reader), both)
            return
        amounts = self._only(pool.quantity, takes[first] * item.size)
        is_slight = item.size < _SLIGHT * self.quantities.limits[pool.quantity]
        if not others or (is_slight and not is_watched):
            self._by_op[first, self.sites[first]] += amounts
            self.unwatched += [Shared(pool, item, takes)] if others else []
            return
        self.shared.append(Shared(pool, item, takes))
        self._add(self.floors, (first,), amounts)
        if self.chooses_at[second := others[0]] - self.chooses_at[first] <= _NEARBY:
            only_second = (~takes[first][:, None] & takes[second]) * item.size
            self._add(self.floors, (first, second), self._only(pool.quantity, only_second))

    def _add_tensors(self) -> None:
        term, of_charges = Boundaries.of(self.problem), cache(self.quantities.of_charges)
        triggers = term.triggers
        for tensor, reads in groupby(term.reads.tolist(), lambda read: read[0]):
            producer = int(term.producers[tensor])
            readers = sorted((reader for _, reader in reads), key=self.chooses_at.__getitem__)
            prices = of_charges(int(term.price_rows[tensor]))[:, self.sites[producer]]
            if (charges := np.flatnonzero(prices.any(axis=(1, 2)))).size:
                needs = {reader: triggers[charges][:, self.sites[reader]].T for reader in readers}
                self._add_tensor(tensor, producer, needs, prices[charges].swapaxes(0, 1))

    def _add_tensor(
        self, tensor: int, producer: int, needs: dict[int, Array], prices: Array
    ) -> None:
        """`needs` is by reader, and then [value, charge]."""
        first, *others = needs
        ops = [producer]
        unpaid = np.ones(prices.shape[1], bool)  # [*earlier readers' values, charge]
        for reader, need in needs.items():
            is_due = unpaid[..., None, :] & need
            if reader != first and is_due.size // need.shape[1] * len(prices) > _CELLS:
                break
            table = np.moveaxis(np.tensordot(is_due, prices, (-1, 1)), -2, 0)
            self._add(self.floors if others else self.factors, (*ops, reader), table)
            ops, unpaid = [*ops, reader], unpaid[..., None, :] & ~need
            if len(ops) > 2 and len(needs) > _MOST_READERS:
                break
        made_at, bits = max(0, self.chooses_at[producer]), 1 << np.arange(prices.shape[1])
        steps = [max(made_at, self.chooses_at[reader]) for reader in needs]
        priced = prices.any(axis=2) @ bits
        for step, (reader, need) in zip(steps, needs.items(), strict=True) if others else ():
            due = priced[:, None] & (need @ bits)
            self.reads[step].append(
                Read(tensor, producer, reader, due, prices, reader == others[-1])
            )
        if loads := self.quantities.loads:
            most = [(need @ prices[..., loads]).max(axis=1) for need in needs.values()]
            left = np.minimum(np.cumsum(most[::-1], axis=0)[::-1], prices[..., loads].sum(axis=1))
            changes = np.diff(left, axis=0, prepend=0, append=0)
            for step, change in zip([made_at, *steps], changes, strict=True):
                self._debts[step].append((producer, change.T))

    def _add_entries(self) -> None:
        """Each time that the longest path enters a lane takes a launch."""
        problem, groups = self.problem, self.problem.groups
        for subgraph, path in enumerate(self.paths):
            launches = self.quantities.of_launches(subgraph)
            devices = [problem.site_devices[self.sites[op]] for op in path]
            for position, op in enumerate(path):
                entered = launches[devices[position]]
                if position and groups.get(path[position - 1], 0) == groups.get(op, 0):
                    enters = devices[position - 1][:, None] != devices[position]
                    self._add(self.floors, (path[position - 1], op), enters[..., None] * entered)
                else:
                    self._add(self.floors, (op,), entered)
