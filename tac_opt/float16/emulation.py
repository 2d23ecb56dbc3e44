"""Measures on the CPU what float16 does to a model's outputs.

Whatever an op reads and writes is rounded. What a GPU loses inside a product is imitated by noise.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.base.isolation import Worker
from tac_opt.float16.algebra import RANKING, serial_terms
from tac_opt.float16.rounding import as_on_gpu
from tac_opt.graph.op_types import PRODUCTS
from tac_opt.model import OPEN, Model, Op, Shape, Subgraph, Tensor
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.execution import real_values
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.ranges import on_disk
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.precision import Agreement
from tac_opt.tflite.reader import read_model
from tac_opt.transforms.rewrite import emit, like, reshape_op
from tac_opt.transforms.versions import make
from tac_opt.transforms.windows import window_op

# A product's relative error over the root of its terms, as LiteRT's accelerator has it on lavapipe.
_SUM_NOISE = 1.3e-4
_MOST_NOISE = 1 << 21  # values, which repeat along a larger result's first axes
_GROWTH = 1.3  # of the groups whose noise is measured together
_GAIN = "tac-opt/noise/"


class Emulated(NamedTuple):
    agreement: Agreement
    worst: Feed


def judged_tensors(graph: Subgraph) -> list[Tensor]:
    """Its outputs of real numbers. A ranking turns any rounding into another choice, so what that
    reads stands in for all behind it."""
    judged, behind = list[Tensor](), set[Tensor]()
    for op in graph.ops:
        if op.kind in RANKING or not behind.isdisjoint(op.operands):
            judged += [t for t in op.operands if t not in behind and not t.is_constant]
            behind.update(op.outputs)
    judged += [tensor for tensor in graph.outputs if tensor not in behind]
    reals = (t for t in judged if t.dtype == "float32" or t.quantization)
    return [*dict.fromkeys(reals)] or graph.outputs


def emulate(
    model: Model,
    halved: Collection[Op],
    feeds: Sequence[Feed],
    worker: Worker,
    enough: float,
    is_noisy: bool,
) -> Emulated:
    """The model with those ops in float16, against itself in float32. It stops at the first sample
    that is off by more than `enough`. If it `is_noisy`, products sum in float16 too."""
    exact = as_on_gpu(tapped := _tapped(model), halved, float16=False)
    noisy, products = _with_noise(tapped, halved if is_noisy else ())
    rounded = as_on_gpu(noisy, {*halved, *products.values()}, float16=True)
    with on_disk(exact) as reference, on_disk(rounded) as imitation:
        gains = _gains([*products], products)
        agreement, worst = worker.call(_compare, reference, imitation, feeds, gains, enough)
    return Emulated(agreement, feeds[worst])


def sum_noises(model: Model, halved: Collection[Op], feed: Feed, worker: Worker) -> dict[Op, float]:
    """By product, the squared error that its sums cause in the outputs. Later ones have fewer
    layers to amplify that, so they are measured in ever larger groups."""
    noisy, products = _with_noise(_tapped(model), halved)
    groups = [*_growing_groups([*products])]
    with on_disk(as_on_gpu(noisy, {*halved, *products.values()}, float16=False)) as path:
        errors = worker.call(_errors, path, feed, [_gains([*products], group) for group in groups])
    return {
        op: error**2 * serial_terms(op) / sum(map(serial_terms, group))
        for group, error in zip(groups, errors, strict=True)
        for op in group
    }


def _growing_groups(ops: list[Op]) -> Iterator[list[Op]]:
    start = 0
    while start < len(ops):
        yield ops[start : (start := max(start + 1, int(start * _GROWTH)))]


def _tapped(model: Model) -> Model:
    """With the `judged_tensors` for outputs."""
    called = {index for _, op in model.all_ops() for index in op.called_subgraphs}
    graphs = [
        graph if index in called else replace(graph, outputs=judged_tensors(graph))
        for index, graph in enumerate(model.subgraphs)
    ]
    signatures = [
        replace(entry, outputs={str(n): t for n, t in enumerate(graphs[entry.subgraph].outputs)})
        for entry in model.entries()
    ]
    return replace(model, subgraphs=graphs, signatures=signatures)


def _with_noise(model: Model, halved: Collection[Op]) -> tuple[Model, dict[Op, Op]]:
    """Each product is off by a share that a new input gives. Also, by product, its new self."""
    called = {index for _, op in model.all_ops() for index in op.called_subgraphs}
    graphs, products, random = list(model.subgraphs), dict[Op, Op](), np.random.default_rng(0)
    results = (op.outputs[0] for op in halved if _is_float_product(op))
    size = 2 * max((math.prod(_noise_shape(result)) for result in results), default=1)
    pool = Tensor.constant("noise", random.standard_normal(size, np.float32))
    gains: dict[int, dict[str, Tensor]] = {}
    for index in {entry.subgraph for entry in model.signatures} - called:
        ops, gains[index] = [], {}
        for op in graphs[index].ops:
            if op not in halved or not _is_float_product(op):
                ops.append(op)
                continue
            result, name = op.outputs[0], f"{_GAIN}{len(products)}"
            gains[index][name] = gain = Tensor(name, "float32", ())
            products[op] = op.with_tensors({result: like(result, "clean")})
            clean, shape = emit(ops, products[op]), _noise_shape(result)
            start, drawn = (
                int(random.integers(size // 2)),
                Tensor(name, "float32", (math.prod(shape),)),
            )
            ops.append(window_op(pool, {0: range(start, start + drawn.elements)}, drawn))
            noise = emit(ops, reshape_op(drawn, Tensor(name, "float32", shape)))
            scaled = emit(ops, make("MUL", (noise, gain), like(noise, name)))
            error = emit(ops, make("MUL", (clean, scaled), like(result, "error")))
            ops.append(make("ADD", (clean, error), result))
        inputs = [*graphs[index].inputs, *gains[index].values()]
        graphs[index] = replace(graphs[index], ops=ops, inputs=inputs)
    signatures = [replace(s, inputs=s.inputs | gains.get(s.subgraph, {})) for s in model.signatures]
    return replace(model, subgraphs=graphs, signatures=signatures), products


def _is_float_product(op: Op) -> bool:
    return op.type in PRODUCTS and op.outputs[0].dtype == "float32" and op.outputs[0].elements > 0


def _noise_shape(result: Tensor) -> Shape:
    shape = () if result.dynamic else result.shape
    while OPEN in result.sizes[len(result.sizes) - len(shape) :] or math.prod(shape) > _MOST_NOISE:
        shape = shape[1:]
    return shape


def _gains(products: list[Op], noisy: Collection[Op]) -> dict[str, Array]:
    sizes = (_SUM_NOISE * math.sqrt(serial_terms(op)) * (op in noisy) for op in products)
    return {f"{_GAIN}{number}": np.array(size, np.float32) for number, size in enumerate(sizes)}


class _Caller:
    def __init__(self, path: Path) -> None:
        self._entries, self._model = read_model(path).entries_by_key(), CpuModel(path, threads=2)

    def __call__(self, feed: Feed, gains: dict[str, Array]) -> dict[tuple[str, str], Array]:
        entry = self._entries[feed.key]
        found = self._model.call(entry, {**feed.inputs, **gains})
        return {
            (feed.key, name): np.asarray(real_values(tensor, found[name]), np.float32)
            for name, tensor in entry.outputs.items()
            if found[name].dtype.kind in "fiub"
        }


def _compare(
    exact: Path, rounded: Path, feeds: Sequence[Feed], gains: dict[str, Array], enough: float
) -> tuple[Agreement, int]:
    """Also the number of the worst feed."""
    reference, imitation, tally = _Caller(exact), _Caller(rounded), AgreementTally()
    worst, largest = 0, 0.0
    for number, feed in enumerate(feeds):
        expected, actual = reference(feed, {}), imitation(feed, gains)
        for output, values in expected.items():
            tally.add(values, actual[output], output)
        if (error := tally.result.error) > largest:
            worst, largest = number, error
        if error > enough:
            break
    return tally.result, worst


def _errors(path: Path, feed: Feed, trials: list[dict[str, Array]]) -> list[float]:
    run, errors = _Caller(path), []
    expected = run(feed, {name: 0 * gain for gains in trials for name, gain in gains.items()})
    for gains in trials:
        tally = AgreementTally()
        for output, values in run(feed, gains).items():
            tally.add(expected[output], values, output)
        errors.append(tally.result.error)
    return errors
