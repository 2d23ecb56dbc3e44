"""The `delegate` baselines where a stock tool takes more than the plan's rules allow.

It takes ops that it may get wrong, and whole composites. Vela also reads no computed sizes, and
drops the ops that nothing needs.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.backends.claims import steered_devices, unwary
from tac_opt.base import Array
from tac_opt.formulation.candidates import list_candidates
from tac_opt.formulation.instance import Instance, formulate_as_stored
from tac_opt.formulation.runtimes import LITERT_LM
from tac_opt.graph.calls import CPU_CALL
from tac_opt.graph.dataflow import Dataflow, trace
from tac_opt.graph.state import is_stateful
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import COMPOSITE, Op, Tensor
from tac_opt.placement import CPU, Boundaries, Problem, Score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.baselines import score_as_run
from tac_opt.planner.baselines.delegate import delegate_choices, delegate_sites
from tac_opt.planner.lowering.footprints import with_footprints

RIGHT_RESULTS = "the need for right results"
_NO_REWRITES = "--no-rewrites"
# The operand that holds a result's size, which Vela takes from the file's stored shape instead.
_SIZE_OPERANDS = {
    **dict.fromkeys(["RESHAPE", "EXPAND_DIMS", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], 1),
    "TRANSPOSE_CONV": 0,
}
_GPU_COMPOSITES = ("odml.group_norm", "odml.rms_norm", "odml.scaled_dot_product_attention")


class Stock(NamedTuple):
    score: Score  # with the sites of the stored instance
    devices: list[int]  # by op. One that does not run by itself has the device that absorbs it
    wrong: list[str]  # kinds of op


def stock_baselines(stored: Instance, cautious: dict[str, Score]) -> dict[str, Stock]:
    """Only those that differ from the `cautious` ones, which keep to the plan's rules."""
    if not cautious or (instance := _as_stock_tools_see(stored)) is None:
        return {}
    found, placed = {}, dict[tuple[int, ...], Stock]()
    for name, asked in delegate_choices(instance).items():
        stock = placed[asked] = placed.get(asked) or _place(stored, instance, asked)
        if stock.devices != stored.problem.site_devices[cautious[name].sites].tolist():
            found[name] = stock
    return found


def _as_stock_tools_see(stored: Instance) -> Instance | None:
    """It has the same ops, in the same order. None if they see nothing else than the plan does."""
    request, flow = stored.request, stored.flow
    if request.profile.follows_upstream:
        return None
    devices = [device if device.is_cpu else unwary(device) for device in stored.devices]
    vela = steered_devices(devices).get("vela")
    by_op = dict(zip(flow.ops, stored.candidates.by_op, strict=True))
    doubted = {
        id(candidates)
        for op, candidates in {id(own): (op, own) for op, own in by_op.items()}.values()
        for number in request.accelerators
        if not candidates.runs_plainly_on(number) and _takes(devices[number], op)
    }
    if vela is not None:
        flow = _with_stored_sizes(flow, devices[vela])
    elif not (doubted or any(map(_is_composite, flow.ops))):
        return None
    known = {op: own for op, own in by_op.items() if id(own) not in doubted}
    bare = replace(request, flow=flow, devices=devices, faults={}, rewrites=None, precision=None)
    instance = with_footprints(formulate_as_stored(bare, {} if stored.narrower else known))
    return _with_whole_composites(instance)


def _takes(device: Hardware, op: Op) -> bool:
    return device.refusal(device.as_computed(op)) is None


def _with_stored_sizes(flow: Dataflow, npu: Hardware) -> Dataflow:
    if not (settled := {t: replace(t, dynamic=False) for t in flow.activations if t.dynamic}):
        return flow

    def as_read(op: Op) -> Op:
        if op.is_weight_op:
            return op
        op = op.with_tensors(settled)
        size = op.input(_SIZE_OPERANDS[op.type]) if op.type in _SIZE_OPERANDS else None
        if size is None or size.is_constant:
            return op
        sized = op.with_tensors({size: Tensor.constant(size.name, np.ones(size.elements, "int32"))})
        return sized if _takes(npu, sized) else op

    graphs = [
        replace(g, ops=[*map(as_read, g.ops)], outputs=[settled.get(t, t) for t in g.outputs])
        for g in flow.model.subgraphs
    ]
    return trace(replace(flow.model, subgraphs=graphs))


