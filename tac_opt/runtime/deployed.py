"""A deployed file, as a plan with one function for each entry point."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from tac_opt.base import Array, InputError, PathLike
from tac_opt.base.files import split_at_file
from tac_opt.graph.entry_points import signature_ports
from tac_opt.model import FLOAT, Model
from tac_opt.runtime.engines import DeviceUnavailable, GpuModel
from tac_opt.runtime.litert import CpuModel, read_source
from tac_opt.schemas.plan import Cost, Plan, PlannedFunction, plan_file
from tac_opt.schemas.precision import GpuPrecision
from tac_opt.schemas.stamp import read_stamp
from tac_opt.tflite import dispatch
from tac_opt.tflite.source import model_source

_COMPILED_OPS = (dispatch.CUSTOM_CODE, "ethos-u")


def is_deployed_file(path: PathLike) -> bool:
    """Rather than an exported folder. It may be a container, or lead into one."""
    is_missing = not os.path.lexists(path) and Path(path).suffix.lower() == ".tflite"
    return is_missing or os.path.isfile(split_at_file(path)[0])  # noqa: PTH113 (never raises)


def stored_precision(path: PathLike) -> GpuPrecision:
    """What a deployed file or an export asks of the GPU."""
    if is_deployed_file(path):
        return read_stamp(read_source(model_source(path), str(path)).description, str(path))[-1]
    report = Plan.load(plan_file(path)).float16
    return report.gpu_precision if report else "float16"


class DeployedFile:
    """All entry points share one interpreter, and so their state."""

    def __init__(self, path: PathLike, threads: int = 1) -> None:
        self.label, self._threads = str(path), threads
        self.source = model_source(path)
        self.model = read_source(self.source, self.label)
        if any(op.custom_code in _COMPILED_OPS for _, op in self.model.all_ops()):
            raise InputError(
                f"{path} is compiled for an NPU, and runs only there; "
                "deploy without --compile to check the file here"
            )
        self.plan = self._plan(self.model, Path(path).name)

    def _plan(self, model: Model, name: str) -> Plan:
        accelerators, totals, unit, _ = read_stamp(model.description, self.label)
        signatures = signature_ports(model)
        functions = [
            PlannedFunction(
                name=signature.key,
                interface_name=f"func_{number}",
                subgraph=signature.subgraph,
                device=accelerators[0],
                inference_type=FLOAT,
                partition=number,
                ops=[],
                cost=totals[number] if number < len(totals) else 0.0,
                overhead=0.0,
                inputs=[port.id for port in signature.inputs],
                outputs=[port.id for port in signature.outputs],
                constants=[],
                custom_options=None,
            )
            for number, signature in enumerate(signatures)
        ]
        total = sum(totals)
        return Plan(
            model=name,
            profile="",
            devices=accelerators,
            status="feasible",
            unit=unit,
            cost=Cost(total, total, 0, 0, 0),
            lower_bound=0,
            measured=0,
            partitions={},
            baselines={},
            ops=[],
            functions=functions,
            signatures=signatures,
            constants=[],
            state=[],
            rules=[],
            notes=[],
            warnings=[],
        )

    def on_cpu(self, function: PlannedFunction) -> Callable[[Sequence[Array]], list[Array]]:
        entry = self.model.entries()[function.partition]
        return lambda inputs: list(
            self._cpu.call(entry, dict(zip(entry.inputs, inputs, strict=True))).values()
        )

    def on_gpu(self, function: PlannedFunction) -> Callable[[Sequence[Array]], list[Array]]:
        """With the CPU for the rest, as the app asks."""
        gpu, entry = self._gpu, self.model.entries()[function.partition]
        graph, keys = self.model.subgraphs[entry.subgraph], [s.key for s in self.model.signatures]

        def run(inputs: Sequence[Array]) -> list[Array]:
            """`CompiledModel` orders ports as the subgraph does, not as the signature."""
            fed = dict(zip(entry.inputs.values(), inputs, strict=True))
            if (keys and entry.key not in keys) or fed.keys() != set(graph.inputs):
                raise DeviceUnavailable("LiteRT's CompiledModel needs a signature with every input")
            results = gpu([fed[t] for t in graph.inputs], keys.index(entry.key) if keys else 0)
            return [results[graph.outputs.index(tensor)] for tensor in entry.outputs.values()]

        return run

    @cached_property
    def _cpu(self) -> CpuModel:
        return CpuModel(self.source, self._threads, self.label)

    @cached_property
    def _gpu(self) -> GpuModel:
        return GpuModel(self.source, cpu_threads=self._threads)
