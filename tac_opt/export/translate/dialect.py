"""The TFL dialect of `litert-converter`. It can crash, so only child processes load it."""

import importlib.util
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tac_opt.base import MIB, InputError
from tac_opt.base.isolation import Worker
from tac_opt.model import Buffer, Model, Op, Subgraph
from tac_opt.tflite.schema import DTYPE_CODES, options_table
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

DEVICE = "tac.device"
INFERENCE_TYPE = "tac.inference_type"
INTERFACE_NAME = "tac.interface_name"
COST = "tac.cost"
FINGERPRINT = "tac.custom_options_fingerprint"
PER_DEVICE_COSTS = "per_device_costs"

_LONGEST_DIAGNOSTIC = 400  # one can quote a whole tensor
_SECONDS, _SECONDS_PER_MIB = 120, 2

Result = TypeVar("Result")


def require_converter() -> None:
    if importlib.util.find_spec("litert_converter") is None:
        raise InputError(
            "MLIR needs litert-converter, which is an optional extra; "
            "in a clone of tac-opt, run: pip install '.[mlir]'"
        )


def run_converter(
    function: Callable[..., Result], content: bytes, *arguments: Any, what: str
) -> Result:
    """Calls the function in a child process, with far more time than sound content needs."""
    seconds = _SECONDS + _SECONDS_PER_MIB * (len(content) // MIB)
    with Worker(seconds, what, "export the model again, or work on its .tflite alone") as worker:
        return worker.call(function, content, *arguments)


@contextmanager
def tfl_context(failure: str) -> Iterator[Any]:
    """An MLIR context with the TFL dialect, in which a diagnostic becomes an InputError."""
    from litert_converter.mlir import ir
    from litert_converter.mlir._mlir_libs import converter_api_ext, model_utils_ext

    context = ir.Context()
    converter_api_ext.prepare_mlir_context(context)
    context.enable_multithreading(False)  # a worker thread could not call a Python handler
    # Only importing a model loads the dialects of strings, resources and Flex ops.
    model_utils_ext.flatbuffer_to_mlir(model_bytes(Model([Subgraph("main", [], [], [])])), context)
    with context, ir.Location.unknown():
        try:
            yield context
        except ir.MLIRError as error:
            raise InputError(f"{failure}: {_first_diagnostic(error)}") from None
        except UnicodeDecodeError:  # from a diagnostic that quotes it
            raise InputError(f"{failure}: a name or a string in it is not UTF-8") from None


def _first_diagnostic(error: Any) -> str:
    for diagnostic in error.error_diagnostics:
        at = re.fullmatch(r'loc\("-":(\d+):(\d+)\)', str(diagnostic.location))
        place = f"line {at[1]}, column {at[2]}: " if at else ""
        return place + one_line(diagnostic.message)
    return one_line(str(error))


def one_line(message: str) -> str:
    return textwrap.shorten(message, _LONGEST_DIAGNOSTIC)


def functions_of(module: Any) -> list[Any]:
    return [op.operation for op in module.body if op.operation.name == "func.func"]


def body_of(function: Any) -> list[Any]:
    """The ops directly in a function, as a list that survives editing it."""
    return [op.operation for block in function.regions[0].blocks for op in block]


def name_of(function: Any) -> str:
    return str(function.attributes["sym_name"].value)


def nested_ops(root: Any) -> Iterator[Any]:
    for region in root.regions:
        for block in region.blocks:
            for op in block:
                yield op.operation
                yield from nested_ops(op.operation)


def replace_op(old: Any, values: Any) -> None:
    for result, value in zip(old.results, values, strict=True):
        result.replace_all_uses_with(value)
    old.erase()


Attributes: TypeAlias = dict[str, str | float | dict[str, float]]
OpPlace: TypeAlias = tuple[int, int]  # a subgraph's index, and an op's index in it


@dataclass
class Attachments:
    """What a flatbuffer cannot say about a placement, and the MLIR must."""

    ops: dict[OpPlace, Attributes] = field(default_factory=dict)
    functions: dict[str, Attributes] = field(default_factory=dict)
    callees: dict[OpPlace, str] = field(default_factory=dict)  # for ops that stand for calls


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
