"""Whether a device runs an op, and at what price: by a cost file, or else by the profile."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tac_opt.formulation.answers import Answers
from tac_opt.formulation.cost_file import MEASURE_AGAIN
from tac_opt.formulation.float16 import IN_FLOAT16
from tac_opt.formulation.request import Request
from tac_opt.graph.op_signature import form_key
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import Hardware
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

    answers: Answers
    forms: Mapping[str, FormCost]
    faults: Mapping[str | None, Refusal] = field(default_factory=dict)  # of the op at hand
    slowdown: float = 1.0  # for its precision

    @property
    def device(self) -> Hardware:
        return self.answers.device

    @cached_property
    def times_forms(self) -> bool:
        return any(form.us is not None for form in self.forms.values())

    def answer(self, op: Op, measured: OpCost | None = None, must_run: bool = False) -> Answer:
        """`measured` is the cost file's entry for this very op."""
        verdicts = self.answers.verdicts
        if self.faults and not must_run:
            computed = verdicts.as_computed(op)
            is_float = any(tensor.dtype == "float32" for tensor in computed.tensors)
            keys = [None, form_key(computed), *[IN_FLOAT16] * is_float]
            if seen := next(filter(None, map(self.faults.get, keys)), None):
                return Answer(math.inf, seen)
        # What was measured elsewhere adds no kernel to TFLite Micro.
        if self.device.is_micro and not must_run and (lack := verdicts.refusal(op)):
            return Answer(math.inf, lack)
        real = measured or (self.forms.get(form_key(op)) if self.forms else None)
        if not must_run:
            if real and real.refusal is not None:
                return Answer(math.inf, Refusal(real.refusal, MEASURE_AGAIN), is_real=True)
            # Measuring tells whether an op compiles, not whether its result is right.
            if (refusal := verdicts.refusal(op)) and (real is None or refusal.is_fault):
                return Answer(math.inf, refusal)
        if real is not None and real.us is not None:
            return Answer(real.us, is_real=True, is_timed=True)
        return Answer(self.answers.estimate(op), is_real=real is not None)


def cost_sources(request: Request) -> list[CostSource]:
    """One for each of the request's devices."""
    sources = []
    for number, device in enumerate(request.devices):
        listed = request.device_costs.get(device.kind)
        is_timed_so = listed is not None and listed.source.endswith("float32")
        slowdown = 1 if is_timed_so else request.slowdown(number, device)
        forms = listed.forms if listed else {}
        sources.append(CostSource(request.memo.answers(device), forms, slowdown=slowdown))
    return sources
