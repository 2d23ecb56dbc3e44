"""Models inside a `.task`, a zip or a `.litertlm`."""

import hashlib
import importlib.util
import io
import json
import mmap
import re
import shlex
import struct
import tracemalloc
import zipfile
from collections import Counter
from zipfile import ZIP_DEFLATED, ZIP_STORED

import numpy as np
import pytest

import tac_opt
from tac_opt.base import MIB, InputError
from tac_opt.model import Model
from tac_opt.tflite.containers import member, zips
from tac_opt.tflite.containers.opening import locate_model
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.source import model_source
from tac_opt.tflite.writer import model_bytes
from testkit.containers import MODEL_SECTION, TOKENIZER_SECTION, litertlm_of, task_of, zip_of
from testkit.fuzz_containers import container_mutant
from testkit.fuzz_trials import try_container, write_mutant
from testkit.fuzzing import zipped
from testkit.graphs import Graph
from tests.resources import real_model, require


def small_model(kind):
    graph = Graph()
    graph.op(kind, graph.conv(graph.input([1, 4, 4, 2]), 2))
    return model_bytes(Model([graph.finish()]))


ABS, NEG = small_model("ABS"), small_model("NEG")
LABELS = ("labels.txt", b"cat\ndog\n")
PACKERS = {
    "task": lambda model: task_of([LABELS, ("m.tflite", model)]),
    "plain zip": lambda model: zip_of([("models/", b""), ("models/m.tflite", model)]),
    "deflated": lambda model: task_of([("m.tflite", model), LABELS], ZIP_DEFLATED),
    "no suffix": lambda model: zip_of([("TF_LITE_PREFILL_DECODE", model)], prefix=bytes(4)),
    "prefix added later": lambda model: b"\0\0" + zip_of([("m.tflite", model)]),
    "from macOS": lambda model: zip_of([("m.tflite", model), ("__MACOSX/._m.tflite", b"\0\5")]),
    "nested": lambda model: task_of([("in.task", task_of([("m", model)], ZIP_DEFLATED)), LABELS]),
    "beside a zip": lambda model: task_of([("m", model), ("words.zip", zip_of([LABELS]))]),
    "litertlm": lambda model: litertlm_of(
        [(None, b"words", TOKENIZER_SECTION), ("tf_lite_aux", model, MODEL_SECTION)]
    ),
}


@pytest.fixture
def write(tmp_path):
    def to_file(content, name="bundle.task"):
        (tmp_path / name).unlink(missing_ok=True)  # it may still be mapped
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return to_file


@pytest.fixture
def refusal(command):
    def refuse(*arguments, **options):
        result = command(*arguments, **options)
        assert result.exit_code == 2
        (line,) = result.stderr.splitlines()
        assert line.isprintable()
        return line

    return refuse


@pytest.fixture
def bundle(write):
    inner = task_of([("neg.tflite", NEG)])
    return write(task_of([("abs.tflite", ABS), LABELS, ("inner.task", inner)], ZIP_DEFLATED))


@pytest.mark.parametrize("packer", PACKERS)
def test_a_container_of_one_model_opens_it_whatever_its_name(write, packer):
    path, plain = write(PACKERS[packer](ABS), "download.bin"), write(ABS, "plain.task")
    assert tac_opt.solve(path).ops == tac_opt.solve(plain).ops
    assert model_source(path) == ABS
    assert model_source(plain) == plain


def test_a_litertlm_from_its_makers_builder(write, refusal):
    require(importlib.util.find_spec("litert_lm_builder"), "litert-lm-builder")
    from litert_lm_builder.litertlm_builder import LitertLmFileBuilder, TfLiteModelType

    builder = LitertLmFileBuilder()
    builder.add_generic_binary_data(str(write(b"words", "words")))
    builder.add_tflite_model(str(write(ABS, "a")), TfLiteModelType.PREFILL_DECODE, "gpu")
    builder.add_tflite_weights(str(write(b"weights", "w")), TfLiteModelType.PREFILL_DECODE)
    builder.add_tflite_model(str(write(NEG, "b")), TfLiteModelType.EMBEDDER)
    path = write(b"", "model.litertlm")
    with path.open("wb") as file:
        builder.build(file)
    assert "2 models: tf_lite_prefill_decode, tf_lite_embedder;" in refusal("ops", path)
    assert model_source(path / "tf_lite_prefill_decode") == ABS
    assert model_source(path / "tf_lite_embedder") == NEG


@pytest.mark.parametrize("name", ["solve", "explain", "ops", "translate"])
def test_an_ambiguous_container_lists_its_models_and_shows_a_path(bundle, command, refusal, name):
    line = refusal(name, bundle)
    assert "2 models: abs.tflite, inner.task/neg.tflite;" in line
    assert shlex.split(line)[-1] == f"{bundle}/abs.tflite"
    assert command(name, bundle / "abs.tflite").exit_code == 0


