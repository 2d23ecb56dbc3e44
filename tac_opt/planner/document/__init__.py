"""Writes a placement and its functions down as a `Plan`, in terms of the input model's ops."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tac_opt.backends.registry import toolchain_behind
from tac_opt.formulation.candidates import Candidate
from tac_opt.formulation.constraints.loading import selections
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.repeats import runs_of_call
from tac_opt.formulation.request import Request
from tac_opt.graph.entry_points import signature_ports
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import COMPOSITE
from tac_opt.placement import CPU, Boundaries, Score, launch_costs
from tac_opt.placement.terms import boundary_costs_by_op
from tac_opt.planner.baselines import RIGHT_RESULTS, stock_baselines
from tac_opt.planner.baselines.float16 import Float16Doubts
from tac_opt.planner.baselines.threads import threads_baseline, threads_of
from tac_opt.planner.document.advice import accelerated_share
from tac_opt.planner.document.blockers import refused_as_stored
from tac_opt.planner.document.changes import (
    fate,
    flex_notes,
    list_changes,
    rewrite_names,
    rewriting_notes,
    summarize,
)
from tac_opt.planner.document.notes import plan_notes
from tac_opt.planner.document.streams import stream_baselines, stream_notes
from tac_opt.planner.document.warnings import plan_warnings
from tac_opt.planner.lowering.raising import Function, Raised
from tac_opt.planner.lowering.state import ValueIds
from tac_opt.planner.prediction import Prediction
from tac_opt.planner.search import Found
from tac_opt.schemas import plan as schema
from tac_opt.schemas.costs import DeviceCosts
from tac_opt.transforms.cleanup import Form


def write_plan(found: Found, raised: Raised, reasons: list[str], ids: ValueIds) -> schema.Plan:
    """The plan of a search's result. `reasons` are by op of the instance."""
    functions, chosen = raised.functions, raised.lowering.chosen
    instance, placed = found.instance, found.best
    request, cost = instance.request, schema.Cost(**_cost_fields(placed))
    planned = _functions(instance, placed, functions, ids)
    firsts = {function.subgraph: function for function in reversed(planned)}
    marks = found.marked.file.marks if found.marked else []
    for mark in (mark for mark in marks if mark.cost):
        firsts[mark.subgraph].overhead = tidy(firsts[mark.subgraph].overhead + mark.cost)
    ops = _placed_ops(found, raised, reasons)
    rewriting = summarize(instance, ops, functions)
    baselines = dict(_baselines(found))
    baselines |= stream_baselines(found.streams, _baseline) if found.streams else {}
    plan = schema.Plan(
        model=request.name,
        profile=request.profile.name,
        assumed=_assumed(request),
        devices=[device.name for device in _accelerators_first(request)],
        kinds={d.name: d.kind for d in instance.devices if d.name != d.kind},
        objective="throughput" if request.throughput else "latency",
        status="optimal" if found.is_optimal else "feasible",
        proved_by=found.solution.proved_by if found.is_optimal else None,
        unit=request.profile.unit,
        cost=cost,
        period=_period(placed),
        loads=_loads(instance, placed),
        lower_bound=tidy(min(found.lower_bound, placed.objective)),
        measured=tidy(_from_cost_file(instance, placed, chosen, estimates=False)),
        compiler_estimate=tidy(_from_cost_file(instance, placed, chosen, estimates=True)),
        partitions=_partitions(instance, placed),
        accelerated=accelerated_share(instance, placed),
        baselines=baselines,
        ops=ops,
        rewriting=rewriting,
        refused=refused_as_stored(found, chosen),
        changes=list_changes(found, raised, ops),
        functions=planned,
        signatures=_signatures(instance, planned),
        constants=_constant_outputs(instance),
        state=[],
        rules=selections(request.rules, request.flow),
        notes=[*rewriting_notes(rewriting, ops), *flex_notes(instance), *plan_notes(found)],
        warnings=[*request.warnings, *plan_warnings(found)],
        accuracy=found.accuracy,
    )
    plan.notes[:0] = stream_notes(plan) if found.streams else ()
    plan.notes += _threads_notes(plan)
    return plan


def _threads_notes(plan: schema.Plan) -> list[str]:
    if (threads := threads_of(plan.rival)) is None or (plan.gain or 0) >= 0:
        return []
    return [
        f"Pass --threads {threads} to plan for {threads} CPU threads, and set as many in the app. "
        "If the app cannot spare them, pass the number that it has."
    ]


