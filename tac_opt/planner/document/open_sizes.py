"""What to tell the user about sizes that the file leaves open."""

import shlex
from contextlib import suppress
from dataclasses import replace

from tac_opt.base import Clock, TacOptError, amount, first_few, shorten
from tac_opt.formulation.forms import Forms
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.request import Request
from tac_opt.graph.dataflow import trace
from tac_opt.graph.shapes import open_inputs, placeholder_axes
from tac_opt.model import OPEN, Model, Tensor
from tac_opt.planner.search import Found, search
from tac_opt.runtime.resizing import close_inputs


def assumed_sizes(instance: Instance) -> str | None:
    inputs = open_inputs(instance.model)
    sizes = [f"{shorten(name, 30)}={','.join(map(str, t.shape))}" for name, t in inputs.items()]
    if not sizes:
        return None
    note = f"Assumed input sizes: {first_few(sizes, 3)}; --input-shape sets them."
    if any(map(placeholder_axes, inputs.values())):
        note += (
            " A size of 1 beyond the batch is only a placeholder, so these prices say little, and "
            f"no accelerator is planned for it. Give each N: {_flags(instance.model)}"
        )
    return note


def fixed_size_advice(found: Found, clock: Clock) -> list[str]:
    """What fixing the open sizes would gain, if they make a tensor dynamic or an op refused."""
    instance, request = found.instance, found.instance.request
    inputs = open_inputs(instance.model).values()
    if not inputs or any(map(placeholder_axes, inputs)):
        return []
    has_dynamic = any(tensor.dynamic for tensor in request.flow.activations)
    if not (has_dynamic or _is_hindered(instance)):
        return []
    flags, now, fixed = _flags(instance.model), found.best.objective, None
    if request.precision is None and not clock.expired:  # an error budget would need new runs
        clock.report("Pricing fixed input sizes")
        with suppress(TacOptError), clock.stoppable():
            fixed = search(_closed(request), clock).best.objective
    if fixed is None or (fixed >= now and clock.expired):
        return [f"Open sizes may hold back the plan. To fix them, pass {flags}"]
    if fixed >= now:
        return [f"No gain is estimated from fixing the open sizes with {flags}"] * has_dynamic
    return [
        f"Fixing the open sizes would lower the estimate from {amount(now)} to {amount(fixed)}, "
        f"a gain of {1 - fixed / now:.0%}: pass {flags}"
    ]


def _is_hindered(instance: Instance) -> bool:
    pairs = zip(instance.flow.ops, instance.candidates.by_op, strict=True)
    refused = (op for op, offered in pairs if instance.request.accelerators_among(offered.refusals))
    return any(OPEN in t.recorded_signature for op in refused for t in op.tensors)


def _closed(request: Request) -> Request:
    """As if `--input-shape` had named each open input's present shape."""
    stored = request.forms.flow
    model = stored.model.with_tensors({tensor: replace(tensor) for tensor in stored.activations})
    close_inputs(model, [*open_inputs(model).values()])
    flow, old = trace(model), request.forms
    forms = Forms(flow, old.devices, old.overflowing, old.kept, findings=old.findings)
    return replace(request, flow=flow, forms=forms)


def _flags(model: Model) -> str:
    def sizes(tensor: Tensor) -> str:
        unknown = placeholder_axes(tensor)
        return ",".join("N" if n in unknown else str(size) for n, size in enumerate(tensor.shape))

    named = (f"{name}={sizes(tensor)}" for name, tensor in open_inputs(model).items())
    return " ".join(f"--input-shape {shlex.quote(assignment)}" for assignment in named)
