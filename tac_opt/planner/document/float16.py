"""What a plan says of float16: the evidence, the tensors at risk, and why it has its precision."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from tac_opt.base import Clock, TacOptError, first_few, plural, shorten
from tac_opt.formulation.cost_sources import cost_sources
from tac_opt.formulation.request import Request
from tac_opt.placement import launch_costs
from tac_opt.planner.precision import halved_devices
from tac_opt.planner.search import Found, search
from tac_opt.schemas.precision import Float16Report, TensorAtRisk

if TYPE_CHECKING:
    from tac_opt.float16.verdict import Verdict


def describe_float16(found: Found) -> Float16Report | None:
    instance, request = found.instance, found.instance.request
    if (float16 := request.float16) is None:
        return None
    survey, halved = float16.survey, halved_devices(instance, found.best)
    judged = halved or sorted(
        float16.devices("float16") if survey.samples and not float16.asked else ()
    )
    verdict = request.float16_verdict(judged[-1]) if judged else None
    evidence: Literal["samples", "bounds", "generated inputs"] | None = None
    if verdict and not survey.obstacle:
        evidence = "bounds" if survey.is_bounded else "generated inputs"
        evidence = "samples" if survey.samples else evidence
    return Float16Report(
        gpu_precision=request.gpu_precision,
        evidence=evidence,
        samples=len(survey.samples),
        devices=[request.devices[number].name for number in halved],
        reason=_reason(request),
        tensors=[*_tensors(found, verdict, halved)] if verdict else [],
        as_stored=survey.as_stored if verdict else None,
        as_planned=verdict.agreement if verdict and halved else None,
    )


def _reason(request: Request) -> str:
    """Completes "The GPU computes in float32, since ..."."""
    assert request.float16 is not None
    float16, survey = request.float16, request.float16.survey
    if float16.asked:
        return "--gpu-precision asks for that"
    if float16.failure:
        return f"a file {float16.failure}"
    if not float16.switchable - request.failures.keys():
        return "the app cannot ask for another precision"
    if survey.samples and survey.unsampled and not survey.is_bounded:
        others = first_few([repr(shorten(key, 30)) for key in survey.unsampled], 3)
        return f"the samples are not for {others}, which --signature would leave out"
    if not (survey.samples or survey.is_bounded):
        return "nothing shows that float16 is safe"
    if not survey.has_evidence or survey.obstacle:
        return f"the model does not run here to show that float16 is safe: {survey.obstacle}"
    verdict = request.float16_verdict(min(float16.switchable))
    if verdict.agreement and verdict.fails:
        return f"float16 is too coarse for the model (emulated: {verdict.agreement.describe()})"
    if request.gpu_precision == "float32":
        return "that costs less than making float16 safe"
    if not survey.samples:
        return "the model's own bounds show that to be safe"
    return f"that is safe on {plural(len(survey.samples), 'sample')}"


def _tensors(found: Found, verdict: "Verdict", halved: list[int]) -> Iterator[TensorAtRisk]:
    """Each once, with its gravest risk, and only if the plan does something about it."""
    request, homes, changes = found.instance.request, found.devices, found.instance.op_map.changes
    places, seen = request.flow.places(), set()
    for risk, ops in sorted(verdict.found, key=lambda each: not each.risk.is_certain):
        if not ops or risk.tensor in seen or not (risk.remedy or risk.is_certain):
            continue
        seen.add(risk.tensor)
        is_mended = any(risk.remedy in changes.get(op, ()) for op in ops)
        if not is_mended and any(homes[op] in halved for op in ops) and risk.remedy:
            continue  # it is in a part of the graph that no longer runs
        remedy = risk.remedy if is_mended and risk.remedy else "float32"
        value = float(f"{risk.value:.3g}") if math.isfinite(risk.value) else None
        exponent = risk.exponent if is_mended else 0
        yield TensorAtRisk(*places[ops[0]], risk.tensor.name, risk.kind, value, remedy, exponent)


def total_in_float16(found: Found, clock: Clock) -> float | None:
    """What the plan might cost if samples showed float16 to be safe as it is, if that is less."""
    instance, placed, request = found.instance, found.best, found.instance.request
    assert request.float16 is not None
    is_open = not (request.float16.asked or request.float16.survey.samples or request.throughput)
    if request.gpu_precision == "float16" or not is_open:
        return None
    total, gpus = placed.total, request.float16.switchable - request.failures.keys()
    paid = instance.problem.op_costs.paid(placed.sites)
    homes, sources = instance.problem.site_devices[placed.sites], cost_sources(request)
    total -= sum(paid[homes == gpu].sum() * (1 - 1 / sources[gpu].slowdown) for gpu in gpus)
    launches = launch_costs(instance.problem)
    is_open = not (placed.partitions or found.shared or clock.expired)
    if is_open and any(launches[gpu] < total for gpu in gpus):
        clock.report("Pricing float16")
        with suppress(TacOptError), clock.stoppable():
            total = search(replace(request, gpu_precision="float16"), clock).best.total
    return round(float(total), 3) if total < placed.total else None
