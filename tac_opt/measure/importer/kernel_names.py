"""What the names of XNNPACK's and the GPU delegates' kernels mean."""

import re
from enum import Enum
from functools import lru_cache

from tac_opt.measure.importer.profile_rows import Row


class Engine(Enum):
    XNNPACK = "XNNPACK"
    ACCELERATOR = "accelerator"


# A kernel's kind is what it computes: an op's type, or a word in lower case if no one type fits.
CONV, DEPTHWISE, DENSE = WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
LOOKUP = "lookup"  # a table that stands for a chain of 8-bit ops
TRANSFER = "transfer"  # a copy to or from the GPU
_LAYOUT = re.compile(r" \((?:nc|nd|nhwc|nwc|nchw|ncw|nthc)\b|^invalid \w+ op")
# By how a name starts, without spaces and underscores. The first match counts, and any other
# name is its own kind.
_NAMES = """
    uploador downloadgpu = transfer
    winograd36to matmulreshapeoutput = epilogue
    winograd4x4to bhwc hwio weights packlh matmulreshape = layout
    deconvolution convolutiontransposed convtransposed = TRANSPOSE_CONV
    depthwise dwconv dw7x7 = DEPTHWISE_CONV_2D
    convert quantizeanddequantize = QUANTIZE
    conv = CONV_2D
    fullyconnected fc = FULLY_CONNECTED
    batchmatrix batchedmatmul matmul dynamicfullyconnected = BATCH_MATMUL
    averagepooling maxpooling argmaxpooling pooling = pool
    unpooling maxunpooling = MaxUnpooling2D
    globalaveragepooling mean sum normalize reduce = reduce
    maxindex = ARG_MAX
    invalidunary = lookup
    unaryelementwise = unary
    binaryelementwise = binary
    staticreshape reshape = RESHAPE
    constantpad pad = PAD
    stridedslice slice = SLICE
    concat = CONCATENATION
    copy = copy
    resize = resize
    clamp relu = RELU
    leakyrelu = LEAKY_RELU
    sigmoid = LOGISTIC
    subtract = SUB
    mul = MUL
    div = DIV
    squareddiff = SQUARED_DIFFERENCE
    squareroot = SQRT
    reciprocalsquareroot = RSQRT
    approxgelu = GELU
    ceil = CEIL
    bank = ROUND
    neg = NEG
    sine = SIN
    cosine = COS
    pow = POW
    select = SELECT
    lessequal = LESS_EQUAL
    greaterequal = GREATER_EQUAL
    notequal = NOT_EQUAL
    hardswish = HARD_SWISH
    floordiv = FLOOR_DIV
    floormod = FLOOR_MOD
    depthtospace = DEPTH_TO_SPACE
    spacetodepth = SPACE_TO_DEPTH
    onehot = ONE_HOT
"""
_KINDS = [
    (tuple(starts.split()), kind)
    for starts, _, kind in (line.partition(" = ") for line in _NAMES.strip().splitlines())
]
# GPU kernels that stand for several ops, though their names have no arrows.
_FUSED = {
    "fullyconnectedx2andadd": (DENSE, DENSE, "ADD"),
    "reduce(2inputadd)": ("ADD", "reduce"),
    "meanstddevnormalization": ("reduce", "SQUARED_DIFFERENCE", "reduce", "ADD", "RSQRT", "MUL"),
}


def engine_of(row: Row) -> Engine:
    """Whose kernel or partition the row is."""
    is_cpu = _LAYOUT.search(_tag(row)) if row.is_kernel else "xnnpack" in row.op_type
    return Engine.XNNPACK if is_cpu else Engine.ACCELERATOR


def kinds_of(row: Row) -> tuple[str, ...]:
    """What a kernel computes. One that the GPU fused computes several things, in order."""
    return _kinds(_tag(row))


def _tag(row: Row) -> str:
    text = row.name if row.name[:9].casefold() == "delegate/" else row.type
    return text[9:].casefold().partition(":")[0]


@lru_cache(4096)
def _kinds(tag: str) -> tuple[str, ...]:
    kinds: list[str] = []
    for part in tag.split("->"):
        name = "".join(part.replace("_", " ").split())
        if name.startswith("convolution(") and "dwconv" in name:
            kinds.append(DEPTHWISE)
        elif fused := next((parts for start, parts in _FUSED.items() if start in name), None):
            kinds += fused
        else:
            plain = name.partition("(")[0].rstrip("0123456789").upper()
            kinds.append(next((kind for starts, kind in _KINDS if name.startswith(starts)), plain))
    return tuple(kinds)
