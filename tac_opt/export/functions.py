"""One standalone model for each function."""

from tac_opt.base import InputError, shorten
from tac_opt.graph.extraction import extract
from tac_opt.graph.state import (
    Resource,
    StateMap,
    ordered_forms,
    touches_state,
    unordered_calls,
    with_callees,
)
from tac_opt.model import Model
from tac_opt.planner.lowering.raising import Function
from tac_opt.planner.lowering.resources import constant_import, with_resources
from tac_opt.planner.pipeline import Outcome


def function_model(outcome: Outcome, whole: Model, function: Function) -> Model:
    """`whole` supplies the subgraphs that the function calls."""
    ops = function.ops
    if touches_state(whole, ops):
        whole, ops = with_resources(whole, function, outcome.variables)
    inputs, outputs = (
        {f"value_{outcome.ids(tensor)}": tensor for tensor in side}
        for side in (function.inputs, function.outputs)
    )
    return extract(whole, ops, outputs, inputs, function.interface_name)


def check_separable(outcome: Outcome, functions: list[Function]) -> None:
    """Refuses a plan whose functions share state that no file boundary can carry."""
    model, refusal = outcome.instance.model, f"{outcome.plan.model}: cannot export:"
    state = StateMap(model)
    if not state.ops:
        return
    for entry in model.entries():
        handles = [t for t in entry.inputs.values() if t.dtype == "resource"]
        handles += [t for t in entry.outputs.values() if t.dtype == "resource" or t.is_variable]
        if handles:
            raise InputError(
                f"{refusal} signature {shorten(entry.key)!r} takes or returns the state in tensor "
                f"{handles[0].index} {shorten(handles[0].name)!r}, which no other file can hold; "
                "convert the model so that it passes the value"
            )
    effects = {f: state.effects(f.ops, without=state.early) for f in functions}
    changing = set[Resource]().union(*(effect.writes for effect in effects.values()))
    changing -= (shared := {variable.resource for variable in outcome.variables})
    changing -= {r for r in state.effects(state.early.values()).writes if r.kind == "hash table"}
    changing = {resource for resource in changing if constant_import(state, resource) is None}
    holders: dict[Resource, Function] = {}
    loose = set(unordered_calls(model)).difference(ordered_forms(model))
    between = "pin the ops that use it, and those between them, to the CPU"
    for function in functions:
        for resource in sorted(effects[function].touched & changing, key=lambda r: r.name):
            if (first := holders.setdefault(resource, function)) is not function:
                apart = "export one signature at a time, with --signature"
                raise InputError(
                    f"{refusal} {first.name} and {function.name} share the {resource.kind} "
                    f"{shorten(resource.name)!r}, which cannot pass between files; "
                    f"{between if first.subgraph == function.subgraph else apart}"
                )
        for op in (op for op in with_callees(model, function.ops) if op in loose):
            if shared & state.effects([op]).touched:
                raise InputError(
                    f"{refusal} {function.name} shares a variable with another function through a "
                    f"{op.type}, which LiteRT may run out of order; {between}"
                )
        for handle in (tensor for tensor in function.inputs if tensor.dtype == "resource"):
            raise InputError(
                f"{refusal} {function.name} takes the computed handle in tensor {handle.index} "
                f"{shorten(handle.name)!r}, which cannot pass between files; {between}"
            )
