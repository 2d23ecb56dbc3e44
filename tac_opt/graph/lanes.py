"""A GPU holds channels in groups of four. This finds where the spare ones are known to be zero."""

from tac_opt.graph.use_def import UseDef
from tac_opt.model import Tensor

LANES = 4

# Their weights and biases are filled up with zeros.
_CLEARING = frozenset("CONV_2D FULLY_CONNECTED TRANSPOSE_CONV".split())
_KEEPING_ZERO = frozenset(
    "ABS ADD AVERAGE_POOL_2D DEPTHWISE_CONV_2D DEQUANTIZE GELU HARD_SWISH LEAKY_RELU MAX_POOL_2D "
    "MEAN MUL NEG PAD PRELU QUANTIZE RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR "
    "RESIZE_NEAREST_NEIGHBOR SQUARE SUB TANH".split()
)


def has_clean_lanes(tensor: Tensor, uses: UseDef) -> bool:
    """Whether it has no spare channels, or only zeros in them, as an input has."""
    waiting, seen = [tensor], {tensor}
    while waiting:
        channels = (tensor := waiting.pop()).shape[-1:] or (1,)
        op = uses.producer(tensor)
        if not channels[0] % LANES or op is None or tensor.is_constant or op.type in _CLEARING:
            continue
        if op.type not in _KEEPING_ZERO:
            return False
        # A single channel is added to the spare ones too.
        if op.type in ("ADD", "SUB") and any(t.shape[-1:] != channels for t in op.operands):
            return False
        factors = [t for t in op.operands if op.type != "MUL" or t.shape[-1:] == channels]
        fresh = [t for t in factors if t not in seen]
        seen.update(fresh)
        waiting += fresh
    return True
