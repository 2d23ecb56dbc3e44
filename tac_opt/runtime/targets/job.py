"""What a target is asked to run: a file, how to load it, and the calls to make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.extraction import extract
from tac_opt.graph.state import stateful_subgraphs
from tac_opt.model import Model, Op
from tac_opt.tflite.reader import parse_model
from tac_opt.tflite.writer import model_bytes

ON_CPU = ("CPU",)
ON_GPU_ALONE = ("GPU",)  # which fails unless the GPU takes every op
Outputs = list[list[Array]]  # by call, in the order of its subgraph


class Feed(NamedTuple):
    """One call of an entry point. It suits every form of a model."""

    key: str
    inputs: Mapping[str, Array]


@dataclass(frozen=True)
class Call:
    """A feed, as each engine addresses one file. Ports are in the subgraph's order."""

    inputs: list[Array]
    key: str  # empty if the file has no signature
    signature: int
    subgraph: int
    fed: list[int]  # tensor indices
    read: list[int]


@dataclass(frozen=True, eq=False)
class Job:
    """A file, how to load it, and the calls to make."""

    content: bytes
    accelerators: tuple[str, ...]
    calls: list[Call]
    timed: int  # how many of the first calls make one pass: one for each entry point
    stateful: bool
    threads: int = 1
    float16: bool = False  # whether a GPU may use it


def make_job(
    model: Model,
    feeds: Sequence[Feed],
    accelerators: Sequence[str] = ON_CPU,
    threads: int = 1,
    float16: bool = False,
) -> Job:
    """Writes the model, and addresses the feeds to that file."""
    content = model_bytes(model)
    written = parse_model(memoryview(content), "the model")
    entries, keys = written.entries_by_key(), [s.key for s in written.signatures]
    calls = []
    for key, inputs in feeds:
        entry = entries[key]
        graph = written.subgraphs[entry.subgraph]
        given = {tensor: inputs[name] for name, tensor in entry.inputs.items()}
        values = [given[t] if t in given else np.zeros(t.shape, t.dtype) for t in graph.inputs]
        stored_key, signature = (key, keys.index(key)) if key in keys else ("", 0)
        fed, read = ([t.index for t in ports] for ports in (graph.inputs, graph.outputs))
        calls.append(Call(values, stored_key, signature, entry.subgraph, fed, read))
    timed, stateful = len({feed.key for feed in feeds}), bool(stateful_subgraphs(model))
    return Job(content, tuple(accelerators), calls, timed, stateful, threads, float16)


def one_op_job(op: Op, value: Array, accelerators: Sequence[str], float16: bool = False) -> Job:
    """One call of an op with one input, to see what a target can do."""
    piece = extract(Model([]), [op], op.outputs)
    return make_job(piece, [feed_of(piece, [value])], accelerators, float16=float16)


def feed_of(piece: Model, inputs: Sequence[Array]) -> Feed:
    """`inputs` are in the order of its first subgraph."""
    entry, given = piece.entries()[0], dict(zip(piece.subgraphs[0].inputs, inputs, strict=True))
    return Feed(entry.key, {name: given[tensor] for name, tensor in entry.inputs.items()})
