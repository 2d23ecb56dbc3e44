"""Weight ops are not placed; they are copied to wherever their results are needed."""

from collections.abc import Iterable

from tac_opt.model import Op, Tensor


def with_weight_ops(ops: Iterable[Op], also: Iterable[Tensor] = ()) -> list[Op]:
    """The ops, each after the weight ops that it needs, and then those that yield `also`."""
    ordered: dict[Op, None] = {}

    def add_sources(tensor: Tensor) -> None:
        chain = []
        while (source := tensor.weight_op) is not None and source not in ordered:
            chain.append(source)
            tensor = source.operands[0]
        ordered.update(dict.fromkeys(reversed(chain)))

    for op in ops:
        for tensor in op.operands:
            add_sources(tensor)
        ordered[op] = None
    for tensor in also:
        add_sources(tensor)
    return list(ordered)
