"""Resource variables across functions. A handle cannot leave a file, so a variable that several
functions touch becomes a value that is passed in and out of them."""

from dataclasses import dataclass, field, replace
from itertools import count

from tac_opt.graph.state import Resource, StateMap, is_stateful, ordered_forms
from tac_opt.model import OPEN, Model, Op, Tensor
from tac_opt.planner.lowering.raising import Function


@dataclass(eq=False)
class Variable:
    """A resource variable, and the functions that touch it."""

    resource: Resource
    handle: Op  # a VAR_HANDLE that names it
    before: Tensor  # its value as a function's input
    after: Tensor  # and as an output
    initializer: int | None = None  # if set, the tool added it, to say if that subgraph has run
    readers: list[Function] = field(default_factory=list)
    writers: list[Function] = field(default_factory=list)


def make_state_explicit(model: Model, functions: list[Function]) -> list[Variable]:
    """Takes handles off the boundaries of the entry functions, and puts shared variables on.

    Also gives every function's ops their `ordered_forms`.
    """
    if not any(is_stateful(op) for _, op in model.all_ops()):
        return []
    ordered = ordered_forms(model)
    for function in functions:
        function.ops = [ordered.get(op, op) for op in function.ops]
    state, entries = StateMap(model), {entry.subgraph for entry in model.entries()}
    variables = _variables(state)
    flags: dict[int, Variable] = {}
    for function in (f for f in functions if f.subgraph in entries):
        function.inputs = [tensor for tensor in function.inputs if state.maker(tensor) is None]
        function.outputs = [tensor for tensor in function.outputs if state.maker(tensor) is None]
        effects = state.effects(function.ops, without=state.early)
        for resource in effects.reads & variables.keys():
            variables[resource].readers.append(function)
        for resource in effects.writes & variables.keys():
            variables[resource].writers.append(function)
        for initializer in sorted(effects.initializers):
            flag = flags.setdefault(initializer, _flag(initializer))
            flag.readers.append(function)
            flag.writers.append(function)
    shared = [
        v for v in (*variables.values(), *flags.values()) if len({*v.readers, *v.writers}) > 1
    ]
    for variable in shared:
        for function in variable.readers:
            function.inputs.append(variable.before)
        for function in variable.writers:
            function.outputs.append(variable.after)
    return shared


def _variables(state: StateMap) -> dict[Resource, Variable]:
    """The variables to which all reads and assignments give one type."""
    variables = {}
    for resource, seen in state.values.items():
        if resource.kind != "variable" or len({tensor.dtype for tensor in seen}) > 1:
            continue
        first = max(seen, key=lambda tensor: len(tensor.shape))
        before = Tensor(resource.name, first.dtype, first.shape, first.quantization)
        after = replace(before)
        if state.may_resize(resource):
            # READ_VARIABLE resizes its result only if the file gives that no rank.
            before.shape_signature, after.shape = (OPEN,) * len(first.shape), ()
        if resource in state.makers:
            variables[resource] = Variable(resource, state.makers[resource], before, after)
    return variables


def _flag(initializer: int) -> Variable:
    """LiteRT keeps this in the interpreter, where other files cannot see it."""
    name = f"subgraph_{initializer}_has_run"
    options = {"container": b"tac_opt", "shared_name": name.encode()}
    handle = Op("VAR_HANDLE", (), (Tensor(name, "resource", ()),), options)
    before = Tensor(name, "bool", (1,))
    resource = Resource("variable", initializer, name)
    return Variable(resource, handle, before, replace(before), initializer)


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
