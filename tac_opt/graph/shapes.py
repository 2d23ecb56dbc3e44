"""Sizes that the file leaves open: dynamic inputs, and tensors shaped while the model runs."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tac_opt.errors import InputError, suggest
from tac_opt.files import PathLike
from tac_opt.model import Model, Op, Tensor
from tac_opt.tflite.reader import MAX_ELEMENTS, read_model

Shapes = Mapping[str, Sequence[int]]

_SECONDS = 120
# The inputs whose values, not only whose shapes, decide the shape of an op's result.
SHAPE_OPERANDS = {
    **dict.fromkeys(["FILL", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "SPLIT"], (0,)),
    **dict.fromkeys(
        "RESHAPE EXPAND_DIMS BROADCAST_TO TILE PAD PADV2 MIRROR_PAD TRANSPOSE TOPK_V2 ONE_HOT "
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD "
        "REDUCE_ANY REDUCE_ALL ARG_MAX ARG_MIN SPARSE_TO_DENSE SEGMENT_SUM".split(),
        (1,),
    ),
    **dict.fromkeys(["SLICE", "SPLIT_V", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"], (1, 2)),
    **dict.fromkeys(["WHERE", "UNIQUE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"], (0,)),
    "SCATTER_ND": (2,),
    "STRIDED_SLICE": (1, 2, 3),
    "RANGE": (0, 1, 2),
}


def read_sized_model(path: PathLike, input_shapes: Shapes | None = None) -> Model:
    model = read_model(path)
    if input_shapes:
        _resize(model, path, input_shapes)
    mark_dynamic(model)
    return model


def shape_operands(op: Op) -> list[Tensor]:
    operands = (op.input(position) for position in SHAPE_OPERANDS.get(op.type, ()))
    return [tensor for tensor in operands if tensor is not None]


def mark_dynamic(model: Model) -> None:
    """An op with a computed shape operand has a dynamic result. If that operand depends on data,
    and not only on the inputs' sizes, later tensors with an open size are dynamic too."""
    from_sizes: set[Tensor] = set()
    data_shaped: set[Tensor | None] = set()
    for _, op in model.all_ops():
        inherits = bool(data_shaped) and not data_shaped.isdisjoint(op.inputs)
        if not inherits and _is_size_arithmetic(op, from_sizes):
            from_sizes.update(op.outputs)
        computed = op.type in SHAPE_OPERANDS and [
            t for t in shape_operands(op) if not t.is_constant
        ]
        if computed or inherits:
            for tensor in op.outputs:
                tensor.dynamic = bool(computed) or -1 in tensor.shape_signature
                if tensor.dynamic and (inherits or not from_sizes.issuperset(computed or ())):
                    data_shaped.add(tensor)


def _is_size_arithmetic(op: Op, from_sizes: set[Tensor]) -> bool:
    """Whether the op's result follows from constants and other tensors' shapes."""
    if op.type in ("SHAPE", "RANK"):
        return True
    return bool(from_sizes) and all(t.is_constant or t in from_sizes for t in op.operands)


def open_inputs(model: Model) -> dict[str, Tensor]:
    """The inputs with a size that the caller may change."""
    inputs = (item for entry in model.entries() for item in entry.inputs.items())
    return {name: tensor for name, tensor in inputs if -1 in tensor.shape_signature}


def _resize(model: Model, path: PathLike, input_shapes: Shapes) -> None:
    from tac_opt.runtime.isolation import run_isolated

    resized = _find_inputs(model, input_shapes)
    entries = [
        (entry.subgraph, {t.index: resized[t] for t in entry.inputs.values() if t in resized})
        for entry in model.entries()
    ]
    found = run_isolated(_propagate, path, entries, seconds=_SECONDS, what="propagating shapes")
    for graph, shapes in zip(model.subgraphs, found, strict=True):
        for index, shape in shapes.items():
            if index < len(graph.tensors) and not graph.tensors[index].is_constant:
                graph.tensors[index].shape = shape
    for tensor in resized:
        tensor.shape_signature = ()
    for entry in model.entries():
        _settle_signatures(model.subgraphs[entry.subgraph].ops)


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
                stored = list(tensor.shape_signature or tensor.shape)
                raise InputError(f"{where}: got {len(shape)} sizes; the input is {stored}")
            resized[tensor] = tuple(shape)
    return resized


def _propagate(
    path: PathLike, entries: list[tuple[int, dict[int, tuple[int, ...]]]]
) -> list[dict[int, tuple[int, ...]]]:
    """Each subgraph's shapes by tensor index, as LiteRT finds them."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    try:
        interpreter = Interpreter(
            str(path),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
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


def _run_once(
    native: Any, model: Model, entries: list[tuple[int, dict[int, tuple[int, ...]]]]
) -> None:
    """Dynamic tensors get their shapes only from a run. If that fails, the stored ones stand."""
    from tac_opt.runtime.samples import random_array

    random = np.random.default_rng(0)
    for subgraph, shapes in entries:
        with contextlib.suppress(RuntimeError, ValueError):
            for tensor in model.subgraphs[subgraph].inputs:
                value = random_array(tensor.dtype, shapes.get(tensor.index, tensor.shape), random)
                native.SetTensor(tensor.index, value, subgraph)
            native.Invoke(subgraph)


def _settle_signatures(ops: list[Op]) -> None:
    """Closes the sizes that now follow from the inputs' shapes alone."""
    known: set[Tensor] = set()  # values computed from constants and settled shapes
    for op in ops:
        if op.called_subgraphs or any(-1 in t.shape_signature for t in op.operands):
            continue
        if _is_size_arithmetic(op, known):
            known.update(op.outputs)
        if all(tensor.is_constant or tensor in known for tensor in shape_operands(op)):
            for tensor in op.outputs:
                tensor.shape_signature = ()
