"""The plan and its baselines, as the headline and the cost bars compare them."""

import math
from dataclasses import dataclass

from tac_opt.schemas.plan import Cost, Plan

COST_PARTS = ("ops", "transfers", "conversions", "launches")
_RULES = {
    "cpu": "every op on the CPU",
    "greedy": "first device that runs each op",
    "tac": "TAC's whole pipeline",
    "delegate": "the TFLite runtime's delegation",
}


@dataclass(frozen=True)
class Strategy:
    name: str
    rule: str
    cost: Cost
    partitions: int
    violations: list[str]
    saving: float | None  # what the plan saves over it, if it is a feasible baseline
    widths: dict[str, float]  # of each part's bar, as a share of the longest bar


def plan_name(plan: Plan) -> str:
    return "optimal" if plan.status == "optimal" else "best found"


def strategies(plan: Plan) -> list[Strategy]:
    """The plan comes first."""
    totals = [cost.total for cost in (plan.cost, *plan.baselines.values())]
    longest = max(filter(math.isfinite, totals)) or 1.0

    def widths(cost: Cost) -> dict[str, float]:
        parts = COST_PARTS if math.isfinite(cost.total) else ()
        return {part: getattr(cost, part) / longest for part in parts}

    partitions = sum(plan.partitions.values())
    rows = [
        Strategy(plan_name(plan), "this plan", plan.cost, partitions, [], None, widths(plan.cost))
    ]
    for name, baseline in plan.baselines.items():
        saving = 1 - plan.cost.total / baseline.total if baseline.total else 0.0
        rows.append(
            Strategy(
                name,
                _RULES.get(name, ""),
                baseline,
                sum(baseline.partitions.values()),
                baseline.violations,
                saving if baseline.feasible else None,
                widths(baseline),
            )
        )
    return rows
