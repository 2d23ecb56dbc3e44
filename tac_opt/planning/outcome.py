"""Solves a case, and writes the result down as a plan."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from tac_opt import plan as schema
from tac_opt.formulation.case import Case
from tac_opt.formulation.costs import DeviceCosts
from tac_opt.model import Model, Tensor
from tac_opt.planning.attribution import boundary_costs_by_op
from tac_opt.planning.lowering import Lowering
from tac_opt.planning.notes import plan_notes
from tac_opt.planning.ports import signature_ports
from tac_opt.planning.raising import Function, raise_functions, running_types
from tac_opt.planning.reasons import op_reasons
from tac_opt.planning.search import Found, search
from tac_opt.planning.state import Variable, make_state_explicit
from tac_opt.problem import CPU, Score
from tac_opt.rewrites import folding
from tac_opt.solver.clock import Clock


@dataclass(frozen=True)
class Outcome:
    """A plan, with everything behind it that reports and exports need."""

    case: Case
    placed: Score
    baselines: dict[str, Score]
    functions: list[Function]
    variables: list[Variable]  # those that several functions share
    origins: dict[Tensor, Tensor]  # for each added form of an activation, the stored one
    ids: "ValueIds"
    plan: schema.Plan

    def baseline_devices(self, name: str) -> list[int]:
        """The device of each of the plan's ops under a baseline."""
        problem = self.case.stored.problem
        return [int(device) for device in problem.site_devices[self.baselines[name].sites]]


class ValueIds:
    """A tensor of the input file keeps its index; added values are numbered above all of those."""

    def __init__(self, model: Model, variables: list[Variable]) -> None:
        self._numbers = count(max(len(graph.tensors) for graph in model.subgraphs))
        self._added: dict[Tensor, int] = {}
        for variable in variables:
            self._added[variable.after] = self(variable.before)

    def __call__(self, tensor: Tensor) -> int:
        if tensor.index < 0 and tensor not in self._added:
            self._added[tensor] = next(self._numbers)
        return self._added.get(tensor, tensor.index)


def decide(case: Case, model_name: str, clock: Clock) -> Outcome:
    found = search(case, clock)
    case, placed = found.case, found.best
    reasons = op_reasons(case, placed, found.solution.proved, clock)
    clock.report("Raising functions")
    lowering = Lowering(case, placed.sites)
    functions = raise_functions(case, placed, lowering)
    variables = make_state_explicit(case.model, functions)
    ids = ValueIds(case.model, variables)
    plan = _plan(found, model_name, functions, reasons, ids)
    _list_folded_ops(case, plan)
    plan.state = [schema.StoredValue(ids(v.before), v.before.name, None) for v in variables]
    return Outcome(case, placed, found.baselines, functions, variables, lowering.origins, ids, plan)


def _plan(
    found: Found, model_name: str, functions: list[Function], reasons: list[str], ids: ValueIds
) -> schema.Plan:
    case, placed, solution, baselines = found.case, found.best, found.solution, found.baselines
    op_costs = case.problem.costs[np.arange(len(placed.sites)), placed.sites].tolist()
    cost = schema.Cost(*_cost_fields(placed))
    return schema.Plan(
        model=model_name.encode(errors="replace").decode(),
        profile=case.profile.name,
        devices=[device.name for device in [*case.devices[1:], case.devices[CPU]]],
        status="optimal" if solution.proved else "feasible",
        unit=case.profile.unit,
        cost=cost,
        lower_bound=cost.total if solution.proved else min(solution.lower_bound, cost.total),
        measured=tidy(_measured(case, placed)),
        partitions=_partitions(case, placed),
        baselines={
            name: schema.Baseline(*_cost_fields(s), s.feasible, _partitions(case, s), s.violations)
            for name, s in baselines.items()
        },
        ops=_placed_ops(case, placed, functions, op_costs, reasons),
        functions=[
            _function(case, function, op_costs, overhead, ids)
            for function, overhead in zip(
                functions, _overheads(case, placed, functions), strict=True
            )
        ],
        signatures=signature_ports(case.model),
        constants=_constant_outputs(case),
        state=[],
        rules=_selections(case),
        notes=plan_notes(case, placed),
        warnings=list(case.warnings),
        accuracy=found.accuracy,
    )


def tidy(value: float) -> float:
    """Drops the noise that adding decimal prices in binary leaves in the last digit."""
    return float(f"{value:.15g}")


def _cost_fields(placed: Score) -> tuple[float, float, float, float, float]:
    total, ops, transfers = tidy(placed.total), tidy(placed.ops), tidy(placed.transfers)
    return total, ops, transfers, tidy(placed.conversions), tidy(placed.launches)


