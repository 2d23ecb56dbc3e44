"""ONNX Runtime through its C API, since its Python bindings suit only one Python each."""

import ctypes
import os
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from tac_opt.backends.qualcomm.context_model import ELEMENT_TYPES
from tac_opt.base import Array
from tac_opt.runtime.engines import RuntimeFailure

_API_VERSION = 23
# Places in the struct OrtApi of onnxruntime_c_api.h, which only ever grows at its end.
_FUNCTIONS = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSessionFromArray": 8,
    "Run": 9,
    "CreateSessionOptions": 10,
    "SetIntraOpNumThreads": 24,
    "CreateTensorWithDataAsOrtValue": 49,
    "CreateCpuMemoryInfo": 69,
    "ReleaseSession": 95,
    "ReleaseValue": 96,
    "AddSessionConfigEntry": 130,
    "RegisterExecutionProviderLibrary": 301,
    "GetEpDevices": 303,
    "SessionOptionsAppendExecutionProvider_V2": 304,
    "EpDevice_EpName": 312,
}
_ERRORS_ONLY = 3
_Table = ctypes.POINTER(c_void_p)


class OnnxRuntime:
    """With one execution provider and no fallback. It holds one model at a time."""

    def __init__(
        self, library: Path, provider: str, provider_library: Path, options: Mapping[str, str]
    ) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            base = ctypes.CDLL(str(library)).OrtGetApiBase
        except OSError as error:
            raise RuntimeFailure(f"ONNX Runtime does not load: {error}") from None
        base.restype = _Table
        self._table = ctypes.CFUNCTYPE(_Table, ctypes.c_uint32)(base()[0])(_API_VERSION)
        self._session: c_void_p | None = None
        self._env = self._create("CreateEnv", _ERRORS_ONLY, b"tac-opt")
        self._memory = self._create("CreateCpuMemoryInfo", 0, 0)
        self._options = self._create("CreateSessionOptions")
        self._do("SetIntraOpNumThreads", self._options, 1)
        self._do("AddSessionConfigEntry", self._options, b"session.disable_cpu_ep_fallback", b"1")
        name = provider.encode()
        self._do("RegisterExecutionProviderLibrary", self._env, name, bytes(provider_library))
        device = byref(self._device(name)), c_size_t(1)
        settings = _strings(options), _strings(options.values()), c_size_t(len(options))
        self._do(
            "SessionOptionsAppendExecutionProvider_V2", self._options, self._env, *device, *settings
        )

    def load(self, model: bytes) -> None:
        """The last one goes only afterwards, so that the provider's libraries stay loaded."""
        last, content = self._session, (model, c_size_t(len(model)))
        self._session = self._create("CreateSessionFromArray", self._env, *content, self._options)
        self._function("ReleaseSession", None)(last)

    def run(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        """Fills the `outputs`. All arrays are contiguous."""
        fed, read = (
            (c_void_p * len(side))(*map(self._value, side.values())) for side in (inputs, outputs)
        )
        given = self._session, None, _strings(inputs), fed, c_size_t(len(fed))
        try:
            self._do("Run", *given, _strings(outputs), c_size_t(len(read)), read)
        finally:
            for value in (*fed, *read):
                self._function("ReleaseValue", None)(c_void_p(value))

    def _device(self, provider: bytes) -> c_void_p:
        devices, count = _Table(), c_size_t()
        self._do("GetEpDevices", self._env, byref(devices), byref(count))
        for device in map(c_void_p, devices[: count.value]):
            if self._function("EpDevice_EpName", c_char_p)(device) == provider:
                return device
        raise RuntimeFailure(f"ONNX Runtime finds no device for {provider.decode()}")

    def _value(self, array: Array) -> c_void_p:
        data = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        shape = (c_int64 * array.ndim)(*array.shape), c_size_t(array.ndim)
        kind = ELEMENT_TYPES[array.dtype.name]
        return self._create("CreateTensorWithDataAsOrtValue", self._memory, *data, *shape, kind)

    def _create(self, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self._do(name, *arguments, byref(made))
        return made

    def _do(self, name: str, *arguments: object) -> None:
        if status := self._function(name, c_void_p)(*arguments):
            message = self._function("GetErrorMessage", c_char_p)(c_void_p(status))
            raise RuntimeFailure(" ".join(message.decode(errors="replace").split()))

    def _function(self, name: str, result: Any) -> Any:
        return ctypes.CFUNCTYPE(result)(self._table[_FUNCTIONS[name]])


def _strings(texts: Iterable[str]) -> "ctypes.Array[c_char_p]":
    encoded = [os.fsencode(text) for text in texts]
    return (c_char_p * len(encoded))(*encoded)
