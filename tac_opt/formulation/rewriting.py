"""The cheapest form in which a device can run an op, over all chains of its rewrites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tac_opt.errors import InputError
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Op
from tac_opt.rewrites.rewrite import Rewrite
from tac_opt.tflite.schema import OP_CODES

MAX_DEPTH = 4  # bounds plug-ins whose rewrites undo each other


@dataclass(frozen=True)
class Form:
    cost: float
    ops: tuple[Op, ...]
    rewrites: tuple[str, ...] = ()


def estimate(op: Op, device: Hardware) -> float:
    cost = device.op_cost(op)
    if not 0 <= cost < math.inf:
        raise InputError(f"{device.name} prices {op.describe()} at {cost}; fix the device's prices")
    return cost


def best_rewritten(
    op: Op, device: Hardware, rewrites: Sequence[Rewrite], depth: int = MAX_DEPTH
) -> Form | None:
    """The cheapest form with at least one rewrite, priced as the ops that it produces."""
    best = None
    for rewrite in rewrites if depth else ():
        if op.kind not in rewrite.op_types or not is_well_formed(op) or rewrite.mismatch(op):
            continue
        parts = []
        for part in rewrite.build(op):
            if (form := _best(part, device, rewrites, depth - 1)) is None:
                break
            parts.append(form)
        else:
            cost = math.fsum(form.cost for form in parts)
            if best is None or cost < best.cost:
                names = [type(rewrite).__name__, *(name for f in parts for name in f.rewrites)]
                ops = tuple(inner for form in parts for inner in form.ops)
                best = Form(cost, ops, tuple(dict.fromkeys(names)))
    return best


def is_well_formed(op: Op) -> bool:
    """What every rewrite may assume: an output, a first input, and no gap before the bias."""
    if op.type == "CUSTOM" and op.kind in OP_CODES:
        return False  # it only shares its name with a builtin
    return bool(op.outputs and op.inputs) and None not in op.inputs[:2]


def _best(op: Op, device: Hardware, rewrites: Sequence[Rewrite], depth: int) -> Form | None:
    plain = None if device.refusal(op) else Form(estimate(op, device), (op,))
    rewritten = best_rewritten(op, device, rewrites, depth)
    return rewritten if plain is None or (rewritten and rewritten.cost < plain.cost) else plain
