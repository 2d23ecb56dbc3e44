"""A bad model gets a clear refusal or a plan, and never a traceback."""

import os
import struct
import subprocess
import sys
import zipfile
from collections import Counter

import numpy as np
import pytest

import tac_opt
from tac_opt.base import InputError
from tac_opt.base.isolation import NativeError, run_isolated
from tac_opt.model import Op, Quantization, Tensor
from tac_opt.tflite import archive, reader, schema
from tac_opt.tflite.checks import operand_fault
from tac_opt.tflite.schema import generated
from tac_opt.tflite.tables import Tables
from testkit.fuzz_trials import PROFILES, originals, run_quietly, try_commands, write_mutant
from testkit.fuzzing import pack, unpack, zipped
from testkit.graphs import Graph
from tests.resources import DETECTOR, real_model, real_model_names


@pytest.mark.slow
def test_seeded_mutants_are_placed_or_refused(tmp_path):
    sources = originals([DETECTOR, *map(real_model, real_model_names())])
    ends = Counter()
    for seed in range(200):
        path, label = write_mutant(sources, seed, tmp_path / "trial")
        print(label)  # the last one shows if it fails
        ends[try_commands(path, seed)] += 1
    assert min(ends[end] for end in ("refused", "solved", "exported")) > 20


@pytest.fixture
def content(tmp_path):
    """Tensors 0 to 4 are the input, the weights, the bias, and the results of CONV_2D and ABS."""
    graph = Graph()
    graph.op("ABS", graph.conv(graph.input([1, 4, 4, 2]), 2))
    return graph.save(tmp_path).read_bytes()


@pytest.fixture
def refusal(command, tmp_path):
    def solve(content, *flags):
        (tmp_path / "bad.tflite").write_bytes(content)
        result = command("solve", tmp_path / "bad.tflite", *flags)
        assert result.exit_code == 2
        return result.stderr

    return solve


def changed(content, table, index, **fields):
    model = unpack(content)
    tables = getattr(model, table, None) or getattr(model.subgraphs[0], table)
    vars(tables[index]).update(fields)
    return pack(model)


@pytest.mark.parametrize(
    ("table", "fields", "cause"),
    [
        ("operators", {"inputs": [0, 99]}, "tensor 99, but has 5"),
        ("operators", {"outputs": [-1]}, "tensor -1, but has 5"),
        ("operators", {"opcodeIndex": 7}, "operator code 7, but has 2"),
        ("tensors", {"buffer": 9}, "buffer 9, but has 3"),
        ("subgraphs", {"outputs": [5]}, "tensor 5, but has 5"),
    ],
)
def test_indices_out_of_range(content, refusal, table, fields, cause):
    assert cause in refusal(changed(content, table, 0, **fields))


def test_cycles(content, refusal):
    assert "form a cycle" in refusal(changed(content, "operators", 0, inputs=[4, 1, 2]))
    call = {
        "builtinOptionsType": generated.BuiltinOptions.CallOptions,
        "builtinOptions": generated.CallOptionsT(0),
    }
    assert "call each other" in refusal(changed(content, "operators", 1, **call))


@pytest.mark.parametrize(
    ("tensor", "cause"), [(3, "two producers"), (0, "two producers"), (1, "is a constant")]
)
def test_two_producers(content, refusal, tensor, cause):
    assert cause in refusal(changed(content, "operators", 1, outputs=[tensor]))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shape": [1, -4]}, "has the shape [1, -4]"),
        ({"shapeSignature": [1, -4]}, "has the shape signature [1, -4]"),
        ({"shape": [2**31 - 1] * 3}, "over 2^48 elements"),
        ({"shape": [1] * 33}, "rank 33; the limit is 32"),
    ],
)
def test_negative_and_overflowing_shapes(content, refusal, fields, cause):
    assert cause in refusal(changed(content, "tensors", 0, **fields))


