"""The numbers by which a plan names the values that pass between its functions."""

from itertools import count

from tac_opt.lowering.state import Variable
from tac_opt.model import Model, Tensor


class ValueIds:
    """A tensor of the input file keeps its index; added values are numbered above all of those."""

    def __init__(self, model: Model, variables: list[Variable]) -> None:
        self._numbers = count(max(len(graph.tensors) for graph in model.subgraphs))
        self._added: dict[Tensor, int] = {}
        for variable in variables:
            self._added[variable.after] = self(variable.before)

    def __call__(self, tensor: Tensor) -> int:
        if tensor.index < 0 and tensor not in self._added:
            self._added[tensor] = next(self._numbers)
        return self._added.get(tensor, tensor.index)
