"""Bad MLIR gets one clear error, and neither a crash nor all the memory."""

import importlib.util
from collections import Counter

import pytest

from tac_opt.base import TimeLimitError
from tac_opt.export.translate import dialect, translation
from testkit.containers import task_of
from testkit.fuzz_mlir import mlir_mutant
from testkit.fuzz_trials import mlir_originals, one_converter, originals, try_mlir, write_mutant
from tests.resources import DETECTOR, require

pytestmark = pytest.mark.slow
RESOURCE = '#tf_type<tensor_proto : "0x00"> : tensor<!tf_type.resource>'
HUGE_RANK = """func.func @main(%x: tensor<4xf32>) -> tensor<?xf32> {
  %s = "tfl.pseudo_const"() {value = dense<1> : tensor<4294967296xi32>}
    : () -> tensor<4294967296xi32>
  %0 = "tfl.reshape"(%x, %s) : (tensor<4xf32>, tensor<4294967296xi32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}"""


@pytest.fixture(scope="module", autouse=True)
def _converter():
    require(importlib.util.find_spec("litert_converter"), "the mlir extra")
    with one_converter():
        yield


def returning(result, op, properties=""):
    return f"""func.func @main() -> {result} {{
      %0 = "{op}"() {properties} : () -> {result}
      return %0 : {result}
    }}"""


def filled(result):
    return returning(result, "tfl.pseudo_const", f"{{value = dense<1> : {result}}}")


CASES = {
    "has no dialect": returning("tensor<f32>", "RELU"),
    "constants take 40,000,000,000 bytes": filled("tensor<100000x100000xi32>"),
    "size 4,294,967,297": filled("tensor<4294967297x0xi32>"),
    "unable to grow": HUGE_RANK,
    "a resource is a constant": returning(
        "tensor<!tf_type.resource>", "tfl.pseudo_const", f"{{value = {RESOURCE}}}"
    ),
    "not UTF-8": filled("tensor<i32>") + '\nfunc.func @"\\FF"() { return }',
    "a container of models": task_of([("labels.txt", b"cat")]),
}


@pytest.mark.parametrize("cause", CASES)
def test_what_the_exporter_cannot_take_is_refused(command, cause):
    result = command("translate", "-input-mlir", input=CASES[cause])
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert "crashed" not in line


def test_seeded_damaged_modules_are_translated_or_refused(tmp_path):
    sources, ends = mlir_originals(originals([DETECTOR])), Counter()
    for seed in range(150):
        path, label = write_mutant(sources, seed, tmp_path / "trial", mlir_mutant)
        print(label)  # the last one shows if it fails
        ends[try_mlir(path, seed)] += 1
    assert min(ends["refused"], ends["exported"]) > 15
    assert not ends["converter crashed"]


def test_a_converter_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(dialect, "_SECONDS", 0.1)
    with pytest.raises(TimeLimitError, match="converting did not finish"):
        dialect.run_converter(exec, b"while True: pass", what="converting")


def test_the_size_limit_holds_for_a_pipe(command, monkeypatch):
    monkeypatch.setattr(translation, "MAX_INPUT_BYTES", 10)
    assert "<stdin>: too large" in command("translate", input=b"x" * 11).stderr
