"""What the names of XNNPACK's and the GPU delegates' kernels mean, and which an op becomes."""

import re
from collections.abc import Set
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from tac_opt.measure.importer.nodes import Node
from tac_opt.model import COMPOSITE, FLOAT, Op


class Engine(Enum):
    """What runs a delegated op."""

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
_NAMED_KINDS = [
    (tuple(starts.split()), kind)
    for starts, _, kind in (line.partition(" = ") for line in _NAMES.strip().splitlines())
]
# GPU kernels that stand for several ops, though their names have no arrows.
_FUSED = {
    "fullyconnectedx2andadd": (DENSE, DENSE, "ADD"),
    "reduce(2inputadd)": ("ADD", "reduce"),
    "meanstddevnormalization": ("reduce", "SQUARED_DIFFERENCE", "reduce", "ADD", "RSQRT", "MUL"),
}


def kernel_engine(tag: str) -> Engine:
    """Whose kernel it is. Only XNNPACK's names state a layout."""
    return Engine.XNNPACK if _LAYOUT.search(tag) else Engine.ACCELERATOR


@lru_cache(4096)
def kernel_kinds(tag: str) -> tuple[str, ...]:
    """What a kernel computes. One that the GPU fused computes several things, in order."""
    kinds: list[str] = []
    for part in tag.split("->"):
        name = "".join(part.replace("_", " ").split())
        if name.startswith("convolution(") and "dwconv" in name:
            kinds.append(DEPTHWISE)
        elif fused := next((parts for start, parts in _FUSED.items() if start in name), None):
            kinds += fused
        else:
            plain = name.partition("(")[0].rstrip("0123456789").upper()
            named = (kind for starts, kind in _NAMED_KINDS if name.startswith(starts))
            kinds.append(next(named, plain))
    return tuple(kinds)


