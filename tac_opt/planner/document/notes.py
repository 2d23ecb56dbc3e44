"""What a reader of a plan should know beyond its numbers."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tac_opt.base import amount, first_few, plural, shorten
from tac_opt.base.text import percent, ranges, size
from tac_opt.formulation.boundaries import Site
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.request import Request
from tac_opt.graph.loops import LOOPS
from tac_opt.hardwares import xnnpack
from tac_opt.hardwares.compiled import compiled_for
from tac_opt.hardwares.support import read_rule_set
from tac_opt.placement import CPU, PartitionSize, Score, Streaming
from tac_opt.planner.document.advice import advice, assumed_sizes, most_gain, one_file_obstacles
from tac_opt.planner.resizing import frozen_sizes
from tac_opt.planner.search import Found
from tac_opt.transforms.passes.signing import SIGN, gains_by_signing

_NAMED = 3
_NOTED_SHARE = 0.1


def plan_notes(found: Found) -> list[str]:
    instance, placed = found.instance, found.best
    accelerators = instance.request.accelerators_among(placed.partitions)
    kinds_in_use = dict.fromkeys(map(instance.request.first_of_its_kind, accelerators))
    notes = [
        *why_on_the_cpu(found),
        *one_file_obstacles(found.variants.fitted, placed),
        *_failing_compilers(instance, placed),
        *(_faults(found.stored, device) for device in kinds_in_use),
        _refused_everywhere(instance, placed),
        _compiled_ops(instance, placed),
        _streamed_weights(instance, placed),
        *_caveats(instance, placed),
        assumed_sizes(instance),
        frozen_sizes(instance),
        _builtin_kernels(instance, placed),
        _signing(found),
        _dynamic_tensors(instance),
        _called_subgraphs(instance, placed),
        _bounded_effort(found),
        *_loops(instance.request),
    ]
    return [note for note in notes if note]


def why_on_the_cpu(found: Found) -> list[str]:
    """For a plan that uses no accelerator, and what would change that."""
    instance, placed, fitted = found.instance, found.best, found.variants.fitted
    if slower := _measured_slower(instance, placed):
        return [slower]
    if any(one_file_obstacles(fitted, placed).values()) or found.shared:
        return []  # launches may not be to blame
    cause = _all_on_the_cpu(instance, placed, found.is_optimal)
    return [cause, *(advice(fitted, instance, placed) if found.is_optimal else ())] if cause else []


def _measured_slower(instance: Instance, placed: Score) -> str | None:
    """If the ops themselves keep a model from each accelerator, and real times show that."""
    problem, request, ratios = instance.problem, instance.request, {}
    for number in () if placed.partitions else request.accelerators:
        there = problem.usable & (problem.site_devices == number)
        prices = np.where(there, problem.op_costs.prices, np.inf).min(axis=1)
        if on_cpu := problem.op_costs.paid(placed.sites)[np.isfinite(prices)].sum():
            ratios[instance.devices[number].kind] = prices[np.isfinite(prices)].sum() / on_cpu
    if not ratios or min(ratios.values()) <= 1 or not ratios.keys() <= request.device_costs.keys():
        return None
    slower = " and ".join(f"{amount(r)} times as long on the {kind}" for kind, r in ratios.items())
    return f"All ops stay on the CPU: even without launches and transfers, they take {slower}."


def _all_on_the_cpu(instance: Instance, placed: Score, is_optimal: bool) -> str | None:
    problem = instance.problem
    if placed.partitions or not (instance.request.accelerators and problem.op_count):
        return None
    if not is_optimal:
        return "All ops stay on the CPU: the search found nothing cheaper that meets the limits."
    away = problem.usable & problem.accelerated
    if not away.any():
        return "All ops stay on the CPU: no accelerator may run any of them."
    if placed.loads is not None:
        return "All ops stay on the CPU: a launch and its transfers would take longer than they do."
    if not (gain := most_gain(problem, placed.sites, away)):
        return (
            "All ops stay on the CPU: they are too small to gain from an accelerator, "
            "whose launch and transfer costs would outweigh them."
        )
    within = "within the limits, " if problem.limits else ""
    return (
        f"All ops stay on the CPU: accelerators could save at most {amount(gain)} on ops, and "
        f"{within}launch and transfer costs outweigh that gain."
    )


def _bounded_effort(found: Found) -> str | None:
    is_hard = found.streams is not None or bool(found.instance.problem.find(PartitionSize))
    if found.solution.proved_by or not is_hard:
        return None
    return "A long --time-limit may close the gap; without one, this search stops by itself."


def _failing_compilers(instance: Instance, placed: Score) -> list[str]:
    """If another accelerator has ops, nothing else says why this one has none."""
    failures = instance.request.failures.items() if placed.partitions else ()
    return [f"The {instance.devices[n].name} is not used: {why.reason}." for n, why in failures]


def _faults(stored: Instance, number: int) -> str | None:
    device, faults = stored.devices[number], []
    counts = Counter(map(id, stored.candidates.by_op))  # alike ops share their candidates
    for op, offered in stored.offers():
        if (count := counts.pop(id(offered), 0)) and not offered.runs_plainly_on(number):
            refusal = offered.refusals.get(number) or device.refusal(device.as_computed(op))
            faults += [op.kind] * count if refusal and refusal.is_fault else []
    if not faults:
        return None
    kinds = first_few([*dict.fromkeys(faults)], _NAMED)
    return (
        f"Given the input file, the {device.name} may take {plural(len(faults), 'op')} ({kinds}) "
        "and compute wrong results. The plan avoids that; a baseline that does not is marked."
    )


def _refused_everywhere(instance: Instance, placed: Score) -> str | None:
    accelerators = set(instance.request.accelerators)
    refused = [op.kind for op, offer in instance.offers() if accelerators <= offer.refusals.keys()]
    if not (refused and accelerators & placed.partitions.keys()):
        return None
    kinds = list(dict.fromkeys(refused))
    return (
        f"No accelerator runs {plural(len(refused), 'op')} ({first_few(kinds, _NAMED)}); "
        "`tac-opt explain` says why, and what that costs."
    )


def _compiled_ops(instance: Instance, placed: Score) -> str | None:
    pairs = zip(instance.flow.ops, instance.problem.host_sites.tolist(), strict=True)
    kinds = dict.fromkeys(op.kind for op, site in pairs if site != CPU and compiled_for(op))
    if not kinds:
        return None
    return (
        f"A compiled op ({first_few(list(kinds), _NAMED)}) runs only on its chip, under every "
        "strategy. It hides its work, so unless it was measured, its price is far too low."
    )


def _streamed_weights(instance: Instance, placed: Score) -> str | None:
    streamed = [
        f"{size(term.streamed(placed))} of the {instance.devices[term.weights.device].name}'s "
        f"weights do not fit its cache. Streaming them is {amount(term.cost(placed)['transfers'])} "
        "of the transfers."
        for term in instance.problem.find(Streaming)
        if term.streamed(placed)
    ]
    return " ".join(streamed) or None


def _caveats(instance: Instance, placed: Score) -> list[str]:
    used = dict.fromkeys(instance.devices[device].rule_set for device in placed.partitions)
    return [read_rule_set(name).caveat for name in used if name]


def _builtin_kernels(instance: Instance, placed: Score) -> str | None:
    """The ops that are left to them, if they take much of the time."""
    if not instance.devices[CPU].has_xnnpack:
        return None
    costs, paid = Counter[str](), instance.problem.op_costs.paid(placed.sites).tolist()
    chosen, reasons = instance.candidates.chosen(placed.sites), dict[str, str]()
    for op, candidate, cost in zip(instance.flow.ops, chosen, paid, strict=True):
        is_stored = candidate.site == Site(CPU) and not candidate.recipe
        if is_stored and (why := xnnpack.refusal(instance.request.memo.typical(op))):
            costs[op.kind] += cost
            reasons.setdefault(op.kind, why.reason)
    if costs.total() <= _NOTED_SHARE * placed.total:
        return None
    kinds = [kind for kind, _ in costs.most_common()]
    return (
        f"An estimated {percent(costs.total() / placed.total)} of the time is in ops that XNNPACK "
        f"leaves to slower kernels ({first_few(kinds, _NAMED)}): {reasons[kinds[0]]}."
    )


def _signing(found: Found) -> str | None:
    """What int8 in place of uint8 does, or would gain."""
    stored, request = found.stored, found.instance.request
    if SIGN in found.instance.options:
        return (
            "The uint8 ops run in int8, for which some weights were rounded anew. `tac-opt verify` "
            "measures the error."
        )
    is_used = found.shared or not found.best.partitions
    if SIGN in request.forms.offered or not (is_used and stored.devices[CPU].has_xnnpack):
        return None
    if request.keep_types or request.rewrites is None or request.precision:
        return None
    costs = stored.candidates.plain_costs[:, CPU].tolist()
    pairs = zip(stored.flow.ops, costs, strict=True)
    unsigned = sum(cost for op, cost in pairs if gains_by_signing(op))
    if (saved := unsigned * (1 - 1 / xnnpack.UNSIGNED_SLOWDOWN)) <= _NOTED_SHARE * sum(costs):
        return None
    gain = sum(costs) / (sum(costs) - saved)
    return (
        f"In int8 in place of uint8, a CPU would be an estimated {gain:.1f} times as fast. "
        "That rounds some weights anew, so it needs --lossy-rewrites."
    )


def _dynamic_tensors(instance: Instance) -> str | None:
    names = [repr(shorten(t.name, 30)) for t in instance.flow.activations if t.dynamic]
    count = plural(len(names), "dynamic tensor")
    return f"{count}, priced at one size: {first_few(names, _NAMED)}." if names else None


def _loops(request: Request) -> Iterator[str]:
    if request.profile.conventions.subgraphs_run_once:
        return
    flow = request.flow
    loops = [(number, op) for number, op in enumerate(flow.ops) if op.type in LOOPS]
    if counts := [f"{flow.trips[op]:,.0f}" for _, op in loops if op in flow.trips]:
        yield f"The prices cover every pass of {plural(len(counts), 'loop')} ({first_few(counts)})."
    if unknown := [flow.describe(number) for number, op in loops if op not in flow.trips]:
        yield (
            f"The file does not tell how often {plural(len(unknown), 'loop')} will repeat, so "
            f"one pass is priced: {first_few(unknown, 2)}. Each further pass costs as much."
        )


def _called_subgraphs(instance: Instance, placed: Score) -> str | None:
    if len(placed.schedules) == 1 or instance.request.one_file:
        return None
    called = {index for op in instance.flow.ops for index in op.called_subgraphs}
    accelerated = [index for index in called if placed.schedules[index].launches]
    if not accelerated:
        return None
    return (
        f"Called subgraphs ({ranges(accelerated)}) use an accelerator here, but exported files "
        "cannot enforce that: they run inside their caller's file, on the CPU."
    )
