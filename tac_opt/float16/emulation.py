"""Measures on the CPU what float16 does to a model's outputs.

Whatever an op reads and writes is rounded. What a GPU loses inside a product is imitated by noise.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.base.isolation import Worker
from tac_opt.float16.algebra import factors, ranked_ops, serial_terms
from tac_opt.float16.rounding import as_on_gpu
from tac_opt.graph.op_types import CLAMPS, PRODUCTS
from tac_opt.model import OPEN, Model, Op, Shape, Subgraph, Tensor
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.execution import real_values
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.ranges import Place, Recording, on_disk
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.precision import Agreement
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import number_tensors
from tac_opt.transforms.rewrite import emit, ending_in, integers, like, reshape_op
from tac_opt.transforms.versions import make, remake
from tac_opt.transforms.windows import window_op

# A product's relative error over the root of its terms, as LiteRT's accelerator has it on lavapipe.
_SUM_NOISE = 1.3e-4
_MOST_NOISE = 1 << 21  # values, which repeat along a larger result's first axes
_GROWTH = 1.3  # of the groups whose noise is measured together
_MOST_HALVINGS, _WORTH_HALVING = 6, 1 / 4  # a share of the squared error
_POOL, _GAIN = "tac-opt/noise", "tac-opt/gain/"


class Emulated(NamedTuple):
    agreement: Agreement
    worst: Feed


def judged_tensors(graph: Subgraph) -> list[Tensor]:
    """Its outputs of real numbers. A ranking turns any rounding into another choice, so what that
    reads stands in for all behind it."""
    ops = ranked_ops(graph.ops)
    behind = {tensor for op in ops for tensor in op.outputs}
    judged = (
        t for t in (*(t for op in ops for t in op.operands), *graph.outputs) if t not in behind
    )
    reals = (t for t in judged if (t.dtype == "float32" or t.quantization) and not t.is_constant)
    return [*dict.fromkeys(reals)] or graph.outputs


class Reference(NamedTuple):
    """What the input gives in float32, from the run that measured its ranges."""

    recording: Recording
    places: dict[tuple[int, str, int], Place]  # of the judged tensors, by subgraph, name and index

    @classmethod
    def of(cls, model: Model, recording: Recording) -> "Reference":
        places: dict[tuple[int, str, int], Place] = {}
        for index in {entry.subgraph for entry in model.entries()}:
            numbers = number_tensors(graph := model.subgraphs[index])
            numeric = (
                t
                for t in judged_tensors(graph)
                if t.dtype in np.sctypeDict and "complex" not in t.dtype
            )
            places |= {(index, t.name, t.index): (index, numbers[t]) for t in numeric}
        return cls(recording, places)


def emulate(
    model: Model,
    halved: Collection[Op],
    feeds: Mapping[int, Feed],
    reference: Reference,
    worker: Worker,
    enough: float,
    seed: int | None,
) -> Emulated:
    """Any form of the model, with those ops in float16. It stops at the first sample that is off by
    more than `enough`. With a `seed` for their noise, products sum in float16 too."""
    noisy, products = _with_noise(_tapped(model), () if seed is None else halved)
    places = {
        (entry.key, name): place
        for entry in noisy.signatures
        for name, t in entry.outputs.items()
        if (place := reference.places.get((entry.subgraph, t.name, t.index)))
    }
    with on_disk(as_on_gpu(noisy, {*halved, *products.values()}, float16=True)) as path:
        asked = path, feeds, reference.recording, places, _gains(products), enough, seed or 0
        agreement, worst = worker.call(_compare, *asked)
    return Emulated(agreement, feeds[worst])


def sum_noises(model: Model, halved: Collection[Op], feed: Feed, worker: Worker) -> dict[Op, float]:
    """By product, the squared error that its sums cause in the outputs."""
    noisy, products = _with_noise(_tapped(model), halved)
    ops, noises = [*products], dict[Op, float]()
    with on_disk(as_on_gpu(noisy, {*halved, *products.values()}, float16=False)) as path:
        errors = worker.call(_errors_by_group, path, feed, _gains(ops))
    for group, error in sorted(errors.items(), key=lambda pair: pair[0].start):
        terms = {ops[number]: serial_terms(ops[number]) for number in group}
        noises |= {op: error * count / sum(terms.values()) for op, count in terms.items()}
    return noises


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
    """New inputs give the noise, and each product's share of it. Also, by product, its new self."""
    called = {index for _, op in model.all_ops() for index in op.called_subgraphs}
    graphs, products, random = list(model.subgraphs), dict[Op, Op](), np.random.default_rng(0)
    results = (op.outputs[0] for op in halved if _is_float_product(op))
    size = 2 * max((math.prod(_noise_shape(result)) for result in results), default=1)
    gains: dict[int, dict[str, Tensor]] = {}
    for index in {entry.subgraph for entry in model.signatures} - called:
        pool = Tensor(_POOL, "float32", (size,))
        ops, gains[index] = [], {_POOL: pool}
        for op in graphs[index].ops:
            if op not in halved or not _is_float_product(op):
                ops.append(op)
                continue
            result, name = op.outputs[0], f"{_GAIN}{len(products)}"
            gains[index][name] = gain = Tensor(name, "float32", ())
            start, shape = int(random.integers(size // 2)), _noise_shape(result)
            drawn = Tensor(name, "float32", (math.prod(shape),))
            ops.append(window_op(pool, {0: range(start, start + drawn.elements)}, drawn))
            noise = emit(ops, reshape_op(drawn, Tensor(name, "float32", shape)))
            parts = _disturbed(op, emit(ops, make("MUL", (noise, gain), like(noise, name))))
            products[op] = parts[0]
            ops += parts
        inputs = [*graphs[index].inputs, *gains[index].values()]
        graphs[index] = replace(graphs[index], ops=ops, inputs=inputs)
    signatures = [replace(s, inputs=s.inputs | gains.get(s.subgraph, {})) for s in model.signatures]
    return replace(model, subgraphs=graphs, signatures=signatures), products


def _disturbed(product: Op, noise: Tensor) -> list[Op]:
    """The error follows the running sum. That lacks the bias, which comes last, and it wanders as
    far as its neighbours' even where it ends near zero."""
    result, clamp = product.outputs[0], CLAMPS.get(product.activation)
    unclamped = {"fused_activation_function": 0} if clamp else {}
    ops = [remake(product, product.inputs, [like(result, "clean")], **unclamped)]

    def step(kind: str, *operands: Tensor) -> Tensor:
        return emit(ops, make(kind, operands, like(result, kind.lower())))

    clean, bias = ops[0].outputs[0], product.input(factors(product)[2])
    has_bias = bias is not None and bias.dtype == "float32" and bias.shape == result.shape[-1:]
    sizes = step("ABS", step("SUB", clean, bias) if bias and has_bias else clean)
    usual = like(result, "usual", lambda shape: (*shape[:-1], 1))
    ops.append(make("MEAN", (sizes, integers(usual, "axes", [-1])), usual, keep_dims=True))
    noisy = step("ADD", clean, step("MUL", step("MAXIMUM", sizes, usual), noise))
    if clamp:
        step(clamp.op_type, noisy)
    return ending_in(ops, result)


def _is_float_product(op: Op) -> bool:
    return op.type in PRODUCTS and op.outputs[0].dtype == "float32" and op.outputs[0].elements > 0


def _noise_shape(result: Tensor) -> Shape:
    shape = () if result.dynamic else result.shape
    while OPEN in result.sizes[len(result.sizes) - len(shape) :] or math.prod(shape) > _MOST_NOISE:
        shape = shape[1:]
    return shape


def _gains(products: Iterable[Op]) -> dict[str, Array]:
    sizes = (_SUM_NOISE * math.sqrt(serial_terms(op)) for op in products)
    return {f"{_GAIN}{number}": np.array(size, np.float32) for number, size in enumerate(sizes)}


class _Caller:
    """Each call has other noise, or one lucky draw would pass all samples."""

    def __init__(self, path: Path, seed: int) -> None:
        self._entries, self._model = read_model(path).entries_by_key(), CpuModel(path, threads=2)
        self._random = np.random.default_rng(seed)
        self._normal = cache(partial(self._random.standard_normal, dtype=np.float32))

    def __call__(self, feed: Feed, gains: dict[str, Array]) -> dict[tuple[str, str], Array]:
        entry = self._entries[feed.key]
        size = entry.inputs[_POOL].elements if _POOL in entry.inputs else 1
        noise = np.roll(self._normal(size), self._random.integers(size))
        found = self._model.call(entry, {**feed.inputs, **gains, _POOL: noise})
        return {
            (feed.key, name): np.asarray(real_values(tensor, found[name]), np.float32)
            for name, tensor in entry.outputs.items()
            if found[name].dtype.kind in "fiub"
        }


def _compare(
    path: Path,
    feeds: Mapping[int, Feed],
    recording: Recording,
    places: Mapping[tuple[str, str], Place],
    gains: dict[str, Array],
    enough: float,
    seed: int,
) -> tuple[Agreement, int]:
    """Also the number of the worst feed."""
    run, tally, worst, largest = _Caller(path, seed), AgreementTally(), min(feeds), 0.0
    for number, feed in feeds.items():
        for output, actual in run(feed, gains).items():
            if output in places:
                expected = np.load(recording.file(number, places[output]))
                tally.add(expected.astype(np.float32, copy=False), actual, output)
        if (error := tally.result.error) > largest:
            worst, largest = number, error
        if error > enough:
            break
    return tally.result, worst


def _errors_by_group(path: Path, feed: Feed, gains: dict[str, Array]) -> dict[range, float]:
    """Squared, for runs of products. Later ones have fewer layers to amplify their noise, so they
    start in ever larger groups. Then the group that causes most is halved, again and again."""
    run = _Caller(path, seed=0)

    def outputs(group: range) -> dict[tuple[str, str], Array]:
        return run(feed, {name: gains[name] * (n in group) for n, name in enumerate(gains)})

    def error(group: range) -> float:
        tally = AgreementTally()
        for output, values in outputs(group).items():
            tally.add(expected[output], values, output)
        return tally.result.error**2

    expected = outputs(range(0))
    errors = {group: error(group) for group in _growing_groups(len(gains))}
    for _ in range(_MOST_HALVINGS):
        divisible = (group for group in errors if len(group) > 1)
        group = max(divisible, key=errors.__getitem__, default=None)
        if group is None or errors[group] <= _WORTH_HALVING * sum(errors.values()):
            break
        del errors[group]
        middle = len(group) // 2
        errors |= {half: error(half) for half in (group[:middle], group[middle:])}
    return errors


def _growing_groups(count: int) -> Iterator[range]:
    start = 0
    while start < count:
        yield range(count)[start : (start := max(start + 1, int(start * _GROWTH)))]