def _with_whole_composites(instance: Instance) -> Instance:
    """A composite costs what its body's ops do on its operands. An NPU's plug-in gets it whole or
    inlined, and the GPU has kernels for a few. Under LiteRT-LM, the plan's rules know that."""
    flow, request, allowed = instance.flow, instance.request, instance.problem.allowed
    calls = [(n, op) for n, op in enumerate(flow.ops) if _is_composite(op)]
    if not calls or LITERT_LM in request.loaders.planned:
        return instance
    calls.sort(key=lambda call: len(flow.model.called_by([call[1]])))  # inner ones first
    bodies = [flow.subgraphs[op.called_subgraphs[0]] for _, op in calls]
    inlined = []
    for (_, op), body in zip(calls, bodies, strict=True):
        inputs = flow.model.subgraphs[op.called_subgraphs[0]].inputs
        operands = dict(zip(inputs, op.operands, strict=False))
        inlined += [flow.ops[inner].with_tensors(operands) for inner in body]
    prices = list_candidates(inlined, request, None, {}, {}, {}).plain_costs
    costs, runs = instance.candidates.plain_costs.copy(), flow.by_op(instance.runs)
    for way, device in steered_devices(instance.devices).items():
        if way == "vela" or instance.devices[device].caps_sizes:
            continue
        price, once = iter(prices[:, device].tolist()), dict[int, float]()
        for (number, op), body in zip(calls, bodies, strict=True):
            total = math.fsum(once.get(inner, next(price)) for inner in body)
            if (way == "plugin" or op.kind in _GPU_COMPOSITES) and allowed[body, device].all():
                once[number], costs[number, device] = total, runs[number] * total
    return replace(instance, candidates=replace(instance.candidates, plain_costs=costs))


def _is_composite(op: Op) -> bool:
    return op.type == COMPOSITE and op.kind != CPU_CALL and bool(op.called_subgraphs)


def _place(stored: Instance, instance: Instance, asked: tuple[int, ...]) -> Stock:
    sites, problem = delegate_sites(instance, asked), instance.plain_problem
    steered = steered_devices(instance.devices)
    absorbed = dict(_in_composites(instance.flow, problem.site_devices[sites]))
    if (vela := steered.get("vela", CPU)) in asked and vela in problem.site_devices[sites]:
        absorbed |= dict.fromkeys(_unneeded(stored.flow, instance.flow), vela)
    sites[[*absorbed]] = CPU
    placed = score_as_run(stored, _without(problem, [*absorbed]), sites)
    devices = [absorbed.get(op, own) for op, own in enumerate(problem.site_devices[sites].tolist())]

    calls = Counter(subgraph for op in instance.flow.ops for subgraph in op.called_subgraphs)

    def may_be_wrong(number: int, op: Op, device: int) -> bool:
        if op.type == COMPOSITE and not stored.candidates.by_op[number].runs_plainly_on(device):
            # The GPU's kernels for them crash, and a plug-in fails on a body with several callers.
            return device == steered.get("gpu") or calls[op.called_subgraphs[0]] > 1
        return device in stored.request.faults.get(number, ()) or (
            not stored.candidates.by_op[number].runs_plainly_on(device)
            and not _takes(stored.devices[device], op)
        )

    homes = problem.site_devices[sites].tolist()
    pairs = enumerate(zip(instance.flow.ops, homes, strict=True))
    wrong = {op.kind: 0 for n, (op, home) in pairs if home != CPU and may_be_wrong(n, op, home)}
    broken = [_NO_REWRITES] if absorbed and stored.request.rewrites is None else []
    numbers = {site: number for number, site in enumerate(stored.candidates.sites)}
    same_sites = np.array([numbers.get(site, site.device) for site in instance.candidates.sites])
    violations = [*map(Violation, broken), *placed.violations]
    return Stock(replace(placed, sites=same_sites[sites], violations=violations), devices, [*wrong])


def _in_composites(flow: Dataflow, devices: Array) -> Iterator[tuple[int, int]]:
    """The ops of the bodies whose callers are all on accelerators, each with such a device."""
    callers: dict[int, list[int]] = {}
    for number, op in enumerate(flow.ops):
        for subgraph in op.called_subgraphs:
            callers.setdefault(subgraph, []).append(number)
    for own in callers.values():
        if (devices[own] != CPU).all():
            bodies = flow.model.called_by([flow.ops[own[0]]])
            yield from ((op, int(devices[own[0]])) for n in bodies for op in flow.subgraphs[n])


def _unneeded(stored: Dataflow, flow: Dataflow) -> set[int]:
    """Vela keeps the computed size of a TRANSPOSE_CONV, though it does not read it."""
    needed = set(flow.producers[flow.reads[flow.reads[:, 1] == flow.caller, 0]].tolist())
    for number, op in reversed([*enumerate(flow.ops)]):
        if number in needed or op.called_subgraphs or is_stateful(op):
            graph = stored if op.type == "TRANSPOSE_CONV" else flow
            needed.update([number, *graph.predecessors[number]])
    return set(range(len(flow.ops))) - needed


def _without(problem: Problem, ops: list[int]) -> Problem:
    """One in which those ops are free on the CPU, and nothing moves or waits for them."""
    if not ops:
        return problem
    term, gone = Boundaries.of(problem), set(ops)
    costs, allowed = problem.op_costs.prices.copy(), problem.allowed.copy()
    costs[ops, CPU], allowed[ops, CPU] = 0, True
    ends = np.stack([term.producers[term.reads[:, 0]], term.reads[:, 1]])
    reads = term.reads[~np.isin(ends, ops).any(axis=0)]
    predecessors = [
        [] if op in gone else [other for other in earlier if other not in gone]
        for op, earlier in enumerate(problem.predecessors)
    ]
    free = problem.repriced({problem.op_costs: costs}).without(Boundaries)
    return replace(
        free.adding(replace(term, reads=reads)), allowed=allowed, predecessors=predecessors
    )
