"""Decides from a device's rules whether it runs an op."""

from dataclasses import dataclass

import msgspec

from tac_opt import model
from tac_opt.hardwares.rule import Rule
from tac_opt.hardwares.spec import DeviceSpec
from tac_opt.model import Op

TYPE_NAMES = {
    model.FLOAT: "float32",
    model.INT8: "int8",
    model.UINT8: "uint8",
    model.INT16: "int16",
    model.HYBRID: "hybrid",
    model.UNKNOWN: "mixed",
}


@dataclass(frozen=True)
class Refusal:
    """Why a device cannot run an op, and what the user could change."""

    reason: str
    hint: str = ""


class Support:
    def __init__(self, spec: DeviceSpec) -> None:
        self._spec = spec
        self._merged: dict[tuple[str, str], Rule | None] = {}

    def refusal(self, op: Op) -> Refusal | None:
        rule = self._rule(op)
        if rule is None:
            return Refusal(f"no {op.kind} kernel", f"replace {op.kind} with ops that it has")
        running = TYPE_NAMES[op.inference_type]
        if rule.types is not None and running not in rule.types:
            return Refusal(
                f"runs {op.kind} in {' or '.join(rule.types)}, not {running}",
                f"convert the model to {' or '.join(rule.types)}",
            )
        return None

    def widens(self, op: Op) -> bool:
        rule = self._rule(op)
        return bool(rule.widen) if rule else self._spec.widens

    def _rule(self, op: Op) -> Rule | None:
        """Every rule that covers the op, as one; None if the device lacks the op."""
        key = (op.type, op.kind)
        if key not in self._merged:
            self._merged[key] = self._merge({op.type, op.kind, f"CUSTOM:{op.kind}"})
        return self._merged[key]

    def _merge(self, names: set[str]) -> Rule | None:
        spec = self._spec
        lists = [rule.ops for rule in spec.rules if rule.ops is not None]
        if names & set(spec.unsupported) or (lists and not any(names & set(ops) for ops in lists)):
            return None
        merged = {"types": spec.types, "widen": spec.widens}
        for rule in spec.rules:
            if rule.ops is None or names & set(rule.ops):
                merged |= {k: v for k, v in msgspec.structs.asdict(rule).items() if v is not None}
        return Rule(**merged)  # type: ignore[arg-type]
