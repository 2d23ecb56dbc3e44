"""How two programs take a model's inputs and give its outputs.

TensorFlow Lite's `benchmark_model` follows tflite/tools/benchmark/benchmark_tflite_model.cc, and
`run_model` litert/tools/run_model.cc and tensor_utils.h.
"""

import re
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tac_opt.base import Array
from tac_opt.base.errors import TargetError
from tac_opt.model import Model, Signature, Tensor
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.targets.job import Call, Job
from tac_opt.tflite.reader import parse_model
from tac_opt.tflite.writer import model_bytes

# `run_model` prints float32 and int32. Of other types, it prints only one byte for each value.
UNPRINTED = frozenset(
    "complex64 complex128 float16 float64 int16 int64 string uint16 uint32 uint64".split()
)
_VALUE = re.compile(r"(?:^|\s)\d+: (\S+)\s*$", re.M)
_ALL = 2**40  # as a count of samples


@lru_cache(1)
def _model(job: Job) -> Model:
    return parse_model(memoryview(job.content), "the model")


def output_tensors(job: Job) -> list[list[Tensor]]:
    """By subgraph."""
    return [[*graph.outputs] for graph in _model(job).subgraphs]


def _name(number: int) -> str:
    """A name from the model may be no file's or flag's. These also sort in their order."""
    return f"port{number:05}"


def raw_inputs(call: Call) -> dict[str, bytes]:
    if any(value.dtype.kind in "OSU" for value in call.inputs):
        raise TargetError("the model reads text, which tac-opt cannot feed to a phone")
    return {_name(number): value.tobytes() for number, value in enumerate(call.inputs)}


def layer_flags(call: Call, files: list[str]) -> dict[str, object]:
    """Inputs go by position; another name than the tensor's only draws a warning."""
    names = [*map(_name, range(len(files)))]
    return {
        "input_layer": ",".join(names),
        # Without the last colon, a scalar at the end would not count.
        "input_layer_shape": "".join(f"{','.join(map(str, v.shape))}:" for v in call.inputs),
        "input_layer_value_files": ",".join(map(":".join, zip(names, files, strict=True))),
    }


def from_bytes(saved: bytes, ports: list[Tensor]) -> list[Array]:
    """The outputs follow each other, with nothing to tell their sizes."""
    if len(saved) != sum(port.nbytes for port in ports):
        raise TargetError(
            "the phone's outputs have other sizes than the file records; fix them with "
            "--input-shape, or check that model with another --target"
        )
    starts = np.cumsum([0, *(port.nbytes for port in ports)]).tolist()
    return [
        np.frombuffer(saved, port.dtype, port.elements, start).reshape(port.shape).copy()
        for port, start in zip(ports, starts, strict=False)
    ]


def _called(job: Job) -> list[int]:
    return sorted({call.subgraph for call in job.calls})


def plainly_named(job: Job) -> bytes:
    """The job's file for `run_model`, which reads each input from a file of its name."""
    model, signatures = _model(job), []
    for subgraph in _called(job):
        graph = model.subgraphs[subgraph]
        ports = ({_name(n): t for n, t in enumerate(s)} for s in (graph.inputs, graph.outputs))
        signatures.append(Signature(_name(subgraph), subgraph, *ports))
    return model_bytes(replace(model, signatures=signatures))


def printing_flags(job: Job, call: Call) -> dict[str, object]:
    return {
        "accelerator": ",".join(job.accelerators).lower(),
        "gpu_precision": "fp16" if job.float16 else "fp32",
        "signature_index": _called(job).index(call.subgraph),
        "print_tensors": "true",
        "compare_numerical": "true",
        "sample_size": _ALL,
    }


def from_log(log: str, ports: list[Tensor]) -> list[Array]:
    """Floats have six digits. An output that is `UNPRINTED` comes as zeros."""
    blocks = re.split(r"Output buffer \d+:", log)[1:]
    values = [_VALUE.findall(block.partition("Beginning")[2]) for block in blocks]
    if [*map(len, values)] != [port.elements for port in ports]:
        raise RuntimeFailure("run_model printed other outputs than the file has")
    return [_array(printed, port) for printed, port in zip(values, ports, strict=True)]


def _array(printed: list[str], port: Tensor) -> Array:
    if port.dtype in UNPRINTED:
        return np.zeros(port.shape)
    dtype = port.dtype if port.dtype in ("float32", "int32") else "uint8"
    return np.array(printed, float).astype(dtype).view(port.dtype).reshape(port.shape)
