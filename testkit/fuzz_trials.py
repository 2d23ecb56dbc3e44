"""Puts one damaged model through the commands. Only the tool's own errors may come out."""

import shutil
import warnings
from random import Random

from click.testing import CliRunner

from tac_opt.cli import cli
from tac_opt.graph.extraction import extract
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.fuzzing import mutant

PROFILES = ("phone", "tac", "coral", "ethos-u55")
SMALL_BYTES = 200_000
EXCERPT_OPS = 6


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


def write_mutant(sources, seed, folder):
    """Returns the file, and a label that says how it was made."""
    random = Random(seed)
    name, content = random.choice(sources)
    content, changes = mutant(content, random)
    # A new file each time, because the last one may still be mapped.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "bad.tflite").write_bytes(content)
    return folder / "bad.tflite", f"seed {seed}: {name}: {', '.join(changes)}"


def run_quietly(*arguments):
    """The command's exit code. A traceback, a warning or an unexplained failure raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = CliRunner().invoke(cli, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code in (0, 1) or result.stderr.startswith("error: "), result.output
    assert "Traceback" not in result.stderr
    return result.exit_code


def try_commands(path, seed):
    """Says how far the model got."""
    random, folder = Random(f"commands {seed}"), path.parent
    flags = ["--profile", PROFILES[seed % len(PROFILES)], "--json", folder / "plan.json"]
    if random.random() < 0.2 and run_quietly("ops", path):
        return "refused"
    if random.random() < 0.2:
        flags += ["--html", folder / "page.html", "--model-explorer", folder / "nodes"]
    if random.random() < 0.2:
        flags.append("--lossy-rewrites")
    if exported := random.random() < 0.4:
        flags += ["-o", folder / "out"]
    if run_quietly("explain" if random.random() < 0.1 else "solve", path, *flags):
        return "refused"
    if exported:
        for written in (folder / "out").glob("*.tflite"):
            read_model(written)
    return "exported" if exported else "solved"
