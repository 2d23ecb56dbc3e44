"""What the terminal and the page say of float16."""

import math
from collections import Counter
from typing import NamedTuple

from tac_opt.base import amount, first_few, plural, shorten
from tac_opt.base.text import percent
from tac_opt.report.style import unit_name
from tac_opt.schemas.plan import Plan
from tac_opt.schemas.precision import Float16Report, TensorAtRisk

_NAMED = 2
_DRAWN = 10
_HELD = (2.0**-14, 65504)
_DECADES = (-10, 10)  # of the picture
_RISKS = {
    "overflow": "reaches {}",
    "running sum": "sums up to {}",
    "vanishing": "matters down to {}",
    "mask": "masks with {}",
    "unbounded": "has no bound",
    "rounding": "adds {} terms",
    "digits": "needs more than three digits",
}
_REMEDIES = {
    "Rescale": "rescaled",
    "SafeNorm": "in a norm that first divides by its peak",
    "StagedMean": "averaged in two stages",
    "StagedProduct": "summed in parts",
    "FiniteMask": "made a finite mask",
    "float32": "computed in float32",
}


def describe_float16(plan: Plan) -> list[str]:
    """Sentences; none if neither the precision nor float16 has a part in the plan."""
    if (report := plan.float16) is None:
        return []
    gpus = [name for name, count in plan.partitions.items() if count and "GPU" in name]
    others = [name for name in report.devices if name not in gpus]
    lines = [
        f"The {name} computes in {report.gpu_precision}, since {report.reason}." for name in gpus
    ]
    lines += [f"The {name} computes floats in float16{_doubt(report)}." for name in others]
    if report.total_in_float16 is not None:
        gain = percent(1 - report.total_in_float16 / plan.objective_value)
        lines.append(
            "With real samples (--inputs FILE.npz), float16 on the GPU may lower the estimate to "
            f"{amount(report.total_in_float16)} {unit_name(plan.unit)}, a gain of {gain}."
        )
    if lines and report.tensors:
        lines.append(_at_risk(report.tensors))
    if lines and report.tensors and report.as_stored:
        lines.append(f"The input in emulated float16: {report.as_stored.describe()}.")
    if report.as_planned:
        lines.append(f"This plan in emulated float16: {report.as_planned.describe()}.")
    return lines


def _doubt(report: Float16Report) -> str:
    if report.evidence == "generated inputs":
        return ", which only made-up inputs show to be safe; pass real ones with --inputs FILE.npz"
    return "" if report.evidence else ", and the model does not run here to show that this is safe"


def _at_risk(tensors: list[TensorAtRisk]) -> str:
    counts = Counter(tensor.remedy for tensor in tensors)
    done = ", ".join(f"{count:,} {_REMEDIES[remedy]}" for remedy, count in counts.items())
    named = [f"{shorten(t.name, 30)!r} {describe_risk(t)}" for t in _gravest_first(tensors)]
    return (
        f"{plural(len(tensors), 'tensor')} at risk in float16 ({done}): {first_few(named, _NAMED)}."
    )


def _gravest_first(tensors: list[TensorAtRisk]) -> list[TensorAtRisk]:
    return sorted(tensors, key=lambda t: -(t.value or 0) * (t.risk in ("overflow", "running sum")))


def describe_risk(tensor: TensorAtRisk) -> str:
    return _RISKS[tensor.risk].format("infinity" if tensor.value is None else f"{tensor.value:.3g}")


def risk_rows(plan: Plan) -> list[tuple[str, str, str, str]]:
    """For each tensor at risk: its op, its name, the risk, and what was done."""
    rows = []
    for tensor in _gravest_first(plan.float16.tensors) if plan.float16 else ():
        place = f"{tensor.subgraph}:{tensor.index}" if tensor.subgraph else str(tensor.index)
        done = _REMEDIES[tensor.remedy] + f" by 2^{tensor.exponent}" * (tensor.remedy == "Rescale")
        rows.append((place, shorten(tensor.name, 60), describe_risk(tensor), done))
    return rows


class Range(NamedTuple):
    """A tensor's size, at shares of the picture's width."""

    name: str
    words: str
    stored: float
    repaired: float | None  # None if its repair is no change of scale


class RangePicture(NamedTuple):
    least: float  # the ends of what float16 holds
    most: float
    rows: list[Range]


def range_picture(plan: Plan) -> RangePicture | None:
    def at(value: float) -> float:
        decade = math.log10(abs(value)) if value else -math.inf
        return min(max((decade - _DECADES[0]) / (_DECADES[1] - _DECADES[0]), 0.01), 0.99)

    def row(tensor: TensorAtRisk) -> Range:
        value = math.inf if tensor.value is None else tensor.value
        now = {"Rescale": value * 2.0**tensor.exponent, "FiniteMask": 2.0**15}.get(tensor.remedy)
        done = _REMEDIES[tensor.remedy] if now is None else f"now {now:.3g}"
        words = f"{describe_risk(tensor)}; {done}"
        return Range(shorten(tensor.name, 40), words, at(value), now and at(now))

    tensors = _gravest_first(plan.float16.tensors) if plan.float16 else []
    sized = [tensor for tensor in tensors if tensor.risk not in ("rounding", "digits")]
    return RangePicture(at(_HELD[0]), at(_HELD[1]), [*map(row, sized[:_DRAWN])]) if sized else None
