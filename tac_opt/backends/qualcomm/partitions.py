"""Runs compiled partitions in Qualcomm's library, which ONNX Runtime drives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tac_opt.backends.qualcomm.context_model import context_model
from tac_opt.backends.qualcomm.installation import CompilerFolder
from tac_opt.backends.qualcomm.onnx_runtime import OnnxRuntime
from tac_opt.base import Array
from tac_opt.model import Op
from tac_opt.runtime.dispatching import Dispatcher
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.tflite import dispatch

_PROVIDER = "QNNExecutionProvider"


@dataclass
class Partitions(Dispatcher):
    toolchain: CompilerFolder
    _loaded: Op | None = None  # only one, since the backend has no room for a hundred

    def run(self, op: Op, values: Sequence[Array]) -> list[Array]:
        inputs, outputs = ({t.name: t for t in side} for side in (op.operands, op.outputs))
        if op is not self._loaded:
            if op.bytecode is None or op.custom_options is None:
                raise RuntimeFailure("a partition has no code")
            name, code = dispatch.graph_name(op.custom_options), bytes(op.bytecode.load())
            self._runtime.load(context_model(_PROVIDER, name, code, inputs, outputs))
            self._loaded = op
        fed = {t.name: np.array(v, order="C") for t, v in zip(op.operands, values, strict=True)}
        results = {name: np.zeros(t.shape, t.dtype) for name, t in outputs.items()}
        self._runtime.run(fed, results)
        return list(results.values())

    @cached_property
    def _runtime(self) -> OnnxRuntime:
        files = self.toolchain
        options = {"backend_path": str(files.backend)}
        return OnnxRuntime(files.onnx_runtime, _PROVIDER, files.provider, options)
