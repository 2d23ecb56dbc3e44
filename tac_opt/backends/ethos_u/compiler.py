"""Vela, Arm's compiler, which says what an Ethos-U runs and in how many cycles."""

import csv
import importlib.util
import re
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tac_opt.backends.compiler import CompileError, Compiler, Dialog, Toolchain, save_numbered
from tac_opt.backends.ethos_u.disguise import NPU_OP, Disguise
from tac_opt.backends.marked_file import MarkedFile
from tac_opt.base import InputError, suggest
from tac_opt.base.isolation import NativeError
from tac_opt.model import Model
from tac_opt.schemas.costs import Verdict
from tac_opt.schemas.plan import Compilation
from tac_opt.tflite.reader import parse_unchecked
from tac_opt.tflite.tables import MalformedError
from tac_opt.tflite.writer import write_model

DEFAULT_ACCELERATOR = "ethos-u55-128"
HOW_TO_INSTALL = "in a clone, pip install '.[vela]'"
_REFUSAL = re.compile(r"^Warning \(.*ofm: 't(\d+)'\nReason: (.+)", re.MULTILINE)
_FATAL = re.compile(r"Error: \S+ 't(\d+)' .*\n - (.+)")
_TENSOR_MENTION = re.compile(r" ?\(t\d+[^)]*\)")


class Compiled(NamedTuple):
    model: Model
    sram_bytes: int
    flash_bytes: int  # or DRAM, on an NPU that keeps its weights there


def installed_version() -> str | None:
    return version("ethos-u-vela") if importlib.util.find_spec("ethosu") else None


class Vela(Compiler):
    name = "Vela"

    def __init__(
        self, accelerator: str, megahertz: float, seconds: float, flag: str = "--vela"
    ) -> None:
        """`seconds` is the limit for each op, which the ops of a model pool."""
        if (release := installed_version()) is None:
            raise InputError(f"{flag} needs Arm's compiler; {HOW_TO_INSTALL}")
        features = importlib.import_module("ethosu.vela.architecture_features")
        if accelerator.lower() not in (known := features.Accelerator.member_list()):
            where = "--accelerator-config" if flag == "--vela" else "the NPU's `chip`"
            raise InputError(f"{where}: Vela has no {accelerator}; {suggest(accelerator, known)}")
        self.chip, self._megahertz, self._seconds = accelerator.lower(), megahertz, seconds
        self._release = release
        self.source = f"Vela {release} estimates for {self.chip} at {megahertz:g} MHz"

    def judge(self, model: Model) -> list[Verdict]:
        with tempfile.TemporaryDirectory() as folder:
            save_numbered(model, Path(folder, "model.tflite"))
            log, database = self._run(model, Path(folder))
        tables = {t.get("name"): (t.text or "").strip().splitlines() for t in database}
        reasons = {int(n): _TENSOR_MENTION.sub("", why) for n, why in _REFUSAL.findall(log)}
        cycles: Counter[int] = Counter()
        try:
            positions = {row["id"]: int(row["ext_key"]) for row in csv.DictReader(tables["source"])}
            for row in csv.DictReader(tables["perf"]):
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

    def compile_plan(
        self, file: MarkedFile, device: str, output: Path, only_divides: bool = False
    ) -> Compilation:
        if any(op.custom_code == NPU_OP for _, op in file.model.all_ops()):
            raise InputError(
                "--compile: Vela has compiled this model already; solve it as it was before"
            )
        disguise = Disguise(file.model, file.stages[0], device)
        compiled = self.compile(disguise.model, output.parent)
        planned = file.partition_count(device)
        left, partitions = disguise.leftovers(compiled.model)
        self.check_division([], left, planned, partitions)
        with output.open("wb") as written:
            write_model(disguise.restored(compiled.model), written)
        source = f"Vela {self._release} for {self.chip}"
        return Compilation(source, planned, compiled.sram_bytes, compiled.flash_bytes)

    def compile(self, model: Model, folder: Path) -> Compiled:
        """Its files stay in the folder."""
        with (folder / "model.tflite").open("wb") as file:
            write_model(model, file)
        self._run(model, folder)
        try:
            with next(folder.glob("model_summary_*.csv")).open() as file:
                (summary,) = csv.DictReader(file)
            used = {key: float(kib) * 1024 for key, kib in summary.items() if "memory_used" in key}
            sram = used.pop("sram_memory_used")
            # Vela may join pieces of a tensor in several partitions, which our checks would refuse.
            compiled = parse_unchecked(memoryview((folder / "model_vela.tflite").read_bytes()))
        except (OSError, StopIteration, KeyError, ValueError, MalformedError) as error:
            raise NativeError(f"cannot read Vela's result ({error!r}); use Vela 5.2") from None
        return Compiled(compiled, round(sram), round(sum(used.values())))

    def _run(self, model: Model, folder: Path) -> tuple[str, ElementTree.Element]:
        """The log, and the debug database, which Vela writes only if it succeeds."""
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir", "."]
        command += ["--accelerator-config", self.chip]
        command += ["--enable-debug-db", "--verbose-performance"]
        done = self.run(command, folder, self._seconds * len(model.subgraphs[0].ops))
        log = f"{done.out}\n{done.err}"
        try:
            return log, ElementTree.parse(folder / "model_debug.xml").getroot()
        except (OSError, ElementTree.ParseError):
            if fatal := _FATAL.search(log):
                raise CompileError(fatal[2], int(fatal[1])) from None
            raise CompileError([done.ending, *re.findall(r"Error: (.+)", log)][-1]) from None


class VelaToolchain(Toolchain):
    name, maker, gives_times = "vela", "Vela", True

    def compiler(self, chip: str | None, seconds: float, flag: str, **options: float) -> Vela:
        return Vela(chip or DEFAULT_ACCELERATOR, options.get("megahertz", 500), seconds, flag)

    def state(self) -> str:
        release = installed_version()
        return f"installed: Vela {release}" if release else f"not installed: {HOW_TO_INSTALL}"

    def install(self, dialog: Dialog, sdk: str | None) -> None:
        raise InputError(f"Vela is a Python package; {HOW_TO_INSTALL}")