_ATTENTION = b"odml.scaled_dot_product_attention"
_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
_BINARY = ("ADD", "SUB", "MUL", "DIV", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE", "PRELU")
_UNARY = (
    *_ACTIVATIONS,
    *"""ABS CEIL COS DEQUANTIZE ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC NEG QUANTIZE
    ROUND RSQRT SIN SQRT SQUARE TANH""".split(),
)
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")
_VARIABLES = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
# The ops that a kernel may stand for, besides the one that it is named after.
_OPS = {
    CONV: (DEPTHWISE, DENSE, "BATCH_MATMUL"),
    DEPTHWISE: (CONV,),
    DENSE: ("BATCH_MATMUL",),
    "TRANSPOSE_CONV": ("Convolution2DTransposeBias",),
    "BATCH_MATMUL": (DENSE,),
    "pool": (*_POOLS, "MaxPoolingWithArgmax2D"),
    "reduce": (*_REDUCTIONS, *_POOLS),
    "resize": ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    "copy": (*_RESHAPES, *_VARIABLES[1:], "CONCATENATION", "SPLIT"),
    "unary": _UNARY,
    "binary": _BINARY,
    "RESHAPE": _RESHAPES,
    "CONCATENATION": ("PACK",),
    "SPLIT": ("SPLIT_V", "UNPACK"),
    "SLICE": ("STRIDED_SLICE",),
    "PAD": ("PADV2", "MIRROR_PAD"),
    "SELECT": ("SELECT_V2",),
    "QUANTIZE": ("DEQUANTIZE",),
    "RELU": (*_ACTIVATIONS, "LEAKY_RELU", "MINIMUM", "MAXIMUM"),
}
_KINDS = {op: {kind for kind in _OPS if op in _OPS[kind]} for ops in _OPS.values() for op in ops}
_MATMULS = frozenset({"BATCH_MATMUL", DENSE})
_IN_ATTENTION = frozenset(
    "MUL DIV ADD TANH RELU TRANSPOSE RESHAPE SOFTMAX binary unary copy".split()
)
_IN_LSTM = frozenset(
    "ADD MUL LOGISTIC TANH MINIMUM MAXIMUM CONCATENATION RESHAPE LSTM copy reduce".split()
)


class Recipe(NamedTuple):
    """The kernels that an engine makes of one op."""

    steps: tuple[Set[str], ...]  # for each kernel that is the op itself, what it may be
    before: Set[str] = frozenset()  # expected just before the steps
    after: Set[str] = frozenset()  # expected just after them
    spare: Set[str] = frozenset()  # possible anywhere around them
    rare: Set[str] = frozenset()  # more likely another op's, if one can take it
    may_fold: bool = False  # a neighbour's kernel may do its work
    usual: str = ""  # the likeliest kind of its step

    @property
    def kinds(self) -> set[str]:
        return set().union(self.before, self.spare, *self.steps)


def recipe_of(node: Node, engine: Engine) -> Recipe:
    """The kernels that a profile may show for the op."""
    op, on_cpu = node.op, engine is Engine.XNNPACK
    if is_attention(op):
        return Recipe((_MATMULS, _MATMULS, frozenset({"TRANSPOSE"})), spare=_IN_ATTENTION)
    if op.type == "LSTM" and not on_cpu:
        matrices = sum(t.is_constant and len(t.shape) == 2 for t in op.operands)
        return Recipe((frozenset({DENSE, CONV}),) * max(matrices, 1), spare=_IN_LSTM)

    kinds, usual = {op.kind, *_KINDS.get(op.kind, ())}, op.kind
    if op.type in (CONV, DEPTHWISE) and (weights := op.input(1)) and weights.shape[1:3] == (1, 1):
        kinds.add(DENSE)
        usual = DENSE if on_cpu and op.options.get("stride_h") == 1 else usual
    if _is_square(op):
        kinds, usual = kinds | {"SQUARE", "unary"}, "SQUARE"
    if op.type == "ADD" and len(set(op.operands)) == 1 and not on_cpu:
        kinds.add("MUL")  # by two
    if is_tabulated(op) and op.operands[0].is_quantized:
        kinds.add(LOOKUP)
    before, after, spare = set(), set(), set()
    if op.type in (*WEIGHTED, "BATCH_MATMUL", "TRANSPOSE_CONV"):
        spare |= {"layout", "QUANTIZE"} if on_cpu else {"layout"}
        after.add("epilogue")
        if op.type in (DENSE, "BATCH_MATMUL"):
            spare |= {"RESHAPE", "TRANSPOSE", "copy"}
        if on_cpu and op.type == DENSE and not op.options.get("keep_num_dims"):
            before.add("RESHAPE")
    if op.activation:
        is_separate = not on_cpu or (op.type in _BINARY and op.inference_type == FLOAT)
        (after if is_separate else spare).add("RELU")
        spare |= {"TANH", "unary"}
    if not on_cpu and any(tensor.is_quantized for tensor in op.outputs):
        after.add("QUANTIZE")  # the GPU computes in float, and imitates the rounding
        spare |= {"QUANTIZE"} if len(op.outputs) > 1 else set()
    if not on_cpu and op.type in _REDUCTIONS and not op.options.get("keep_dims"):
        after.add("RESHAPE")
    folds = _folds(node, on_cpu)
    rare = kinds if folds else {"copy"} if op.type in _RESHAPES else set()  # old XNNPACK's name
    may_fold = folds or op.type in (*_ACTIVATIONS, *_RESHAPES, *_VARIABLES, "PAD")
    may_fold |= not on_cpu and op.type in ("QUANTIZE", "DEQUANTIZE")
    return Recipe((kinds,), before, after, spare, rare, may_fold, usual)


def is_attention(op: Op) -> bool:
    """Whether XNNPACK takes the op whole, and makes a dozen kernels of it."""
    name = op.options.get("name") if op.type == COMPOSITE else op.custom_code.encode()
    return name == _ATTENTION


def is_tabulated(op: Op) -> bool:
    """Whether the op maps each value on its own, as a table could."""
    if op.type in _BINARY and len(op.operands) == 2:
        return any(tensor.is_constant and tensor.elements == 1 for tensor in op.operands)
    return op.type in _UNARY and bool(op.operands)


def _is_square(op: Op) -> bool:
    return op.type == "SQUARE" or (op.type == "MUL" and len(set(op.operands)) == 1)


def _folds(node: Node, on_cpu: bool) -> bool:
    """Whether the op is expected to have no kernel."""
    op = node.op
    if op.type == "VAR_HANDLE":
        return True
    if not op.outputs:
        return False
    is_float = not op.outputs[0].is_quantized
    is_alone = len(node.after) == 1 and len(node.after[0].readers) == 1
    source = node.after[0].op if is_alone else None
    reader = node.readers[0].op if len(node.readers) == 1 else None
    if op.type == "PAD" and reader and reader.type in (CONV, DEPTHWISE, *_POOLS):
        sizes = op.integers(1)
        return is_float and len(sizes) == 8 and not any(sizes[:2] + sizes[6:])
    if on_cpu and op.type in _ACTIVATIONS and source:
        return source.type in (*WEIGHTED, *_POOLS, *_ACTIVATIONS, "MINIMUM", "MAXIMUM")
    if on_cpu and op.type in _RESHAPES and reader:
        return reader.type in _RESHAPES
    if on_cpu and _is_square(op) and reader:
        return reader.type in ("MEAN", "SUM")
    if not on_cpu and op.type in ("ADD", "MUL") and source and source.type in WEIGHTED:
        is_bias = any(t.is_constant and len(t.shape) <= 1 for t in op.operands)
        return is_float and is_bias and not source.activation
    return False
