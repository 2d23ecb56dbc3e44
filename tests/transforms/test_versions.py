"""Every op that the tool makes has a kernel in LiteRT, and the version that its converter gives."""

import importlib.util
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tac_opt.base.isolation import run_isolated
from tac_opt.export.translate.dialect import tfl_context
from tac_opt.model import Model, Op, Quantization, Subgraph, Tensor
from tac_opt.tflite.reader import parse_model, read_model
from tac_opt.tflite.schema import DTYPE_CODES, OP_CODES
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.precision.narrow import (
    NARROW_DTYPES,
    QUANTIZED_KERNELS,
    Narrower,
    quantized,
)
from tac_opt.transforms.precision.widen import VALUE_IDENTITY_OPS, dequantized, saturate, widen
from tac_opt.transforms.rewrites.weighted import FlattenFullyConnected
from tac_opt.transforms.versions import needed_version
from testkit.stock import invoke
from tests.resources import require, shared

IMAGE, VOLUME = (1, 4, 4, 4), (1, 2, 2, 2, 4)
STRIDES = {"stride_h": 1, "stride_w": 1}
UNARY = (
    "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH L2_NORMALIZATION LOG LOG_SOFTMAX "
    "LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH "
    "ZEROS_LIKE"
)
BINARY = "ADD ATAN2 DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL POW SQUARED_DIFFERENCE SUB"


def x(*shape, dtype="float32"):
    return Tensor("x", dtype, shape or IMAGE)


def ints(*values):
    return Tensor.constant("ints", np.array(values, np.int32))


def scalar(value):
    return Tensor.constant("scalar", np.array(value, np.int32))


def weights(*shape):
    return Tensor.constant("w", np.random.default_rng(0).uniform(0.1, 0.5, shape).astype("f"))


def op(kind, *inputs, to=None, count=1, **options):
    outputs = tuple(x(*to or inputs[0].shape) for _ in range(count))
    return Op(kind, inputs, outputs, options)