def test_a_path_chooses_the_member(bundle, refusal):
    assert model_source(bundle / "abs.tflite") == ABS
    assert model_source(bundle / "inner.task/neg.tflite") == NEG
    assert model_source(bundle / "inner.task") == NEG
    assert "no member abs, and holds 2 models: abs.tflite" in refusal("ops", bundle / "abs")
    assert "labels.txt: not a TFLite model" in refusal("ops", bundle / "labels.txt")
    assert "abs.tflite: not a container" in refusal("ops", bundle / "abs.tflite/more")


def test_every_listed_name_is_text_and_opens_its_own_member(write, refusal):
    names = [
        "a",
        "a",
        "a~2",
        "./a",
        "/b//c",
        "../up",
        "x\nerror: y",
        "\x1b[2J",
        "é ü",
        "z" * 999,
        ".",
    ]
    contents = [ABS + bytes([number]) for number in range(len(names))]
    pairs = list(zip(names, contents, strict=True))
    for content in (task_of(pairs), litertlm_of([(*pair, MODEL_SECTION) for pair in pairs])):
        path = write(content)
        listed = re.search("models: (.*); choose", refusal("solve", path))[1].split(", ")
        assert [model_source(path / name) for name in listed] == contents


def test_sections_without_a_type_go_by_their_number(write):
    path = write(litertlm_of([(None, ABS, MODEL_SECTION), (None, NEG, MODEL_SECTION)]))
    assert model_source(path / "section_1") == NEG


def test_a_container_without_a_model_says_what_it_holds(write, refusal):
    assert "no TFLite model, only labels.txt" in refusal("solve", write(task_of([LABELS])))
    assert "no TFLite model;" in refusal("solve", write(task_of([])))


@pytest.mark.parametrize("broken", [("b.tflite", b"junk"), ("b", task_of([("m", NEG)])[:-30])])
def test_a_damaged_model_does_not_leave_its_neighbour_the_only_one(write, refusal, broken):
    path = write(task_of([("a.tflite", ABS), broken]))
    assert f"2 models: a.tflite, {broken[0]};" in refusal("solve", path)
    assert model_source(path / "a.tflite") == ABS


@pytest.mark.parametrize("packer", ["task", "deflated", "litertlm"])
def test_a_member_is_mapped_and_never_held_in_memory(write, packer):
    path = write(PACKERS[packer](ABS + bytes(24 * MIB)))
    tracemalloc.start()
    mapped = read_model(path).subgraphs[0].ops[0].inputs[1].data.load().obj
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * MIB
    assert isinstance(mapped, mmap.mmap)
    assert (len(mapped) == path.stat().st_size) == (packer != "deflated")


def with_entry(content, offset, value):
    """Changes a field of the last entry in a zip's list of members."""
    data = bytearray(content)
    struct.pack_into("<I", data, content.rindex(b"PK\1\2") + offset, value)
    return bytes(data)


FLAGS, PACKED_SIZE, SIZE = 8, 20, 24


def test_a_member_past_the_limit_is_refused_before_it_is_unpacked(write, refusal, monkeypatch):
    monkeypatch.delattr(zips, "_unpacked")
    path = write(with_entry(task_of([("m", ABS)], ZIP_DEFLATED), SIZE, 1024 * MIB + 1))
    assert "1,073,741,825 bytes, and the limit is 1024 MiB" in refusal("solve", path)


def test_a_member_that_understates_its_size_is_not_unpacked_past_it(write):
    path = write(with_entry(task_of([("m", ABS + bytes(24 * MIB))], ZIP_DEFLATED), SIZE, 5000))
    tracemalloc.start()
    with pytest.raises(InputError, match="Bad CRC"):
        locate_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * MIB


@pytest.mark.parametrize("method", [ZIP_STORED, ZIP_DEFLATED])
def test_sizes_that_the_bytes_do_not_bear_out(write, refusal, method):
    content = task_of([("m.tflite", ABS)], method)
    assert "size of 99,999 bytes" in refusal("ops", write(with_entry(content, SIZE, 99_999)))
    assert "claim a larger size" in refusal("ops", write(with_entry(content, PACKED_SIZE, 2**31)))


def test_the_limit_holds_for_nested_members_together(write, refusal, monkeypatch):
    inner = task_of([("m", ABS), ("padding", np.random.default_rng(0).bytes(999))], ZIP_DEFLATED)
    monkeypatch.setattr(member, "MAX_UNPACKED_BYTES", len(inner) + len(ABS) - 1)
    assert "too large to unpack" in refusal("ops", write(task_of([("i", inner)], ZIP_DEFLATED)))
    assert model_source(write(task_of([("i", inner)]))) == ABS


def test_other_limits(write, refusal, monkeypatch):
    content = ABS
    for _ in range(4):
        content = task_of([("in", content)])
    assert model_source(write(content)) == ABS
    assert "nested over 4 deep" in refusal("ops", write(task_of([("in", content)])))
    long_names = task_of([(f"{n}" + "x" * 65_000, b"") for n in range(65)])
    assert "the limit is 4 MiB" in refusal("ops", write(long_names))
    monkeypatch.setattr(member, "MAX_MEMBERS", 1)
    for packer in ("task", "litertlm"):
        assert "too many members" in refusal("ops", write(PACKERS[packer](ABS)))


