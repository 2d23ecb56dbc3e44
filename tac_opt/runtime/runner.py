"""Executes an exported plan, function by function, for one input or for a stream."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tac_opt.base import Array, InputError, PathLike, suggest
from tac_opt.runtime.deployed import DeployedFile, is_deployed_file
from tac_opt.runtime.engines import DeviceUnavailable, GpuModel
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import check_inputs, load_array
from tac_opt.runtime.stream import Stage, stream
from tac_opt.schemas.plan import PLAN_FILE, Plan, PlannedFunction, PlannedSignature, StoredValue

Implementation: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
Inputs: TypeAlias = Mapping[str, Array]
_Values: TypeAlias = dict[int, Array]  # by id
Loader: TypeAlias = Callable[[PlannedFunction, Path], Implementation]


def find_signature(signatures: Sequence[PlannedSignature], key: str | None) -> PlannedSignature:
    """The first with that key, or without a key, the first of all."""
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
        self._stock_cpu: Loader = lambda f, p: file.on_cpu(f) if file else CpuModel(p, threads)
        self._stock_gpu: Loader = lambda f, p: file.on_gpu(f) if file else GpuModel(p)
        self._loaders: dict[str, Loader] = {"CPU": self._stock_cpu, "GPU": self._stock_gpu}
        self._is_busy = False
        self._loaded: dict[str, Implementation] = {}
        self._constants = {
            (v.subgraph, v.id): load_array(self.path_of(v)) for v in self.plan.constants
        }
        self._state = {v.id: load_array(self.path_of(v)) for v in self.plan.state}

    def register(self, name: str, loader: Loader) -> None:
        """Supplies the implementation of one interface (`func_0`), or of a device's functions.

        `loader(function, path)` is called once for each function. It returns a callable from the
        function's inputs to its outputs, both in the plan's order. An interface beats a device,
        and one of several identical devices (`EDGETPU1`) beats their kind (`EDGETPU`).
        """
        known = [*self.plan.devices, *self.plan.kinds.values()]
        known += [function.interface_name for function in self.plan.functions]
        if name not in known:
            raise InputError(
                f"the plan has no interface or device {name!r}; {suggest(name, known)}"
            )
        self._loaders[name] = loader
        for function in self.plan.functions:
            if name in self._names_of(function):
                self._loaded.pop(function.interface_name, None)
                self.fallbacks.pop(function.interface_name, None)

    def signature(self, key: str | None = None) -> PlannedSignature:
        """The entry point with that key; by default, the first."""
        return find_signature(self.plan.signatures, key)

    def __call__(self, inputs: Inputs, signature: str | None = None) -> dict[str, Array]:
        entry = self.signature(signature)
        values, state = self._start(entry, inputs), dict(self._state)
        with self._alone():
            for function in self._functions_of(entry):
                self._advance(function, state, values)
        self._state = state
        return self._outputs(entry, values)

    def stream(
        self, inputs: Iterable[Inputs], signature: str | None = None, *, depth: int | None = None
    ) -> Generator[dict[str, Array], None, None]:
        """Yields what a call would return for each of the inputs, with all devices at work at once.

        At most `depth` inputs are under way; by default, two for each device and one more. The
        first error is raised after the results before it, and ends the stream.
        """
        entry = self.signature(signature)
        functions = self._functions_of(entry)
        if depth is None:
            depth = 2 * len({function.device for function in functions}) + 1
        if depth < 1:
            raise InputError(f"depth: {depth} leaves no room for an input; ask for 1 or more")
        # The caller may fill the same arrays again while they are still needed.
        copies = ({name: np.array(array) for name, array in sample.items()} for sample in inputs)
        jobs = (self._start(entry, sample) for sample in copies)
        with self._alone(), closing(stream(self._stages(functions), jobs, depth)) as finished:
            for values in finished:
                yield self._outputs(entry, values)

    def _stages(self, functions: list[PlannedFunction]) -> list[Stage[_Values]]:
        """A function waits until the input before is done with every variable that it uses."""
        uses = [self._state.keys() & {*f.inputs, *f.outputs} for f in functions]
        last_users = {variable: number for number, used in enumerate(uses) for variable in used}
        return [
            Stage(
                # This machine has one GPU, however many the plan has.
                "GPU" if self._loader(function) is self._stock_gpu else function.device,
                partial(self._advance, function, self._state),
                max((last_users[variable] for variable in used), default=number),
            )
            for number, (function, used) in enumerate(zip(functions, uses, strict=True))
        ]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._is_busy:
            raise InputError("this Runner is in use; finish or close its stream, or make another")
        self._is_busy, self.timings = True, {}
        try:
            yield
        finally:
            self._is_busy = False

    def _start(self, entry: PlannedSignature, inputs: Inputs) -> _Values:
        inputs = check_inputs(inputs, entry.inputs, "inputs")
        values = {i: v for (graph, i), v in self._constants.items() if graph == entry.subgraph}
        return values | {port.id: inputs[port.name] for port in entry.inputs}

    def _advance(self, function: PlannedFunction, state: _Values, values: _Values) -> None:
        values |= {number: state[number] for number in function.inputs if number in state}
        outputs = self._run(function, self._take(values, function.inputs))
        for number, value in zip(function.outputs, outputs, strict=True):
            (state if number in state else values)[number] = value

    def _outputs(self, entry: PlannedSignature, values: _Values) -> dict[str, Array]:
        outputs = self._take(values, [port.id for port in entry.outputs])
        return {port.name: value for port, value in zip(entry.outputs, outputs, strict=True)}

    def _functions_of(self, entry: PlannedSignature) -> list[PlannedFunction]:
        """Those that a call of that entry point runs."""
        if self._file is not None:
            return [f for f in self.plan.functions if self.plan.signatures[f.partition] is entry]
        return [function for function in self.plan.functions if function.subgraph == entry.subgraph]

    def _take(self, values: _Values, ids: list[int]) -> list[Array]:
        if missing := [number for number in ids if number not in values]:
            raise InputError(f"{self._folder / PLAN_FILE}: nothing produces value {missing[0]}")
        return [values[number] for number in ids]

    def _run(self, function: PlannedFunction, inputs: list[Array]) -> Sequence[Array]:
        name = function.interface_name
        try:
            if name not in self._loaded:
                if (loader := self._loader(function)) is None:
                    raise DeviceUnavailable(f"this machine has no {function.device}")
                self._loaded[name] = loader(function, self.path_of(function))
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

    def _loader(self, function: PlannedFunction) -> Loader | None:
        return next(filter(None, map(self._loaders.get, self._names_of(function))), None)

    def _names_of(self, function: PlannedFunction) -> list[str]:
        """Those under which it can be registered, the most specific first."""
        return [function.interface_name, function.device, self.plan.kind_of(function.device)]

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
