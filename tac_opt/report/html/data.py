"""The JSON from which the page's scripts draw the graphs and the op table.

Ops are numbered as in `plan.ops`, and devices as in `plan.devices`.
"""

from itertools import product

import numpy as np

from tac_opt.base import Array, amount, printable
from tac_opt.formulation.instance import Instance
from tac_opt.model import SUBGRAPH_OPTIONS, Op
from tac_opt.placement import Boundaries, Score, launch_costs
from tac_opt.placement.terms import boundary_costs_by_op
from tac_opt.planner.baselines import stock_baselines
from tac_opt.planner.document.changes import is_folded
from tac_opt.planner.pipeline import Outcome
from tac_opt.report.comparison import describe_stock, plan_name
from tac_opt.report.style import device_colours, unit_name
from tac_opt.schemas.json_files import Json
from tac_opt.schemas.plan import Baseline, PlacedOp, Plan

_CALLER = -1
# What a called subgraph is to its caller, where the first word of the option does not say it.
_ROLES = {"cond_subgraph_index": "condition", "subgraph": "callee", "called_computations": "callee"}


def page_data(outcome: Outcome) -> Json:
    """The ops, their edges, and the placements of the plan and its baselines."""
    plan, stored = outcome.plan, outcome.found.stored
    colours = device_colours(plan)
    stored_flow = _flow(stored)
    flows = [stored_flow]
    if outcome.instance.op_map.changes:
        flows.append(_rewritten_flow(outcome, stored_flow))
    refusals, baselines = _refusals(outcome), outcome.found.baselines
    stock = {name: baseline.score for name, baseline in stock_baselines(stored, baselines).items()}
    return {
        "stock": printable(describe_stock(plan) or ""),
        "unit": printable(unit_name(plan.unit)),
        "devices": [
            {
                "name": printable(name),
                "colour": colours[name],
                "refuses": [op for op, refusing in enumerate(refusals) if name in refusing],
            }
            for name in plan.devices
        ],
        "subgraphs": [
            {"name": printable(graph.name), "start": ops.start, "stop": ops.stop}
            for graph, ops in zip(stored.model.subgraphs, stored.flow.subgraphs, strict=True)
        ],
        **_ops(outcome, refusals),
        "calls": {n: _calls(op) for n, op in enumerate(stored.flow.ops) if op.called_subgraphs},
        "gone": outcome.instance.op_map.removed,
        "flows": flows,
        "plan": {**_plan_placement(outcome), "flow": len(flows) - 1},
        "baselines": {
            name: {**_baseline_placement(outcome, name, placed), "flow": 0}
            for name, placed in (baselines | stock).items()
        },
    }


def _refusals(outcome: Outcome) -> list[dict[str, str]]:
    """For each op, the words of each device that refuses it, as it is stored or as it runs."""
    instance, plan = outcome.instance, outcome.plan
    refusals: list[dict[str, str]] = [{} for _ in plan.ops]
    numbers = {(op.subgraph, op.index): number for number, op in enumerate(plan.ops)}
    for each in (each for each in plan.refused if each.rewrites):
        names = [name for name in plan.devices if plan.kind_of(name) == each.device]
        for place, name in product(each.ops, names):
            refusals[numbers[place]][name] = f"the {each.device} refuses it as stored: {each.cause}"
    for op, candidates in zip(instance.op_map.origins, instance.candidates.by_op, strict=True):
        for device in sorted(candidates.refusals):
            refusals[op][instance.devices[device].name] = instance.refusal(candidates, device)
    return refusals


def _full_reason(op: PlacedOp, refusals: dict[str, str]) -> str:
    """The plan's reason leaves out the devices that a filter or pin rules out anyway."""
    return "; ".join([op.reason, *(words for words in refusals.values() if words not in op.reason)])


def _calls(op: Op) -> list[Json]:
    return [
        {"role": _ROLES.get(key, key.split("_")[0]), "subgraph": int(subgraph)}
        for key, value in op.options.items()
        if key in SUBGRAPH_OPTIONS and value is not None
        for subgraph in np.ravel(value)
    ]


def _shapes(op: Op) -> str:
    inputs = (tensor.describe() for tensor in op.operands if not tensor.is_constant)
    return f"{', '.join(inputs)} → {', '.join(tensor.describe() for tensor in op.outputs)}"


def _headings(outcome: Outcome, figures: Plan | Baseline, by_subgraph: list[float]) -> Json:
    """A pane has its subgraph's total, unless there is only one, or the plan is for a stream."""
    unit, is_stream = printable(unit_name(outcome.plan.unit)), figures.period is not None
    totals = by_subgraph if len(by_subgraph) > 1 and not is_stream else []
    return {
        "total": f"{'period ' * is_stream}{amount(figures.objective_value)} {unit}",
        "totals": [f"{amount(total)} {unit}" for total in totals],
    }


def _subgraph_totals(instance: Instance, placed: Score) -> list[float]:
    problem, launches = instance.problem, launch_costs(instance.problem)
    by_op = problem.op_costs.paid(placed.sites) + boundary_costs_by_op(problem, placed)
    return [
        float(by_op[ops.start : ops.stop].sum() + runs * launches[[*order.launches]].sum())
        for ops, order, runs in zip(problem.subgraphs, placed.schedules, instance.runs, strict=True)
    ]


