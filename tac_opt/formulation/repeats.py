"""How often each subgraph is paid for. Upstream's profile pays for each once."""

from collections.abc import Mapping

from msgspec.structs import replace

from tac_opt.formulation.boundaries import Site
from tac_opt.formulation.request import Request
from tac_opt.graph.entry_points import reached_by
from tac_opt.graph.loops import Trips, calls_of, count_runs, first_calls, outermost
from tac_opt.model import Op, Signature
from tac_opt.placement import CPU
from tac_opt.schemas.costs import OpCost
from tac_opt.transforms.cleanup import Form


def runs_in(request: Request, form: Form) -> list[int]:
    """By subgraph, over one call of each signature."""
    model = form.flow.model
    if len(model.subgraphs) == 1 or request.profile.conventions.subgraphs_run_once:
        return [1] * len(model.subgraphs)
    return count_runs(model, _trips(request, form), outermost(model))


def runs_of_call(request: Request, form: Form, entry: Signature) -> list[int]:
    """By subgraph, in one call of that signature."""
    model = form.flow.model
    if request.profile.conventions.subgraphs_run_once:
        reached = reached_by(model, entry)
        return [int(number in reached) for number in range(len(model.subgraphs))]
    return count_runs(model, _trips(request, form), [entry.subgraph])


def _trips(request: Request, form: Form) -> Trips:
    """Those of the stored graph, so that no form wins by hiding a loop's length."""
    stored, trips = request.flow.ops, request.flow.trips
    pairs = zip(form.flow.ops, form.op_map.origins, strict=True) if trips else ()
    return {op: trips[stored[origin]] for op, origin in pairs if stored[origin] in trips}


def measured_once(request: Request) -> Mapping[int, Mapping[Site, OpCost]]:
    """The cost file's entries, by op. There, a caller has all its time but one run of its callees.
    Here it loses their further runs too, since those are paid for."""
    if request.measured is None:
        return {}
    flow, entries, host = request.flow, dict(request.measured.by_op), Site(CPU)
    numbers = {flow.ops[n]: n for n, by_site in entries.items() if host in by_site}
    times = {op: us for op, n in numbers.items() if (us := entries[n][host].us) is not None}

    def time_of(subgraph: int) -> float:
        return sum(times.get(op, 0) for op in flow.model.subgraphs[subgraph].ops)

    callers: list[Op] = [op for op in times if op.called_subgraphs]
    for caller, firsts in first_calls(flow.model, callers).items():
        times[caller] += sum(map(time_of, firsts))
        rest = times[caller] - sum(n * time_of(g) for g, n in calls_of(caller, flow.trips))
        listed = entries[numbers[caller]]
        entries[numbers[caller]] = {**listed, host: replace(listed[host], us=max(rest, 0.0))}
    return entries
