"""Resource variables across functions. A handle cannot leave a file, so a variable that several
functions touch becomes a value that is passed in and out of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tac_opt.model import Model, Op, Tensor
from tac_opt.planning.raising import Function

Key: TypeAlias = tuple[object, ...]  # a variable's container and name


@dataclass(eq=False)
class Variable:
    handle: Op  # a VAR_HANDLE that names it
    before: Tensor  # its value as a function's input
    after: Tensor  # and as an output
    readers: list[Function] = field(default_factory=list)
    writers: list[Function] = field(default_factory=list)


def variable_key(handle: Op) -> Key:
    return (handle.options.get("container") or b"", handle.options.get("shared_name") or b"")


def handle_makers(ops: Iterable[Op]) -> dict[Tensor, Op]:
    """The handles that any function can make again for itself."""
    return {t: op for op in ops if not op.inputs for t in op.outputs if t.dtype == "resource"}


def called_by(model: Model, ops: Iterable[Op]) -> list[int]:
    """Every subgraph that the ops call, directly or not."""
    called = dict.fromkeys(index for op in ops for index in op.called_subgraphs)
    pending = list(called)
    for index in pending:
        for callee in (c for op in model.subgraphs[index].ops for c in op.called_subgraphs):
            if callee not in called:
                called[callee] = None
                pending.append(callee)
    return pending


def make_state_explicit(model: Model, functions: list[Function]) -> list[Variable]:
    """Takes handles off the boundaries of the entry functions, and puts shared variables on."""
    makers = handle_makers(op for _, op in model.all_ops())
    if not makers:
        return []
    entries = {entry.subgraph for entry in model.entries()}
    variables = _variables(model, makers)
    for function in (f for f in functions if f.subgraph in entries):
        function.inputs = [tensor for tensor in function.inputs if tensor not in makers]
        function.outputs = [tensor for tensor in function.outputs if tensor not in makers]
        read, written = _accesses(model, function, makers)
        for key in read & variables.keys():
            variables[key].readers.append(function)
        for key in written & variables.keys():
            variables[key].writers.append(function)
    shared = [v for v in variables.values() if len({*v.readers, *v.writers}) > 1]
    for variable in shared:
        for function in variable.readers:
            function.inputs.append(variable.before)
        for function in variable.writers:
            function.outputs.append(variable.after)
    return shared


def _variables(model: Model, makers: dict[Tensor, Op]) -> dict[Key, Variable]:
    """The variables whose type and shape some read or assignment shows."""
    variables: dict[Key, Variable] = {}
    for _, op in model.all_ops():
        if op.type in ("READ_VARIABLE", "ASSIGN_VARIABLE") and len(op.tensors) == 2:
            handle, value = op.tensors
            if handle in makers and (key := variable_key(makers[handle])) not in variables:
                name = (makers[handle].options.get("shared_name") or b"").decode(errors="replace")
                before = Tensor(name, value.dtype, value.shape, value.quantization)
                variables[key] = Variable(makers[handle], before, replace(before))
    return variables


def _accesses(
    model: Model, function: Function, makers: dict[Tensor, Op]
) -> tuple[set[Key], set[Key]]:
    """What a function reads and writes. A called subgraph may do both to anything that it names."""
    ops = [op for op in function.ops if op.type != "CALL_ONCE"]
    inner = [op for index in called_by(model, ops) for op in model.subgraphs[index].ops]
    read = {variable_key(op) for op in inner if op.type == "VAR_HANDLE"}
    written = set(read)
    for op in ops:
        for key in (variable_key(makers[t]) for t in op.operands if t in makers):
            if op.type != "ASSIGN_VARIABLE":
                read.add(key)
            if op.type != "READ_VARIABLE":
                written.add(key)
    return read, written
