"""One standalone model for each function."""

from dataclasses import replace

from tac_opt.errors import InputError
from tac_opt.graph.weights import with_weight_ops
from tac_opt.model import SUBGRAPH_OPTIONS, Model, Op, Signature, Subgraph, Tensor
from tac_opt.planning.outcome import Outcome
from tac_opt.planning.raising import Function
from tac_opt.planning.state import Variable, called_by, handle_makers


def function_model(outcome: Outcome, whole: Model, function: Function) -> Model:
    """`whole` supplies the subgraphs that the function calls."""
    ops = function.ops
    if any(op.called_subgraphs or _uses_handle(op) for op in ops):
        ops = _with_resources(outcome, whole, function)
    return standalone(
        whole,
        function.interface_name,
        ops,
        {f"value_{outcome.ids(tensor)}": tensor for tensor in function.inputs},
        {f"value_{outcome.ids(tensor)}": tensor for tensor in function.outputs},
    )


def standalone(
    source: Model, key: str, ops: list[Op], inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> Model:
    """A model of some ops, with the weights and subgraphs of `source` that they need."""
    called = called_by(source, ops)
    numbers = {old: new for new, old in enumerate(called, 1)}
    ops = with_weight_ops(ops, also=outputs.values())
    graphs = [Subgraph(key, ops, list(inputs.values()), list(outputs.values()))]
    graphs += [source.subgraphs[index] for index in called]
    return Model(
        [replace(graph, ops=[_renumbered(op, numbers) for op in graph.ops]) for graph in graphs],
        [Signature(key, 0, inputs, outputs)],
        extras={**(source.extras or {}), "metadataBuffer": []},
    )


def _renumbered(op: Op, numbers: dict[int, int]) -> Op:
    if not op.called_subgraphs:
        return op
    calls = {
        key: tuple(map(numbers.get, value)) if isinstance(value, tuple) else numbers[value]
        for key, value in op.options.items()
        if key in SUBGRAPH_OPTIONS and value is not None
    }
    return replace(op, options={**op.options, **calls})


def _uses_handle(op: Op) -> bool:
    return any(tensor.dtype == "resource" for tensor in op.operands)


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
    return replace(variable.handle, outputs=(Tensor(variable.before.name, "resource", ()),))


def check_separable(outcome: Outcome, functions: list[Function]) -> None:
    """Refuses a plan whose functions share state that no file boundary can carry."""
    returned = {t for entry in outcome.case.model.entries() for t in entry.outputs.values()}
    holders: dict[Tensor, Function] = {}
    for function in functions:
        stuck = [tensor for tensor in function.inputs if tensor.dtype == "resource"]
        for op in function.ops:
            stuck += [
                tensor
                for tensor in op.operands
                if tensor.is_variable
                and (holders.setdefault(tensor, function) is not function or tensor in returned)
            ]
            if op.type == "HASHTABLE_IMPORT" and len(functions) > 1:
                stuck += op.operands[:1]
        if stuck:
            raise InputError(
                f"{outcome.plan.model}: cannot export: {function.name} shares the state in tensor "
                f"{stuck[0].index} {stuck[0].name!r} with code outside its file; "
                "pin the ops that use it, and those between them, to the CPU"
            )