def float_ops():
    """Every type of op that has floats on both sides, in the forms that bear on its version."""
    for shape in (IMAGE, VOLUME):
        rank, (*outer, _) = len(shape), shape
        data, margins = partial(x, *shape), ints(*[[0, 0]] * (rank - 1), [1, 1])
        yield from (op(kind, data()) for kind in UNARY.split())
        yield op("LEAKY_RELU", data(), alpha=0.25)
        yield op("SOFTMAX", data(), beta=1.0)
        for kind in BINARY.split():
            # A converter writes every option, the defaults too.
            options = {"pot_scale_int16": True} if kind in ("ADD", "SUB") else {}
            options |= {"fused_activation_function": 0} if kind in ("DIV", "MUL") else {}
            for other in (data(), weights(*shape) if kind == "ATAN2" else weights(4)):
                yield op(kind, data(), other, **options)
        for kind in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"):
            yield op(kind, data(), ints(rank - 1), to=(*outer, 1), keep_dims=True)
        yield op("ADD_N", data(), data())
        yield op("BATCH_MATMUL", data(), x(*outer[:-1], 4, 4), adj_x=False)
        yield op("BROADCAST_TO", x(4), ints(*shape), to=shape)
        yield op("CONCATENATION", data(), data(), to=(*outer, 8), axis=-1)
        yield op("CUMSUM", data(), scalar(1), reverse=False)
        yield op("EXPAND_DIMS", x(*shape[1:]), ints(0), to=shape)
        yield op("GATHER", data(), ints(0, 1), to=(*outer, 2), axis=rank - 1)
        yield op("GATHER", data(), ints([0, 1]), to=(*outer, 2), axis=rank - 1, batch_dims=1)
        yield op("GATHER_ND", data(), ints([0]))
        yield op("MIRROR_PAD", data(), margins, to=(*outer, 6), mode=0)
        yield op("PAD", data(), margins, to=(*outer, 6))
        yield op("PADV2", data(), margins, weights(), to=(*outer, 6))
        yield op("PACK", x(*shape[1:]), x(*shape[1:]), to=(2, *shape[1:]), values_count=2)
        yield op("PRELU", data(), weights(*[1] * (rank - 2), 4))
        yield op("RESHAPE", data(), ints(*shape[::-1]), to=shape[::-1])
        yield op("REVERSE_V2", data(), ints(1))
        yield op("SLICE", data(), ints(*[0] * rank), ints(*outer, 2), to=(*outer, 2))
        halves = {"to": (*outer, 2), "count": 2, "num_splits": 2}
        yield op("SPLIT", scalar(rank - 1), data(), **halves)
        yield op("SPLIT_V", data(), ints(2, 2), scalar(rank - 1), **halves)
        yield op("SQUEEZE", data(), to=shape[1:], squeeze_dims=[0])
        window = ints(*[0] * rank), ints(*outer, 2), ints(*[1] * rank)
        for options in ({"offset": False}, {"offset": True}, {"ellipsis_mask": 1}):
            yield op("STRIDED_SLICE", data(), *window, to=(*outer, 2), **options)
        yield op("TILE", data(), ints(*[1] * (rank - 1), 2), to=(*outer, 8))
        yield op("TRANSPOSE", data(), ints(0, 2, 1, *range(3, rank)))
        yield op("UNPACK", data(), to=outer, count=4, num=4, axis=rank - 1)
    yield op("TRANSPOSE", x(1, *VOLUME), ints(1, 0, 2, 3, 4, 5))
    for kind in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"):
        yield op(kind, x(), filter_height=2, filter_width=2, **STRIDES)
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for options in (
            {"align_corners": False},
            {"align_corners": True},
            {"half_pixel_centers": True},
        ):
            yield op(kind, x(), ints(8, 8), to=(1, 8, 8, 4), **options)
    yield op("DEPTH_TO_SPACE", x(), to=(1, 8, 8, 1), block_size=2)
    yield op("SPACE_TO_DEPTH", x(), to=(1, 2, 2, 16), block_size=2)
    for whole, blocks in (((1, 4, 4, 4), (4, 2, 2, 4)), ((1, 4, 4), (2, 2, 4))):
        steps = ints(*[2] * (len(whole) - 2)), ints(*[[0, 0]] * (len(whole) - 2))
        yield op("SPACE_TO_BATCH_ND", x(*whole), *steps, to=blocks)
        yield op("BATCH_TO_SPACE_ND", x(*blocks), *steps, to=whole)
    for depth in (4, 2):
        yield op("CONV_2D", x(), weights(4, 1, 1, depth), weights(4), **STRIDES)
    for dilation in (1, 2):
        options = {"depth_multiplier": 1, "dilation_h_factor": dilation, **STRIDES}
        yield op("DEPTHWISE_CONV_2D", x(), weights(1, 2, 2, 4), weights(4), **options)
    for bias in ([], [weights(4)]):
        yield op("FULLY_CONNECTED", x(2, 4), weights(4, 4), *bias, keep_num_dims=False)
        yield op("FULLY_CONNECTED", x(), weights(4, 4), *bias, keep_num_dims=True)
        for fused in (0, 1):
            operands = ints(*IMAGE), weights(4, 1, 1, 4), x(), *bias
            options = {"fused_activation_function": fused, **STRIDES}
            yield op("TRANSPOSE_CONV", *operands, to=IMAGE, **options)


def model_of(ops):
    inputs = [tensor for tensor in ops[0].operands if not tensor.is_constant]
    return Model([Subgraph("main", ops, inputs, list(ops[-1].outputs))])


