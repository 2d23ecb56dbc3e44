"""XNNPACK's rules against the real delegate, and what plans make of the ops that it refuses."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import tac_opt
from tac_opt.hardwares import xnnpack
from tac_opt.hardwares.hardware import estimate, with_threads
from tac_opt.hardwares.profile import load_profile
from tac_opt.model import Quantization, Tensor
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import random_array
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.precision.narrow import covering
from tac_opt.transforms.versions import needed_version
from testkit.graphs import Graph
from testkit.op_zoo import as_model, zoo
from testkit.xnnpack import kernels, real_claims
from tests.resources import real_model

CPU = load_profile("galaxy-s25").devices["CPU"]


def disagreements(ops):
    """Also how many of the ops LiteRT loads."""
    claims = {}
    for op in ops:
        op.version = needed_version(op)
        with suppress(RuntimeError, ValueError):
            claims |= real_claims(model_bytes(as_model([op])))
    return [op for op, is_taken in claims.items() if is_taken == bool(xnnpack.refusal(op))], claims


@pytest.mark.parametrize("types", [["float32"], ["qint8"], ["qint16"], ["float32", "qint8"]])
def test_the_rules_say_which_common_ops_xnnpack_takes(types):
    wrong, claims = disagreements(kernels(*types))
    assert (wrong, len(claims) >= 3) == ([], True)


@pytest.mark.slow
def test_the_rules_say_which_unusual_ops_it_takes():
    def is_scaled(op):  # some kernels abort otherwise
        narrow = (t for t in op.tensors if t.dtype in ("int8", "uint8", "int16"))
        return all(tensor.is_quantized for tensor in narrow)

    wrong, claims = disagreements(islice(filter(is_scaled, zoo()), 0, None, 3))
    assert (wrong, len(claims) > 1500) == ([], True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    "movenet_int8 conformer kws_dscnn_int16x8 kws_lstm_unrolled_int8 ssd_mobilenet_v1_uint8 "
    "toy_llm_kv_cache selfie_segmentation kws_dscnn_hybrid".split(),
)
def test_the_rules_divide_a_real_model_as_xnnpack_does(name):
    claims = real_claims(real_model(name))
    assert claims == {op: xnnpack.refusal(op) is None for op in claims}


def test_a_builtin_kernel_is_dearer_and_gains_nothing_from_threads():
    ops = {op.type: op for op in kernels("qint8")}
    (shared,), unaware = with_threads([CPU], 4), CPU.with_spec(xnnpack=False)
    assert estimate(ops["HARD_SWISH"], CPU) > 20 * estimate(ops["HARD_SWISH"], unaware)
    assert estimate(ops["HARD_SWISH"], shared) == estimate(ops["HARD_SWISH"], CPU)
    assert estimate(ops["TRANSPOSE_CONV"], shared) < estimate(ops["TRANSPOSE_CONV"], CPU)
    assert estimate(ops["TANH"], CPU) == estimate(ops["TANH"], unaware)


def deployed(graph, folder, **settings):
    """The plan, the file's ops, and the outputs of the input and of the file."""
    model, file = graph.save(folder), folder / "fast.tflite"
    plan, random = tac_opt.solve(model, deploy=file, **settings), np.random.default_rng(0)
    inputs = [random_array(t.dtype, t.shape, random) for t in graph.subgraph.inputs]
    return (
        plan,
        real_claims(file),
        *(CpuModel(path)(inputs)[0].astype(float) for path in (model, file)),
    )


def hard_swishes():
    g = Graph()
    x = g.conv(g.input([1, 48, 48, 16], "int8"), 32, 1)
    g.op("HARD_SWISH", x, quantization=covering((-0.375, 6), "int8"))
    return g


@pytest.mark.checks
def test_a_hard_swish_leaves_the_builtin_kernel_within_a_step(tmp_path):
    plan, claims, before, after = deployed(hard_swishes(), tmp_path, devices="CPU")
    assert all(claims.values())
    assert np.abs(before - after).max() <= 1
    assert plan.cost.total < plan.baselines["cpu"].total / 3
    assert not plan.deploy.repairs


@pytest.mark.parametrize("settings", [{"rewrites": False}, {"overrides": {"CPU.xnnpack": False}}])
def test_those_forms_can_be_turned_off(settings, tmp_path):
    _, claims, before, after = deployed(hard_swishes(), tmp_path, devices="CPU", **settings)
    assert [op.type for op, is_taken in claims.items() if not is_taken] == ["HARD_SWISH"]
    assert np.array_equal(before, after)


def int16_layers():
    g = Graph()
    x = g.input([1, 24, 24, 32], "int16", quantization=Quantization.of(2**-13))
    for _ in range(3):
        weights = g.weights((32, 1, 1, 32), "int8", 0.004)
        bias = replace(g.weights([32], "int64"), quantization=Quantization.of(0.004 * 2**-13))
        x = g.op("CONV_2D", x, weights, bias, stride_h=1, stride_w=1)
    return g


