"""Turns a search's result into functions and a plan. It applies choices, and makes none."""

from dataclasses import dataclass

from tac_opt.formulation.instance import Instance
from tac_opt.lowering.ops import Lowering
from tac_opt.lowering.raising import Function, raise_functions
from tac_opt.lowering.state import Variable, make_state_explicit
from tac_opt.lowering.values import ValueIds
from tac_opt.model import Tensor
from tac_opt.planner.document import write_plan
from tac_opt.planner.search import Found
from tac_opt.schemas.plan import Plan, StoredValue


@dataclass(frozen=True)
class Outcome:
    """A plan, with everything behind it that reports and exports need. Only `plan` is public."""

    found: Found
    functions: list[Function]
    variables: list[Variable]  # those that several functions share
    origins: dict[Tensor, Tensor]  # for each retyped copy of an activation, the stored one
    ids: ValueIds
    plan: Plan

    @property
    def instance(self) -> Instance:
        return self.found.instance

    def baseline_devices(self, name: str) -> list[int]:
        """The device of each of the plan's ops under a baseline."""
        problem = self.found.stored.problem
        return [int(device) for device in problem.site_devices[self.found.baselines[name].sites]]


def materialize(found: Found, reasons: list[str]) -> Outcome:
    instance = found.instance
    lowering = Lowering(instance, found.best.sites)
    functions = raise_functions(instance, found.best, lowering)
    variables = make_state_explicit(instance.model, functions)
    ids = ValueIds(instance.model, variables)
    plan = write_plan(found, lowering.chosen, functions, reasons, ids)
    plan.state = [StoredValue(ids(v.before), v.before.name, None) for v in variables]
    return Outcome(found, functions, variables, lowering.origins, ids, plan)
