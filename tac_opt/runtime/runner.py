"""Executes an exported plan, function by function."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tac_opt.base import Array, InputError, PathLike, suggest
from tac_opt.runtime.deployed import DeployedFile, is_deployed_file
from tac_opt.runtime.engines import DeviceUnavailable, GpuModel
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import check_inputs, load_array
from tac_opt.schemas.plan import PLAN_FILE, Plan, PlannedFunction, PlannedSignature, StoredValue

Implementation: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
Loader: TypeAlias = Callable[[PlannedFunction, Path], Implementation]


def find_signature(signatures: Sequence[PlannedSignature], key: str | None) -> PlannedSignature:
    for signature in signatures:
        if key in (None, signature.key):
            return signature
    keys = [signature.key for signature in signatures]
    raise InputError(f"the plan has no signature {key!r}; {suggest(key or '', keys)}")


class Runner:
    """Runs the plan in an exported folder, or a deployed file. State lasts from call to call.

    With `fallback_cpu`, a function whose device is absent or refuses it runs on the CPU, and
    `fallbacks` says why. Without it, that is an error.
    """

    def __init__(self, folder: PathLike, *, fallback_cpu: bool = False, threads: int = 1) -> None:
        self._folder = Path(folder)
        file = self._file = DeployedFile(folder, threads) if is_deployed_file(folder) else None
        self.plan = file.plan if file else Plan.load(self._folder / PLAN_FILE)
        self.fallbacks: dict[str, str] = {}  # by interface name
        self.timings: dict[str, float] = {}  # of the last call, in microseconds
        self._fallback_cpu = fallback_cpu
        self._stock_cpu: Loader = lambda f, path: (
            file.on_cpu(f) if file else CpuModel(path, threads)
        )
        self._loaders: dict[str, Loader] = {
            "CPU": self._stock_cpu,
            "GPU": lambda function, path: file.on_gpu(function) if file else GpuModel(path),
        }
        self._loaded: dict[str, Implementation] = {}
        self._constants = {
            (v.subgraph, v.id): load_array(self.path_of(v)) for v in self.plan.constants
        }
        self._state = {v.id: load_array(self.path_of(v)) for v in self.plan.state}

    def register(self, name: str, loader: Loader) -> None:
        """Supplies the implementation of one interface (`func_0`), or of a device's functions.

        `loader(function, path)` is called once for each function. It returns a callable from the
        function's inputs to its outputs, both in the plan's order. An interface beats a device.
        """
        known = [*self.plan.devices, *(f.interface_name for f in self.plan.functions)]
        if name not in known:
            raise InputError(
                f"the plan has no interface or device {name!r}; {suggest(name, known)}"
            )
        self._loaders[name] = loader
        for function in self.plan.functions:
            if name in (function.device, function.interface_name):
                self._loaded.pop(function.interface_name, None)
                self.fallbacks.pop(function.interface_name, None)

    def signature(self, key: str | None = None) -> PlannedSignature:
        """The entry point with that key; by default, the first."""
        return find_signature(self.plan.signatures, key)

    def __call__(
        self, inputs: Mapping[str, Array], signature: str | None = None
    ) -> dict[str, Array]:
        entry = self.signature(signature)
        inputs = check_inputs(inputs, entry.inputs, "inputs")
        values = {i: v for (own, i), v in self._constants.items() if own == entry.subgraph}
        values |= self._state | {port.id: inputs[port.name] for port in entry.inputs}
        self.timings = {}
        for function in self.plan.functions:
            if self._is_part_of(function, entry):
                outputs = self._run(function, self._take(values, function.inputs))
                values.update(zip(function.outputs, outputs, strict=True))
        self._state = {number: values[number] for number in self._state}
        outputs = self._take(values, [port.id for port in entry.outputs])
        return {port.name: value for port, value in zip(entry.outputs, outputs, strict=True)}

    def _is_part_of(self, function: PlannedFunction, entry: PlannedSignature) -> bool:
        """Whether a call of that entry point runs the function."""
        if self._file is not None:
            return self.plan.signatures[function.partition] is entry
        return function.subgraph == entry.subgraph

    def _take(self, values: dict[int, Array], ids: list[int]) -> list[Array]:
        if missing := [number for number in ids if number not in values]:
            raise InputError(f"{self._folder / PLAN_FILE}: nothing produces value {missing[0]}")
        return [values[number] for number in ids]

    def _run(self, function: PlannedFunction, inputs: list[Array]) -> Sequence[Array]:
        name = function.interface_name
        try:
            if name not in self._loaded:
                self._loaded[name] = self._loader(function)(function, self.path_of(function))
            start = time.perf_counter()
            outputs = self._loaded[name](inputs)
        except DeviceUnavailable as error:
            if not self._fallback_cpu:
                raise DeviceUnavailable(
                    f"{function.name}: {error}; pass --fallback-cpu to run it on the CPU instead"
                ) from None
            self.fallbacks[name] = str(error)
            self._loaded[name] = self._stock_cpu(function, self.path_of(function))
            return self._run(function, inputs)
        self.timings[name] = (time.perf_counter() - start) * 1e6
        if len(outputs) != len(function.outputs):
            raise InputError(f"{name} returned {len(outputs)} outputs, not {len(function.outputs)}")
        return outputs

    def _loader(self, function: PlannedFunction) -> Loader:
        loader = self._loaders.get(function.interface_name) or self._loaders.get(function.device)
        if loader is None:
            raise DeviceUnavailable(f"this machine has no {function.device}")
        return loader

    def path_of(self, entry: PlannedFunction | StoredValue) -> Path:
        """The file of one of the plan's functions or stored values."""
        if self._file is not None:
            return self._folder
        if entry.file is None or not (self._folder / entry.file).is_file():
            raise InputError(
                f"{self._folder}: {entry.file or f'the file of {entry.name}'} is missing; "
                "export again with tac-opt solve -o"
            )
        return self._folder / entry.file
