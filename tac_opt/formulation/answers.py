"""What devices say of ops, remembered for one model. A fleet asks the same of many phones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from tac_opt.formulation.recipes import Expansions
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import Hardware, estimate
from tac_opt.model import Op
from tac_opt.placement import round_price

_SUPPORT_KEYS = "rules rule_set types unsupported widens dequantizes holds_floats".split()


@dataclass(frozen=True, eq=False)
class Verdicts:
    """The op support of every device with the same rules."""

    device: Hardware  # the first of them
    as_computed: Callable[[Op], Op]
    refusal: Callable[[Op], Refusal | None]

    def takes(self, op: Op) -> bool:
        """As it stands in a file."""
        return self.refusal(self.as_computed(op)) is None


@dataclass(frozen=True, eq=False)
class Answers:
    """One device's. Ask them about `typical` ops, since they are kept by the op's identity."""

    device: Hardware
    verdicts: Verdicts
    estimate: Callable[[Op], float]

    def price(self, op: Op, slowdown: float = 1) -> float:
        """Of the op as it stands in a file; infinite if it is refused. The host runs every op."""
        if not self.device.is_cpu:
            if not self.verdicts.takes(op):
                return math.inf
            op = self.verdicts.as_computed(op)
        return round_price(self.estimate(op) * self.device.op_scale(op) * slowdown)


class Memo:
    def __init__(self) -> None:
        self.expansions = Expansions()
        self.typical = self.expansions.typical
        self.answers = cache(self._answers)
        self._verdicts: list[Verdicts] = []

    def _answers(self, device: Hardware) -> Answers:
        verdicts = next((v for v in self._verdicts if _have_same_rules(v.device, device)), None)
        if verdicts is None:
            verdicts = Verdicts(device, cache(device.as_computed), cache(device.refusal))
            self._verdicts.append(verdicts)
        return Answers(device, verdicts, cache(partial(estimate, device=device)))


def _have_same_rules(one: Hardware, other: Hardware) -> bool:
    """A plug-in's code may heed any key."""
    if type(one) is not type(other) or one.kind != other.kind or one.spec.plugin:
        return False
    return all(getattr(one.spec, key) == getattr(other.spec, key) for key in _SUPPORT_KEYS)
