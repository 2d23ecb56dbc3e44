"""What a function's file needs besides its ops, so that its state is the whole model's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tac_opt.graph.state import Resource, StateMap, hidden_from_xnnpack, initializer_of
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.planner.lowering.raising import Function
from tac_opt.planner.lowering.state import Variable

_LOW_TABLE_IDS = range(1 << 30)


def with_resources(
    whole: Model, function: Function, variables: list[Variable]
) -> tuple[Model, list[Op]]:
    """The ops of the function's file, and a model with the subgraphs that they call.

    They initialize the file's own resources, load shared variables first, and read them last.
    """
    state, graphs = StateMap(whole), list(whole.subgraphs)
    shared = {v.resource: v for v in variables if function in v.readers or function in v.writers}
    body = [op for op in function.ops if initializer_of(op) not in state.early]
    private = state.effects(body).touched - shared.keys()
    initializers = {initializer_of(op) for op in function.ops}
    start = [
        call
        for index, call in state.early.items()
        if index in initializers or private & state.effects([call]).touched
    ]
    handles: dict[Resource, Tensor] = {}

    def handle_of(resource: Resource) -> Tensor:
        """One for each resource: XNNPACK mixes up a variable that has two."""
        if resource not in handles:
            maker = shared[resource].handle if resource in shared else state.makers[resource]
            handles[resource] = replace(maker.outputs[0])
            maker = replace(maker, outputs=(handles[resource],))
            is_resized = resource in shared and shared[resource].before.shape_signature
            start.extend(hidden_from_xnnpack(maker, graphs) if is_resized else [maker])
        return handles[resource]

    def on_handles(op: Op) -> Op:
        known = {t: handle_of(*state.resources_of(t)) for t in op.operands if state.maker(t)}
        return op.with_tensors(known) if known else op

    body = [on_handles(op) for op in body]
    for table in sorted(private - state.effects(state.early.values()).writes, key=lambda r: r.name):
        if (filling := constant_import(state, table)) is not None:
            filling = replace(filling, inputs=(handle_of(table), *filling.inputs[1:]))
            start.append(filling)  # a table ignores every import but its first
    for resource, variable in shared.items():
        handle = handle_of(resource)
        if function in variable.readers:
            start.append(Op("ASSIGN_VARIABLE", (handle, variable.before), ()))
        if function in variable.writers:
            body.append(Op("READ_VARIABLE", (handle,), (variable.after,)))
    ops = [*start, *body]
    if flags := {v.initializer: v for v in shared.values() if v.initializer is not None}:
        ops = [*_with_flags(ops, flags, len(graphs), handles)]
        graphs = [replace(g, ops=[*_with_flags(g.ops, flags, len(graphs), {})]) for g in graphs]
        graphs.append(Subgraph("nothing", [], [], []))
    return replace(whole, subgraphs=graphs), ops


def constant_import(state: StateMap, table: Resource) -> Op | None:
    """The op that fills a hash table, if every file may repeat it before it does anything else."""
    imports = state.users(table, "HASHTABLE_IMPORT") if table.kind == "hash table" else []
    if len(imports) != 1 or not all(tensor.data for tensor in imports[0].operands[1:]):
        return None
    # A lookup in a table that is not yet filled fails, but asking for its size does not.
    if state.users(table, "HASHTABLE_SIZE") and not state.comes_first(
        imports.__contains__, {table}
    ):
        return None
    return imports[0]


def _with_flags(
    ops: list[Op], flags: dict[int, Variable], nothing: int, handles: dict[Resource, Tensor]
) -> Iterator[Op]:
    """Turns each CALL_ONCE that other files hold too into an IF on a variable that they share."""
    for op in ops:
        if (index := initializer_of(op)) is not None and (flag := flags.get(index)):
            if flag.resource not in handles:
                yield (maker := new_handle(flag))
                handles[flag.resource] = maker.outputs[0]
            handle, has_run = handles[flag.resource], replace(flag.before)
            branches = {"then_subgraph_index": nothing, "else_subgraph_index": index}
            yield Op("READ_VARIABLE", (handle,), (has_run,))
            yield Op("IF", (has_run,), (), branches)
            yield Op("ASSIGN_VARIABLE", (handle, Tensor.constant("true", np.ones(1, bool))), ())
        elif op.type == "HASHTABLE" and (number := op.options.get("table_id", 0)) in _LOW_TABLE_IDS:
            # LiteRT numbers variables from 0, and a table must not have a variable's number.
            yield replace(op, options={**op.options, "table_id": number + len(flags)})
        else:
            yield op


def new_handle(variable: Variable) -> Op:
    """A VAR_HANDLE for the variable, with a tensor of its own."""
    return replace(variable.handle, outputs=(Tensor(variable.before.name, "resource", ()),))
