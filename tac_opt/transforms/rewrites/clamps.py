"""Rewrites of 8-bit clamps, of which a tensor's range may already do a part."""
# ruff: noqa: N802

import numpy as np

from tac_opt.graph.op_types import CLAMPS, RELU
from tac_opt.model import Op, Tensor
from tac_opt.transforms.precision.widen import is_eight_bit
from tac_opt.transforms.rewrite import Built, emit, like, rewrite
from tac_opt.transforms.versions import make, remake

_BY_TYPE = {clamp.op_type: clamp for clamp in CLAMPS.values()}
# A pool's result has the scale of its input, and is left alone.
_FUSING = "ADD CONV_2D DEPTHWISE_CONV_2D DIV FULLY_CONNECTED MUL SUB TRANSPOSE_CONV".split()


def lone_bound(op: Op) -> tuple[str, int] | None:
    """If just one of a clamp's two bounds lies inside the range of the 8-bit result: the type of op
    that applies it, and the bound as it is stored."""
    clamp = _BY_TYPE.get(op.type) or CLAMPS.get(op.activation)
    if clamp is None or clamp.high == np.inf or not op.outputs or not is_eight_bit(op.outputs[0]):
        return None
    scaling, limits = op.outputs[0].quantization, np.iinfo(op.outputs[0].dtype)
    if scaling is None or len(scaling.scales) != 1 or not scaling.scales[0] > 0:
        return None
    with np.errstate(all="ignore"):  # a file may hold any scale
        steps = np.array([clamp.low, clamp.high], np.float32) / np.float32(scaling.scales[0])
    # Kernels round halves away from zero.
    low, high = np.trunc(steps + np.copysign(0.5, steps)) + scaling.zero_points.sum()
    if (low > limits.min) == (high < limits.max):
        return None
    kind, bound = ("MAXIMUM", low) if low > limits.min else ("MINIMUM", high)
    return kind, int(np.clip(bound, limits.min, limits.max))


@rewrite(*_FUSING, "RELU6", "RELU_N1_TO_1")
def DropIdleBound(op: Op) -> Built:
    """An 8-bit clamp of which one bound has no effect -> a RELU, MAXIMUM or MINIMUM."""
    if (found := lone_bound(op)) is None or len(op.outputs) > 1:
        return "it is no 8-bit clamp with just one bound inside its range"
    (kind, bound), x, output, ops = found, op.operands[0], op.outputs[0], list[Op]()
    is_fused = op.type in _FUSING
    if not (is_fused or is_eight_bit(x)):
        return "its input is not 8-bit"
    if kind == "MAXIMUM" and output.quantization and bound == output.quantization.zero_points.sum():
        fused = remake(op, op.inputs, [output], fused_activation_function=RELU)
        return [fused if is_fused else make("RELU", [x], output)]
    if is_fused:
        unclamped = like(output, "unclamped")
        x = emit(ops, remake(op, op.inputs, [unclamped], fused_activation_function=0))
    elif x.encoding != output.encoding:
        if op.type != "RELU6":
            return "it rescales, and no other op rounds as it does"
        x = emit(ops, make("RELU", [x], like(output, "uncapped")))
    limit = Tensor.constant(f"{op.name}/bound", np.array(bound, output.dtype), output.quantization)
    return [*ops, make(kind, (x, limit), output)]
