"""Puts one damaged file through the commands. Only the tool's own errors may come out."""

import re
import shlex
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest import mock

from click.testing import CliRunner

from tac_opt.base.isolation import NativeError, NativeTimeoutError, Worker
from tac_opt.cli import cli
from tac_opt.export.translate import translation
from tac_opt.graph.extraction import extract
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.fuzzing import mutant

PROFILES = ("galaxy-s25", "phone", "tac", "coral", "ethos-u55")
SMALL_BYTES = 200_000
EXCERPT_OPS = 6
MLIR_BYTES = 30_000
CONVERTER_SECONDS = 5


def originals(paths):
    """Small files whole, and from every file a few ops around each type of op that it has."""
    whole, excerpts = [], {}
    for path in paths:
        model = read_model(path)
        if path.stat().st_size < SMALL_BYTES:
            whole.append((path.stem, path.read_bytes()))
        for subgraph, op in model.all_ops():
            kind = (op.kind, op.inference_type)
            if kind not in excerpts and sum(t.nbytes for t in op.tensors if t.data) < SMALL_BYTES:
                first = max(0, op.index - EXCERPT_OPS // 2)
                ops = model.subgraphs[subgraph].ops[first : first + EXCERPT_OPS]
                excerpts[kind] = (f"{path.stem} at {op.kind}", _excerpt(model, ops))
    return whole + list(excerpts.values())


def _excerpt(model, ops):
    ops = [op for op in ops if not op.is_weight_op]
    read = {tensor for op in ops for tensor in op.operands}
    return model_bytes(extract(model, ops, [t for op in ops for t in op.outputs if t not in read]))


def write_mutant(sources, seed, folder, mutate=mutant):
    """Returns the file, and a label that says how it was made."""
    random = Random(seed)
    name, content = random.choice(sources)
    content, changes = mutate(content, random)
    # A new file each time, because the last one may still be mapped.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "mutant").write_bytes(content)
    return folder / "mutant", f"seed {seed}: {name}: {', '.join(changes)}"


def run_quietly(*arguments):
    """The command's exit code. A traceback, a warning or an unexplained failure raises."""
    return _run(*arguments).exit_code


def _run(*arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = CliRunner().invoke(cli, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code in (0, 1) or result.stderr.startswith("error: "), result.output
    assert "Traceback" not in result.stderr
    return result


def try_commands(path, seed, folder=None):
    """Says how far the model got."""
    random, folder = Random(f"commands {seed}"), folder or path.parent
    flags = ["--profile", PROFILES[seed % len(PROFILES)], "--json", folder / "plan.json"]
    if random.random() < 0.2 and run_quietly("ops", path):
        return "refused"
    if random.random() < 0.2:
        flags += ["--html", folder / "page.html", "--model-explorer", folder / "nodes"]
    if random.random() < 0.2:
        flags.append("--lossy-rewrites")
    if exported := random.random() < 0.4:
        flags += ["-o", folder / "out"]
    deployed = [folder / "deployed.tflite"] * (seed % 3 == 0)
    for file in deployed:
        flags += ["--deploy", file, "--pin", f"index:{seed % 4}=CPU"]
    if run_quietly("explain" if random.random() < 0.1 else "solve", path, *flags):
        return "refused"
    for written in [*deployed, *((folder / "out").glob("*.tflite") if exported else ())]:
        read_model(written)
    return "exported" if exported else "solved"


def _is_one_line(result):
    return result.stderr.removesuffix("\n").isprintable()


def try_container(path, seed):
    """Like `try_commands`. If the error shows how to choose a member, that advice must work."""
    result = _run("ops", path)
    assert not result.exit_code or _is_one_line(result), result.stderr
    if "; choose one by its path" not in result.stderr:
        return "refused" if result.exit_code else try_commands(path, seed)
    (member,) = shlex.split(result.stderr.partition("; choose one by its path, as in ")[2])
    result = _run("ops", member)
    assert "has no member" not in result.stderr, result.stderr
    return "refused" if result.exit_code else try_commands(member, seed, path.parent)


@contextmanager
def one_converter():
    """Lets all trials share the converter's process, which is slow to start."""

    def call(function, *arguments, what):
        try:
            return worker.call(function, *arguments)
        except NativeTimeoutError as error:
            raise AssertionError(f"{what}: {error}") from None
        except NativeError as error:
            # A signal is the converter's own fault, but an exception is for our code to handle.
            if re.search(r"exit code 1\): [\w.]+(Error|Exception)", str(error)):
                raise AssertionError(f"{what}: {error}") from None
            raise

    with (
        Worker(CONVERTER_SECONDS, "the converter") as worker,
        mock.patch.object(translation, "run_converter", call),
    ):
        yield


def mlir_originals(sources):
    """The small models that the dialect can express, inlined and with their functions kept."""
    modules = []
    with TemporaryDirectory() as folder:
        for number, (name, content) in enumerate(sources):
            if len(content) < MLIR_BYTES:
                path = Path(folder, str(number))
                path.write_bytes(content)
                result = _run("translate", path, "-output-mlir", f"-inline-subgraphs={number % 2}")
                modules += [] if result.exit_code else [(name, result.stdout_bytes)]
    return modules


def try_mlir(path, seed):
    """Says how far the module got. A crash of the converter is an error like any other."""
    output, to_mlir = path.with_name("out"), Random(f"commands {seed}").random() < 0.2
    result = _run("translate", path, "-input-mlir", f"-output-mlir={to_mlir}", "-o", output)
    if result.exit_code:
        assert _is_one_line(result), result.stderr
        assert not output.exists()
        return "converter crashed" if "the converter crashed" in result.stderr else "refused"
    if not to_mlir:
        read_model(output)
    return "exported"