@pytest.mark.checks
@pytest.mark.parametrize("settings", [{"devices": "CPU"}, {"fleet": "pixel-9"}])
def test_int16_layers_run_in_float_and_saturate_as_before(settings, tmp_path):
    plan, claims, before, after = deployed(int16_layers(), tmp_path, **settings)
    assert {op.type for op, is_taken in claims.items() if not is_taken} == {
        "QUANTIZE",
        "DEQUANTIZE",
    }
    assert (np.abs(before) == 32767).any()
    assert np.abs(before - after).max() <= 4  # the input rounds after each layer
    assert plan.rewriting.weights_after < plan.rewriting.weights_before + 100
    assert not plan.deploy.repairs


def test_keep_types_keeps_them_in_int16(tmp_path):
    _, claims, before, after = deployed(int16_layers(), tmp_path, devices="CPU", keep_types=True)
    assert not any(claims.values())
    assert np.array_equal(before, after)


@pytest.mark.checks
def test_a_hybrid_depthwise_layer_keeps_its_small_weights(tmp_path):
    g = Graph()
    x, taps = g.input([1, 32, 32, 32]), g.weights([1, 3, 3, 32], "int8")
    taps.quantization = Quantization.of([0.01] * 32, 0, 3)
    g.op("DEPTHWISE_CONV_2D", x, taps, g.weights([32]), depth_multiplier=1, stride_h=1, stride_w=1)
    plan, claims, before, after = deployed(g, tmp_path, devices="CPU")
    assert all(claims.values())
    assert np.abs(before - after).max() < 0.02 * np.abs(before).max()
    assert plan.rewriting.weights_after == plan.rewriting.weights_before
    assert not plan.deploy.repairs


def in_halves(g, values):
    return g.op("DEQUANTIZE", Tensor.constant("halves", np.float16(values)), dtype="float32")


@pytest.mark.parametrize("kind", ["CONV_2D", "FULLY_CONNECTED"])
def test_a_float16_bias_does_not_keep_a_float32_layer_from_xnnpack(kind, tmp_path):
    g = Graph()
    x, bias = g.input([1, 8, 8, 16]), in_halves(g, g.random.normal(size=16))
    if kind == "CONV_2D":
        g.op(kind, x, g.weights([16, 1, 1, 16]), bias, stride_h=1, stride_w=1)
    else:
        g.op(kind, x, g.weights([16, 16]), bias, keep_num_dims=True)
    _, claims, before, after = deployed(g, tmp_path, devices="CPU")
    assert [*real_claims(tmp_path / "input.tflite").values()] == [False]
    assert [*claims.values()] == [True]
    assert np.abs(before - after).max() < 1e-5


@pytest.mark.parametrize("name", ["face_detect_short_f16", "selfie_segmentation"])
def test_a_model_repaired_for_float16_stays_on_xnnpack_and_in_halves(name, tmp_path):
    model, file = real_model(name), tmp_path / "fast.tflite"
    plan = tac_opt.solve(model, deploy=file, devices="NPU", check=False)
    assert plan.rewriting.ops["Rescale"] > 10
    assert all(is_taken for op, is_taken in real_claims(file).items() if "CONV" in op.type)
    assert plan.rewriting.weights_after < 1.2 * plan.rewriting.weights_before


def test_a_clamp_that_xnnpack_fuses_itself_promises_no_gain(tmp_path):
    g = Graph()
    g.op("RELU", g.conv(g.input([1, 32, 32, 8]), 8, 1))
    plan, *_ = deployed(g, tmp_path, devices="CPU")
    assert plan.cost.total == pytest.approx(plan.baselines["cpu"].total)


@pytest.mark.parametrize("reader", ["CONV_2D", "ABS"])
def test_a_padding_that_xnnpack_joins_to_its_convolution_stays_beside_it(reader, tmp_path):
    g, margins = Graph(), Tensor.constant("margins", np.int32([[0, 0], [3, 3], [3, 3], [0, 0]]))
    x = g.op("PAD", g.input([1, 64, 64, 3]), margins, shape=(1, 70, 70, 3))
    if reader == "ABS":
        g.op(reader, x)
    else:
        g.conv(x, 8, padding=1).shape = (1, 68, 68, 8)
    plan = tac_opt.solve(g.save(tmp_path), devices="CPU")
    assert ("PadWholeRows" in plan.rewriting.ops) == (reader == "ABS")


def test_a_hybrid_layer_keeps_an_activation_that_the_float_kernel_lacks(tmp_path):
    g, tanh = Graph(), {"fused_activation_function": 4, "shape": (64, 32)}
    g.op("FULLY_CONNECTED", g.input([64, 32]), g.weights([32, 32], "int8"), g.weights([32]), **tanh)
    _, _, before, after = deployed(g, tmp_path, devices="CPU")
    assert np.abs(before - after).max() < 0.05


def test_a_single_row_keeps_the_builtin_kernel_for_computed_weights(tmp_path):
    g = Graph()
    g.op("FULLY_CONNECTED", g.input([1, 1536]), g.input([64, 1536]), None, shape=(1, 64))
    assert not tac_opt.solve(g.save(tmp_path), devices="CPU").rewriting.ops


