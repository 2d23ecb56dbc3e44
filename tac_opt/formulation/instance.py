"""Cleans up a request's graph, and prices it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from tac_opt.constraints.rules import Rule, allowed_devices
from tac_opt.formulation.boundaries import Site, price_boundaries
from tac_opt.formulation.candidates import CandidateTable, OpCandidates, list_candidates
from tac_opt.formulation.memory import memory_budgets
from tac_opt.formulation.request import Request
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Model, Op
from tac_opt.placement import Launches, OpCosts, PartitionCap, Problem, Term, round_price
from tac_opt.schemas.costs import OpCost
from tac_opt.transforms.cleanup import OpMap, clean_up
from tac_opt.transforms.precision.narrow import Narrower

Known = Mapping[Op, OpCandidates]  # what the same devices said of these ops before
NOTHING_KNOWN: Known = MappingProxyType({})


@dataclass(frozen=True)
class Instance:
    """A priced graph. Ops are numbered as in its own `flow`; `op_map` leads to the request's."""

    request: Request
    flow: Dataflow
    op_map: OpMap
    rules: list[Rule]
    narrower: Narrower | None
    candidates: CandidateTable
    problem: Problem

    @property
    def model(self) -> Model:
        return self.flow.model

    @property
    def devices(self) -> list[Hardware]:
        return self.request.devices

    @property
    def plain_problem(self) -> Problem:
        """The same problem with no op rewritten."""
        return self.problem.repriced({self.problem.op_costs: self.candidates.plain_costs})

    def refusal(self, candidates: OpCandidates, device: int) -> str:
        return f"the {self.devices[device].name} refuses it: {candidates.refusals[device].reason}"


def formulate(request: Request, known: Known = NOTHING_KNOWN) -> Instance:
    """The instance that the solver places: the graph after the clean-up, where that is allowed."""
    if request.rewrites is None:
        return formulate_as_stored(request, known)
    selected = {op for rule in request.rules for op in rule.selected}
    return _price(request, *clean_up(request.flow, protected=selected), known)


def formulate_as_stored(request: Request, known: Known = NOTHING_KNOWN) -> Instance:
    """The instance that other tools see."""
    return _price(request, request.flow, OpMap.identity(request.flow), known)


def _price(request: Request, flow: Dataflow, op_map: OpMap, known: Known) -> Instance:
    rules = [_renumbered(rule, op_map) for rule in request.rules]
    narrower = _narrower(request, flow)
    table = list_candidates(flow.ops, request, narrower, _measured(request, op_map), known)
    site_devices = np.array([site.device for site in table.sites])
    problem = Problem(
        site_devices=site_devices,
        allowed=allowed_devices(rules, len(flow.ops), len(request.devices))[:, site_devices],
        changed=table.changed,
        subgraphs=flow.subgraphs,
        predecessors=flow.predecessors,
        terms=tuple(_terms(request, flow, table)),
    )
    return Instance(request, flow, op_map, rules, narrower, table, problem)


def _terms(request: Request, flow: Dataflow, table: CandidateTable) -> Iterator[Term]:
    """Every cost and limit. One that cannot matter is left out, so that more reductions apply."""
    devices = request.devices
    yield OpCosts(table.costs)
    yield price_boundaries(flow, table.sites, devices, request.io_device)
    if any(prices := [round_price(device.spec.launch_cost) for device in devices]):
        yield Launches(np.array(prices, float))
    for number, device in enumerate(devices):
        if (most := device.spec.max_partitions) is not None:
            yield PartitionCap(f"the {device.name} partition cap", number, most)
    yield from memory_budgets(flow.ops, table, devices)


def _renumbered(rule: Rule, op_map: OpMap) -> Rule:
    carried = op_map.carriers.__getitem__
    selected, overruled = [*map(carried, rule.selected)], [*map(carried, rule.overruled)]
    return replace(rule, selected=selected, overruled=overruled, joined=[])


def _measured(request: Request, op_map: OpMap) -> dict[int, dict[Site, OpCost]]:
    """A refusal no longer holds for an op that the clean-up changed."""
    kept: dict[int, dict[Site, OpCost]] = {}
    for op, entries in request.measured.by_op.items() if request.measured else ():
        for site, entry in entries.items():
            if not (op_map.is_removed(op) or (entry.refusal and op in op_map.changes)):
                kept.setdefault(op_map.carriers[op], {})[site] = entry
    return kept


def _narrower(request: Request, flow: Dataflow) -> Narrower | None:
    if request.keep_types or request.precision is None:
        return None
    graphs, seen = flow.model.subgraphs, request.precision.spans
    spans = {graphs[graph].tensors[index]: span for (graph, index), span in seen.items()}
    value_identity = {name for device in request.devices for name in device.value_identity}
    need_spans = {name for device in request.devices for name in device.needs_statistics}
    return Narrower(flow.ops, spans, value_identity, need_spans)
