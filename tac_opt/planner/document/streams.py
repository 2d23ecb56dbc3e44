"""What a plan says of a stream: its baselines, its bottleneck, and what may hold it back."""

import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from tac_opt.base import amount, first_few, shorten
from tac_opt.base.text import rate
from tac_opt.formulation.instance import Instance
from tac_opt.graph.state import StateMap
from tac_opt.hardwares.spec import HOST
from tac_opt.placement import Score
from tac_opt.planner.baselines.streams import StreamBaselines
from tac_opt.planner.lowering.state import Variable
from tac_opt.schemas.plan import Baseline, Plan

_ONE_STATE = "the order of inputs, which the model's state needs"


def stream_baselines(
    found: StreamBaselines, written: Callable[[Instance, Score], Baseline]
) -> dict[str, Baseline]:
    """Replicas have the costs of the quickest one, and as `loads` the period of each."""
    single, instance = written(*found.single), found.single.instance
    periods = {
        instance.devices[number].name: written(*placed).period or 0.0
        for number, placed in found.alone.items()
        if placed.score.feasible
    }
    replicas = single
    if periods:
        period = 1 / sum(1 / each for each in periods.values()) if all(periods.values()) else 0.0
        period = float(f"{period:.12g}") if len(periods) > 1 else min(periods.values())
        replicas = replace(single, period=period, loads=periods)
    state = StateMap(model := instance.model)
    entry_ops = (op for entry in model.entries() for op in model.subgraphs[entry.subgraph].ops)
    if periods and state.effects(entry_ops, without=state.early).writes:
        replicas = replace(replicas, feasible=False, violations=[_ONE_STATE])
    return {"single": single, "replicas": replicas, "equal_weights": written(*found.equal_weights)}


def stream_notes(plan: Plan) -> Iterator[str]:
    assert plan.period is not None
    replicas = plan.baselines["replicas"]
    if replicas.feasible and (replicas.period or 0) < plan.period * (1 - 1e-9):
        yield (
            f"Replicas win: with the whole model on each of {first_few([*replicas.loads])}, and "
            f"inputs dealt out among them, the period is {amount(replicas.period or 0)}"
            f"{rate(replicas.period or 0, plan.unit, ' ({})')}, against {amount(plan.period)} "
            "here. Choose this plan only if memory has no room for so many copies of the weights."
        )
    elif (period := _with_the_hosts_help(plan)) < plan.period * (1 - 1e-9) and replicas.feasible:
        yield (
            "Replicas win if the CPU takes what each accelerator refuses, as under the stock "
            f"runtime: the period is then {amount(period)}{rate(period, plan.unit, ' ({})')}."
        )
    if len(plan.signatures) > 1:
        yield "The period is that of one call of each signature; --signature plans for one alone."


def _with_the_hosts_help(plan: Plan) -> float:
    """The period if each accelerator runs its `delegate:` baseline, while the host keeps up."""
    host = next(name for name in plan.devices if plan.kind_of(name) == HOST)
    loads = [
        (delegate.loads[host], load)
        for name in plan.devices
        if (delegate := plan.baselines.get(f"delegate:{name}")) and delegate.feasible
        if (load := delegate.loads[name])
    ]
    if len(loads) < 2:
        return math.inf
    host_load = sum(on_host / load for on_host, load in loads)
    return max(1, host_load) / sum(1 / load for _, load in loads)


def state_warnings(plan: Plan, variables: Sequence[Variable]) -> Iterator[str]:
    """An input cannot start on a variable until the one before it has finished with it."""
    loops = []
    for variable in variables:
        for subgraph in {function.subgraph for function in variable.writers}:
            users = (f for f in (*variable.readers, *variable.writers) if f.subgraph == subgraph)
            first, *_, last = sorted([function.number for function in users] * 2)
            time = sum(f.cost + f.overhead for f in plan.functions[first : last + 1])
            loops.append((time, variable.resource.name, first, last))
    if loops and (longest := max(loops))[0] > (plan.period or 0) * (1 + 1e-9):
        time, name, first, last = longest
        yield (
            f"the state {shorten(name)!r} is in use from func_{first} to func_{last}, so inputs "
            f"cannot overlap there, and the real period is at least {amount(time)}; pin the ops "
            "between its uses to the CPU, or plan for latency"
        )
