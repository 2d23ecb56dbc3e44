"""The path of a solve. Each stage takes the result of the one before, and nothing else."""

from tac_opt.base.clock import Clock
from tac_opt.formulation.instance import formulate
from tac_opt.formulation.request import Request
from tac_opt.planner.outcome import Outcome, materialize
from tac_opt.planner.reasons import op_reasons
from tac_opt.planner.search import search


def make_plan(request: Request, clock: Clock) -> Outcome:
    instance = formulate(request)  # cleans up the graph, and prices it
    found = search(instance, clock)
    reasons = op_reasons(found, clock)
    clock.report("Raising functions")
    return materialize(found, reasons)
