"""Cleans up a request's graph, and prices it."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from tac_opt.base import Array
from tac_opt.constraints.rules import CustomOptions, Rule, allowed_devices
from tac_opt.formulation.boundaries import Site, price_boundaries
from tac_opt.formulation.candidates import CandidateTable, OpCandidates, list_candidates
from tac_opt.formulation.clamps import list_clamps
from tac_opt.formulation.memory import weight_terms
from tac_opt.formulation.request import Request
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.compiled import compiled_for
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Model, Op
from tac_opt.placement import (
    CPU,
    Launches,
    OpCosts,
    PartitionCap,
    Problem,
    Term,
    round_price,
)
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
    """The graph after the clean-up, where that is allowed. A rule on an op that is folded away
    passes to the op that it fed."""
    if request.rewrites is None:
        return formulate_as_stored(request, known)
    return _price(request, *clean_up(request.flow, protected=custom_options(request.rules)), known)


def formulate_as_stored(request: Request, known: Known = NOTHING_KNOWN) -> Instance:
    """The instance that other tools see."""
    return _price(request, request.flow, OpMap.identity(request.flow), known)


def rival_forms(clean: Instance, stored: Instance, known: Known) -> Iterator[Instance]:
    """The graph with less of the clean-up, wherever that might place more cheaply."""
    if clean is stored:
        return
    request = clean.request
    allowed = allowed_devices(request.rules, len(request.flow.ops), len(request.devices))
    if (spared := form_that_allows(clean, allowed, known)) is not clean:
        yield spared
    pairs = zip(clean.candidates.by_op, clean.op_map.origins, strict=True)
    is_dearer = any(
        site not in now.by_site or now.by_site[site].cost > before.cost
        for now, origin in pairs
        for site, before in stored.candidates.by_op[origin].by_site.items()
    )
    if is_dearer or any(device.counts_weights for device in request.devices):
        yield stored


def form_that_allows(clean: Instance, allowed: Array, known: Known) -> Instance:
    """Folds an op only if it may run wherever the op that it feeds may. `allowed` is
    [the request's op, device]."""
    request, flow, op_map = clean.request, clean.flow, clean.op_map
    protected = set(custom_options(request.rules))
    while True:
        binding = (op for op in op_map.removed if (allowed[op_map.heir(op)] > allowed[op]).any())
        # Only the last of a chain is spared, since earlier ones may fold into it.
        if not (last := {op_map.heir(op): op for op in binding}):
            return clean if op_map is clean.op_map else _price(request, flow, op_map, known)
        protected.update(last.values())
        flow, op_map = clean_up(request.flow, protected)


def _price(request: Request, flow: Dataflow, op_map: OpMap, known: Known) -> Instance:
    rules = [_renumbered(rule, op_map) for rule in request.rules]
    narrower = _narrower(request, flow)
    table = list_candidates(flow.ops, request, narrower, _measured(request, op_map), known)
    site_devices = np.array([site.device for site in table.sites])
    allowed = allowed_devices(rules, len(flow.ops), len(request.devices))
    problem = Problem(
        site_devices=site_devices,
        allowed=allowed[:, site_devices],
        changed=table.changed,
        subgraphs=flow.subgraphs,
        predecessors=flow.predecessors,
        terms=tuple(_terms(request, flow, table, narrower)),
        groups=_call_groups(request, flow, rules, allowed),
    )
    return Instance(request, flow, op_map, rules, narrower, table, problem)


def _terms(
    request: Request, flow: Dataflow, table: CandidateTable, narrower: Narrower | None
) -> Iterator[Term]:
    """Every cost and limit. One that cannot matter is left out, so that more reductions apply."""
    devices = request.devices
    clamps = list(list_clamps(flow, table, devices))
    free_dtypes = ["int16"] if request.profile.follows_upstream else []
    yield OpCosts(table.costs)
    yield price_boundaries(flow, table.sites, devices, request.io_device, clamps, free_dtypes)
    if any(prices := [round_price(device.spec.launch_cost) for device in devices]):
        yield Launches(np.array(prices, float))
    for number, device in enumerate(devices):
        if (most := device.spec.max_partitions) is not None:
            yield PartitionCap(f"the {device.name} partition cap", number, most)
    yield from weight_terms(flow, table, devices, narrower, clamps)


def _call_groups(
    request: Request, flow: Dataflow, rules: list[Rule], allowed: Array
) -> dict[int, int]:
    """A compiled op is a call of its own. Others share one if their custom options are equal."""
    are_free = not any(d.spec.launch_cost or d.counts_weights for d in request.devices)
    if are_free and request.profile.follows_upstream:
        return {}  # upstream's clusters then divide a partition, at no cost
    kinds: dict[int, Hashable] = {**custom_options(rules)}
    kinds |= {n: op for n, op in enumerate(flow.ops) if op.custom_code and compiled_for(op)}
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds.values()), 1)}
    return {op: numbers[kind] for op, kind in kinds.items() if allowed[op, CPU + 1 :].any()}


def custom_options(rules: list[Rule]) -> dict[int, CustomOptions]:
    """By op. The last filter to give an op some counts."""
    return {op: rule.custom_options for rule in rules if rule.custom_options for op in rule.held}


def _renumbered(rule: Rule, op_map: OpMap) -> Rule:
    held = list(dict.fromkeys(op_map.carriers[op] for op in rule.held))
    return replace(rule, selected=held, overruled=[], joined=[])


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
    graphs, seen = flow.model.subgraphs, request.precision.spans or {}
    spans = {graphs[graph].tensors[index]: span for (graph, index), span in seen.items()}
    value_identity = {name for device in request.devices for name in device.value_identity}
    need_spans = {name for device in request.devices for name in device.needs_statistics}
    return Narrower(flow.ops, spans, value_identity, need_spans)
