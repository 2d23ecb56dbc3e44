"""The ops that marks are made of. None of them changes a result."""

from collections.abc import Callable
from dataclasses import replace

from tac_opt.graph.calls import MARK_NAME, SHIELD_NAME
from tac_opt.graph.state_order import ordered_call
from tac_opt.model import OPEN, Op, Subgraph, Tensor
from tac_opt.tflite.releases import latest_version
from tac_opt.transforms.rewrite import integers, like
from tac_opt.transforms.versions import make, needed_version

Shape = tuple[int, ...]

_RANK = 5  # the lowest that the GPU refuses
_COPIED_DTYPES = frozenset("float32 float16 int8 uint8 int16 int32 int64 bool".split())
_LIFTED_DTYPES = frozenset({"float32", "int8", "uint8"})
_BROADCASTING = frozenset("ADD DIV MAXIMUM MINIMUM MUL SUB".split())
_ANY_RANK = _BROADCASTING | frozenset(
    "ABS BATCH_MATMUL CEIL CONCATENATION COS DEQUANTIZE ELU EXP FLOOR FULLY_CONNECTED GELU "
    "HARD_SWISH LEAKY_RELU LOG LOGISTIC NEG QUANTIZE RELU RELU6 RELU_N1_TO_1 RESHAPE ROUND RSQRT "
    "SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE TANH".split()
)


def can_fence(tensor: Tensor) -> bool:
    steps = tensor.quantization
    is_plain = not (tensor.is_constant or tensor.is_variable or (steps and len(steps.scales) > 1))
    return is_plain and tensor.dtype in _COPIED_DTYPES and tensor.elements > 0


def can_reshape(tensor: Tensor) -> bool:
    """A RESHAPE leaves only one size open."""
    return can_fence(tensor) and tensor.sizes.count(OPEN) < 2


def fence(source: Tensor) -> list[Op]:
    """Two ops that the GPU refuses. The second one's result equals `source`."""
    fenced = _copy(source)
    if can_reshape(source):
        high = _raised(source)
        return [_reshape(source, high), _reshape(high, fenced)]
    high = _copy(source, lambda shape: (1, *shape))
    return [
        make("EXPAND_DIMS", (source, integers(high, "axis", [0])), high),
        make("SQUEEZE", (high,), fenced, squeeze_dims=(0,)),
    ]


def link(source: Tensor) -> Op:
    """A copy that the GPU claims."""
    return _reshape(source, _copy(source))


def lifted(op: Op) -> list[Op] | None:
    """The op at a rank that the GPU refuses, if its kernel has one at no higher a version."""
    computed = [tensor for tensor in op.operands if not tensor.is_constant]
    if op.type not in _ANY_RANK or len(op.outputs) != 1 or not computed:
        return None
    result, options = op.outputs[0], op.options
    if op.type in ("FULLY_CONNECTED", "RESHAPE"):
        computed = op.operands[:1]
    elif op.type == "CONCATENATION":
        axis = options.get("axis", 0)
        computed, options = op.operands, {**options, "axis": axis - len(result.shape) * (axis >= 0)}
    elif _broadcasts(op) and (op.type not in _BROADCASTING or result.dtype != "float32"):
        return None
    if not all(can_reshape(t) and t.dtype in _LIFTED_DTYPES for t in [*computed, result]):
        return None
    high = {tensor: _raised(tensor) for tensor in computed}
    before = [_reshape(tensor, own) for tensor, own in high.items()]
    after = []
    if op.type != "RESHAPE" and (op.type != "FULLY_CONNECTED" or options.get("keep_num_dims")):
        high[result] = _raised(result)
        after = [_reshape(high[result], result)]
    new = replace(op.with_tensors(high), options=options)
    is_as_old = needed_version(new) <= max(op.version, needed_version(op))
    return [*before, new, *after] if is_as_old else None


def outdated(op: Op, is_claimed: Callable[[Op], bool]) -> Op | None:
    """The op at the first version that the CPU knows and the GPU does not."""
    versions = range(op.version + 1, latest_version(op.type) + 1)
    later = (replace(op, version=version) for version in versions)
    return next((own for own in later if not is_claimed(own)), None)


def shielded(op: Op, graphs: list[Subgraph]) -> Op:
    """A call of the op in a subgraph that every delegate skips, which is added to `graphs`."""
    inputs = [t for t in dict.fromkeys(op.operands) if t.data is None and not t.external]
    graphs.append(Subgraph(SHIELD_NAME, [op], inputs, list(op.outputs)))
    return ordered_call(len(graphs) - 1, inputs, op.outputs)


def _broadcasts(op: Op) -> bool:
    return op.type != "BATCH_MATMUL" and len({tensor.shape for tensor in op.operands}) > 1


def _copy(tensor: Tensor, reshape: Callable[[Shape], Shape] = tuple) -> Tensor:
    """Converters write names of hundreds of bytes, which would be most of a mark's size."""
    return replace(like(tensor, "", reshape), name=MARK_NAME)


def _raised(tensor: Tensor) -> Tensor:
    return _copy(tensor, lambda shape: (1,) * (_RANK - len(shape)) + shape)


def _reshape(source: Tensor, target: Tensor) -> Op:
    """Apps resize the batch of models that claim a fixed one, so one size is always left open."""
    sizes = list(target.sizes)
    if sizes and OPEN not in sizes:
        sizes[-min(len(sizes), len(source.shape) or 1)] = OPEN
    return make("RESHAPE", (source,), target, new_shape=tuple(sizes))
