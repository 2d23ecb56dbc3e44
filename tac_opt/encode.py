"""The placement problem as a CP-SAT model. Prices must already be whole numbers.

Each numbered step is the row of the same number in docs/reference/formulation.md. Those from 8 on
are in `solver/cp_sat/`.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, singledispatch
from itertools import accumulate, groupby, product
from typing import NamedTuple, TypeAlias, cast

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
    PartitionSize,
    Problem,
    Term,
    Weights,
)
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.problem import Placement
from tac_opt.placement.schedule import direct_predecessors
from tac_opt.placement.terms import launch_costs, partition_caps

Expression: TypeAlias = cp_model.LinearExpr | int  # an int where the candidates leave no choice


def encode(problem: Problem, hint: Placement, in_clauses: bool = False) -> "Encoding":
    """Builds the model. Its partition counts are exact for one lane with no cap on sizes.
    Otherwise they are a lower bound, until a `Layout` orders the launches.

    A model `in_clauses` is for a search without an LP, and leaves them all to `Stages`.
    """
    encoding = Encoding(problem, hint, in_clauses)
    for term in problem.terms:
        encode_term(term, encoding)
    return encoding


class Account:
    """What some terms pay."""

    def __init__(self) -> None:
        self.prices: list[int] = []
        self.times: list[Expression] = []
        self.payers: list[int] = []  # a bit for each device whose load has the payment

    @property
    def total(self) -> cp_model.LinearExpr:
        return cp_model.LinearExpr.weighted_sum(self.times, self.prices)

    def load(self, device: int) -> cp_model.LinearExpr:
        payments = [n for n, payers in enumerate(self.payers) if payers >> device & 1]
        times, prices = [self.times[n] for n in payments], [self.prices[n] for n in payments]
        return cp_model.LinearExpr.weighted_sum(times, prices)


class Encoding:
    """The variables that terms share. Every variable is given its value under `hint`, because
    CP-SAT starts from a hint only if it is complete."""

    def __init__(self, problem: Problem, hint: Placement, in_clauses: bool) -> None:
        self.problem, self.hint, self.in_clauses = problem, hint, in_clauses
        self.model = cp_model.CpModel()
        self.hinted_values: dict[int, int] = {}  # by variable's index
        self._account = Account()  # that of the objective, but while a ledger is encoded
        self._ledgers: dict[Problem, Account] = {}
        self.lane_levels: dict[tuple[int, Lane], dict[int, Expression]] = {}  # by subgraph and lane
        self._partitions: dict[tuple[int, Lane], cp_model.IntVar] = {}
        self.held: dict[Weights, tuple[Expression, int]] = {}  # bytes, and those under the hint
        self._at: dict[tuple[int, int], Expression] = {}
        usable, hinted = problem.usable.tolist(), hint.sites.tolist()
        self.takes = list(map(self._take_one_candidate, range(len(usable)), usable, hinted))

    def variable(self, name: str, hinted: int, most: int = 1) -> cp_model.IntVar:
        variable = self.model.new_int_var(0, most, name)
        self.hinted_values[variable.index] = int(hinted)
        return variable

    def pay(self, price: float, times: Expression, payers: int = 0) -> None:
        if price:
            self._account.prices.append(int(price))
            self._account.times.append(times)
            self._account.payers.append(payers)

    def account(self, ledger: Problem) -> Account:
        """What the ledger's terms pay, apart from the objective."""
        if ledger not in self._ledgers:
            objective, self._account = self._account, Account()
            for term in ledger.terms:
                encode_term(term, self)
            self._ledgers[ledger], self._account = self._account, objective
        return self._ledgers[ledger]

    @property
    def objective(self) -> cp_model.LinearExpr:
        return self._account.total

    def sites(self, solver: cp_model.CpSolver) -> Array:
        """The placement that the solver found."""
        found = (
            next(s for s, taken in takes.items() if solver.value(taken)) for takes in self.takes
        )
        return np.fromiter(found, np.int64)

    def _take_one_candidate(self, op: int, usable: list[bool], hint: int) -> dict[int, Expression]:
        """1. A Boolean for each candidate but the first, which is taken when no other is."""
        first, *others = (site for site, is_usable in enumerate(usable) if is_usable)
        takes = {site: self.variable(f"op{op}_at{site}", site == hint) for site in others}
        if self.in_clauses and takes:
            takes = {first: self.variable(f"op{op}_at{first}", first == hint), **takes}
            self.model.add_exactly_one(takes.values())
            return {**takes}
        if len(takes) > 1:
            self.model.add_at_most_one(takes.values())
        return {first: 1 - sum_of(takes.values()), **takes}

    def at(self, op: int, sites: int) -> Expression:
        """1 if the op is at one of the sites in a bit mask, else 0."""
        if (found := self._at.get((op, sites))) is None:
            inside = [taken for site, taken in self.takes[op].items() if sites >> site & 1]
            found = 1 if len(inside) == len(self.takes[op]) else sum_of(inside)
            if self.in_clauses and 1 < len(inside) < len(self.takes[op]):
                found = self.variable(f"op{op}_among", sites >> int(self.hint.sites[op]) & 1)
                self.add_one_if(inside, found)
            self._at[op, sites] = found
        return found

    def on_device(self, op: int, device: int) -> Expression:
        return self.at(op, self._device_sites[device])

    @cached_property
    def _device_sites(self) -> list[int]:
        return [self.sites_of([device]) for device in range(self.problem.device_count)]

    def add_one_if(self, parts: Sequence[Expression], condition: Expression) -> None:
        """One of some Booleans is true if the condition is, and none otherwise."""
        unless = [] if isinstance(condition, int) else [~_index(condition)]
        self.model.proto.constraints.add().exactly_one.literals.extend(
            [*map(_index, parts), *unless]
        )

    def add_clause(self, any_of: Sequence[Expression], if_all: Sequence[Expression]) -> None:
        """For Booleans, where an int among `if_all` is 1. It is far quicker than `add_bool_or`."""
        unless = [~_index(premise) for premise in if_all if not isinstance(premise, int)]
        self.model.proto.constraints.add().bool_or.literals.extend([*map(_index, any_of), *unless])

    def is_hinted(self, variable: cp_model.IntVar) -> bool:
        return bool(self.hinted_values.get(variable.index))

    def exclude(self, sites: Array) -> None:
        """Rules one placement out."""
        same = [takes[site] for takes, site in zip(self.takes, sites.tolist(), strict=True)]
        self.model.add(sum_of(same) < len(same))

    def partitions(self, subgraph: int, device: int) -> Expression:
        """2. A lane has as many partitions as the most times that any path enters it."""
        lanes = (Lane(device, group) for group in self._spans[subgraph])
        return sum_of(self.partitions_of(subgraph, lane) for lane in lanes)

    def partitions_of(self, subgraph: int, lane: Lane) -> cp_model.IntVar:
        if (subgraph, lane) not in self._partitions:
            hinted = self.hint.schedules[subgraph].lanes.count(lane)
            most = self.most_partitions(subgraph, lane)
            count = self.variable(f"partitions{subgraph}_on{lane.device}", hinted, most)
            self._partitions[subgraph, lane] = count
            if self.in_clauses:
                return count
            is_cut = any(cap.device == lane.device for cap in self.problem.find(PartitionSize))
            levels = self.lane_levels[subgraph, lane] = self.levels(subgraph, [lane], most, is_cut)
            followed = {earlier for op in levels for earlier in self.predecessors[op]}
            for op in levels:
                if op not in followed:
                    self.model.add(count >= levels[op])
        return self._partitions[subgraph, lane]

    def counts_partitions(self, device: int) -> bool:
        """Whether it has a cap on them or a launch cost."""
        priced = ledger_of(self.problem) or self.problem
        return device in partition_caps(self.problem) or bool(launch_costs(priced)[device])

    def counted_lanes(self, subgraph: int) -> list[Lane]:
        return sorted(lane for number, lane in self._partitions if number == subgraph)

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
            before = [earlier for earlier in self.predecessors[op] if earlier in on]
            floors = [] if before else [is_on]
            for earlier in before:
                may_enter = not (is_value(on[earlier], 1) or is_value(is_on, 0))
                if may_enter:
                    floors.append(levels[earlier] + is_on - on[earlier])
                if not may_enter or not (is_value(on[earlier], 0) or is_value(is_on, 1)):
                    floors.append(levels[earlier])
            if len(floors) == 1 and not may_rise and _is_short(floors[0]):
                levels[op] = floors[0]
                continue
            levels[op] = self.variable(f"op{op}_level", hinted[(stage + 1) // 2], most)
            for floor in floors:
                self.model.add(levels[op] >= floor)
        return levels

    def on(self, subgraph: int, lanes: Collection[Lane]) -> dict[int, Expression]:
        """By op, from the first that may be in one of the lanes to the last."""
        groups, spans = self.problem.groups, [self._spans[subgraph][lane.group] for lane in lanes]
        sites = dict.fromkeys(self._spans[subgraph], 0)
        for lane in lanes:
            sites[lane.group] |= self.sites_of([lane.device])
        ops = range(
            min((s.start for s in spans), default=0), max((s.stop for s in spans), default=0)
        )
        return {op: self.at(op, sites[groups.get(op, 0)]) for op in ops}

    @cached_property
    def _spans(self) -> list[dict[int, range]]:
        """By subgraph and group, the range that holds its ops."""
        spans: list[dict[int, range]] = [{} for _ in self.problem.subgraphs]
        for by_group, ops in zip(spans, self.problem.subgraphs, strict=True):
            for op in ops:
                group = self.problem.groups.get(op, 0)
                by_group[group] = range(by_group[group].start if group in by_group else op, op + 1)
        return spans

    def sites_of(self, devices: Collection[int]) -> int:
        return sum(1 << s for s, d in enumerate(self.problem.site_devices.tolist()) if d in devices)

    @cached_property
    def predecessors(self) -> list[list[int]]:
        return direct_predecessors(self.problem.predecessors)  # other rows only slow the LP


@singledispatch
def encode_term(term: Term, encoding: Encoding) -> None:
    """Adds a term to the model. Each type of term registers its own step."""
    raise NotImplementedError(f"{type(term).__name__} has no CP-SAT encoding")


@encode_term.register
def _pay_for_ops(term: OpCosts, encoding: Encoding) -> None:
    """3. Each op pays for the candidate that it takes."""
    payers = (1 << encoding.problem.site_devices).tolist()
    for takes, prices in zip(encoding.takes, term.prices.tolist(), strict=True):
        for site, is_taken in takes.items():
            encoding.pay(prices[site], is_taken, payers[site])


@encode_term.register
def _pay_at_boundaries(term: Boundaries, encoding: Encoding) -> None:
    """4. A tensor pays a charge once if any reader needs it, at the price of its source."""
    caller, bits = encoding.problem.op_count, 1 << np.arange(term.prices.shape[2])
    possible = [*(encoding.problem.usable @ bits).tolist(), 1 << term.caller_site]

    def at(op: int, sites: int) -> Expression:
        return 1 if op == caller else encoding.at(op, sites)

    rows, producers = term.price_rows.tolist(), term.producers.tolist()
    hinted, triggers = term.paid(encoding.hint.sites).tolist(), term.reader_sites.tolist()
    hinted_sites = [*encoding.hint.sites.tolist(), term.caller_site]
    # Only loads tell payers apart, and each further kind of source takes a variable.
    payers = term.payers * (ledger_of(encoding.problem) is not None)
    pairs = zip(term.prices.tolist(), payers.tolist(), strict=True)
    by_charge = [list(map(_sources, *row)) for row in pairs]
    for tensor, reads in groupby(term.reads.tolist(), lambda read: read[0]):
        producer, readers = producers[tensor], [reader for _, reader in reads]
        for charge, possible_sources in enumerate(by_charge[rows[tensor]]):
            needs = [at(r, triggers[charge]) for r in readers if possible[r] & triggers[charge]]
            sources = {
                s: at(producer, s.sites)
                for s in possible_sources
                if needs and possible[producer] & s.sites
            }
            if sources:
                hinted_source = bool(hinted[tensor][charge]) << hinted_sites[producer]
                _pay_once(encoding, f"tensor{tensor}_pays{charge}", sources, needs, hinted_source)


class _Source(NamedTuple):
    """The producer's sites, as a bit mask, at which a charge has one price and the same payers."""

    price: float
    payers: int
    sites: int


def _sources(prices: list[float], payers: list[int]) -> list[_Source]:
    sites: dict[tuple[float, int], int] = {}
    for site, key in enumerate(zip(prices, payers, strict=True)):
        sites[key] = sites.get(key, 0) | 1 << site
    return [_Source(*key, mask) for key, mask in sites.items() if key[0]]


def _pay_once(
    encoding: Encoding,
    name: str,
    sources: dict[_Source, Expression],
    needs: list[Expression],
    hinted_source: int,
) -> None:
    """`sources` says if the producer is at each. An int here is 1."""
    if int in map(type, needs):
        paid = sources
    elif len(needs) == 1 and int in map(type, sources.values()):
        paid = dict.fromkeys(sources, needs[0])
    elif encoding.in_clauses:
        paid = {s: encoding.variable(name, bool(s.sites & hinted_source)) for s in sources}
        for source, need in product(sources, needs):
            encoding.add_clause([paid[source]], [need, sources[source]])
    else:
        paid = {s: encoding.variable(name, bool(s.sites & hinted_source)) for s in sources}
        unpaid = sum_of(sources.values()) - sum_of(paid.values())
        for need in needs:
            encoding.model.add(unpaid + need <= 1)
        for source in sources if len(sources) > 1 else ():
            encoding.model.add(paid[source] <= sources[source])
    for source, is_paid in paid.items():
        encoding.pay(source.price, is_paid, source.payers)


@encode_term.register
def _pay_for_launches(term: Launches, encoding: Encoding) -> None:
    """5. A device pays its launch cost for each partition, each time that it runs."""
    for subgraph in range(len(encoding.problem.subgraphs)):
        for device in np.flatnonzero(term.prices).tolist():
            price = term.prices[device] * term.runs.get(subgraph, 1)
            encoding.pay(price, encoding.partitions(subgraph, device), 1 << device)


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
    encoding.model.add(sum_of(total) <= term.most)


def sum_of(parts: Iterable[Expression]) -> Expression:
    """Stays an int where it can, which lets the steps leave out rows that always hold."""
    parts = list(parts)
    return cp_model.LinearExpr.sum(parts) if len(parts) > 1 else parts[0] if parts else 0


def _is_short(expression: Expression) -> bool:
    return isinstance(expression, int) or len(cp_model.FlatIntExpr(expression).vars) <= 3


def is_value(expression: Expression, value: int) -> bool:
    """Whether it is that constant, since `==` would build a constraint."""
    return isinstance(expression, int) and expression == value


def _index(boolean: Expression) -> int:
    """As CP-SAT's proto names it, where the complement stands for its negation."""
    return int(cast(cp_model.IntVar, boolean).index)