def test_the_default_file_does_not_slow_the_cpu_that_every_app_falls_back_to(tmp_path):
    g = Graph()
    x = g.input([1, 256, 256, 64])
    for _ in range(6):
        weights, bias = g.weights([64, 3, 3, 64], "int8", 0.001), g.weights([64])
        x = g.op("CONV_2D", x, weights, bias, stride_h=1, stride_w=1)
    model, file = g.save(tmp_path), tmp_path / "fast.tflite"
    tac_opt.solve(model, deploy=file)
    before, after = (tac_opt.solve(path, devices="CPU", rewrites=False) for path in (model, file))
    assert after.cost.total <= 1.05 * before.cost.total


def resized_outputs(path, shape):
    return CpuModel(path)([np.random.default_rng(0).normal(size=shape).astype(np.float32)])


@pytest.mark.parametrize("mode", [0, 1])
def test_a_mirrored_padding_leaves_its_slow_kernel_and_can_still_be_resized(mode, tmp_path):
    g, margins = Graph(), np.int32([[0, 0], [3, 3], [1, 2], [0, 0]])
    x, margins = g.input([1, 40, 40, 16]), Tensor.constant("margins", margins)
    g.op("MIRROR_PAD", x, margins, shape=(1, 46, 43, 16), mode=mode)
    _, claims, *_ = deployed(g, tmp_path, devices="CPU")
    assert all(claims.values())
    for shape in [(1, 40, 40, 16), (2, 7, 51, 3)]:
        before, after = (
            resized_outputs(tmp_path / f"{n}.tflite", shape) for n in ("input", "fast")
        )
        assert np.array_equal(before, after)


def test_mediapipes_transposed_convolution_becomes_builtin_ops(tmp_path):
    model, file = real_model("selfie_segmentation"), tmp_path / "fast.tflite"
    tac_opt.solve(model, deploy=file, devices="CPU", check=False)
    assert "CUSTOM" not in {op.type for _, op in read_model(file).all_ops()}
    (before,), (after,) = (resized_outputs(path, (1, 256, 256, 3)) for path in (model, file))
    np.testing.assert_allclose(after, before, rtol=1e-4)


def unsigned_layers():
    g = Graph()
    x = g.input([1, 48, 48, 32], "uint8")
    for _ in range(3):
        x = g.conv(x, 32)
        g.subgraph.ops[-1].operands[1].quantization = Quantization.of(0.0005, 90)
        g.subgraph.ops[-1].operands[2].quantization = Quantization.of(0.0005 * 0.05)
    return g


@pytest.mark.checks
@pytest.mark.parametrize("settings", [{"devices": "CPU"}, {"fleet": "pixel-9"}])
def test_uint8_becomes_int8_only_if_lossy_rewrites_are_allowed(settings, tmp_path):
    exact, _, before, after = deployed(unsigned_layers(), tmp_path, **settings)
    assert np.array_equal(before, after)
    assert any("--lossy-rewrites" in note and "int8" in note for note in exact.notes)

    lossy, _, before, after = deployed(unsigned_layers(), tmp_path, lossy_rewrites=True, **settings)
    graph = read_model(tmp_path / "fast.tflite").subgraphs[0]
    assert {op.outputs[0].dtype for op in graph.ops if op.type == "CONV_2D"} == {"int8"}
    assert [tensor.dtype for tensor in (*graph.inputs, *graph.outputs)] == ["uint8", "uint8"]
    assert 0 < np.abs(before - after).max() <= 3
    assert lossy.cost.total < exact.cost.total / 1.3
    assert not lossy.deploy.repairs
    assert tac_opt.verify(tmp_path / "input.tflite", tmp_path / "fast.tflite").end_to_end


def test_an_export_in_int8_is_verified(tmp_path):
    model = unsigned_layers().save(tmp_path)
    tac_opt.solve(model, devices="CPU", lossy_rewrites=True, output=tmp_path / "out")
    verification = tac_opt.verify(model, tmp_path / "out")
    assert verification.ok
    assert 0 < verification.end_to_end[0].error < 0.05


def test_a_note_names_the_ops_that_are_left_on_slow_kernels(tmp_path):
    model = hard_swishes().save(tmp_path)
    stored, rewritten = (tac_opt.solve(model, devices="CPU", rewrites=on) for on in (False, True))
    assert any("slower kernels (HARD_SWISH)" in note for note in stored.notes)
    assert not any("slower kernels" in note for note in rewritten.notes)


@pytest.mark.slow
def test_a_fleet_takes_a_form_for_its_cpus_only_if_that_slows_no_row(tmp_path):
    g = Graph()
    x = g.input([1, 96, 96, 32], "int8")
    for _ in range(4):
        x = g.op("HARD_SWISH", g.conv(x, 32, 1), quantization=covering((-0.375, 6), "int8"))
    strict, *_ = deployed(g, tmp_path)
    lenient, claims, *_ = deployed(g, tmp_path, max_slowdown=2)
    assert all(row.total <= row.input_total for row in strict.fleet)
    assert all(claims.values())
    assert min(row.total / row.input_total for row in lenient.fleet) < 0.5
