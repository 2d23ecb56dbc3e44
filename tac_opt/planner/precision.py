"""Chooses the GPU's precision together with the plan."""

import math
from dataclasses import replace

from tac_opt.base import Clock, InfeasibleError, TimeLimitError
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.request import Request
from tac_opt.placement import Score
from tac_opt.planner.resizing import search_resizable
from tac_opt.planner.search import Found, search
from tac_opt.schemas.precision import GpuPrecision


def search_precisions(request: Request, clock: Clock) -> Found:
    """Like `search_resizable`, over each precision in which the plan is known to be right."""
    if request.float16 is None:
        return search_resizable(request, clock)
    plans, failures, precisions = list[Found](), [], allowed_precisions(request)
    # Without samples, the model is run only once a plan would compute floats in float16. Under a
    # time limit, there may be none left by then.
    is_eager = bool(request.float16.survey.samples) or clock.remaining < math.inf
    if is_eager:
        replace(request, gpu_precision=precisions[0]).float16_matters()
    for precision in precisions:
        share = clock if precision == precisions[-1] else clock.share(0.6)
        try:
            if plans and (bound := _bound_if_needless(plans[0], precision, share)) is not None:
                plans[0] = replace(plans[0], lower_bound=min(plans[0].lower_bound, bound))
            else:
                plans.append(_search_at(replace(request, gpu_precision=precision), is_eager, share))
        except (InfeasibleError, TimeLimitError) as error:
            failures.append(error)
    if not plans:
        raise failures[0]
    best = min(plans, key=lambda found: found.best.rank)
    is_complete = not any(isinstance(failure, TimeLimitError) for failure in failures)
    return replace(best, lower_bound=min(found.lower_bound for found in plans) * is_complete)


def _bound_if_needless(found: Found, precision: GpuPrecision, clock: Clock) -> float | None:
    """A binding error budget takes runs of the model. They are not repeated at another precision
    of a GPU that goes unused, both by that plan and by the optimum there with no budget."""
    request = replace(found.instance.request, gpu_precision=precision)
    assert request.float16 is not None
    gpus, used = request.float16.switchable, found.best.partitions.keys()
    if not (found.accuracy and found.accuracy.binding and used) or used & gpus:
        return None
    free = search(request.guarded().with_max_error(math.inf), clock)
    return None if free.best.partitions.keys() & gpus else free.lower_bound


def allowed_precisions(request: Request) -> list[GpuPrecision]:
    """Those that might give the cheapest plan."""
    if (float16 := request.float16) is None or not float16.switchable - request.failures.keys():
        return ["float16"]
    if chosen := float16.fixed or float16.asked:
        return [chosen]
    if not float16.survey.has_evidence:
        return ["float32"]
    verdict = request.float16_verdict(min(float16.switchable))
    if verdict.fails or float16.survey.obstacle:
        return ["float32"]
    return ["float16", "float32"] if verdict.matters else ["float16"]


def at_one_precision(request: Request, clock: Clock) -> Request:
    """With the precision of its best plan, and no other."""
    if request.float16 is None:
        return request
    precision, *others = allowed_precisions(request)
    if others:
        precision = search_precisions(request, clock).instance.request.gpu_precision
    return replace(
        request, gpu_precision=precision, float16=replace(request.float16, fixed=precision)
    )


def _search_at(request: Request, is_eager: bool, clock: Clock) -> Found:
    if not is_eager:
        found = search_resizable(request, clock)
        if not (halved_devices(found.instance, found.best) and request.float16_matters()):
            return found
    return search_resizable(request.guarded() if request.float16_matters() else request, clock)


def halved_devices(instance: Instance, placed: Score) -> list[int]:
    """Those that compute any of the placement's ops in float16."""
    halving, devices = instance.request.halving, dict[int, None]()
    for op, candidate in zip(
        instance.flow.ops, instance.candidates.chosen(placed.sites), strict=True
    ):
        if (device := candidate.site.device) in halving and candidate.computes_floats(op):
            devices[device] = None
    return sorted(devices)
