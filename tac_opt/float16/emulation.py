"""Measures on the CPU what float16 does to a model's outputs.

Whatever an op reads and writes is rounded. What a GPU loses inside a product is added as noise.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.base.isolation import Worker
from tac_opt.float16.algebra import factors, ranked_ops, serial_terms
from tac_opt.float16.rounding import Spelling, as_on_gpu, rounding
from tac_opt.graph.op_types import CLAMPS, PRODUCTS
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.execution import real_values
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.ranges import Place, Recording, on_disk
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.precision import Agreement
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import number_tensors
from tac_opt.transforms.rewrite import emit, ending_in, integers, like
from tac_opt.transforms.versions import make, remake

# A product's relative error over the root of its terms, as LiteRT's accelerator has it on lavapipe.
_SUM_NOISE = 1.3e-4
_ONE_ROUNDING = 2.1e-4  # its relative RMS error
_GROWTH = 1.3  # of the groups whose noise is measured together
_MOST_HALVINGS, _WORTH_HALVING = 6, 1 / 4  # a share of the squared error
_GAIN = "tac-opt/gain/"
_PHASE = "tac-opt/phase"  # about a half, and another for each call, so that sums round otherwise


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
    noisy, products = _noisy(_tapped(model), halved, () if seed is None else halved, True)
    places = {
        (entry.key, name): place
        for entry in noisy.signatures
        for name, t in entry.outputs.items()
        if (place := reference.places.get((entry.subgraph, t.name, t.index)))
    }
    with on_disk(noisy) as path:
        asked = path, feeds, reference.recording, places, _gains(products), enough, seed or 0
        agreement, worst = worker.call(_compare, *asked)
    return Emulated(agreement, feeds[worst])


def sum_noises(model: Model, halved: Collection[Op], feed: Feed, worker: Worker) -> dict[Op, float]:
    """By product, the squared error that its sums cause in the outputs."""
    (noisy, ops), noises = _noisy(_tapped(model), halved, halved, False), dict[Op, float]()
    with on_disk(noisy) as path:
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


def _noisy(
    model: Model, halved: Collection[Op], summing: Collection[Op], float16: bool
) -> tuple[Model, list[Op]]:
    """A new input gives each `summing` product's share of noise. Also those products, in order."""
    called = {index for _, op in model.all_ops() for index in op.called_subgraphs}
    graphs, inner = list(model.subgraphs), dict[Op, Spelling]()
    added: dict[int, dict[str, Tensor]] = {}
    for index in {entry.subgraph for entry in model.signatures} - called:
        graph, inputs = graphs[index], [phase := Tensor(_PHASE, "float32", ())]
        for op in (op for op in graph.ops if op in summing and _is_float_product(op)):
            inputs.append(gain := Tensor(f"{_GAIN}{len(inner)}", "float32", ()))
            inner[op] = partial(_disturbed, phase, gain)
        graphs[index] = replace(graph, inputs=[*graph.inputs, *inputs])
        added[index] = {tensor.name: tensor for tensor in inputs}
    signatures = [replace(s, inputs=s.inputs | added.get(s.subgraph, {})) for s in model.signatures]
    model = replace(model, subgraphs=graphs, signatures=signatures)
    return as_on_gpu(model, halved, float16, inner), [*inner]


def _disturbed(phase: Tensor, gain: Tensor, product: Op) -> list[Op]:
    """One rounding of the running sum, magnified, stands for all. So equal rows get equal errors,
    as in silence or a flat sky. That sum lacks the bias, which comes last, and it wanders about as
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
    running = step("MUL", step("ADD", sizes, step("MAXIMUM", sizes, usual)), phase)
    ops += rounding(running, rounded := like(result, "running"))
    noisy = step("ADD", clean, step("MUL", step("SUB", rounded, running), gain))
    if clamp:
        step(clamp.op_type, noisy)
    return ending_in(ops, result)


def _is_float_product(op: Op) -> bool:
    return op.type in PRODUCTS and op.outputs[0].dtype == "float32" and op.outputs[0].elements > 0


def _gains(products: Iterable[Op]) -> dict[str, Array]:
    sizes = (_SUM_NOISE * math.sqrt(serial_terms(op)) / _ONE_ROUNDING for op in products)
    return {f"{_GAIN}{number}": np.array(size, np.float32) for number, size in enumerate(sizes)}


class _Caller:
    def __init__(self, path: Path, seed: int) -> None:
        self._entries, self._model = read_model(path).entries_by_key(), CpuModel(path, threads=2)
        self._random = np.random.default_rng(seed)

    def __call__(self, feed: Feed, gains: dict[str, Array]) -> dict[tuple[str, str], Array]:
        entry = self._entries[feed.key]
        phase = np.array(self._random.uniform(0.49, 0.5), np.float32)
        found = self._model.call(entry, {**feed.inputs, **gains, _PHASE: phase})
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
