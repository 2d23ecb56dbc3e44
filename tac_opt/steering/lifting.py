"""Hides an op from the GPU by running it at a rank that the GPU refuses."""

from dataclasses import replace
from typing import NamedTuple

from tac_opt.model import Op, Tensor
from tac_opt.steering.forms import HIGH_RANK, can_reshape, copy_of, raised, reshape
from tac_opt.transforms.rewrite import integers
from tac_opt.transforms.versions import needed_version

_DTYPES = frozenset({"float32", "int8", "uint8", "int32", "bool"})
_BROADCASTING = frozenset("ADD DIV MAXIMUM MINIMUM MUL SUB".split())
_REDUCTIONS = frozenset("MEAN REDUCE_MAX REDUCE_MIN SUM".split())
_FIRST_OPERAND_ONLY = _REDUCTIONS | {"FULLY_CONNECTED", "RESHAPE", "SLICE", "TRANSPOSE"}
_ALL_OPERANDS = _BROADCASTING | frozenset(
    "ABS BATCH_MATMUL CAST CEIL CONCATENATION COS DEQUANTIZE ELU EXP FLOOR GELU HARD_SWISH "
    "LEAKY_RELU LOG LOGISTIC NEG QUANTIZE RELU RELU6 RELU_N1_TO_1 ROUND RSQRT SIN SOFTMAX SQRT "
    "SQUARE SQUARED_DIFFERENCE TANH".split()
)


class Lifted(NamedTuple):
    before: list[Op]
    op: Op
    after: list[Op]

    @property
    def ops(self) -> list[Op]:
        return [*self.before, self.op, *self.after]


def lifted(op: Op, twins: dict[Tensor, Tensor]) -> Lifted | None:
    """None if its kernel may lack that rank. `twins` holds the tensors that lifts have raised."""
    computed = _raised_operands(op)
    tensors = [*computed, *op.outputs]
    if not (computed and all(can_reshape(t) and t.dtype in _DTYPES for t in tensors)):
        return None
    if len(op.outputs) != 1 or (new := _with_raised_axes(op)) is None:
        return None
    result, missing = op.outputs[0], {t: raised(t) for t in computed if t not in twins}
    twins |= missing
    high, after = {tensor: twins[tensor] for tensor in computed}, []
    if op.type in _REDUCTIONS:
        axes = new.integers(1)
        kept = copy_of(
            high[computed[0]], lambda s: tuple(1 if n in axes else own for n, own in enumerate(s))
        )
        high[result] = kept
    elif op.type != "RESHAPE" and (op.type != "FULLY_CONNECTED" or op.options.get("keep_num_dims")):
        high[result] = twins[result] = raised(result)
    if result in high:
        after.append(reshape(high[result], result))
    new = new.with_tensors(high)
    if needed_version(new) > needed_version(op):
        new.version = max(op.version, needed_version(new))
    return Lifted([reshape(tensor, own) for tensor, own in missing.items()], new, after)


def _raised_operands(op: Op) -> list[Tensor]:
    if op.type in _FIRST_OPERAND_ONLY:
        return op.operands[:1]
    if op.type not in _ALL_OPERANDS:
        return []
    if op.type == "CONCATENATION":
        return op.operands
    broadcasts = op.type != "BATCH_MATMUL" and len({tensor.shape for tensor in op.operands}) > 1
    if broadcasts and (op.type not in _BROADCASTING or op.operands[0].dtype != "float32"):
        return []
    return [tensor for tensor in op.operands if not tensor.is_constant]


def _with_raised_axes(op: Op) -> Op | None:
    """With the operands and options that count axes moved along."""
    source, rank = op.operands[0], len(op.operands[0].shape)
    added, values = HIGH_RANK - rank, [op.integers(n) for n in range(1, len(op.inputs))]
    options = dict(op.options)
    if op.type == "CONCATENATION":
        return replace(
            op, options={**options, "axis": options.get("axis", 0) % max(rank, 1) + added}
        )
    if op.type not in (*_REDUCTIONS, "SLICE", "TRANSPOSE"):
        return op
    if not (rank and values and all(values)):
        return None
    if op.type not in _REDUCTIONS and any(len(own) != rank for own in values):
        return None
    if op.type == "SLICE":
        values = [[lead] * added + own for lead, own in zip((0, 1), values, strict=False)]
    elif op.type == "TRANSPOSE":
        values = [[*range(added), *(axis % rank + added for axis in values[0])]]
    elif source.dtype == "float32":  # 8-bit kernels round by the rank
        values, options["keep_dims"] = [[axis % rank + added for axis in values[0]]], True
    else:
        return None
    constants = (integers(raised(source), "axes", own) for own in values)
    return replace(op, inputs=(source, *constants), options=options)
