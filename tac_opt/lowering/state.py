"""Resource variables across functions. A handle cannot leave a file, so a variable that several
functions touch becomes a value that is passed in and out of them."""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import TypeAlias

from tac_opt.graph.extraction import handle_makers
from tac_opt.lowering.raising import Function
from tac_opt.model import Model, Op, Tensor

VariableKey: TypeAlias = tuple[object, ...]  # a variable's container and name


@dataclass(eq=False)
class Variable:
    """A resource variable, and the functions that touch it."""

    handle: Op  # a VAR_HANDLE that names it
    before: Tensor  # its value as a function's input
    after: Tensor  # and as an output
    readers: list[Function] = field(default_factory=list)
    writers: list[Function] = field(default_factory=list)


def variable_key(handle: Op) -> VariableKey:
    return (handle.options.get("container") or b"", handle.options.get("shared_name") or b"")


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


def _variables(model: Model, makers: dict[Tensor, Op]) -> dict[VariableKey, Variable]:
    """The variables whose type and shape some read or assignment shows."""
    variables: dict[VariableKey, Variable] = {}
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
) -> tuple[set[VariableKey], set[VariableKey]]:
    """What a function reads and writes. A called subgraph may do both to anything that it names."""
    ops = [op for op in function.ops if op.type != "CALL_ONCE"]
    inner = [op for index in model.called_by(ops) for op in model.subgraphs[index].ops]
    read = {variable_key(op) for op in inner if op.type == "VAR_HANDLE"}
    written = set(read)
    for op in ops:
        for key in (variable_key(makers[t]) for t in op.operands if t in makers):
            if op.type != "ASSIGN_VARIABLE":
                read.add(key)
            if op.type != "READ_VARIABLE":
                written.add(key)
    return read, written


class ValueIds:
    """Numbers what functions pass. The input's tensors keep their indices; others follow."""

    def __init__(self, model: Model, variables: list[Variable]) -> None:
        self._numbers = count(max(len(graph.tensors) for graph in model.subgraphs))
        self._added: dict[Tensor, int] = {}
        for variable in variables:
            self._added[variable.after] = self(variable.before)

    def __call__(self, tensor: Tensor) -> int:
        if tensor.index < 0 and tensor not in self._added:
            self._added[tensor] = next(self._numbers)
        return self._added.get(tensor, tensor.index)
