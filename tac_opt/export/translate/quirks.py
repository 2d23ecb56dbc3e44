"""Makes up for the places where the converter and LiteRT disagree about a model."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tac_opt.base import InputError
from tac_opt.model import Buffer, Model, Op, Subgraph
from tac_opt.tflite.schema import DTYPE_CODES, options_table
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

# The importer would wrap ops by their old indices.
_CONTROL_DEPENDENCIES = "model_control_dependencies"


def check_expressible(model: Model, label: str) -> None:
    """Refuses what the importer would drop without a word."""
    for subgraph, op in model.all_ops():
        if op.bytecode is not None or any(tensor.companions for tensor in op.operands):
            lost = "precompiled code" if op.bytecode else "blockwise quantization"
            raise InputError(
                f"{label}: the TFL dialect would lose the {lost} of {op.describe(subgraph)}; "
                "leave out -output-mlir"
            )


def importable(model: Model, graphs: list[Subgraph], bodies: list[Subgraph]) -> Model:
    """The importer crashes on what LiteRT forgives: absent options and repeated subgraph names."""
    taken = {body.name for body in bodies}
    renamed = []
    for index, graph in enumerate(graphs):
        name = model.subgraph_names(index)[0] if index or model.signatures else "main"
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        renamed.append(replace(graph, name=name))
    subgraphs = [replace(g, ops=list(map(_with_options, g.ops))) for g in renamed + bodies]
    metadata = [record for record in model.metadata if record[0] != _CONTROL_DEPENDENCIES]
    return replace(model, subgraphs=subgraphs, metadata=metadata, archive=None)


def _with_options(op: Op) -> Op:
    with suppress(KeyError):  # many ops have no table
        return replace(op, options_table=op.options_table or options_table(op.type))
    return op


def restore_wide_biases(model: Model) -> None:
    """The dialect has no 64-bit quantized type, but int16 kernels expect their biases in it."""
    for _, op in model.all_ops():
        keeps_int32 = op.options.get("quantized_bias_type") == DTYPE_CODES["int32"]
        if op.type not in WEIGHTED_OPS or keeps_int32:
            continue
        data, _weights, bias = map(op.input, WEIGHTED_OPS[op.type])
        if data and data.dtype == "int16" and bias and bias.is_quantized and bias.is_readable:
            bias.data, bias.dtype = Buffer.of(bias.values().astype(np.int64)), "int64"
