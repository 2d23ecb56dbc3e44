"""Runs a model under LiteRT's own profiler, which only its C interface exposes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from tac_opt.runtime.engines import RuntimeFailure

STEP, OPERATOR, DELEGATE_KERNEL = 1, 2, 8  # of LiteRtProfilerEventType
_WHEEL = Path(schema.__file__).parent
_CPU, _GPU = 1, 2
_HOST_MEMORY = 1
_LIBRARY_FOLDER, _TEXT = 22, 8  # an option of the environment, and its type
_LEAST_BUFFER_BYTES = 4096  # strings, and results whose shape the file leaves out, have no size
_IS_VARIABLE = 14  # its slot in the table Tensor
_STATE_VECTORS = (18, 20)  # in Operator: mutating_variable_inputs and intermediates
_TENSOR_TYPE_BYTES = 256  # more than a LiteRtRankedTensorType takes


class Event(NamedTuple):
    """One call of an op, of a delegate's kernel, or of a step of the runtime."""

    kind: int
    tag: str
    subgraph: int
    number: int  # an op's index, or a kernel's place in its partition
    us: int


class Recording(NamedTuple):
    runs: list[list[Event]]
    summary: str  # as LiteRT itself prints the runs


class _RawEvent(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("kind", c_int),
        ("start", c_uint64),
        ("us", c_uint64),
        ("memory", c_size_t * 6),
        ("number", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


class _Option(ctypes.Structure):
    _fields_ = (("tag", c_uint64), ("type", c_uint64), ("value", c_char_p))


def record(path: Path, xnnpack: bool, gpu: bool = False, runs: int = 2) -> Recording:
    """Calls the first signature on zeros. It leaks small objects, so use a child process."""
    environment = _make(
        "CreateEnvironment", int(gpu), byref(_Option(_LIBRARY_FOLDER, _TEXT, bytes(_WHEEL)))
    )
    content = bytearray(path.read_bytes())
    memory = (ctypes.c_char * len(content)).from_buffer(content)
    with _state_hidden(content):
        model = _make("CreateModelFromBuffer", environment, memory, c_size_t(len(content)))
    options = _make("CreateOptions")
    _call("SetOptionsHardwareAccelerators", options, _CPU | _GPU * gpu)
    settings = {b"runtime_options_string": b"enable_profiling = true\n"}
    if not xnnpack:
        # The wheel and LiteRT's newest source name these options differently.
        settings |= dict.fromkeys([b"cpu_options", b"xnnpack"], b'kernel_mode = "builtin"\n')
    keep = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)
    for name, toml in settings.items():
        _call("AddOpaqueOptions", options, _make("CreateOpaqueOptions", name, toml, keep))
    compiled = _make("CreateCompiledModel", environment, model, options)
    arguments: list[object] = []
    for side in ("Input", "Output"):
        buffers = list(_zeroed_buffers(environment, model, compiled, side))
        arguments += [c_size_t(len(buffers)), (c_void_p * len(buffers))(*buffers)]

    profiler, events = _make("CompiledModelGetProfiler", compiled), []
    _call("RunCompiledModel", compiled, c_size_t(0), *arguments)  # a warm-up, as in benchmark_model
    for _ in range(runs):
        _call("ResetProfiler", profiler)
        _call("StartProfiler", profiler)
        _call("RunCompiledModel", compiled, c_size_t(0), *arguments)
        _call("StopProfiler", profiler)
        events.append(_events(profiler))
        summary = _make("GetProfileSummary", profiler, compiled, of=c_char_p)  # of all runs so far
    recording = Recording(events, summary.value.decode())
    _library().LiteRtDestroyCompiledModel(compiled)  # its profiler holds about 100 MB
    return recording


@contextmanager
def _state_hidden(content: bytearray) -> Iterator[None]:
    """The C interface refuses variable tensors and intermediates when it reads a model.

    The interpreter, which handles both, is built later from the same bytes.
    """
    original, root = bytes(content), schema.Model.GetRootAs(content)
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            if tensor.IsVariable():
                content[tensor._tab.Pos + tensor._tab.Offset(_IS_VARIABLE)] = 0
        for op in map(graph.Operators, range(graph.OperatorsLength())):
            for field in filter(None, map(op._tab.Offset, _STATE_VECTORS)):
                start = op._tab.Vector(field)
                content[start - 4 : start] = bytes(4)
    yield
    content[:] = original


def _zeroed_buffers(environment: Any, model: Any, compiled: Any, side: str) -> Iterator[Any]:
    signature = _make("GetModelSignature", model, c_size_t(0))
    for index in map(c_size_t, range(_make(f"GetNumSignature{side}s", signature).value or 0)):
        tensor = _make(f"GetSignature{side}TensorByIndex", signature, index)
        described = ctypes.create_string_buffer(_TENSOR_TYPE_BYTES)
        _call("GetRankedTensorType", tensor, described)
        needs = _make(f"GetCompiledModel{side}BufferRequirements", compiled, c_size_t(0), index)
        size = _make("GetTensorBufferRequirementsBufferSize", needs, of=c_size_t)
        size.value = max(size.value, _LEAST_BUFFER_BYTES)
        buffer = _make("CreateManagedTensorBuffer", environment, _HOST_MEMORY, described, size)
        _call("ClearTensorBuffer", buffer)
        yield buffer


def _events(profiler: Any) -> list[Event]:
    count = _make("GetNumProfilerEvents", profiler, of=c_int)
    raw = (_RawEvent * count.value)()
    _call("GetProfilerEvents", profiler, count, raw)
    return [Event(e.kind, e.tag.decode(), e.subgraph, e.number, e.us) for e in raw]


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(_WHEEL / "libLiteRt.so"))


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"LiteRt{name}")(*arguments):
        raise RuntimeFailure(f"LiteRt{name} returned {status}")


def _make(name: str, *arguments: object, of: Any = c_void_p) -> Any:
    """Calls a function whose last parameter receives its result."""
    result = of()
    _call(name, *arguments, byref(result))
    return result
