"""The placement problem as a CP-SAT model. Prices must already be whole numbers.

Each step adds one part of the formulation in docs/formulation.md.
"""

from collections.abc import Mapping
from itertools import groupby, pairwise

import numpy as np

from tac_opt.problem import Array, Problem
from tac_opt.solver.program import ONE, ZERO, Linear, Program

_INLINE_TERMS = 3
_LOOKBACK = 512  # ops, when looking for implied edges


class Encoding:
    """`stage_limits` gives, by subgraph, the most launches to lay out explicitly. Without it the
    partition counts are exact for one accelerator, and a lower bound for several."""

    def __init__(self, problem: Problem, stage_limits: Mapping[int, int] | None = None) -> None:
        self.problem = problem
        self.program = Program()
        self._options: list[dict[int, Linear]] = []
        self._sums: dict[tuple[int, int], Linear] = {}
        self._partitions: dict[tuple[int, int], Linear] = {}
        self._device_sites = [
            sum(1 << int(site) for site in np.flatnonzero(problem.site_devices == device))
            for device in range(len(problem.devices))
        ]
        self._counted = [n for n, device in enumerate(problem.devices) if device.counts_partitions]
        self._precedences = _direct_edges(problem.predecessors) if self._counted else []

        self._choose_one_option_for_each_op()
        self._pay_at_boundaries()
        self._count_partitions()
        for subgraph, limit in (stage_limits or {}).items():
            self._share_one_order(subgraph, limit)
        self._stay_within_budgets()

    def sites(self, values: list[int]) -> Array:
        chosen = [
            next(site for site, taken in options.items() if taken.value(values))
            for options in self._options[:-1]
        ]
        return np.array(chosen, np.int64)

    def _at(self, op: int, sites: int) -> Linear:
        """1 if the op is at one of the sites in a bit mask, else 0."""
        if (op, sites) not in self._sums:
            options = self._options[op].items()
            self._sums[op, sites] = Linear.sum(
                taken for site, taken in options if sites >> site & 1
            )
        return self._sums[op, sites]

    def _choose_one_option_for_each_op(self) -> None:
        program, problem = self.program, self.problem
        for usable, costs in zip(problem.usable.tolist(), problem.costs.tolist(), strict=True):
            first, *others = (site for site, ok in enumerate(usable) if ok)
            options = {site: program.variable() for site in others}
            # The first option is taken when no other is, which saves a variable for each op.
            options[first] = ONE - Linear.sum(options.values())
            if len(others) > 1:
                program.at_least(options[first], ZERO)
            for site, taken in options.items():
                program.objective.accumulate(taken, int(costs[site]))
            self._options.append(options)
        self._options.append({problem.outside_site: ONE})

    def _pay_at_boundaries(self) -> None:
        problem = self.problem
        prices = problem.prices.astype(np.int64).tolist()
        producers, tariffs = problem.producers.tolist(), problem.tariffs.tolist()
        for tensor, reads in groupby(problem.reads.tolist(), lambda read: read[0]):
            readers = [reader for _, reader in reads]
            for charge, by_site in zip(problem.charges, prices[tariffs[tensor]], strict=True):
                sites_by_price: dict[int, int] = {}
                for site in self._options[producers[tensor]]:
                    if price := by_site[site]:
                        sites_by_price[price] = sites_by_price.get(price, 0) | 1 << site
                if sites_by_price:
                    sources = {p: self._at(producers[tensor], s) for p, s in sites_by_price.items()}
                    triggers = [self._at(reader, charge.reader_sites) for reader in readers]
                    self._pay_once(sources, [trigger for trigger in triggers if trigger])

    def _pay_once(self, sources: dict[int, Linear], triggers: list[Linear]) -> None:
        """Pays the price of the producer's source, if any reader triggers the charge."""
        program = self.program
        if not triggers:
            return
        if ONE in triggers:
            paid = sources
        elif len(triggers) == 1 and list(sources.values()) == [ONE]:
            paid = dict.fromkeys(sources, triggers[0])
        else:
            paid = {price: program.variable() for price in sources}
            covered = Linear.sum(paid.values()) + ONE - Linear.sum(sources.values())
            for trigger in triggers:
                program.at_least(covered, trigger)
            for price in sources if len(sources) > 1 else ():
                program.at_least(sources[price], paid[price])
        for price, is_paid in paid.items():
            program.objective.accumulate(is_paid, price)

    def _count_partitions(self) -> None:
        for subgraph, ops in enumerate(self.problem.subgraphs):
            for number in self._counted:
                device = self.problem.devices[number]
                on = {op: self._at(op, self._device_sites[number]) for op in ops}
                most = sum(map(bool, on.values()))
                if device.max_partitions is not None:
                    most = min(most, device.max_partitions)
                partitions = self._partitions[subgraph, number] = self.program.variable(most)
                levels = self._levels(on, most)
                followed = {earlier for op in ops for earlier in self.problem.predecessors[op]}
                for op in ops:
                    if op not in followed:
                        self.program.at_least(partitions, levels[op])
                self.program.objective.accumulate(partitions, int(device.launch_cost))

    def _levels(
        self, on: dict[int, Linear], most: int, exactly_floor: bool = True
    ) -> dict[int, Linear]:
        """For each op, at least the number of times that any path to it enters the `on` ops.

        With `exactly_floor`, a level that has one short lower bound is that bound, not a variable.
        """
        levels: dict[int, Linear] = {}
        for op, is_on in on.items():
            floors = [] if self._precedences[op] else [is_on]
            for earlier in self._precedences[op]:
                if on[earlier] != ONE and is_on:
                    floors.append(levels[earlier] + is_on - on[earlier])
                if on[earlier] == ONE or not is_on or (on[earlier] and is_on != ONE):
                    floors.append(levels[earlier])
            if exactly_floor and len(floors) == 1 and len(floors[0]) <= _INLINE_TERMS:
                levels[op] = floors[0]
                continue
            levels[op] = self.program.variable(most)
            for floor in floors:
                self.program.at_least(levels[op], floor)
        return levels

    def _share_one_order(self, subgraph: int, limit: int) -> None:
        """Lays out `limit` launches of one device each, and puts every counted op into one."""
        program, ops = self.program, self.problem.subgraphs[subgraph]
        launches = [{d: program.variable() for d in self._counted} for _ in range(limit)]
        used = [Linear.sum(launch.values()) for launch in launches]
        for earlier, later in pairwise([ONE, *used]):
            program.at_least(earlier, later)
        for device in self._counted:
            total = Linear.sum(launch[device] for launch in launches)
            program.at_least(self._partitions[subgraph, device], total)

        counted_sites = sum(self._device_sites[device] for device in self._counted)
        counted = {op: self._at(op, counted_sites) for op in ops}
        for op, stage in self._levels(counted, limit, exactly_floor=False).items():
            if not counted[op]:
                continue
            inside = [program.variable() for _ in launches]
            program.at_least(Linear.sum(inside), counted[op])
            program.at_least(counted[op], Linear.sum(inside))
            position = Linear.sum(is_in * number for number, is_in in enumerate(inside, 1))
            program.at_least(stage, position)
            program.at_least(position + (ONE - counted[op]) * limit, stage)
            for device in self._counted:
                if on := self._at(op, self._device_sites[device]):
                    for is_in, launch in zip(inside, launches, strict=True):
                        program.at_least(launch[device], is_in + on - ONE)

    def _stay_within_budgets(self) -> None:
        for budget in self.problem.budgets:
            total = Linear()
            for size, uses in budget.items:
                taken = [self._at(op, 1 << site) for op, site in uses]
                used = taken[0] if len(taken) == 1 else self.program.variable()
                for is_taken in taken:
                    self.program.at_least(used, is_taken)
                total.accumulate(used, size)
            self.program.at_least(Linear.constant(budget.limit), total)


def _direct_edges(predecessors: list[list[int]]) -> list[list[int]]:
    """Leaves out the edges that a longer path implies; their rows would only slow the LP."""
    ancestors: list[int] = []  # by op: bit k is set if the op k places before it precedes it
    direct: list[list[int]] = []
    for op, earlier in enumerate(predecessors):
        reached, kept = 0, []
        for other in reversed(earlier):
            if not reached >> (op - other) & 1:
                kept.append(other)
                reached |= (ancestors[other] | 1) << min(op - other, _LOOKBACK) & (
                    1 << _LOOKBACK
                ) - 1
        ancestors.append(reached)
        direct.append(kept)
    return direct
