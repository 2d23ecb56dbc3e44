"""Judges a deployed file by Qualcomm's real compiler."""

import tempfile
from collections import Counter
from pathlib import Path

from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm, ops_by_subgraph
from tac_opt.backends.qualcomm.installation import installed_toolchain
from tac_opt.base.isolation import NativeError
from tac_opt.model import COMPOSITE
from tac_opt.planner.pipeline import Outcome
from tac_opt.tflite import dispatch
from tac_opt.tflite.reader import read_model
from testkit.differential.trial import FAILS, NOT_FOLLOWED, Trial

_SECONDS = 30  # to divide a model; it has 20 times that to compile


def on_the_npu(trial: Trial) -> tuple[str, str] | None:
    return compiler_fault(trial.outcome, trial.file)


def compiler_fault(outcome: Outcome, file: Path) -> tuple[str, str] | None:
    """None if it compiles the file, makes the planned partitions, and leaves just the other ops."""
    compiler = Qualcomm(installed_toolchain(), DEFAULT_CHIP, _SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        try:
            graphs = ops_by_subgraph(compiler.compile(read_model(file), Path(folder)))
        except NativeError as error:
            return FAILS, str(error)
    stages = [stage for graph in outcome.file.stages for stage in graph]
    kept = [op for stage in stages if stage.device != "NPU" for op in stage.ops]
    found = [op for ops in graphs for op in ops]
    left = Counter(name for code, name in found if code != dispatch.CUSTOM_CODE)
    planned, partitions = Counter(op.name for op in kept), len(found) - left.total()
    inlined = Counter(op.name for op in kept if op.type == COMPOSITE)  # or not, as it likes
    refused, taken = left - planned, planned - left - inlined
    if refused or taken:
        return NOT_FOLLOWED, f"it refuses {[*refused]}, and takes {[*taken]}"
    if partitions != (wanted := sum(stage.device == "NPU" for stage in stages)):
        return NOT_FOLLOWED, f"it makes {partitions} partitions, not {wanted}"
    return None