def run(ops, inputs):
    """On the builtin kernels alone, which are looked up by version. Values are real numbers."""
    model, kernels = model_of(ops), OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(None, model_bytes(model), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    (main,) = model.subgraphs
    stored = [
        quantized(value, t.quantization, t.dtype) if t.quantization else value
        for t, value in zip(main.inputs, inputs, strict=True)
    ]
    results = zip(main.outputs, invoke(interpreter, stored), strict=True)
    return [dequantized(t, value) if t.quantization else value for t, value in results]


@cache
def retyped(dtype):
    """For each op that can be narrowed: inputs, float results, and the ops in that dtype."""
    cases, random = [], np.random.default_rng(0)
    for each in float_ops():
        each.version = needed_version(each)
        computed = [tensor for tensor in each.operands if not tensor.is_constant]
        inputs = [random.uniform(0.5, 2, tensor.shape).astype("f") for tensor in computed]
        results = run([each], inputs)
        seen = zip([*computed, *each.outputs], inputs + results, strict=True)
        spans = {tensor: (float(value.min()), float(value.max())) for tensor, value in seen}
        # A profile may ask for any type of op to be narrowed.
        narrower = Narrower([each], spans, VALUE_IDENTITY_OPS, OP_CODES)
        if narrower.can_narrow(each, dtype):
            retype = partial(narrower.as_integer, dtype=dtype)
            cases.append((inputs, results, narrower.narrow(each, dtype, retype)))
    return cases


def widened_and_clamped(narrowed):
    wide = widen(narrowed)
    if len(wide.outputs) > 1:
        return [wide]
    return saturate(wide, narrowed.outputs[0], wide.outputs[0])


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_litert_runs_every_op_that_can_be_narrowed(dtype):
    for inputs, results, ops in retyped(dtype):
        for actual, expected in zip(run(ops, inputs), results, strict=True):
            assert np.abs(actual - expected).max() < 0.05 * np.abs(expected).max(), ops[0].type
    assert {ops[0].type for *_, ops in retyped(dtype)} == QUANTIZED_KERNELS[dtype]


def test_litert_runs_every_widened_op():
    for inputs, results, (narrowed, *_) in retyped("int8"):
        for actual, expected in zip(
            run(widened_and_clamped(narrowed), inputs), results, strict=True
        ):
            assert np.abs(actual - expected).max() < 0.05 * np.abs(expected).max(), narrowed.type


def scaled(dtype, scale, *shape):
    return replace(x(*shape, dtype=dtype), quantization=Quantization.of(scale))


def made_ops():
    """What narrowing, widening and rewriting make."""
    narrowed = [each for dtype in NARROW_DTYPES for *_, ops in retyped(dtype) for each in ops]
    widened = [each for *_, ops in retyped("int8") for each in widened_and_clamped(ops[0])]
    others = []
    for dtype in ("int8", "uint8"):
        for scale in (0.2, 0.25, 0.3):
            factors = scaled(dtype, 0.5), scaled(dtype, 0.5)
            options = {"fused_activation_function": 0}
            others.append(Op("MUL", factors, (scaled(dtype, scale),), options))
        others.append(Op("DEQUANTIZE", (scaled(dtype, 0.5),), (x(),)))
    others += [Op("QUANTIZE", (x(),), (scaled(dtype, 0.5),)) for dtype in NARROW_DTYPES]
    others.append(Op("DEQUANTIZE", (scaled("int16", 0.5),), (x(),)))
    for each in others:
        each.version = needed_version(each)
    products = [each for each in narrowed + widened if each.options.get("keep_num_dims")]
    hybrid = replace(products[0], inputs=(x(), products[0].inputs[1], None), outputs=(x(),))
    products += [
        hybrid,
        replace(hybrid, options={**hybrid.options, "asymmetric_quantize_inputs": True}),
    ]
    rewritten = [new for each in products for new in FlattenFullyConnected().build(each)]
    return narrowed + widened + others + rewritten


def reconverted(files):
    """The converter sets every op's version as it exports."""
    from litert_converter.mlir._mlir_libs import converter_api_ext, model_utils_ext

    with tfl_context("a test model") as context:
        modules = (model_utils_ext.flatbuffer_to_mlir(file, context) for file in files)
        return [bytes(converter_api_ext.export_flatbuffer_to_bytes(m.operation)) for m in modules]


@pytest.mark.slow
def test_versions_are_those_that_the_converter_gives():
    require(importlib.util.find_spec("litert_converter"), "the mlir extra")
    ops = made_ops()
    files = [model_bytes(model_of([each])) for each in ops]
    exported = run_isolated(reconverted, files, seconds=120, what="the converter")
    wrong = []
    for ours, file in zip(ops, exported, strict=True):
        (theirs,) = parse_model(memoryview(file), "exported").subgraphs[0].ops
        # The dialect has no `pot_scale_int16`, so such an op comes back as another.
        lost_option = ours.options.get("pot_scale_int16") is False
        version = needed_version(theirs) if lost_option else ours.version
        if ours.type in ("CONV_2D", "FULLY_CONNECTED") and ours.operands[0].dtype == "int16":
            # The converter reads an absent `quantized_bias_type` as float32, and so as present.
            typed = {**ours.options, "quantized_bias_type": DTYPE_CODES["int64"]}
            version = needed_version(replace(ours, options=typed))
        if (ours.type, version) != (theirs.type, theirs.version):
            wrong.append((ours.type, ours.operands[0].describe(), version, theirs.version))
    assert wrong == []


def test_int16_sums_at_any_scale_have_a_version_of_their_own():
    sums = [ops[0] for *_, ops in retyped("int16") if ops[0].type in ("ADD", "SUB")]
    assert {(each.type, each.version) for each in sums} == {("ADD", 3), ("SUB", 5)}


def test_a_converted_network_has_the_versions_that_its_ops_need():
    needed, stored = {}, {}
    for _, each in read_model(shared("networks/yolo26n_int8.tflite")).all_ops():
        needed[each.type] = max(needed.get(each.type, 1), needed_version(each))
        stored[each.type] = each.version
    assert needed == stored
