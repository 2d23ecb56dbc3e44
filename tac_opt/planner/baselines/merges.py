"""The faults between a GPU's ops. A plan's file has copies against them, and the input has none."""

from collections.abc import Iterator

from tac_opt.backends.claims import needs_separators
from tac_opt.backends.gpu.separators import separated
from tac_opt.formulation.instance import Instance
from tac_opt.model import Op, Tensor
from tac_opt.placement import Score

_REDUCTIONS = ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
# Copies before these, like most copies of outputs, are a precaution that common networks meet.
_WARY = frozenset(
    "AVERAGE_POOL_2D BATCH_MATMUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE "
    "STRIDED_SLICE".split()
)


def wrongly_merged(stored: Instance, placed: Score) -> list[str]:
    """The kinds of op at which the stock accelerator may go wrong for their neighbours' sake."""
    flow, reads, kinds = stored.flow, stored.flow.reads.tolist(), []
    for device in (n for n in placed.partitions if needs_separators(stored.devices[n])):
        for members in placed.calls(device):
            ops, inside = [flow.ops[number] for number in members], set(members)
            leaving = {flow.activations[t] for t, op in reads if op not in inside}
            unchanged = set(separated(ops, ()))
            kinds += [op.kind for op in ops if op not in unchanged and op.type not in _WARY]
            kinds += [op.kind for op in _reductions_of_sums(ops, leaving)]
    return kinds


def _reductions_of_sums(ops: list[Op], leaving: set[Tensor]) -> Iterator[Op]:
    """It merges an ADD into a reduction, and loses the sum."""
    adds = (op for op in ops if op.type == "ADD" and not any(t.is_constant for t in op.operands))
    sums = {tensor for op in adds for tensor in op.outputs} & leaving
    return (op for op in ops if op.type in _REDUCTIONS and op.input(0) in sums)