def tidy(value: float) -> float:
    """Drops the noise that adding decimal prices in binary leaves in the last digit."""
    return float(f"{value:.15g}")


def _cost_fields(placed: Score) -> dict[str, float]:
    return {"total": tidy(placed.total)} | {part: tidy(n) for part, n in placed.parts.items()}


def _period(placed: Score) -> float | None:
    return None if placed.loads is None else tidy(placed.objective)


def _loads(instance: Instance, placed: Score) -> dict[str, float]:
    pairs = zip(instance.devices, placed.loads or (), strict=False)
    return {device.name: tidy(load) for device, load in pairs}


def _baselines(found: Found) -> Iterator[tuple[str, schema.Baseline]]:
    predictions = stock_baselines(found.stored, found.baselines)
    doubts = Float16Doubts(found.stored, found.instance.request)
    is_doubted = False
    for name, placed in found.baselines.items():
        stock = predictions.get(name) or Prediction(found.stored, placed, [], [])
        marked = doubts.marked(stock)
        is_doubted |= marked is not stock
        yield name, _baseline(found.stored, marked.score, marked.wrong, marked.devices)
        if name == "cpu":
            for other, faster in threads_baseline(found.stored, placed).items():
                yield other, _baseline(found.stored, faster)
    for name, stock in doubts.in_float32() if is_doubted else ():
        yield name, _baseline(stock.instance, stock.score, stock.wrong, stock.devices)


def _baseline(
    instance: Instance, placed: Score, wrong: Sequence[str] = (), homes: list[int] | None = None
) -> schema.Baseline:
    """`homes` are the ops' devices, where a stock tool has absorbed some of them."""
    homes = homes or instance.problem.site_devices[placed.sites].tolist()
    # TFLite Micro lacks their kernels. An app can supply those of custom ops.
    lacking = (instance.flow.ops[n] for n in instance.candidates.without_kernel if homes[n] == CPU)
    wrong = [*dict.fromkeys([*wrong, *(op.kind for op in lacking if op.type != "CUSTOM")])]
    broken = [RIGHT_RESULTS] * bool(wrong) + [violation.name for violation in placed.violations]
    devices = [instance.devices[homes[carrier]].name for carrier in instance.op_map.carriers]
    return schema.Baseline(
        **_cost_fields(placed),
        feasible=not broken,
        partitions=_partitions(instance, placed),
        violations=[*dict.fromkeys(broken)],
        devices=devices,
        period=_period(placed),
        loads=_loads(instance, placed),
        wrong=wrong,
    )


def _accelerators_first(request: Request) -> list[Hardware]:
    return sorted(request.devices, key=lambda device: device.is_cpu)


def _assumed(request: Request) -> schema.Assumed:
    """A device with times in the cost file is no longer the profile's."""
    costs, cpu = request.device_costs, request.devices[CPU]
    timed = {name for name, listed in costs.items() if listed.has_times}
    priced = [device for device in _accelerators_first(request) if device.kind not in timed]
    threads = costs[cpu.kind].threads if cpu.kind in timed else cpu.spec.threads
    errors = {device.kind: device.spec.median_error for device in priced}
    is_tuned = any(listed.tuned for listed in costs.values())
    profile = request.profile.after_tuning() if is_tuned else request.profile
    return schema.Assumed(profile.description, threads, errors)


def _from_cost_file(
    instance: Instance, placed: Score, chosen: list[Candidate], estimates: bool
) -> float:
    """The part of the total that a cost file gives: as a compiler's `estimates`, or as timed."""
    if instance.request.measured is None:
        return 0.0
    # What tuning wrote is a fit, and not a time.
    untuned = {name: d for name, d in instance.request.device_costs.items() if not d.tuned}
    listed = {name: d for name, d in untuned.items() if bool(toolchain_behind(d)) == estimates}
    names = [device.kind for device in instance.devices]
    is_listed = np.array([c.measured and names[c.site.device] in listed for c in chosen], bool)
    total = math.fsum(instance.problem.op_costs.paid(placed.sites)[is_listed].tolist())
    used = instance.request.accelerators_among(placed.partitions)
    fitted = [listed.get(names[device], DeviceCosts("", [])) for device in used]
    boundaries = Boundaries.of(instance.problem).cost(placed)
    if fitted and all(device.launch_cost is not None for device in fitted):
        total += placed.parts["launches"]
    if fitted and all(device.upload_per_byte is not None for device in fitted):
        total += boundaries["transfers"]
    if fitted and all(device.conversion_per_element is not None for device in fitted):
        total += boundaries["conversions"]
    return total


