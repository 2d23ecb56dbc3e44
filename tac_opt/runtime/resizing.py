"""`--input-shape`: LiteRT works out every tensor's shape from the inputs' new ones."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tac_opt.base import Clock, InputError, PathLike, suggest
from tac_opt.graph.marks import mark_neighbours
from tac_opt.graph.shapes import close_open_sizes, mark_dynamic
from tac_opt.model import Model, Tensor
from tac_opt.tflite.container import model_source
from tac_opt.tflite.reader import MAX_ELEMENTS, read_model

Shapes = Mapping[str, Sequence[int]]
_Entries = list[tuple[int, dict[int, tuple[int, ...]]]]  # subgraphs, and shapes by tensor index
_SECONDS = 120
_LEAST_SECONDS = 5  # so that `--time-limit 0` still gives a plan


def read_sized_model(
    path: PathLike, input_shapes: Shapes | None = None, clock: Clock | None = None
) -> Model:
    """The model at those input shapes, with its dynamic tensors marked."""
    model = read_model(path)
    if input_shapes:
        _resize(model, path, input_shapes, clock or Clock())
    mark_dynamic(model)
    mark_neighbours(model)
    return model


def _resize(model: Model, path: PathLike, input_shapes: Shapes, clock: Clock) -> None:
    from tac_opt.base.isolation import run_isolated

    resized = _find_inputs(model, input_shapes)
    entries = [
        (entry.subgraph, {t.index: resized[t] for t in entry.inputs.values() if t in resized})
        for entry in model.entries()
    ]
    seconds = min(_SECONDS, max(_LEAST_SECONDS, round(clock.remaining, 1)))
    found = run_isolated(_propagate, path, entries, seconds=seconds, what="propagating shapes")
    for graph, shapes in zip(model.subgraphs, found, strict=True):
        for index, shape in shapes.items():
            if index < len(graph.tensors) and not graph.tensors[index].is_constant:
                graph.tensors[index].shape = shape
    for tensor in resized:
        tensor.shape_signature = ()
    for entry in model.entries():
        close_open_sizes(model.subgraphs[entry.subgraph].ops)


def _find_inputs(model: Model, input_shapes: Shapes) -> dict[Tensor, tuple[int, ...]]:
    inputs = [item for entry in model.entries() for item in entry.inputs.items()]
    resized = {}
    for name, shape in input_shapes.items():
        where = f"--input-shape {name}"
        named = [tensor for key, tensor in inputs if name in (key, tensor.name)]
        if not named:
            raise InputError(f"{where}: no such input; {suggest(name, (key for key, _ in inputs))}")
        if min(shape, default=1) < 1 or max(shape, default=1) >= 2**31:
            raise InputError(f"{where}: sizes go from 1 to 2^31 - 1")
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(f"{where}: over 2^48 elements")
        for tensor in named:
            if tensor.shape and len(shape) != len(tensor.shape):
                stored = list(tensor.sizes)
                raise InputError(f"{where}: got {len(shape)} sizes; the input is {stored}")
            resized[tensor] = tuple(shape)
    return resized


def _propagate(path: PathLike, entries: _Entries) -> list[dict[int, tuple[int, ...]]]:
    """Each subgraph's shapes by tensor index, as LiteRT finds them."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    source = model_source(path)
    file, content = (str(source), None) if isinstance(source, Path) else (None, source)
    try:
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(file, content, experimental_op_resolver_type=resolver)
        # Only the wrapped interpreter can address a subgraph that has no signature.
        native: Any = interpreter._interpreter
        for subgraph, shapes in entries:
            for index, shape in shapes.items():
                native.ResizeInputTensor(index, np.array(shape, np.int32), False, subgraph)
            native.AllocateTensors(subgraph)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: LiteRT cannot apply --input-shape: {cause}") from None
    model = read_sized_model(path)
    if any(op.called_subgraphs or any(t.dynamic for t in op.outputs) for _, op in model.all_ops()):
        _run_once(native, model, entries)
    return [
        {t["index"]: tuple(t["shape"].tolist()) for t in interpreter.get_tensor_details(subgraph)}
        for subgraph in range(len(model.subgraphs))
    ]


def _run_once(native: Any, model: Model, entries: _Entries) -> None:
    """Dynamic tensors get their shapes only from a run. If that fails, the stored ones stand."""
    from tac_opt.runtime.samples import random_array

    random = np.random.default_rng(0)
    for subgraph, shapes in entries:
        with contextlib.suppress(RuntimeError, ValueError):
            for tensor in model.subgraphs[subgraph].inputs:
                value = random_array(tensor.dtype, shapes.get(tensor.index, tensor.shape), random)
                native.SetTensor(tensor.index, value, subgraph)
            native.Invoke(subgraph)
