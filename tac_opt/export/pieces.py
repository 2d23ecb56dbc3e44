"""One standalone model for each function."""

from dataclasses import replace

from tac_opt.base import InputError
from tac_opt.graph.extraction import extract, handle_makers
from tac_opt.lowering.raising import Function
from tac_opt.lowering.state import Variable
from tac_opt.model import Model, Op, Tensor
from tac_opt.planner.pipeline import Outcome


def function_model(outcome: Outcome, whole: Model, function: Function) -> Model:
    """`whole` supplies the subgraphs that the function calls."""
    ops = function.ops
    if any(op.called_subgraphs or any(t.dtype == "resource" for t in op.operands) for op in ops):
        ops = _with_resources(outcome, whole, function)
    inputs, outputs = (
        {f"value_{outcome.ids(tensor)}": tensor for tensor in side}
        for side in (function.inputs, function.outputs)
    )
    return extract(whole, ops, outputs, inputs, function.interface_name)


def _with_resources(outcome: Outcome, whole: Model, function: Function) -> list[Op]:
    """Initializes this file's own resources, loads shared variables first, and reads them last."""
    siblings = whole.subgraphs[function.subgraph].ops
    makers = handle_makers(siblings)
    body = [op for op in function.ops if op.type != "CALL_ONCE"]
    start = [op for op in siblings if op.type == "CALL_ONCE"]
    start += [makers[t] for op in body for t in op.operands if t in makers]
    end = []
    for variable in outcome.variables:
        if function in variable.readers or function in variable.writers:
            handle = new_handle(variable)
            start.append(handle)
            if function in variable.readers:
                start.append(Op("ASSIGN_VARIABLE", (*handle.outputs, variable.before), ()))
            if function in variable.writers:
                end.append(Op("READ_VARIABLE", handle.outputs, (variable.after,)))
    return list(dict.fromkeys([*start, *body, *end]))


def new_handle(variable: Variable) -> Op:
    """A VAR_HANDLE for the variable, with a tensor of its own."""
    return replace(variable.handle, outputs=(Tensor(variable.before.name, "resource", ()),))


def check_separable(outcome: Outcome, functions: list[Function]) -> None:
    """Refuses a plan whose functions share state that no file boundary can carry."""
    returned = {t for entry in outcome.instance.model.entries() for t in entry.outputs.values()}
    holders: dict[Tensor, Function] = {}
    for function in functions:
        stuck = [tensor for tensor in function.inputs if tensor.dtype == "resource"]
        for op in function.ops:
            for tensor in (t for t in op.operands if t.is_variable):
                if holders.setdefault(tensor, function) is not function or tensor in returned:
                    stuck.append(tensor)
            if op.type == "HASHTABLE_IMPORT" and len(functions) > 1:
                stuck += op.operands[:1]
        if stuck:
            raise InputError(
                f"{outcome.plan.model}: cannot export: {function.name} shares the state in tensor "
                f"{stuck[0].index} {stuck[0].name!r} with code outside its file; "
                "pin the ops that use it, and those between them, to the CPU"
            )