def test_offsets_past_the_end(content, refusal):
    assert "points outside the file" in refusal(content[: len(content) // 2])
    assert "points outside the file" in refusal(struct.pack("<I", 2**32 - 4) + content[4:])
    for offset, size in [(2**40, 8), (8, 2**40), (2**64 - 1, 2)]:
        moved = changed(content, "buffers", 1, data=None, offset=offset, size=size)
        assert "ends past the file" in refusal(moved)


@pytest.mark.parametrize("slot", [1, 2, 4], ids=["operator codes", "subgraphs", "buffers"])
def test_vectors_that_claim_billions_of_entries(content, refusal, slot):
    data = bytearray(content)
    (length_at,) = Tables.root(memoryview(content), "model").pointers(slot)
    struct.pack_into("<I", data, length_at, 4_000_000_000)
    assert "points outside the file" in refusal(data)


@pytest.mark.parametrize("limit", ["MAX_OPS", "MAX_TENSORS", "MAX_SUBGRAPHS"])
def test_counts_have_limits(content, refusal, monkeypatch, limit):
    monkeypatch.setattr(reader, limit, 0)
    assert "the limit is 0" in refusal(content)


def test_buffers_too_short(content, refusal):
    short = changed(content, "buffers", 1, data=[0] * 10)
    assert "takes 144 bytes, but its buffer has 10" in refusal(short)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [0]}, "has 1 input, not 2 or 3"),
        ({"inputs": [0, -1, 2]}, "lacks its input 1"),
        ({"outputs": []}, "has 0 outputs, not 1"),
        (
            {
                "builtinOptionsType": generated.BuiltinOptions.AbsOptions,
                "builtinOptions": generated.AbsOptionsT(),
            },
            "has AbsOptions, not Conv2DOptions",
        ),
    ],
)
def test_wrong_operands_and_options(content, refusal, fields, cause):
    assert cause in refusal(changed(content, "operators", 0, **fields))


def test_a_signature_of_a_missing_tensor(content, refusal):
    model = unpack(content)
    model.signatureDefs = [generated.SignatureDefT([], [generated.TensorMapT("y", 5)], "key")]
    assert "tensor 5, but has 5" in refusal(pack(model))


def test_a_bad_archive_stops_only_the_export(content, refusal, tmp_path, monkeypatch):
    assert "Bad CRC" in refusal(zipped(content).replace(b"cat", b"cow"), "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert run_quietly("solve", tmp_path / "bad.tflite") == 0
    assert "another method" in refusal(zipped(content, zipfile.ZIP_BZIP2), "-o", tmp_path / "out")
    monkeypatch.setattr(archive, "MAX_ARCHIVE_BYTES", 10)
    assert "unpack to over" in refusal(zipped(content), "-o", tmp_path / "out")


def test_a_huge_output_that_nothing_writes(tmp_path):
    graph = Graph()
    result = graph.op("ABS", graph.input([4]))
    path = graph.save(tmp_path, result, Tensor("unwritten", "float32", (2**20, 2**20)))
    with pytest.raises(InputError, match="is over 4096 MiB"):
        tac_opt.solve(path, output=tmp_path / "out")


@pytest.mark.parametrize("scales", [[0], [np.nan], [np.inf], [3e38], [0.1, 0.2, 0.3]])
def test_odd_scales_raise_no_warning(tmp_path, scales):
    graph = Graph()
    x = graph.input([1, 32, 32, 8], "int8", quantization=Quantization.of(scales))
    graph.conv(graph.conv(x, 8), 8)
    for op in graph.subgraph.ops:
        op.operands[1].quantization = x.quantization
    assert run_quietly("solve", graph.save(tmp_path), "-o", tmp_path / "out") == 0


def test_a_custom_op_is_not_the_builtin_of_its_name(tmp_path):
    graph = Graph()
    x = graph.input([1000, 1000])
    result = Tensor("y", "float32", x.shape)
    graph.subgraph.ops.append(Op("CUSTOM", (x, x), (result,), custom_code="SQUARED_DIFFERENCE"))
    assert tac_opt.solve(graph.save(tmp_path), profile="tac").ops[0].rewrite is None


@pytest.mark.sampled
@pytest.mark.parametrize("profile", PROFILES)
def test_ops_without_options(tmp_path, profile):
    """Every builtin, with its options left to their defaults and as many inputs as it takes."""
    graph = Graph()
    for dtype in ("float32", "int8"):
        x = graph.input([1, 8, 8, 8], dtype)
        for name in schema.OP_CODES:
            for count in (1, 2, 3, 4):
                graph.op(name, *[x] * count)
                if operand_fault(graph.subgraph.ops[-1]):
                    graph.subgraph.ops.pop()
    flags = ["--profile", profile, "--time-limit", 0, "--html", tmp_path / "page.html"]
    assert run_quietly("solve", graph.save(tmp_path), *flags) == 0


def test_a_native_crash_is_reported():
    with pytest.raises(NativeError, match=r"LiteRT crashed \(Abort"):
        run_isolated(os.abort)


def test_solving_and_exporting_load_no_litert_runtime(tmp_path):
    script = """
import sys, tac_opt
tac_opt.solve(sys.argv[1], output=sys.argv[2])
print(*[name for name in sys.modules if name.startswith("ai_edge_litert.")])
"""
    command = [sys.executable, "-c", script, real_model("wakeword_okay_nabu"), tmp_path / "out"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert loaded == ["ai_edge_litert.schema_py_generated"]
