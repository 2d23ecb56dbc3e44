"""The path of a solve. Each stage takes the result of the one before, and nothing else."""

from dataclasses import dataclass, replace

from tac_opt.backends.marked_file import MarkedFile
from tac_opt.base import Clock
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.request import Request
from tac_opt.model import Tensor
from tac_opt.planner.document import write_plan
from tac_opt.planner.document.advice import fixed_size_advice
from tac_opt.planner.document.float16 import describe_float16, total_in_float16
from tac_opt.planner.document.reasons import op_reasons
from tac_opt.planner.document.streams import state_warnings
from tac_opt.planner.document.warnings import record_memory
from tac_opt.planner.lowering.raising import Function, Raised, raise_functions
from tac_opt.planner.lowering.state import ValueIds, Variable, make_state_explicit
from tac_opt.planner.micro_kernels import kernel_warnings
from tac_opt.planner.precision import search_precisions
from tac_opt.planner.search import Found
from tac_opt.schemas.plan import Plan, StoredValue
from tac_opt.schemas.precision import GpuPrecision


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

    @property
    def gpu_precision(self) -> GpuPrecision:
        """What the app must ask for. Without the GPU, that is nothing but the stock precision."""
        request = self.instance.request
        switchable = request.float16.switchable if request.float16 else ()
        is_used = not self.found.best.partitions.keys().isdisjoint(switchable)
        return request.gpu_precision if is_used else "float16"

    @property
    def file(self) -> MarkedFile:
        """Only if the request asks for one file."""
        assert self.found.marked is not None
        return self.found.marked.file


def make_plan(request: Request, clock: Clock) -> Outcome:
    """Searches for the best placement, and writes it down with its reasons."""
    found = search_precisions(request, clock)
    reasons = op_reasons(found, clock)
    clock.report("Raising functions")
    outcome = materialize(found, reasons)
    outcome.plan.notes += fixed_size_advice(found, clock)
    if outcome.plan.float16:
        outcome.plan.float16.total_in_float16 = total_in_float16(found, clock)
    return outcome


def materialize(found: Found, reasons: list[str]) -> Outcome:
    """Applies the search's choices, and makes none."""
    instance, marked = found.instance, found.marked
    functions, lowering = marked.raised if marked else raise_functions(instance, found.best)
    functions = [replace(function) for function in functions]  # they get state as ports
    variables = make_state_explicit(instance.model, functions)
    ids = ValueIds(instance.model, variables)
    plan = write_plan(found, Raised(functions, lowering), reasons, ids)
    plan.state = [StoredValue(ids(v.before), v.before.name, None) for v in variables]
    plan.float16 = describe_float16(found)
    record_memory(instance, functions, variables, plan)
    plan.warnings += kernel_warnings(instance)
    plan.warnings += state_warnings(plan, variables) if found.streams else ()
    return Outcome(found, functions, variables, lowering.origins, ids, plan)