def _measured(case: Case, placed: Score) -> float:
    """The part of the total that rests on a cost file, rather than on the profile's estimates."""
    if case.costs is None:
        return 0.0
    menus, sites = case.options.menus, placed.sites.tolist()
    offers = [menu.offers[case.options.sites[s]] for menu, s in zip(menus, sites, strict=True)]
    total = math.fsum(offer.cost for offer in offers if offer.measured)
    used = [case.devices[device].name for device in placed.partitions]
    fitted = [case.costs.devices.get(name, DeviceCosts("", [])) for name in used]
    if all(device.launch_cost is not None for device in fitted):
        total += placed.launches
    if all(device.upload_per_byte is not None for device in fitted):
        total += placed.transfers
    if fitted and all(device.conversion_per_element is not None for device in fitted):
        total += placed.conversions
    return total


def _partitions(case: Case, placed: Score) -> dict[str, int]:
    counts = placed.partitions
    return {device.name: counts[n] for n, device in enumerate(case.devices) if n != CPU}


def _placed_ops(
    case: Case, placed: Score, functions: list[Function], costs: list[float], reasons: list[str]
) -> list[schema.PlacedOp]:
    types = running_types(case, placed)
    sites = [case.options.sites[site] for site in placed.sites.tolist()]
    entries: dict[int, schema.PlacedOp] = {}
    for function in functions:
        name = function.name
        for number in function.members:
            op, offer = case.flow.ops[number], case.options.menus[number].offers[sites[number]]
            entries[number] = schema.PlacedOp(
                function.subgraph,
                op.index,
                op.type,
                op.name,
                function.device,
                types[number],
                "+".join(offer.rewrites) or None,
                name,
                costs[number],
                reasons[number],
                op.custom_code or None,
            )
    return [entries[number] for number in range(len(entries))]


def _list_folded_ops(case: Case, plan: schema.Plan) -> None:
    """An op that was folded into a constant goes, at no cost, with the function that it fed."""
    if case.folded is None:
        return
    entries = {(op.subgraph, op.index): op for op in plan.ops}
    functions = {function.name: function for function in plan.functions}
    for place in case.folded.changed:
        entries[place].rewrite = "+".join(filter(None, [folding.NAME, entries[place].rewrite]))
    for (subgraph, index), reader in case.folded.removed.items():
        op, fed = case.stored.model.subgraphs[subgraph].ops[index], entries[subgraph, reader]
        reason = f"folded into a constant of op {reader}, so it never runs"
        entries[subgraph, index] = schema.PlacedOp(
            subgraph,
            index,
            op.type,
            op.name,
            fed.device,
            fed.inference_type,
            folding.NAME,
            fed.function,
            0.0,
            reason,
        )
        functions[fed.function].ops.append(index)
    plan.ops = [entries[place] for place in sorted(entries)]


def _function(
    case: Case, function: Function, costs: list[float], overhead: float, ids: ValueIds
) -> schema.PlannedFunction:
    stored = [case.flow.ops[number] for number in function.members]
    carried = None
    if options := function.custom_options:
        carried = schema.CustomOptions(options.type_url, options.value, options.fingerprint)
    return schema.PlannedFunction(
        function.name,
        function.interface_name,
        function.subgraph,
        function.device,
        function.inference_type,
        function.partition,
        ops=[op.index for op in stored],
        cost=tidy(math.fsum([costs[number] for number in function.members])),
        overhead=tidy(overhead),
        inputs=[ids(tensor) for tensor in function.inputs],
        outputs=[ids(tensor) for tensor in function.outputs],
        constants=sorted(
            {t.index for op in stored for t in op.inputs if t and t.is_constant and t.index >= 0}
        ),
        custom_options=carried,
    )


def _overheads(case: Case, placed: Score, functions: list[Function]) -> list[float]:
    by_op = boundary_costs_by_op(case.problem, placed.sites).tolist()
    launch_costs = {device.name: device.launch_cost for device in case.problem.devices}
    openers = {function.partition: function for function in reversed(functions)}
    return [
        sum([by_op[op] for op in f.members]) + launch_costs[f.device] * (openers[f.partition] is f)
        for f in functions
    ]


def _constant_outputs(case: Case) -> list[schema.StoredValue]:
    activations = set(case.flow.activations)
    outputs = {t: entry.subgraph for entry in case.model.entries() for t in entry.outputs.values()}
    return [
        schema.StoredValue(tensor.index, tensor.name, subgraph)
        for tensor, subgraph in outputs.items()
        if tensor not in activations
    ]


def _selections(case: Case) -> list[schema.Selection]:
    places = case.flow.places() if case.rules else []
    return [
        schema.Selection(
            rule.label,
            rule.effect,
            [places[op] for op in rule.selected],
            len(rule.overruled),
        )
        for rule in case.rules
    ]
