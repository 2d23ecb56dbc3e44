"""From a plan to one whose file is no worse than the input: without the ops at fault, or else
nearer to the input's own graph."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tac_opt.base import InfeasibleError, first_few
from tac_opt.base.errors import MismatchError
from tac_opt.checking.inspection import Inspection, Inspector, float32_would_help
from tac_opt.export.deployment import lost_runtime
from tac_opt.formulation.cost_file import listed_faults
from tac_opt.formulation.request import Request, with_faults
from tac_opt.hardwares.conditions import Refusal
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import FileCheck

_MOST_REPAIRS = 3
Planner = Callable[[Request], Outcome]


def right_outcome(
    request: Request, outcome: Outcome, plan: Planner, inspector: Inspector | None
) -> tuple[Outcome, Inspection, list[str]]:
    """Also its inspection, and what was wrong with the files before it. Raises MismatchError if
    there is none. `outcome` is what `plan` makes of the `request`."""
    first, repairs = outcome.plan, list[str]()
    bans = listed_faults(request.measured.file if request.measured else None)
    while True:
        inspection = _inspected(outcome, inspector, diagnoses=len(repairs) < _MOST_REPAIRS)
        if (failure := inspection.failure) is None:
            return outcome, inspection, repairs
        fault = f"for the {failure.device} {failure.detail}"
        if request.float16 and float32_would_help(outcome, failure):
            distrusted = replace(request.float16, fixed="float32", failure=failure.detail)
            outcome = plan(request := replace(request, float16=distrusted))
            repairs.append(f"A file {fault}; this one asks for float32.")
            continue
        if not inspection.bans:
            break
        for device, ban in inspection.bans:
            bans.setdefault(device, []).append(ban)
        try:
            outcome = plan(request := with_faults(request, bans))
        except InfeasibleError:
            break
        places = {(ban.subgraph, ban.index) for _, ban in inspection.bans}
        kinds = dict.fromkeys(op.kind for op in first.ops if (op.subgraph, op.index) in places)
        repairs.append(f"A file {fault}; this one avoids that at {first_few([*kinds], 3)}.")

    tried = [_content(outcome)]
    for lack, simpler in _simpler_outcomes(request, plan, failure.device):
        if _content(simpler) in tried:
            continue
        tried.append(_content(simpler))
        if (inspection := _inspected(simpler, inspector, diagnoses=False)).failure is None:
            if simpler.plan.cost.total > first.lower_bound:  # a right file between them may exist
                simpler.plan.status, simpler.plan.proved_by = "feasible", None
                simpler.plan.lower_bound = min(first.lower_bound, simpler.plan.lower_bound)
            return simpler, inspection, [*repairs, f"A file {fault}; this one {lack}."]
    remedy = "loosen the pins and filters" if request.rules else "keep the input as it is"
    raise MismatchError(
        f"--deploy: nothing was written: the best file {fault}, and no other that meets the "
        f"constraints is right; {remedy}"
    )


def _inspected(outcome: Outcome, inspector: Inspector | None, diagnoses: bool) -> Inspection:
    """What the rules tell needs no run. Where the user's own rules split a model, they win."""
    if not outcome.instance.request.rules and (lost := lost_runtime(outcome)):
        runtime, accelerator = lost
        detail = f"has ops that {runtime.title} refuses, unlike the input"
        return Inspection([FileCheck(runtime.name, accelerator, False, detail=detail)], [])
    return inspector.inspect(outcome, diagnoses) if inspector else Inspection([], [])


def _simpler_outcomes(request: Request, plan: Planner, device: str) -> list[tuple[str, Outcome]]:
    """Each with what it does without, the cheapest first. The last has the input's own graph."""

    def without(numbers: list[int], base: Request) -> Request:
        refusal = Refusal("a file that used it failed its check")
        return replace(base, failures={**dict.fromkeys(numbers, refusal), **base.failures})

    unchanged = replace(request, rewrites=None, keep_types=True)
    at_fault = [n for n in request.accelerators if request.devices[n].kind == device]
    requests = {
        "has no marks": replace(request, mark_kinds=frozenset()),
        "has no rewrites": unchanged,
        "has no rewrites or marks": replace(unchanged, mark_kinds=frozenset()),
        f"does not use the {device}": without(at_fault, request),
        "uses no accelerator": without(request.accelerators, request),
        "is the input's own graph, for the CPU": without(request.accelerators, unchanged),
    }
    outcomes = {}
    for lack, simpler in requests.items():
        with suppress(InfeasibleError):
            outcomes[lack] = plan(simpler)
    return sorted(outcomes.items(), key=lambda item: item[1].plan.cost.total)


def _content(outcome: Outcome) -> object:
    """Equal for two plans that give the same file."""
    ops = [(op.device, op.inference_type, op.rewrite) for op in outcome.plan.ops]
    return ops, outcome.file.marks