def _ops(outcome: Outcome, refusals: list[dict[str, str]]) -> Json:
    """Columns. Wording that repeats is listed once, in `phrases`."""
    ops = outcome.plan.ops
    phrases: dict[str, int] = {}

    def numbered(texts: list[str]) -> list[int]:
        return [phrases.setdefault(text, len(phrases)) for text in texts]

    columns = {
        "subgraph": [op.subgraph for op in ops],
        "index": [op.index for op in ops],
        "name": [printable(op.name) for op in ops],
        "cost": [op.cost for op in ops],
        "kind": numbered([op.kind for op in ops]),
        "shapes": numbered([_shapes(op) for op in outcome.found.stored.flow.ops]),
        "rewrite": numbered([op.rewrite or "" for op in ops]),
        "reason": numbered(list(map(_full_reason, ops, refusals))),
    }
    return {"ops": columns, "phrases": [printable(phrase) for phrase in phrases]}


def _shown_reads(instance: Instance) -> tuple[Array, Array, Array]:
    """The rows of the flow's reads that join two of the input's ops, and those ops."""
    flow, numbers = instance.flow, np.array([*instance.op_map.hosts, _CALLER])
    producers, readers = numbers[flow.producers[flow.reads[:, 0]]], numbers[flow.reads[:, 1]]
    rows = np.flatnonzero((producers != readers) | (readers == _CALLER))
    return rows, producers[rows], readers[rows]


def _flow(instance: Instance) -> Json:
    flow, (rows, producers, readers) = instance.flow, _shown_reads(instance)
    return {
        "names": [printable(tensor.name) for tensor in flow.activations],
        "types": [tensor.describe() for tensor in flow.activations],
        "tensor": flow.reads[rows, 0].tolist(),
        "producer": producers.tolist(),
        "reader": readers.tolist(),
    }


def _rewritten_flow(outcome: Outcome, stored: Json) -> Json:
    """Ops that are gone keep their outgoing edges, to show what they fed. Unless they became
    constants, they keep the incoming ones too."""
    op_map, flow = outcome.instance.op_map, _flow(outcome.instance)
    running = {*op_map.hosts, _CALLER}
    edges = zip(stored["tensor"], stored["producer"], stored["reader"], strict=True)
    for tensor, producer, reader in edges:
        is_merged = reader not in running and not is_folded(op_map, reader)
        if producer not in running or is_merged:
            flow["tensor"].append(len(flow["names"]))
            flow["names"].append(stored["names"][tensor])
            flow["types"].append(stored["types"][tensor])
            flow["producer"].append(producer)
            flow["reader"].append(reader)
    return flow


def _plan_placement(outcome: Outcome) -> Json:
    plan = outcome.plan
    # A function that only converts shows as the conversions on its edges.
    named = {op.function for op in plan.ops}
    functions = [function for function in plan.functions if function.name in named]
    numbers = {function.name: number for number, function in enumerate(functions)}
    return {
        "name": plan_name(plan),
        **_headings(outcome, plan, _subgraph_totals(outcome.instance, outcome.found.best)),
        "violations": [],
        "groupNoun": "function",
        "groups": [
            {"name": printable(f.name), "device": plan.devices.index(f.device), "cost": f.cost}
            for f in functions
        ],
        "groupOf": [numbers[op.function] for op in plan.ops],
        **_charges(outcome.instance, outcome.found.best.sites),
    }


def _baseline_placement(outcome: Outcome, name: str, placed: Score) -> Json:
    """A baseline is never raised to functions, so its groups are its schedule's stages."""
    plan, stored = outcome.plan, outcome.found.stored
    places = [(n, stage) for n, order in enumerate(placed.schedules) for stage in order.stages]
    stages = list(zip(places, plan.baselines[name].devices, strict=True))
    numbers = {stage: number for number, stage in enumerate(sorted(set(stages)))}
    devices = [plan.devices.index(device) for _, device in numbers]
    return {
        "name": name,
        **_headings(outcome, plan.baselines[name], _subgraph_totals(stored, placed)),
        "violations": [printable(violation) for violation in plan.baselines[name].violations],
        "groupNoun": "stage",
        "groups": [{"name": f"stage {n}", "device": device} for n, device in enumerate(devices)],
        "groupOf": [numbers[stage] for stage in stages],
        **_charges(stored, placed.sites),
    }


def _charges(instance: Instance, sites: Array) -> dict[str, dict[int, float]]:
    """By edge. A charge is paid once, so only its first reader shows it."""
    term, flow = Boundaries.of(instance.problem), instance.flow
    shares = np.zeros((2, len(flow.reads)))
    # With free inputs and outputs, the term lacks some of the flow's reads.
    as_number = [flow.caller + 1, 1]
    rows = np.searchsorted(flow.reads @ as_number, term.reads @ as_number)
    for charge, first, prices in term.first_reads(sites):
        shares[int(charge.is_conversion), rows[first]] += prices
    # What passes between the parts of one op shows on the nearest edge before it.
    shown = _shown_reads(instance)[0]
    nearest = np.maximum(np.searchsorted(shown, np.arange(len(flow.reads)), "right") - 1, 0)
    by_edge = [np.bincount(nearest, by_read, len(shown)).tolist() for by_read in shares]
    return {
        kind: {row: share for row, share in enumerate(paid) if share}
        for kind, paid in zip(("transfers", "conversions"), by_edge, strict=True)
    }
