"""The ops that a plan may make of a model's own, by retyping or rewriting them."""

from collections.abc import Iterator
from functools import cache, partial

from tac_opt.formulation.rewriting import applies
from tac_opt.graph.dataflow import Dataflow
from tac_opt.model import Op
from tac_opt.transforms.precision.narrow import NARROW_DTYPES, STATISTICS_OPS, Narrower
from tac_opt.transforms.precision.widen import VALUE_IDENTITY_OPS, FloatCopies, can_widen, widen
from tac_opt.transforms.rewrites import BUILT_IN

# A compiler's verdict and cycles hardly depend on scales, so no calibration data is needed.
_NOMINAL_SPAN = (-1.0, 1.0)


def retyped_graphs(flow: Dataflow) -> Iterator[tuple[str, list[list[Op]]]]:
    """By dtype, each subgraph's ops that can take it. They stay joined, for a compiler to fuse."""
    graphs = [flow.ops[numbers.start : numbers.stop] for numbers in flow.subgraphs]
    as_float = cache(FloatCopies())
    yield "float32", [[widen(op, as_float) for op in ops if can_widen(op)] for ops in graphs]
    spans = {tensor: _NOMINAL_SPAN for tensor in flow.activations if tensor.dtype == "float32"}
    narrower = Narrower(flow.ops, spans, VALUE_IDENTITY_OPS, STATISTICS_OPS)
    for dtype in NARROW_DTYPES:
        retype = cache(partial(narrower.as_integer, dtype=dtype))
        able = [[op for op in ops if narrower.can_narrow(op, dtype)] for ops in graphs]
        yield dtype, [[n for op in ops for n in narrower.narrow(op, dtype, retype)] for ops in able]


def rewritten(op: Op) -> Iterator[Op]:
    """What every built-in rewrite makes of the op."""
    for rewrite in (kind() for kind in BUILT_IN.values()):
        if applies(rewrite, op):
            yield from rewrite.build(op)
