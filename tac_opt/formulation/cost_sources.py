"""Whether a device runs an op, and at what price: by a cost file, or else by the profile."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tac_opt.formulation.cost_file import MEASURE_AGAIN
from tac_opt.formulation.request import Request
from tac_opt.graph.op_signature import form_key
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import Hardware, estimate
from tac_opt.model import Op
from tac_opt.schemas.costs import FormCost, OpCost


class Answer(NamedTuple):
    cost: float  # infinite if the op is refused
    refusal: Refusal | None = None
    is_real: bool = False  # a real device or compiler decided on the op
    is_timed: bool = False  # and gave its cost


@dataclass(frozen=True)
class CostSource:
    """Speaks for one device."""

    device: Hardware
    forms: Mapping[str, FormCost]
    faults: Mapping[str | None, Refusal] = field(default_factory=dict)  # of the op at hand

    @cached_property
    def times_forms(self) -> bool:
        return any(form.us is not None for form in self.forms.values())

    def answer(self, op: Op, measured: OpCost | None = None, must_run: bool = False) -> Answer:
        """`measured` is the cost file's entry for this very op."""
        if self.faults and not must_run:
            form = form_key(self.device.as_computed(op))
            if seen := self.faults.get(None) or self.faults.get(form):
                return Answer(math.inf, seen)
        # What was measured elsewhere adds no kernel to TFLite Micro.
        if self.device.is_micro and not must_run and (lack := self.device.refusal(op)):
            return Answer(math.inf, lack)
        real = measured or (self.forms.get(form_key(op)) if self.forms else None)
        if not must_run:
            if real and real.refusal is not None:
                return Answer(math.inf, Refusal(real.refusal, MEASURE_AGAIN), is_real=True)
            # Measuring tells whether an op compiles, not whether its result is right.
            if (refusal := self.device.refusal(op)) and (real is None or refusal.is_fault):
                return Answer(math.inf, refusal)
        if real is not None and real.us is not None:
            return Answer(real.us, is_real=True, is_timed=True)
        return Answer(estimate(op, self.device), is_real=real is not None)


def cost_sources(request: Request) -> list[CostSource]:
    """One for each of the request's devices."""
    costs = request.device_costs
    return [CostSource(d, costs[d.kind].forms if d.kind in costs else {}) for d in request.devices]
