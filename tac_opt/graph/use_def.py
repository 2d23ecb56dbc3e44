"""The use-def index: which op writes each tensor, and which ops read it."""

from collections.abc import Collection, Sequence
from functools import cached_property

from tac_opt.model import Op, Tensor


class UseDef:
    """Indexes some ops of one subgraph. Each direction is built when it is first asked for."""

    def __init__(self, ops: Sequence[Op], outputs: Collection[Tensor] = ()) -> None:
        self.ops, self.outputs = ops, frozenset(outputs)

    @cached_property
    def _producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    @cached_property
    def _readers(self) -> dict[Tensor, list[Op]]:
        readers: dict[Tensor, list[Op]] = {}
        for op in self.ops:
            for tensor in set(op.operands):
                readers.setdefault(tensor, []).append(op)
        return readers

    def producer(self, tensor: Tensor) -> Op | None:
        return self._producers.get(tensor)

    def readers(self, tensor: Tensor) -> Sequence[Op]:
        """The ops that read the tensor, in order and each once."""
        return self._readers.get(tensor, ())

    def use_count(self, tensor: Tensor) -> int:
        """How many need the tensor: its readers, and the caller if it is an output."""
        return len(self.readers(tensor)) + (tensor in self.outputs)

    def redefine(self, op: Op) -> None:
        """Makes the op the producer of its outputs. Readers stay as they were indexed."""
        self._producers.update(dict.fromkeys(op.outputs, op))
