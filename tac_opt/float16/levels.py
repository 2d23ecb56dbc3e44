"""Against what magnitude each tensor's errors count, and where an overflow does no harm.

A tensor's level is the absolute error that would change the model's outputs by about their own
size. A small branch of a sum has the level of the sum, so it may vanish; a divisor has that of its
least value. It is an estimate, from the ranges alone.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tac_opt.float16.algebra import BILINEAR, LINEAR, factors, floats, is_square, terms_of
from tac_opt.graph.op_types import PRODUCTS, REARRANGING
from tac_opt.graph.use_def import UseDef
from tac_opt.model import Op, Tensor
from tac_opt.runtime.ranges import DIVISORS, Range

# An error of 1 in their operand changes their result by about its own size.
_ABSOLUTE = frozenset("CEIL COS EXP FLOOR LOG_SOFTMAX LOGISTIC ROUND SOFTMAX".split())
_SATURATING = ("LOGISTIC", "TANH")
_PASSING_INFINITY = REARRANGING.union(["ADD", "MUL", "NEG", "POW", "SQUARE"])


class Use(NamedTuple):
    """An activation wherever it is read, or a constant as one op reads it."""

    tensor: Tensor
    reader: Op | None = None


def levels_of(
    ops: Sequence[Op], outputs: Collection[Tensor], ranges: Mapping[Tensor, Range]
) -> dict[Use, float]:
    """For the tensors that have a range, and values other than 0."""
    levels = {tensor: ranges[tensor].rms for tensor in outputs if tensor in ranges}
    by_use: dict[Use, float] = {}
    for op in reversed([op for op in ops if op.outputs]):
        result = min(op.outputs, key=lambda tensor: levels.get(tensor, math.inf))
        rms = ranges[result].rms if result in ranges else math.inf
        level = levels.get(result, math.inf)
        slack = level / rms if 0 < rms < math.inf and level < math.inf else 1.0
        if op.type in ("RSQRT", "SQRT") and result in levels:
            levels[result] = ranges[result].least  # each divides a whole row
        for tensor, its in _operand_levels(op, level, slack, ranges):
            if tensor.is_constant:
                by_use[Use(tensor, op)] = its
            else:
                levels[tensor] = min(its, levels.get(tensor, math.inf))
    by_use |= {Use(tensor): level for tensor, level in levels.items()}
    return {use: level for use, level in by_use.items() if 0 < level < math.inf}


def _operand_levels(
    op: Op, level: float, slack: float, ranges: Mapping[Tensor, Range]
) -> Iterator[tuple[Tensor, float]]:
    """`slack` is the result's level over its size."""
    bias = op.input(factors(op)[2]) if op.type in PRODUCTS else None
    if bias and level < math.inf:
        # Beside a large bias, the product itself may count for little.
        sizes = [ranges[t].rms for t in map(op.input, factors(op)[:2]) if t and t in ranges]
        if len(sizes) == 2 and (product := math.prod(sizes) * math.sqrt(terms_of(op))):
            slack = max(slack, level / (4 * product))
    if op.type in BILINEAR and not any(t.is_constant for t in op.operands):
        slack = max(slack, 1)  # or a few large rows would shrink the levels from layer to layer
    divisor = op.input(DIVISORS[op.type]) if op.type in DIVISORS else None
    for tensor in (tensor for tensor in floats(op.operands) if tensor in ranges):
        seen = ranges[tensor]
        if tensor is divisor and not tensor.is_constant:
            yield tensor, min(seen.least, seen.rms)
        elif op.type in _ABSOLUTE or op.type == "CAST":
            yield tensor, max(slack, 1)
        elif op.type == "SIN":
            yield tensor, slack * min(seen.rms, 1)
        elif level == math.inf:
            yield tensor, seen.rms
        elif is_square(op):
            yield tensor, math.sqrt(level)
        elif op.type == "SUM":
            yield tensor, level / terms_of(op)
        elif op.type in LINEAR or tensor is bias:
            yield tensor, level
        else:
            yield tensor, slack * seen.rms if op.type in BILINEAR else min(slack, 16) * seen.rms


def saturated(uses: UseDef) -> set[Tensor]:
    """The tensors that only lead into a TANH or a sigmoid, as the cube in a GELU does."""
    found: set[Tensor] = set()
    for op in reversed(uses.ops):
        for tensor in (tensor for tensor in op.outputs if tensor not in uses.outputs):
            readers = uses.readers(tensor)
            if readers and all(
                reader.type in _SATURATING
                or (reader.type in _PASSING_INFINITY and reader.outputs[0] in found)
                for reader in readers
            ):
                found.add(tensor)
    return found
