"""One model file on LiteRT's CPU interpreter or GPU accelerator."""

import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tac_opt.base import Array, TacOptError
from tac_opt.model import Signature


class RuntimeFailure(TacOptError):  # noqa: N818
    """LiteRT cannot load or run a model."""


class DeviceUnavailable(RuntimeFailure):
    """A device is absent, or refuses a function."""


@contextmanager
def native_log() -> Iterator[Callable[[], str]]:
    """Collects what native code writes to standard error, where LiteRT gives its reasons."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:

        def text() -> str:
            log.seek(0)
            return log.read().decode(errors="replace")

        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield text
        finally:
            os.dup2(saved, 2)
            os.close(saved)


class CpuModel:
    """The stock interpreter. State lasts from call to call."""

    def __init__(self, source: Path | bytes, threads: int = 1) -> None:
        self._source, self._threads = source, threads
        self._label = str(source) if isinstance(source, Path) else "the model"
        self._interpreter: Any = None
        self._runners: dict[str, Any] = {}

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the first subgraph, with inputs and outputs in its own order."""
        return self._attempt(self._invoke, inputs)  # type: ignore[no-any-return]

    def call(self, entry: Signature, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._attempt(self._invoke_entry, entry, inputs)  # type: ignore[no-any-return]

    def repeater(self, inputs: Sequence[Array]) -> Callable[[], object]:
        """Runs once, and returns a call that runs again on the same inputs and copies nothing."""
        self(inputs)
        return self._interpreter.invoke  # type: ignore[no-any-return]

    def _attempt(self, invoke: Any, *arguments: Any) -> Any:
        try:
            if self._interpreter is not None:
                return invoke(*arguments)
            with native_log():
                try:
                    self._load(xnnpack=True)
                    return invoke(*arguments)
                except RuntimeError:
                    # XNNPACK fails on some dynamic shapes that the builtin kernels handle.
                    self._load(xnnpack=False)
                    return invoke(*arguments)
        except (RuntimeError, ValueError, MemoryError) as error:
            self._interpreter = None
            cause = " ".join(str(error).split())
            raise RuntimeFailure(f"LiteRT cannot run {self._label}: {cause}") from None

    def _load(self, xnnpack: bool) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        source, kinds = self._source, OpResolverType
        path, content = (str(source), None) if isinstance(source, Path) else (None, source)
        resolver = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._runners = {}
        self._interpreter = Interpreter(
            path, content, num_threads=self._threads, experimental_op_resolver_type=resolver
        )
        details = self._interpreter.get_input_details()
        self._inputs = [entry["index"] for entry in details]
        self._shapes = [tuple(entry["shape"]) for entry in details]
        self._outputs = [entry["index"] for entry in self._interpreter.get_output_details()]
        self._allocated = False

    def _invoke(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreter
        for position, (index, value) in enumerate(zip(self._inputs, inputs, strict=True)):
            if value.shape != self._shapes[position]:
                interpreter.resize_tensor_input(index, value.shape)
                self._shapes[position], self._allocated = value.shape, False
        if not self._allocated:
            interpreter.allocate_tensors()
            self._allocated = True
        for index, value in zip(self._inputs, inputs, strict=True):
            if value.size:
                interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [self._read(position, index) for position, index in enumerate(self._outputs)]

    def _read(self, position: int, index: int) -> Array:
        try:
            return np.asarray(self._interpreter.get_tensor(index))
        except ValueError:
            # The interpreter will not return an empty tensor.
            details = self._interpreter.get_output_details()[position]
            if details["shape"].all():
                raise
            return np.zeros(details["shape"], details["dtype"])

    def _invoke_entry(self, entry: Signature, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if entry.key not in self._interpreter.get_signature_list():
            outputs = self._invoke([inputs[name] for name in entry.inputs])
            return dict(zip(entry.outputs, outputs, strict=True))
        if entry.key not in self._runners:
            self._runners[entry.key] = self._interpreter.get_signature_runner(entry.key)
        return {name: np.asarray(v) for name, v in self._runners[entry.key](**inputs).items()}


def evaluate(content: bytes) -> list[Array]:
    """The outputs of a model with no inputs."""
    return CpuModel(content)([])


@cache
def _environment() -> Any:
    from ai_edge_litert.environment import Environment

    return Environment.create()


class GpuModel:
    """A model with one signature, wholly on the GPU accelerator, in float32."""

    def __init__(self, source: Path | bytes) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.gpu_options import GpuOptions
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator
        from ai_edge_litert.options import Options

        # Without the CPU among the accelerators, compiling fails unless the GPU takes every op.
        options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
        self._source = source  # LiteRT reads a buffer in place
        with native_log() as log:
            try:
                is_file = isinstance(source, Path)
                compile_ = CompiledModel.from_file if is_file else CompiledModel.from_buffer
                model = str(source) if is_file else source
                self._model = compile_(model, environment=_environment(), options=options)
                self._inputs = self._model.create_input_buffers(0)
                self._outputs = self._model.create_output_buffers(0)
            except RuntimeError as error:
                raise DeviceUnavailable(_gpu_complaint(log(), error)) from None
        self._input_shapes = [tuple(b.get_tensor_details()["shape"]) for b in self._inputs]
        self._output_types = [buffer.get_tensor_details() for buffer in self._outputs]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        if [value.size for value in inputs] != [math.prod(s) for s in self._input_shapes]:
            raise DeviceUnavailable(
                f"the GPU compiled it for the shapes {self._input_shapes}, not "
                f"{[value.shape for value in inputs]}; solve again with --input-shape"
            )
        try:
            for buffer, value in zip(self._inputs, inputs, strict=True):
                buffer.write(np.ascontiguousarray(value))
            self._model.run_by_index(0, self._inputs, self._outputs)
            return [
                np.reshape(buffer.read(math.prod(t["shape"]), np.dtype(t["dtype"])), t["shape"])
                for buffer, t in zip(self._outputs, self._output_types, strict=True)
            ]
        except (RuntimeError, ValueError) as error:
            raise DeviceUnavailable(f"the GPU failed to run it: {error}") from None


NO_GPU = "this machine has no GPU that LiteRT can use"


def _gpu_complaint(log: str, error: Exception) -> str:
    unsupported = log.partition("not supported by GPU")[2]
    if refused := re.findall(r"^([A-Z][A-Z0-9_]+(?: \S+)?: .+)$", unsupported, re.M):
        return f"the GPU accelerator refuses {refused[0]}"
    if re.search(r"no adapters|failed to (create|get|request).*(adapter|environment)", log, re.I):
        return NO_GPU
    errors = re.findall(r"^(?:ERROR: |E\d{4} .*?\] )(?:\[.*?\] )?(.+)$", log, re.M)
    return f"the GPU accelerator cannot compile it: {errors[0] if errors else error}"
