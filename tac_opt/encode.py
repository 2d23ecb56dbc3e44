"""The placement problem as a CP-SAT model. Prices must already be whole numbers.

Each numbered step is the row of the same number in docs/formulation.md. Those for weights are in
`solver/weights.py`.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, singledispatch
from itertools import accumulate, groupby, pairwise
from typing import TypeAlias

import numpy as np
from ortools.sat.python import cp_model

from tac_opt.base import Array
from tac_opt.placement import (
    Boundaries,
    Budget,
    Lane,
    Launches,
    OpCosts,
    PartitionCap,
    Problem,
    Term,
    Weights,
)
from tac_opt.placement.problem import Placement
from tac_opt.placement.schedule import direct_predecessors
from tac_opt.placement.terms import partition_caps

Expression: TypeAlias = cp_model.LinearExpr | int  # an int where the candidates leave no choice


def encode(
    problem: Problem, hint: Placement, most_launches: Mapping[int, int] | None = None
) -> "Encoding":
    """Partition counts are exact for one lane, and a lower bound for several. To make
    them exact, `most_launches` says how many launches to lay out in each subgraph."""
    encoding = Encoding(problem, hint)
    for term in problem.terms:
        encode_term(term, encoding)
    for subgraph, most in (most_launches or {}).items():
        encoding.share_one_order(subgraph, most)
    return encoding


class Encoding:
    """The variables that terms share. Every variable is given its value under `hint`, because
    CP-SAT starts from a hint only if it is complete."""

    def __init__(self, problem: Problem, hint: Placement) -> None:
        self.problem, self.hint = problem, hint
        self.model = cp_model.CpModel()
        self.hinted_values: dict[int, int] = {}  # by variable's index
        self._payments: list[Expression] = []
        self._prices: list[int] = []
        self._partitions: dict[tuple[int, Lane], cp_model.IntVar] = {}
        self.held: dict[Weights, tuple[Expression, int]] = {}  # bytes, and those under the hint
        self._at: dict[tuple[int, int], Expression] = {}
        usable, hinted = problem.usable.tolist(), hint.sites.tolist()
        self.takes = list(map(self._take_one_candidate, range(len(usable)), usable, hinted))

    def variable(self, name: str, hinted: int, most: int = 1) -> cp_model.IntVar:
        variable = self.model.new_int_var(0, most, name)
        self.hinted_values[variable.index] = int(hinted)
        return variable

    def pay(self, price: float, times: Expression) -> None:
        self._prices.append(int(price))
        self._payments.append(times)

    @property
    def objective(self) -> cp_model.LinearExpr:
        return cp_model.LinearExpr.weighted_sum(self._payments, self._prices)

    def sites(self, solver: cp_model.CpSolver) -> Array:
        """The placement that the solver found."""
        found = (next(s for s, taken in own.items() if solver.value(taken)) for own in self.takes)
        return np.fromiter(found, np.int64)

    def _take_one_candidate(self, op: int, usable: list[bool], hint: int) -> dict[int, Expression]:
        """1. A Boolean for each candidate but the first, which is taken when no other is."""
        first, *others = (site for site, is_usable in enumerate(usable) if is_usable)
        takes = {site: self.variable(f"op{op}_at{site}", site == hint) for site in others}
        if len(takes) > 1:
            self.model.add_at_most_one(takes.values())
        return {first: 1 - _sum(takes.values()), **takes}

    def at(self, op: int, sites: int) -> Expression:
        """1 if the op is at one of the sites in a bit mask, else 0."""
        if (found := self._at.get((op, sites))) is None:
            inside = [taken for site, taken in self.takes[op].items() if sites >> site & 1]
            found = self._at[op, sites] = 1 if len(inside) == len(self.takes[op]) else _sum(inside)
        return found

    def exclude(self, sites: Array) -> None:
        """Rules one placement out."""
        same = [own[site] for own, site in zip(self.takes, sites.tolist(), strict=True)]
        self.model.add(_sum(same) < len(same))

    def partitions(self, subgraph: int, device: int) -> Expression:
        """2. A lane has as many partitions as the most times that any path enters it."""
        lanes = [Lane(device, group) for group in self._spans[subgraph]]
        for lane in (lane for lane in lanes if (subgraph, lane) not in self._partitions):
            hinted, most = (
                self.hint.schedules[subgraph].lanes.count(lane),
                self.most_partitions(subgraph, lane),
            )
            count = self.variable(f"partitions{subgraph}_on{device}", hinted, most)
            levels = self.levels(subgraph, [lane], most)
            followed = {earlier for op in levels for earlier in self._predecessors[op]}
            for op in levels:
                if op not in followed:
                    self.model.add(count >= levels[op])
            self._partitions[subgraph, lane] = count
        return _sum(self._partitions[subgraph, lane] for lane in lanes)

    def most_partitions(self, subgraph: int, lane: Lane) -> int:
        """Small domains search faster."""
        ops = self._spans[subgraph][lane.group]
        return partition_caps(self.problem).get(lane.device, len(ops))

    def levels(
        self, subgraph: int, lanes: Collection[Lane], most: int, may_rise: bool = False
    ) -> dict[int, Expression]:
        """By op: at least the number of times that any path to it enters the lanes.

        Unless it `may_rise` further, a level with one short lower bound is that bound.
        """
        on, schedule = self.on(subgraph, lanes), self.hint.schedules[subgraph]
        hinted = [0, *accumulate(lane in lanes for lane in schedule.lanes)]
        levels: dict[int, Expression] = {}
        for op, is_on in on.items():
            stage = schedule.stages[op - self.problem.subgraphs[subgraph].start]
            before = [earlier for earlier in self._predecessors[op] if earlier in on]
            floors = [] if before else [is_on]
            for earlier in before:
                may_enter = not (_is(on[earlier], 1) or _is(is_on, 0))
                if may_enter:
                    floors.append(levels[earlier] + is_on - on[earlier])
                if not may_enter or not (_is(on[earlier], 0) or _is(is_on, 1)):
                    floors.append(levels[earlier])
            if len(floors) == 1 and not may_rise and _is_short(floors[0]):
                levels[op] = floors[0]
                continue
            levels[op] = self.variable(f"op{op}_level", hinted[(stage + 1) // 2], most)
            for floor in floors:
                self.model.add(levels[op] >= floor)
        return levels

    def share_one_order(self, subgraph: int, most: int) -> None:
        """8. Lays out launches of one lane each, and puts every op of those lanes into one."""
        model, schedule = self.model, self.hint.schedules[subgraph]
        lanes = sorted(lane for own, lane in self._partitions if own == subgraph)
        hinted = [(2 * k + 1, lane) for k, lane in enumerate(schedule.lanes) if lane in lanes]
        hinted += [(-1, Lane(-1))] * (most - len(hinted))  # the stage and the lane of each launch
        launches = [
            {own: self.variable(f"launch{subgraph}_{k}", own == lane) for own in lanes}
            for k, (_, lane) in enumerate(hinted[:most])
        ]
        for earlier, later in pairwise([1, *(_sum(launch.values()) for launch in launches)]):
            model.add(earlier >= later)
        for lane in lanes:
            model.add(self._partitions[subgraph, lane] >= _sum(own[lane] for own in launches))

        levels = self.levels(subgraph, lanes, most, may_rise=True)
        for op, is_on in self.on(subgraph, lanes).items():
            if _is(is_on, 0):
                continue
            stage = schedule.stages[op - self.problem.subgraphs[subgraph].start]
            inside = [self.variable(f"op{op}_in{k}", hinted[k][0] == stage) for k in range(most)]
            model.add(_sum(inside) == is_on)
            position = cp_model.LinearExpr.weighted_sum(inside, range(1, most + 1))
            model.add(levels[op] >= position)
            model.add(levels[op] <= position + most * (1 - is_on))
            for lane in (lane for lane in lanes if lane.group == self.problem.groups.get(op, 0)):
                if not _is(on := self.at(op, self._sites_of([lane.device])), 0):
                    for is_in, launch in zip(inside, launches, strict=True):
                        model.add(launch[lane] >= is_in + on - 1)

    def on(self, subgraph: int, lanes: Collection[Lane]) -> dict[int, Expression]:
        """By op, from the first that may be in one of the lanes to the last."""
        groups, spans = self.problem.groups, [self._spans[subgraph][own.group] for own in lanes]
        sites = dict.fromkeys(self._spans[subgraph], 0)
        for lane in lanes:
            sites[lane.group] |= self._sites_of([lane.device])
        ops = range(
            min((s.start for s in spans), default=0), max((s.stop for s in spans), default=0)
        )
        return {op: self.at(op, sites[groups.get(op, 0)]) for op in ops}

    @cached_property
    def _spans(self) -> list[dict[int, range]]:
        """By subgraph and group, the range that holds its ops."""
        spans: list[dict[int, range]] = [{} for _ in self.problem.subgraphs]
        for own, ops in zip(spans, self.problem.subgraphs, strict=True):
            for op in ops:
                group = self.problem.groups.get(op, 0)
                own[group] = range(own[group].start if group in own else op, op + 1)
        return spans

    def _sites_of(self, devices: Collection[int]) -> int:
        return sum(1 << s for s, d in enumerate(self.problem.site_devices.tolist()) if d in devices)

    @cached_property
    def _predecessors(self) -> list[list[int]]:
        return direct_predecessors(self.problem.predecessors)  # other rows only slow the LP


@singledispatch
def encode_term(term: Term, encoding: Encoding) -> None:
    """Adds a term to the model. Each type of term registers its own step."""
    raise NotImplementedError(f"{type(term).__name__} has no CP-SAT encoding")


@encode_term.register
def _pay_for_ops(term: OpCosts, encoding: Encoding) -> None:
    """3. Each op pays for its first candidate, and the difference if it takes another."""
    for takes, prices in zip(encoding.takes, term.prices.tolist(), strict=True):
        first, *others = takes
        encoding.pay(prices[first], 1)
        for site in others:
            encoding.pay(prices[site] - prices[first], takes[site])


@encode_term.register
def _pay_at_boundaries(term: Boundaries, encoding: Encoding) -> None:
    """4. A tensor pays a charge once if any reader needs it, at the price of its source."""
    caller, bits = encoding.problem.op_count, 1 << np.arange(term.prices.shape[2])
    possible = [*(encoding.problem.usable @ bits).tolist(), 1 << term.caller_site]

    def at(op: int, sites: int) -> Expression:
        return 1 if op == caller else encoding.at(op, sites)

    rows, producers = term.price_rows.tolist(), term.producers.tolist()
    hinted, triggers = term.paid(encoding.hint.sites).tolist(), term.reader_sites.tolist()
    sites_by_price = [list(map(_sites_by_price, row)) for row in term.prices.tolist()]
    for tensor, reads in groupby(term.reads.tolist(), lambda read: read[0]):
        producer, readers = producers[tensor], [reader for _, reader in reads]
        for charge, by_price in enumerate(sites_by_price[rows[tensor]]):
            needs = [at(r, triggers[charge]) for r in readers if possible[r] & triggers[charge]]
            sources = {p: at(producer, s) for p, s in by_price if needs and possible[producer] & s}
            if sources:
                name = f"tensor{tensor}_pays{charge}"
                _pay_once(encoding, name, sources, needs, hinted[tensor][charge])


def _pay_once(
    encoding: Encoding,
    name: str,
    sources: dict[float, Expression],
    needs: list[Expression],
    hinted: float,
) -> None:
    """`sources` says, by price, if the producer is where that price holds. An int here is 1."""
    if int in map(type, needs):
        paid = sources
    elif len(needs) == 1 and int in map(type, sources.values()):
        paid = dict.fromkeys(sources, needs[0])
    else:
        paid = {price: encoding.variable(name, price == hinted) for price in sources}
        unpaid = _sum(sources.values()) - _sum(paid.values())
        for need in needs:
            encoding.model.add(unpaid + need <= 1)
        for price in sources if len(sources) > 1 else ():
            encoding.model.add(paid[price] <= sources[price])
    for price, is_paid in paid.items():
        encoding.pay(price, is_paid)


@encode_term.register
def _pay_for_launches(term: Launches, encoding: Encoding) -> None:
    """5. A device pays its launch cost for each partition."""
    for subgraph in range(len(encoding.problem.subgraphs)):
        for device in np.flatnonzero(term.prices).tolist():
            encoding.pay(term.prices[device], encoding.partitions(subgraph, device))


@encode_term.register
def _cap_partitions(term: PartitionCap, encoding: Encoding) -> None:
    """6. A device has at most its cap of partitions in each subgraph."""
    for subgraph in range(len(encoding.problem.subgraphs)):
        encoding.model.add(encoding.partitions(subgraph, term.device) <= term.most)


@encode_term.register
def _stay_within_budget(term: Budget, encoding: Encoding) -> None:
    """7. An item is used if any of its candidates is taken, and the used ones must fit."""
    total: list[Expression] = []
    for size, uses in term.items:
        taken = [encoding.at(op, 1 << site) for op, site in uses]
        used = taken[0]
        if len(taken) > 1:
            hinted = any(encoding.hint.sites[op] == site for op, site in uses)
            used = encoding.variable(f"item{len(total)}_used", hinted)
            for is_taken in taken:
                encoding.model.add(used >= is_taken)
        total.append(size * used)
    encoding.model.add(_sum(total) <= term.most)


def _sites_by_price(prices: list[float]) -> list[tuple[float, int]]:
    """A bit mask of sites for each price above zero."""
    distinct = filter(None, dict.fromkeys(prices))
    return [(p, sum(1 << site for site, own in enumerate(prices) if own == p)) for p in distinct]


def _sum(parts: Iterable[Expression]) -> Expression:
    """Stays an int where it can, which lets the steps leave out rows that always hold."""
    parts = list(parts)
    return cp_model.LinearExpr.sum(parts) if len(parts) > 1 else parts[0] if parts else 0


def _is_short(expression: Expression) -> bool:
    return isinstance(expression, int) or len(cp_model.FlatIntExpr(expression).vars) <= 3


def _is(expression: Expression, value: int) -> bool:
    """`==` would build a constraint."""
    return isinstance(expression, int) and expression == value
