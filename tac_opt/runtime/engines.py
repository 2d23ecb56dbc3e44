"""A file on LiteRT's CPU interpreter or GPU accelerator, with no knowledge of its graph.

This module also runs on boards that have nothing but LiteRT, under Python 3.10.
"""

from __future__ import annotations

import math
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tac_opt.base.errors import TacOptError

if TYPE_CHECKING:
    from tac_opt.base import Array


WHOLE = 2**31  # as a count of ops


class RuntimeFailure(TacOptError):  # noqa: N818
    """LiteRT cannot load or run a model."""


class DeviceUnavailable(RuntimeFailure):
    """A device is absent, or refuses a function."""


_STANDARD_ERROR = threading.RLock()  # a process has only one


@contextmanager
def native_log() -> Iterator[Callable[[], str]]:
    """Collects what native code writes to standard error, where LiteRT gives its reasons."""
    sys.stderr.flush()
    with _STANDARD_ERROR, tempfile.TemporaryFile() as log:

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


_TRIES_XNNPACK = ContextVar("tries_xnnpack", default=True)


@contextmanager
def builtin_kernels_only() -> Iterator[None]:
    """For the interpreters that load meanwhile."""
    usual = _TRIES_XNNPACK.set(False)
    try:
        yield
    finally:
        _TRIES_XNNPACK.reset(usual)


def open_interpreter(source: Path | bytes, threads: int | None, xnnpack: bool) -> Any:
    """LiteRT's own object."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    path, content = (str(source), None) if isinstance(source, Path) else (None, source)
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(path, content, num_threads=threads, experimental_op_resolver_type=resolver)


class Interpreted:
    """The stock interpreter. State lasts from call to call."""

    stateful = False  # if so, it cannot start again without XNNPACK

    def __init__(self, source: Path | bytes, threads: int = 1, label: str = "the model") -> None:
        self._source, self._threads = source, threads
        self._label = str(source) if isinstance(source, Path) else label
        self._interpreter: Any = None
        self.xnnpack_failure: str | None = None  # why it went on with the builtin kernels alone

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the first subgraph, with inputs and outputs in its own order."""
        return self._attempt(self._run_first, inputs)  # type: ignore[no-any-return]

    def invoke(self, subgraph: int, inputs: Mapping[int, Array]) -> None:
        """Goes by tensor indices, since LiteRT's bindings cut a name at a NUL, and refuse some."""
        self._attempt(self._invoke, subgraph, inputs)

    def read(self, subgraph: int, tensor: int) -> Array:
        """An output of the last `invoke`."""
        return self._attempt(self._read, subgraph, tensor)  # type: ignore[no-any-return]

    def repeater(self, inputs: Sequence[Array]) -> Callable[[], object]:
        """Runs once, and returns a call that runs again on the same inputs and copies nothing."""
        self(inputs)
        return self._interpreter.invoke  # type: ignore[no-any-return]

    def _attempt(self, invoke: Any, *arguments: Any) -> Any:
        try:
            if self._interpreter is not None:
                try:
                    return invoke(*arguments)
                except RuntimeError as error:
                    # Starting again would lose the state.
                    if not self._uses_xnnpack or self.stateful:
                        raise
                    self.xnnpack_failure = " ".join(str(error).split())
            with native_log():
                if self._interpreter is None and _TRIES_XNNPACK.get():
                    try:
                        self._load(xnnpack=True)
                        return invoke(*arguments)
                    except RuntimeError as error:
                        self.xnnpack_failure = " ".join(str(error).split())
                # XNNPACK fails on some dynamic shapes that the builtin kernels handle.
                self._load(xnnpack=False)
                return invoke(*arguments)
        except (RuntimeError, ValueError, MemoryError) as error:
            self._interpreter = None
            cause = " ".join(str(error).split())
            raise RuntimeFailure(f"LiteRT cannot run {self._label}: {cause}") from None

    def _load(self, xnnpack: bool) -> None:
        self._interpreter = None  # frees the last one's memory first
        self._uses_xnnpack: bool = xnnpack
        self._interpreter = open_interpreter(self._source, self._threads, xnnpack)
        self._allocated: tuple[int, list[tuple[int, ...]]] | None = None  # subgraph, input shapes

    def _run_first(self, inputs: Sequence[Array]) -> list[Array]:
        native = self._interpreter._interpreter
        self._invoke(0, dict(zip(native.InputIndices().tolist(), inputs, strict=True)))
        return [self._read(0, index) for index in native.OutputIndices().tolist()]

    def _invoke(self, subgraph: int, inputs: Mapping[int, Array]) -> None:
        """The public methods reach other subgraphs only by name, so this uses what they wrap."""
        native, wanted = self._interpreter._interpreter, [value.shape for value in inputs.values()]
        if self._allocated != (subgraph, wanted):
            for index, value in inputs.items():
                if value.shape != tuple(native.TensorSize(index, subgraph)):
                    sizes = np.array(value.shape, np.int32)
                    native.ResizeInputTensor(index, sizes, False, subgraph)
            native.AllocateTensors(subgraph)
            self._allocated = subgraph, wanted
        for index, value in inputs.items():
            if value.size:
                native.SetTensor(index, value, subgraph)
        native.Invoke(subgraph)

    def _read(self, subgraph: int, index: int) -> Array:
        native = self._interpreter._interpreter
        try:
            return np.asarray(native.GetTensor(index, subgraph))
        except ValueError:
            # The interpreter will not return an empty tensor.
            if (shape := native.TensorSize(index, subgraph)).all():
                raise
            return np.zeros(shape, native.TensorType(index, subgraph))


