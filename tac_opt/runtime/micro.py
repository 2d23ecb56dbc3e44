"""A file on TFLite Micro, through its optional wheel. Call it in a child process."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from tac_opt.base import MIB, Array
from tac_opt.model import Model, Tensor
from tac_opt.runtime.engines import RuntimeFailure, native_log
from tac_opt.tflite.reader import parse_model

HOW_TO_INSTALL = "pip install 'tac-opt[micro]'"
_LARGEST_ARENA = 2**31 - 1  # its planner counts in 32 bits


def is_installed() -> bool:
    """Without importing it."""
    return find_spec("tflite_micro") is not None


def run_on_micro(
    content: bytes, calls: Sequence[Sequence[Array]], arena_bytes: int | None = None
) -> list[list[Array]]:
    """Each call's outputs, with state kept between calls. Only the first subgraph can be called,
    and its inputs and outputs are in its own order. By default the arena has room to spare."""
    model = parse_model(memoryview(content), "the model")
    with native_log() as log:
        try:
            interpreter = load(content, arena_bytes or ample_arena(model))
            return [_call(interpreter, inputs, model.subgraphs[0].outputs) for inputs in calls]
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            # The bindings only say that something failed, and the log says what.
            cause = "; ".join(line.strip() for line in log().splitlines()[:3] if line.strip())
            raise RuntimeFailure(f"TFLite Micro cannot run the model: {cause or error}") from None


def _call(interpreter: Any, inputs: Sequence[Array], outputs: list[Tensor]) -> list[Array]:
    for position, value in enumerate(inputs):
        if value.size:  # the bindings refuse an empty tensor
            interpreter.set_input(value, position)
    if status := interpreter.invoke():
        raise RuntimeError(f"it stopped with status {status}")
    return [
        np.asarray(interpreter.get_output(n)) if t.elements else np.zeros(t.shape, t.dtype)
        for n, t in enumerate(outputs)
    ]


def load(content: bytes, arena_bytes: int) -> Any:
    """The wheel's interpreter, which has every kernel registered."""
    from tflite_micro import runtime

    return runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


def ample_arena(model: Model) -> int:
    """Pages that are never touched cost nothing."""
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    return min(64 * MIB + sum(4 * tensor.nbytes + 1024 for tensor in tensors), _LARGEST_ARENA)
