"""Keeps the squares inside a normalization within the range of float16."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tac_opt.model import Op, Tensor
from tac_opt.transforms.passes.draft import Draft
from tac_opt.transforms.rewrite import like
from tac_opt.transforms.versions import make

RESCALE_NORM = "RescaleNorm"
_SCALE = 1 / 32  # a power of two, so nothing is rounded; values up to 8,188 can then be squared
_REDUCTIONS = ("MEAN", "SUM")
_WITH_A_FLOOR = ("ADD", "MAXIMUM")  # their constant, an epsilon, must be scaled too
_ROOTS = {"RSQRT": _SCALE, "SQRT": 1 / _SCALE}  # with what undoes the scale


def rescale_norms(draft: Draft, overflowing: Collection[Op]) -> None:
    """ROOT(MEAN(x²) + e) -> ROOT(MEAN((sx)²) + s²e), times s or 1/s, around those input ops."""
    forms: dict[Op, list[Op]] = {}
    for chain in norm_chains(draft.ops, draft.roots):
        overflows = any(draft.sources(op)[0] in overflowing for op in chain)
        if overflows and not any(map(draft.is_protected, chain)):
            forms |= _rescaled(chain)
    draft.sweep(RESCALE_NORM, {op.type for op in forms}, forms.get)


def norm_chains(ops: Sequence[Op], outputs: Collection[Tensor]) -> Iterator[list[Op]]:
    """Each leads from a square to the root of its mean or sum, with no other reader between."""
    readers: dict[Tensor, list[Op]] = {}
    for op in ops:
        for tensor in dict.fromkeys(op.operands):
            readers.setdefault(tensor, []).append(op)
    for square in filter(_is_square, ops):
        chain = [square]
        while len(following := readers.get(result := chain[-1].outputs[0], [])) == 1:
            if result in outputs or not _keeps_scale(op := following[0], result):
                break
            chain.append(op)
            if op.type in _ROOTS:
                if any(own.type in _REDUCTIONS for own in chain):
                    yield chain
                break


def _is_plain(op: Op) -> bool:
    is_float = len(op.outputs) == 1 and op.outputs[0].dtype == "float32"
    return is_float and bool(op.operands) and not op.options.get("fused_activation_function")


def _is_square(op: Op) -> bool:
    if op.type == "POW" and len(op.operands) == 2 and (power := op.operands[1]).is_readable:
        is_square = power.elements == 1 and bool(power.values().flat[0] == 2)
        return is_square and _is_plain(op) and op.operands[0].shape == op.outputs[0].shape
    is_product = op.type == "MUL" and len(set(op.operands)) == 1
    return (is_product or op.type in ("SQUARE", "SQUARED_DIFFERENCE")) and _is_plain(op)


def _keeps_scale(op: Op, source: Tensor) -> bool:
    others = [tensor for tensor in op.operands if tensor is not source]
    if not _is_plain(op) or len(others) != len(op.operands) - 1:
        return False
    if op.type in (*_WITH_A_FLOOR, "MUL"):
        return all(tensor.is_readable and tensor.dtype == "float32" for tensor in others)
    return op.type in (*_REDUCTIONS, *_ROOTS, "RESHAPE", "DIV") and op.operands[0] is source


def _rescaled(chain: list[Op]) -> dict[Op, list[Op]]:
    (square, *middle, root), forms = chain, {}
    scaled = {op.outputs[0]: like(op.outputs[0], "rescaled") for op in chain}
    ops, value = [], square.operands[0]
    if square.type == "SQUARED_DIFFERENCE":
        ops.append(make("SUB", square.inputs, value := like(square.outputs[0], "difference")))
    ops.append(_times(value, _SCALE, small := like(square.outputs[0], "small")))
    forms[square] = [*ops, make("SQUARE", [small], scaled[square.outputs[0]])]
    for op in middle:
        floors = (t for t in op.operands if op.type in _WITH_A_FLOOR and t not in scaled)
        new = {
            t: Tensor.constant(t.name, np.asarray(t.values() * np.float32(_SCALE**2)))
            for t in floors
        }
        forms[op] = [op.with_tensors(scaled | new)]
    result = root.outputs[0]
    forms[root] = [root.with_tensors(scaled), _times(scaled[result], _ROOTS[root.type], result)]
    return forms


def _times(source: Tensor, factor: float, result: Tensor) -> Op:
    constant = Tensor.constant(f"{result.name}/factor", np.array(factor, np.float32))
    return make("MUL", [source, constant], result)