@cache
def _environment() -> Any:
    from ai_edge_litert.environment import Environment

    return Environment.create()


class GpuModel:
    """A model on the GPU accelerator: wholly, unless it has `cpu_threads` too. With `float16`, it
    has the default precision of apps, which is float32 on a GPU that lacks float16."""

    def __init__(self, source: Path | bytes, cpu_threads: int = 0, float16: bool = False) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.gpu_options import GpuOptions
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator
        from ai_edge_litert.options import Options

        # Without the CPU among the accelerators, compiling fails unless the GPU takes every op.
        options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=not float16))
        if cpu_threads:
            options.hardware_accelerators |= HardwareAccelerator.CPU
            options.cpu_options.num_threads = cpu_threads
        self._source = source  # LiteRT reads a buffer in place
        with native_log() as log:
            try:
                is_file = isinstance(source, Path)
                compile_ = CompiledModel.from_file if is_file else CompiledModel.from_buffer
                model = str(source) if is_file else source
                self._model = compile_(model, environment=_environment(), options=options)
                self._ports = {0: self._make_ports(0)}
            except RuntimeError as error:
                raise DeviceUnavailable(_gpu_complaint(log(), error, not cpu_threads)) from None
            self.division = _division(log())

    def _make_ports(self, signature: int) -> list[list[tuple[Any, dict[str, Any]]]]:
        """The buffers of its inputs and of its outputs, each with its details."""
        sides = self._model.create_input_buffers, self._model.create_output_buffers
        return [[(b, b.get_tensor_details()) for b in make(signature)] for make in sides]

    def __call__(self, inputs: Sequence[Array], signature: int = 0) -> list[Array]:
        try:
            if signature not in self._ports:
                self._ports[signature] = self._make_ports(signature)
            fed, read = self._ports[signature]
            shapes = [tuple(details["shape"]) for _, details in fed]
            if [value.size for value in inputs] != [math.prod(shape) for shape in shapes]:
                raise DeviceUnavailable(
                    f"the GPU compiled it for the shapes {shapes}, not "
                    f"{[value.shape for value in inputs]}; solve again with --input-shape"
                )
            for (buffer, _), value in zip(fed, inputs, strict=True):
                buffer.write(np.ravel(value).view(np.uint8))  # the bindings lack int16
            self._model.run_by_index(signature, [b for b, _ in fed], [b for b, _ in read])
            return [_contents(buffer, np.dtype(t["dtype"]), t["shape"]) for buffer, t in read]
        except (RuntimeError, TypeError, ValueError) as error:
            raise DeviceUnavailable(f"the GPU failed to run it: {error}") from None


def _division(log: str) -> list[int]:
    """For each subgraph of which the GPU takes ops, how many, or WHOLE. Only the log tells."""
    # After that line, a loop may offer its subgraphs again.
    offers = log.partition("Created TensorFlow Lite XNNPACK delegate")[0]
    splits = [*map(int, re.findall(r"(\d+) operations will run on the GPU", offers))]
    taken = len(re.findall(r"Initializing \S+ API from graph", offers))
    # A backend may not announce what it takes, but it always says when it takes nothing.
    taken = taken or int("No operations will run on the GPU" not in offers)
    return splits + [WHOLE] * (taken - len(splits))


def _contents(buffer: Any, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    return np.reshape(buffer.read(math.prod(shape) * dtype.itemsize, np.uint8).view(dtype), shape)


NO_GPU = "this machine has no GPU that LiteRT can use"


def _gpu_complaint(log: str, error: Exception, is_alone: bool) -> str:
    unsupported = log.partition("not supported by GPU")[2] if is_alone else ""
    if refused := re.findall(r"^([A-Z][A-Z0-9_]+(?: \S+)?: .+)$", unsupported, re.M):
        return f"the GPU accelerator refuses {refused[0]}"
    if re.search(r"no adapters|failed to (create|get|request).*(adapter|environment)", log, re.I):
        return NO_GPU
    lines = re.findall(r"^(?:ERROR: |E\d{4} .*?\] )(?:\[.*?\] )?(.+)$", log, re.M)
    errors = (re.sub(r"^.*?: [A-Z_]+: ", "", e) for e in lines if "not supported by" not in e)
    cause = next(errors, str(error).rpartition("└ ")[2])
    return f"the GPU accelerator cannot compile it: {cause.strip().rstrip('.')}"