def test_members_that_cannot_be_read_say_why(write, refusal):
    for method in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        assert "another method" in refusal("ops", write(task_of([("m.tflite", ABS)], method)))
    assert "encrypted" in refusal("ops", write(with_entry(PACKERS["task"](ABS), FLAGS, 1)))
    content = PACKERS["litertlm"](ABS)
    assert "of version 2" in refusal("ops", write(content[:8] + b"\2" + content[9:]))


@pytest.mark.parametrize("packer", ["task", "litertlm"])
@pytest.mark.parametrize("length", [10, 40, 600, -1])
def test_a_truncated_container(write, refusal, packer, length):
    assert "truncated or invalid" in refusal("solve", write(PACKERS[packer](ABS)[:length]))


@pytest.mark.parametrize("tail", ["", "/abs.tflite", "/new", "/../bundle.task"])
def test_no_output_replaces_or_enters_the_container(bundle, refusal, tail):
    before, model, output = bundle.read_bytes(), bundle / "abs.tflite", f"{bundle}{tail}"
    for name, flag in [
        ("solve", "--json"),
        ("solve", "-o"),
        ("measure", "-o"),
        ("translate", "-o"),
    ]:
        assert "an input" in refusal(name, model, flag, output)
    assert bundle.read_bytes() == before


def test_an_export_spares_a_container_among_its_own_files(write, tmp_path):
    tac_opt.solve(write(ABS), output=tmp_path / "out")
    path = write(PACKERS["task"](ABS), "out/model.tflite")
    with pytest.raises(InputError, match="also an input"):
        tac_opt.solve(path / "m.tflite", output=tmp_path / "out")
    assert path.read_bytes() == PACKERS["task"](ABS)


@pytest.mark.parametrize("packer", ["task", "deflated", "litertlm"])
def test_an_export_is_that_of_the_member_with_its_own_labels_only(write, tmp_path, packer):
    def exported(content):
        tac_opt.solve(write(content), output=tmp_path / "out")
        return (tmp_path / "out/model.tflite").read_bytes()

    outside = real_model("group_norm_offset_buffers").read_bytes()  # has offsets into its file
    for model in (ABS, outside, zipped(ABS)):
        assert exported(PACKERS[packer](model)) == exported(model)
    assert zipfile.ZipFile(io.BytesIO(exported(zipped(ABS)))).namelist() == ["labels.txt"]


@pytest.mark.slow
def test_a_cost_file_belongs_to_the_member(bundle, write, command, refusal, tmp_path):
    costs = tmp_path / "costs.json"
    assert command("measure", bundle / "abs.tflite", "-o", costs, "--devices", "CPU").exit_code == 0
    assert json.loads(costs.read_text())["model_sha256"] == hashlib.sha256(ABS).hexdigest()
    for path in (bundle / "abs.tflite", write(ABS, "plain.tflite")):
        assert command("solve", path, "--costs", costs).exit_code == 0
    assert "another model" in refusal("solve", bundle / "inner.task", "--costs", costs)


@pytest.mark.slow
def test_a_member_can_be_resized(bundle):
    plan = tac_opt.solve(bundle / "abs.tflite", input_shapes={"input0": (3, 5, 5, 2)})
    assert plan.signatures[0].outputs[0].shape == [3, 5, 5, 2]


@pytest.mark.slow
def test_verify_runs_the_member(write, tmp_path):
    other = ABS.replace(read_model(write(ABS)).subgraphs[0].tensors[2].data.load(), b"\0\0\0A" * 2)
    path = write(litertlm_of([("a", ABS, MODEL_SECTION), ("b", other, MODEL_SECTION)]))
    tac_opt.solve(path / "a", output=tmp_path / "out")
    assert tac_opt.verify(path / "a", tmp_path / "out").ok
    assert not tac_opt.verify(path / "b", tmp_path / "out").ok


def test_translate_takes_a_container_from_a_pipe(bundle, write, command, refusal, tmp_path):
    plain = command("translate", input=ABS).stdout_bytes
    assert command("translate", input=PACKERS["task"](ABS)).stdout_bytes == plain
    assert "as in FILE/abs.tflite" in refusal("translate", input=bundle.read_bytes())
    assert tac_opt.run_tac(bundle / "abs.tflite", ["GPU", "CPU"], tmp_path / "out.tflite")
    assert (tmp_path / "out.tflite").read_bytes() == plain


@pytest.mark.slow
def test_seeded_damaged_containers_are_placed_or_refused(tmp_path):
    sources, ends = [("plain", ABS), ("with labels", zipped(NEG))], Counter()
    for seed in range(250):
        path, label = write_mutant(sources, seed, tmp_path / "trial", container_mutant)
        print(label)  # the last one shows if it fails
        ends[try_container(path, seed)] += 1
    assert min(ends[end] for end in ("refused", "solved", "exported")) > 10
