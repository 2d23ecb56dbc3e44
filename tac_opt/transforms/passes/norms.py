"""Keeps the squares inside a normalization within the range of float16."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tac_opt.graph.use_def import UseDef
from tac_opt.model import Op, Tensor
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.patterns import PREVIOUS, Chain, Node, OneOf, matches
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.versions import make

RESCALE_NORM = "RescaleNorm"
_SCALE = 1 / 32  # a power of two, so nothing is rounded; values up to 8,188 can then be squared
_SQUARED = np.float32(_SCALE**2)
_REDUCTIONS = ("MEAN", "SUM")
_WITH_A_FLOOR = ("ADD", "MAXIMUM")  # their constant, an epsilon, must be scaled too
_ROOTS = {"RSQRT": _SCALE, "SQRT": 1 / _SCALE}  # with what undoes the scale
_SQUARE = OneOf(
    Node(("SQUARE", "SQUARED_DIFFERENCE"), "x"), Node("MUL", "x", "x"), Node("POW", "x", 2)
)
_KEEPING_SCALE = OneOf(
    Node((*_WITH_A_FLOOR, "MUL"), PREVIOUS, lambda t: t.is_readable and t.dtype == "float32"),
    Node((*_REDUCTIONS, "RESHAPE", "DIV"), PREVIOUS),
)
_NORM = Node(_ROOTS, Chain(_KEEPING_SCALE, _SQUARE))


def rescale_norms(draft: Draft) -> None:
    """ROOT(MEAN(x²) + e) -> ROOT(MEAN((sx)²) + s²e), times s or 1/s, where an op overflowed."""
    forms: dict[Op, list[Op]] = {}
    for chain in norm_chains(draft.ops, draft.roots):
        overflows = any(draft.sources(op)[0] in draft.context.overflowing for op in chain)
        if overflows and not any(map(draft.is_protected, chain)):
            forms |= _rescaled(chain)
    draft.replace_each({op.type for op in forms}, forms.get)


def norm_chains(ops: Sequence[Op], outputs: Collection[Tensor]) -> Iterator[Sequence[Op]]:
    """The runs of ops that lead from a square to the root of its mean or sum."""
    uses = UseDef(ops, outputs)
    for match in (match for op in ops if op.type in _ROOTS for match in matches(_NORM, op, uses)):
        square, *later = chain = match.ops[::-1]
        is_float = all(op.outputs[0].dtype == "float32" for op in chain)
        broadcasts = square.type == "POW" and square.operands[0].shape != square.outputs[0].shape
        cancels = any(len(set(op.operands)) < len(op.operands) for op in later)  # as v / v does
        if is_float and not (broadcasts or cancels) and any(op.type in _REDUCTIONS for op in later):
            yield chain


def _rescaled(chain: Sequence[Op]) -> dict[Op, list[Op]]:
    (square, *middle, root), forms = chain, {}
    scaled = {op.outputs[0]: like(op.outputs[0], "rescaled") for op in chain}
    ops, value = [], square.operands[0]
    if square.type == "SQUARED_DIFFERENCE":
        ops.append(make("SUB", square.inputs, value := like(square.outputs[0], "difference")))
    ops.append(_times(value, _SCALE, small := like(square.outputs[0], "small")))
    forms[square] = [*ops, make("SQUARE", [small], scaled[square.outputs[0]])]
    for op in middle:
        floors = (t for t in op.operands if op.type in _WITH_A_FLOOR and t not in scaled)
        new = {t: Tensor.constant(t.name, np.asarray(t.values() * _SQUARED)) for t in floors}
        forms[op] = [op.with_tensors(scaled | new)]
    result = root.outputs[0]
    forms[root] = [root.with_tensors(scaled), _times(scaled[result], _ROOTS[root.type], result)]
    return forms


def _times(source: Tensor, factor: float, result: Tensor) -> Op:
    constant = Tensor.constant(f"{result.name}/factor", np.array(factor, np.float32))
    return make("MUL", [source, constant], result)
