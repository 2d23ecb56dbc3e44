"""Qualcomm's compiler for the Hexagon NPU, behind LiteRT's plug-in. It gives no times."""

import os
import re
import shutil
import struct
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tac_opt.backends.compiler import CompileError, Compiler, Emulator, save_numbered
from tac_opt.backends.marked_file import MarkedFile
from tac_opt.backends.qualcomm.installation import EMULATOR_PARTS, HOW_TO_INSTALL, CompilerFolder
from tac_opt.base import MIB, InputError
from tac_opt.base.files import mapped
from tac_opt.base.isolation import NativeError
from tac_opt.base.processes import Exit
from tac_opt.graph.extraction import extract, weight_bytes
from tac_opt.graph.op_signature import form_key
from tac_opt.model import COMPOSITE, Model, Op
from tac_opt.schemas.costs import Verdict
from tac_opt.schemas.plan import Compilation
from tac_opt.tflite import dispatch
from tac_opt.tflite.archive import append_archive
from tac_opt.tflite.schema import generated
from tac_opt.tflite.writer import write_model

DEFAULT_CHIP = "SM8750"  # the Galaxy S25's
_INPUT, _OUTPUT = "model.tflite", "out.tflite"
_MAX_ASKED_ALONE = 30
_COMPILING_FACTOR = 20  # on the time limit
# It divides a model at once, but takes about a second to compile each of these.
_OPS_A_SECOND, _BYTES_A_SECOND = 250, 12 * MIB
_SLOW_SECONDS = 6
# The validator prints its reasons on standard output, before the name of a node. The plug-in says
# on standard error which op that node came from.
_VALIDATOR = re.compile(r"Failed to validate op (\S+) with")
_REFUSED = re.compile(
    r"validation failed: '(?P<node>\S+)'.*?LiteRT Op #(?P<op>\d+) |LiteRT Op #(?P<lacked>\d+) ",
    re.DOTALL,
)
_ERROR = re.compile(r"\[ ERROR \] +(?:<E> +)?(?:\[\d+\] )?([^<\s].+)")
_PLUGIN_ERROR = re.compile(r"^ERROR: \[[^\]]*\] *(?!ERROR)(\S.*)", re.MULTILINE)
_MISSING_LIBRARY = re.compile(r"\S+: (?:cannot open shared object file|version `.*' not found)")
_SILENT = "it gives no reason"
_NOISE = re.compile(r"validateOpConfig|validateNativeOps|Op specific validation")


class Converted(NamedTuple):
    run: Exit
    left: set[str]  # the names of the first subgraph's ops that stay on the CPU
    partitions: int  # of that subgraph


class Qualcomm(Compiler):
    name = "Qualcomm's compiler"
    takes_recent_layers = True

    def __init__(self, toolchain: CompilerFolder, chip: str, seconds: float) -> None:
        """`seconds` is the limit for dividing a model."""
        self._toolchain, self.chip, self._seconds = toolchain, chip.strip().upper(), seconds
        self.source = f"Qualcomm's compiler for {self.chip}, {toolchain.describe()}"

    def model_failure(self, model: Model) -> str | None:
        try:
            self.convert(model, "partition")
        except CompileError as error:
            if error.is_crash:
                raise NativeError(
                    f"{self.name} cannot read the model: {error}; solve without it, by the rules"
                ) from None
            return f"{self.name} fails on the whole model: {error}"
        return None

    def judge(self, model: Model) -> list[Verdict]:
        """It compiles what it takes, since its validator passes some ops that then fail."""
        ops = model.subgraphs[0].ops
        done, left, _ = self.convert(model, "partition")
        reasons, asked_alone = _reasons(done, ops), dict[str, str]()
        verdicts = [Verdict()] * len(ops)
        for position, op in enumerate(ops):
            if f"t{position}" in left or not op.outputs or op.kind == "DISPATCH_OP":
                key = form_key(op)
                is_unexplained = position not in reasons and key not in asked_alone
                if is_unexplained and len(asked_alone) < _MAX_ASKED_ALONE:
                    asked_alone[key] = self._reason(model, op)
                reason = reasons.get(position) or asked_alone.get(key, _SILENT)
                verdicts[position] = Verdict(refusal=f"{self.name}: {reason}")
        if Verdict() in verdicts:
            self.convert(model)
        return verdicts

    def convert(self, model: Model, step: str = "apply") -> Converted:
        """The step `partition` only divides the model. `apply` compiles its partitions too."""
        with tempfile.TemporaryDirectory() as folder:
            save_numbered(model, Path(folder, _INPUT))
            done = self._apply(Path(folder), step)
            ops = ops_by_subgraph(Path(folder, _OUTPUT))[0]
        left = [name for code, name in ops if code != dispatch.CUSTOM_CODE]
        return Converted(done, set(left), len(ops) - len(left))

    def is_slow_on(self, model: Model) -> bool:
        ops = [op for _, op in model.all_ops()]
        seconds = len(ops) / _OPS_A_SECOND + weight_bytes(ops) / _BYTES_A_SECOND
        return seconds > _SLOW_SECONDS

    def emulator(self) -> Emulator:
        from tac_opt.backends.qualcomm.emulator import HexagonEmulator

        if not self._toolchain.can_emulate:
            raise InputError(f"the toolchain lacks {EMULATOR_PARTS}; run: {HOW_TO_INSTALL}")
        return HexagonEmulator(self._toolchain, self.chip, self.compile)

    def compile_plan(
        self, file: MarkedFile, device: str, output: Path, only_divides: bool = False
    ) -> Compilation:
        """It drops the files that are zipped to a model's end, so they go on afterwards."""
        step = "partition" if only_divides else "apply"
        compiled = self.compile(replace(file.model, archive=None), output.parent, step)
        # The plug-in may inline a composite, which renumbers subgraphs, so all count together.
        found = [op for ops in ops_by_subgraph(compiled) for op in ops]
        left = [name for code, name in found if code != dispatch.CUSTOM_CODE]
        stays = [op for stage in chain(*file.stages) if stage.device != device for op in stage.ops]
        inlined = Counter(op.name for op in stays if op.type == COMPOSITE)
        names = Counter(op.name for op in stays)
        names -= inlined & (names - Counter(left))
        planned = file.partition_count(device)
        self.check_division([*names.elements()], left, planned, len(found) - len(left))
        shutil.move(compiled, output)
        if file.model.archive is not None:
            with output.open("r+b") as written:
                written.seek(0, 2)
                append_archive(file.model.archive, written)
        return Compilation(self.source, planned)

    def compile(self, model: Model, folder: Path, step: str = "apply") -> Path:
        """The compiled file, which is written to the folder."""
        with (folder / _INPUT).open("wb") as file:
            write_model(model, file)
        self._apply(folder, step)
        return folder / _OUTPUT

    def _apply(self, folder: Path, step: str) -> Exit:
        toolchain = self._toolchain
        command = [str(toolchain.program), f"--cmd={step}", f"--libs={toolchain.plugins}"]
        command += ["--soc_manufacturer=Qualcomm", f"--soc_model={self.chip}"]
        command += [f"--model={_INPUT}", f"--o={_OUTPUT}", "--qualcomm_log_level=error"]
        paths = [str(toolchain.libraries.resolve()), os.environ.get("LD_LIBRARY_PATH")]
        env = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}
        seconds = self._seconds * (_COMPILING_FACTOR if step == "apply" else 1)
        done = self.run(command, folder, seconds, env)
        if "Unexpected SoC model" in done.err:
            raise InputError(f"--chip: {self.name} knows no {self.chip}; name one like SM8650")
        if done.code:
            raise CompileError(_first_error(done), is_crash=done.code < 0)
        return done

    def _reason(self, model: Model, op: Op) -> str:
        """The plug-in's own refusals name no op, so it is asked about one."""
        done = self.convert(extract(model, [op], op.outputs), "partition").run
        found = re.findall(r"^ERROR: \[Qnn\] (.+)", done.err, re.MULTILINE)
        return str(found[0]).rstrip(".") if found else _SILENT


