"""A whole backend in one file. Its compiler takes every ABS at version 1, and nothing else."""

import json
from dataclasses import replace
from itertools import groupby

import pytest

import tac_opt
from tac_opt.backends import registry
from tac_opt.backends.backend import Backend, MarkKind
from tac_opt.backends.compiler import Compiler, Toolchain
from tac_opt.backends.marked_file import Stage
from tac_opt.backends.runtimes import COMPILED_MODEL
from tac_opt.placement import PartitionCap
from tac_opt.schemas.costs import Verdict
from tac_opt.schemas.plan import Compilation, Mark
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.graphs import chain

PROFILE = """
extends = "galaxy-s25"
default_devices = ["TOY", "CPU"]
[devices.TOY]
steering = "toy"
unsupported = ["NEG"]
speedup = 100
"""


def is_taken(op):
    return op.type == "ABS" and op.version == 1


class ToyCompiler(Compiler):
    name = source = "Toy compiler"
    chip = "toy-1"

    def judge(self, model):
        return [Verdict(refusal=None if is_taken(op) else "no") for _, op in model.all_ops()]

    def compile_plan(self, file, device, output, only_divides=False):
        ops = file.model.subgraphs[0].ops
        planned = [
            op.name for stage in file.stages[0] if stage.device != device for op in stage.ops
        ]
        left = [op.name for op in ops if not is_taken(op)]
        partitions = sum(taken for taken, _ in groupby(ops, is_taken))
        self.check_division(planned, left, file.partition_count(device), partitions)
        output.write_bytes(model_bytes(replace(file.model, description="compiled by the toy")))
        return Compilation(self.source, partitions)


class ToyToolchain(Toolchain):
    name, maker = "toy", "Toy"

    def compiler(self, chip, seconds, flag, **options):
        return ToyCompiler()

    def state(self):
        return "installed: in this file"

    def install(self, dialog, sdk):
        dialog.say("Nothing to fetch")


class Toy(Backend):
    name = "toy"
    runtimes = (COMPILED_MODEL,)
    mark_kinds = {"aged": MarkKind("aged op")}
    toolchain = ToyToolchain()

    def limits(self, slot):
        yield PartitionCap("the toy's two slots", slot.number, 2)

    def mark(self, file, device):
        for position, (home, ops) in enumerate(file.stages[0]):
            hidden = [op for op in ops if home != device.name and is_taken(op)]
            aged = [replace(op, version=2) if op in hidden else op for op in ops]
            file.stages[0][position] = Stage(home, aged)
            file.marks += [Mark("aged", 0, op.name, 0.25) for op in hidden]
        return not file.marks or "aged" in file.kinds

    def snippets(self, compilation):
        return {"C": f"toy_load(model, {compilation.partitions if compilation else 0});"}


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, Toy.name, None)  # so that it is removed again
    registry.register(Toy())
    (path := tmp_path / "toy.toml").write_text(PROFILE)
    return path


@pytest.fixture
def model(tmp_path):
    """The toy could run three stretches of it, of 3, 1 and 2 ops."""
    return chain(tmp_path, *"ABS ABS ABS NEG ABS NEG ABS ABS".split(), shape=(500_000,))


@pytest.mark.checks
def test_it_limits_marks_checks_and_compiles_a_plan(profile, model, tmp_path):
    file = tmp_path / "toy.tflite"
    plan = tac_opt.solve(model, profile=profile, deploy=file, compile=True)
    assert "".join(op.device[0] for op in plan.ops) == "TTTCCCTT"
    assert (plan.status, plan.cost.transfers) == ("optimal", 0.25)
    assert [(mark.kind, mark.name) for mark in plan.deploy.marks] == [("aged", "abs4")]
    assert [(check.device, check.passed) for check in plan.deploy.checks[-1:]] == [("NPU", True)]
    assert plan.deploy.compilation == Compilation("Toy compiler", 2)
    written = read_model(file)
    assert written.description == "compiled by the toy"
    assert [op.version for _, op in written.all_ops()] == [1, 1, 1, 1, 2, 1, 1, 1]
    assert tac_opt.verify(model, file).ok


def test_the_commands_know_it(profile, model, tmp_path, command):
    saved = tmp_path / "plan.json"
    flags = ["--profile", profile, "--deploy", tmp_path / "toy.tflite", "--json", saved]
    shown = " ".join(command("solve", model, *flags, "--compile", "-v").stdout.split())
    assert "Marks: 1 aged op" in shown
    assert "toy_load(model, 2);" in shown
    assert json.loads(saved.read_text())["deploy"]["accelerators"] == ["NPU", "CPU"]
    assert tac_opt.Plan.load(saved).deploy.marks[0].kind == "aged"
    assert "toy       installed: in this file" in command("toolchain", "list").stdout
    assert command("toolchain", "install", "toy").stdout == "Nothing to fetch\n"


def test_its_compiler_catches_a_file_without_its_marks(profile, model, tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "mark", lambda *_: True)
    with pytest.raises(tac_opt.TacOptError, match=r"takes or drops 1 op \('abs4'\)"):
        tac_opt.solve(model, profile=profile, deploy=tmp_path / "toy.tflite", compile=True)


def test_a_backend_that_nobody_registered_is_an_error(model):
    with pytest.raises(tac_opt.InputError, match=r"NPU\.steering: there is no 'toy'"):
        tac_opt.solve(model, overrides={"NPU.steering": "toy"})