def _signatures(
    instance: Instance, functions: list[schema.PlannedFunction]
) -> list[schema.PlannedSignature]:
    model = instance.model
    one_run = np.zeros(len(model.subgraphs))
    for function in functions:
        one_run[function.subgraph] += (function.cost + function.overhead) / function.runs
    signatures = signature_ports(model)
    for signature, entry in zip(signatures, model.entries(), strict=True):
        runs = runs_of_call(instance.request, Form(instance.flow, instance.op_map), entry)
        signature.total = float(f"{one_run @ runs:.12g}")
    return signatures


def _partitions(instance: Instance, placed: Score) -> dict[str, int]:
    counts = placed.partitions
    return {device.name: counts[n] for n, device in enumerate(instance.devices) if n != CPU}


def _placed_ops(found: Found, raised: Raised, reasons: list[str]) -> list[schema.PlacedOp]:
    """An op goes with its chief part. One that was removed goes with the op that it fed."""
    instance, functions, chosen = found.instance, raised.functions, raised.lowering.chosen
    flow, op_map, entries = instance.request.flow, instance.op_map, []
    homes = {member: (f, name) for f in functions for name in [f.name] for member in f.members}
    paid = instance.problem.op_costs.paid(found.best.sites)
    costs = np.bincount(op_map.origins, paid, len(flow.ops)).tolist()
    for number, (op, (subgraph, _)) in enumerate(zip(flow.ops, flow.places(), strict=True)):
        carrier = op_map.carriers[number]
        (function, name), candidate = homes[carrier], chosen[carrier]
        cost, reason, rewrite = costs[number], reasons[carrier], None
        if number in op_map.changes or candidate.recipe:
            cost, reason = tidy(cost), fate(instance, number) or reason
            rewrite = "+".join(rewrite_names(instance, number, chosen))
        running = candidate.inference_type if op_map.parts(number) else op.inference_type
        place = (subgraph, op.index, op.type, op.name, function.device)
        known_as = (op.custom_code or None, op.kind if op.type == COMPOSITE else None)
        entries.append(schema.PlacedOp(*place, running, rewrite, name, cost, reason, *known_as))
    return entries


def _listed_ops(instance: Instance) -> list[list[int]]:
    """By op, the indices of the input's ops that go with it, if they are of its own subgraph."""
    places, op_map = instance.request.flow.places(), instance.op_map
    listed: list[list[int]] = [[] for _ in instance.flow.ops]
    for (subgraph, index), carrier in zip(places, op_map.carriers, strict=True):
        if subgraph == places[op_map.hosts[carrier]][0]:
            listed[carrier].append(index)
    return listed


def _functions(
    instance: Instance, placed: Score, functions: list[Function], ids: ValueIds
) -> list[schema.PlannedFunction]:
    shares = boundary_costs_by_op(instance.problem, placed).tolist()
    paid = instance.problem.op_costs.paid(placed.sites).tolist()
    names = [device.name for device in instance.devices]
    launches = dict(zip(names, launch_costs(instance.problem).tolist(), strict=True))
    openers = {function.partition: function for function in reversed(functions)}
    planned, listed = [], _listed_ops(instance)
    for function in functions:
        ops = [instance.flow.ops[number] for number in function.members]
        runs = instance.runs[function.subgraph]
        launch = launches[function.device] * runs * (openers[function.partition] is function)
        constants = {t.index for op in ops for t in op.inputs if t and t.is_constant} - {-1}
        carried = None
        if options := function.custom_options:
            carried = schema.CarriedOptions(options.type_url, options.value, options.fingerprint)
        planned.append(
            schema.PlannedFunction(
                function.name,
                function.interface_name,
                function.subgraph,
                function.device,
                function.inference_type,
                function.partition,
                ops=[index for number in function.members for index in listed[number]],
                cost=tidy(math.fsum([paid[number] for number in function.members])),
                overhead=tidy(sum([shares[number] for number in function.members]) + launch),
                inputs=[ids(tensor) for tensor in function.inputs],
                outputs=[ids(tensor) for tensor in function.outputs],
                constants=sorted(constants),
                custom_options=carried,
                runs=runs,
            )
        )
    return planned


def _constant_outputs(instance: Instance) -> list[schema.StoredValue]:
    activations = set(instance.flow.activations)
    outputs = {t: e.subgraph for e in instance.model.entries() for t in e.outputs.values()}
    return [
        schema.StoredValue(tensor.index, tensor.name, subgraph)
        for tensor, subgraph in outputs.items()
        if tensor not in activations
    ]
