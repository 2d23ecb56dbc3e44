"""Gives whole files to LiteRT's GPU accelerator and Qualcomm's compiler."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.backends.claims import takes
from tac_opt.backends.gpu.claims import classic_gpu
from tac_opt.backends.partitioner import Delegate, delegate_in_turn
from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm
from tac_opt.backends.qualcomm.installation import installed_toolchain
from tac_opt.base import Array
from tac_opt.base.isolation import NativeError, run_isolated
from tac_opt.graph.dataflow import trace
from tac_opt.graph.extraction import extract
from tac_opt.graph.op_types import PRODUCTS
from tac_opt.planner.document.advice import arithmetic_shares
from tac_opt.runtime.engines import GpuModel, native_log
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.true_shapes import read_sized_model
from tac_opt.tflite.reader import read_model

_SECONDS = 900


class Taken(NamedTuple):
    """What a real tool makes of a file's first subgraph."""

    ops: int
    of: int
    partitions: int

    @property
    def is_whole(self) -> bool:
        return self.ops == self.of and self.partitions == 1


def sample_inputs(path: Path) -> list[Array]:
    """Integers are 0 to 99, as token numbers, unless a name says that they are a mask."""
    random, values = np.random.default_rng(0), []
    for tensor in read_model(path).subgraphs[0].inputs:
        if tensor.dtype.startswith("float"):
            values.append(random.uniform(0, 1, tensor.shape).astype(tensor.dtype))
        else:
            most = 2 if re.search("mask|type|args_[12]", tensor.name) else 100
            values.append(random.integers(0, most, tensor.shape).astype(tensor.dtype))
    return values


def peak_error(expected: list[Array], actual: list[Array]) -> float:
    """The largest difference in any output, as a share of that output's peak."""
    errors = []
    for wanted, given in zip(expected, actual, strict=True):
        a, b = wanted.astype(float).ravel(), given.ravel()
        peak = np.abs(a[np.isfinite(a)]).max(initial=0) or 1
        errors.append(np.abs(a[a != b] - b[a != b]).max(initial=0) / peak)
    return float(np.max(errors))


def cpu_outputs(path: Path, inputs: list[Array]) -> list[Array]:
    """In the order of the first subgraph, which is the accelerator's."""
    return CpuModel(path)(inputs)


def gpu_outputs(path: Path, inputs: list[Array]) -> list[Array]:
    """With the GPU alone, so it fails unless the accelerator takes every op."""
    return run_isolated(_run_on_gpu, path, inputs, seconds=_SECONDS)


def _run_on_gpu(path: Path, inputs: list[Array]) -> list[Array]:
    return GpuModel(path)(inputs)


def gpu_takes(path: Path) -> Taken:
    """With the CPU to fall back on. A file that it cannot compile counts as none taken."""
    count = len(read_model(path).subgraphs[0].ops)
    try:
        log = run_isolated(_gpu_log, path, seconds=_SECONDS)
    except NativeError:
        log = None
    if log is None or "No operations will run on the GPU" in log:
        return Taken(0, count, 0)
    split = re.search(r"(\d+) operations will run on the GPU", log)
    return Taken(int(split[1]) if split else count, count, 1)


def _gpu_log(path: Path) -> str | None:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator

    with native_log() as log:
        try:
            CompiledModel.from_file(str(path), HardwareAccelerator.GPU | HardwareAccelerator.CPU)
        except RuntimeError:
            return None
        return log()


def npu_takes(path: Path, step: str = "partition") -> tuple[Taken, float]:
    """Also the share of the arithmetic that it takes. The step `apply` compiles too."""
    model = read_model(path)
    piece = extract(model, model.subgraphs[0].ops, model.subgraphs[0].outputs)
    _, left, partitions = Qualcomm(installed_toolchain(), DEFAULT_CHIP, _SECONDS).convert(
        piece, step
    )
    ops = piece.subgraphs[0].ops
    taken = np.array([f"t{number}" not in left for number in range(len(ops))])
    return Taken(int(taken.sum()), len(ops), partitions), float(arithmetic_shares(ops)[taken].sum())


def classic_takes(path: Path) -> bool:
    """Whether the classic delegate's rules put every op in one partition, but for those that only
    prepare integer inputs: before any product, and apart from any float input."""
    flow, gpu = trace(read_sized_model(path, {})), classic_gpu()
    inputs = {t for graph in flow.model.subgraphs for t in graph.inputs if t.dtype == "float32"}
    for ops in flow.subgraphs:
        needs = {number: flow.predecessors[number] for number in ops}
        claimed = {number for number in ops if takes(gpu, flow.ops[number])}
        (taken,), work = delegate_in_turn(needs, [Delegate(claimed, 1)]), set()
        for number in ops:
            is_work = flow.ops[number].type in PRODUCTS or inputs & {*flow.ops[number].operands}
            if is_work or work.intersection(needs[number]):
                work.add(number)
        if not work.issubset(taken):
            return False
    return True
