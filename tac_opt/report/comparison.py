"""The plan and its baselines, as the terminal and the page compare them."""

import math
from dataclasses import dataclass
from typing import get_args

from tac_opt.placement.problem import Part
from tac_opt.schemas.plan import Cost, Plan

COST_PARTS = get_args(Part)
_RULES = {
    "cpu": "every op on the CPU",
    "greedy": "first device that runs each op",
    "tac": "TAC's whole pipeline",
    "delegate": "the TFLite runtime's delegation",
}


@dataclass(frozen=True)
class Strategy:
    """The plan or a baseline."""

    name: str
    rule: str
    cost: Cost
    partitions: int
    violations: list[str]
    saving: float | None  # what the plan saves over it, if it is a feasible baseline
    longest: float  # the greatest finite total of all strategies

    @property
    def widths(self) -> dict[str, float]:
        """Of each part's bar, as a share of the longest bar."""
        parts = COST_PARTS if math.isfinite(self.cost.total) else ()
        return {part: getattr(self.cost, part) / self.longest for part in parts}


def plan_name(plan: Plan) -> str:
    return "optimal" if plan.status == "optimal" else "best found"


def strategies(plan: Plan) -> list[Strategy]:
    """The plan comes first."""
    totals = [cost.total for cost in (plan.cost, *plan.baselines.values())]
    longest = max(filter(math.isfinite, totals)) or 1.0
    partitions = sum(plan.partitions.values())
    rows = [Strategy(plan_name(plan), "this plan", plan.cost, partitions, [], None, longest)]
    for name, own in plan.baselines.items():
        share = plan.cost.total / own.total if own.total else 1.0
        saving, partitions = 1 - share if own.feasible else None, sum(own.partitions.values())
        rows.append(Strategy(name, _RULES[name], own, partitions, own.violations, saving, longest))
    return rows