def ops_by_subgraph(compiled: Path) -> list[list[tuple[str, str]]]:
    """Each op's custom code and name, since some refusals have no line in the log. Our own reader
    is too strict for this file, which has lost the layout of sparse weights."""

    def described(graph: Any, op: Any) -> tuple[str, str]:
        code = model.OperatorCodes(op.OpcodeIndex()).CustomCode()
        name = graph.Tensors(op.Outputs(0)).Name() if op.OutputsLength() else None
        return (code or b"").decode(errors="replace"), (name or b"").decode(errors="replace")

    try:
        model = generated.Model.GetRootAs(mapped(compiled), 0)
        graphs = [model.Subgraphs(n) for n in range(max(model.SubgraphsLength(), 1))]
        found, bodies = [], 0
        for graph in graphs:
            ops = [graph.Operators(n) for n in range(graph.OperatorsLength())]
            found.append([described(graph, op) for op in ops])
            # A partition that is not compiled yet has no options, and its body is a last subgraph.
            bare = (n for n, op in enumerate(ops) if op.CustomOptionsIsNone())
            bodies += sum(found[-1][n][0] == dispatch.CUSTOM_CODE for n in bare)
        return found[: max(len(found) - bodies, 1)]
    except (OSError, AttributeError, TypeError, ValueError, struct.error):
        raise CompileError("it writes no model that can be read") from None


def _first_error(done: Exit) -> str:
    if done.code < 0:
        return done.ending
    errors = _MISSING_LIBRARY.findall(done.err) or _PLUGIN_ERROR.findall(done.err)
    return str((errors or [done.ending])[0]).rstrip(".")


def _reasons(done: Exit, ops: list[Op]) -> dict[int, str]:
    parts = _VALIDATOR.split(done.out)
    by_node = dict(zip(parts[1::2], parts[::2], strict=False))
    reasons = {}
    for found in _REFUSED.finditer(done.err):
        if (position := int(found["op"] or found["lacked"])) >= len(ops):
            continue
        op, errors = ops[position], _ERROR.findall(by_node.get(found["node"], ""))
        lines = [line for line in errors if not _NOISE.search(line)]
        if found["lacked"]:
            reasons[position] = f"it has no {op.kind}"
        elif lines and not lines[0].startswith("Unsupported input/output datatypes"):
            reasons[position] = re.sub("^has ", "a tensor has ", lines[0].strip().rstrip("."))
        else:
            fused = " with this activation" * bool(op.activation)
            sides = (dict.fromkeys(t.dtype for t in side) for side in (op.operands, op.outputs))
            source, result = map(", ".join, sides)
            reasons[position] = f"it has no {op.kind}{fused} from {source} to {result}"
    return reasons
