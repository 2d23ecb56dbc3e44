"""Vela, Arm's compiler, which says what an Ethos-U runs and in how many cycles."""

import csv
import importlib.util
import re
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from tac_opt.base import InputError, suggest
from tac_opt.base.isolation import NativeError
from tac_opt.compilers.compiler import CompileError, Compiler, save_numbered
from tac_opt.model import Model
from tac_opt.schemas.costs import Verdict

HOW_TO_INSTALL = "in a clone, pip install '.[vela]'"
_REFUSAL = re.compile(r"^Warning \(.*ofm: 't(\d+)'\nReason: (.+)", re.MULTILINE)
_FATAL = re.compile(r"Error: \S+ 't(\d+)' .*\n - (.+)")
_TENSOR_MENTION = re.compile(r" ?\(t\d+[^)]*\)")


def installed_version() -> str | None:
    return version("ethos-u-vela") if importlib.util.find_spec("ethosu") else None


class Vela(Compiler):
    name = "Vela"

    def __init__(self, accelerator: str, megahertz: float, seconds: float) -> None:
        """`seconds` is the limit for each op, which the ops of a model pool."""
        if (release := installed_version()) is None:
            raise InputError(f"--vela needs Arm's compiler; {HOW_TO_INSTALL}")
        features = importlib.import_module("ethosu.vela.architecture_features")
        if accelerator.lower() not in (known := features.Accelerator.member_list()):
            raise InputError(
                f"--accelerator-config: Vela has no {accelerator}; {suggest(accelerator, known)}"
            )
        self.chip, self._megahertz, self._seconds = accelerator.lower(), megahertz, seconds
        self.source = f"Vela {release} estimates for {self.chip} at {megahertz:g} MHz"

    def judge(self, model: Model) -> list[Verdict]:
        log, tables = self._compile(model)
        reasons = {int(n): _TENSOR_MENTION.sub("", why) for n, why in _REFUSAL.findall(log)}
        cycles: Counter[int] = Counter()
        try:
            positions = {row["id"]: int(row["ext_key"]) for row in tables["source"]}
            for row in tables["perf"]:
                position = positions[row["source_id"]]
                cycles[position] += int(row["op_cycles"])
                if row["operator"] == "Passthrough":
                    reasons.setdefault(position, "it stays on the CPU")
        except (KeyError, ValueError, TypeError) as error:
            raise NativeError(f"cannot read Vela's tables ({error!r}); use Vela 5.2") from None
        return [
            Verdict(refusal=f"Vela: {reasons[position]}")
            if position in reasons
            else Verdict(cycles[position] / self._megahertz)
            for position in range(len(model.subgraphs[0].ops))
        ]

    def _compile(self, model: Model) -> tuple[str, dict[str, list[dict[str, str]]]]:
        """The log, and the tables of the debug database, which Vela writes only if it succeeds."""
        with tempfile.TemporaryDirectory() as folder:
            save_numbered(model, Path(folder, "model.tflite"))
            command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir", "."]
            command += ["--accelerator-config", self.chip]
            command += ["--enable-debug-db", "--verbose-performance"]
            done = self.run(command, Path(folder), self._seconds * len(model.subgraphs[0].ops))
            log = f"{done.out}\n{done.err}"
            try:
                database = ElementTree.parse(Path(folder, "model_debug.xml")).getroot()
            except (OSError, ElementTree.ParseError):
                if fatal := _FATAL.search(log):
                    raise CompileError(fatal[2], int(fatal[1])) from None
                raise CompileError([done.ending, *re.findall(r"Error: (.+)", log)][-1]) from None
        return log, {
            table.get("name", ""): list(csv.DictReader((table.text or "").strip().splitlines()))
            for table in database
        }
