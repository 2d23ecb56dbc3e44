"""What values a model's tensors take on some samples. Only one sample's are held at a time."""

import math
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import MIB, Array
from tac_opt.base.isolation import Worker
from tac_opt.graph.op_types import MOVING, REARRANGING
from tac_opt.graph.shapes import flag_dynamic
from tac_opt.model import Model, Op, Tensor
from tac_opt.runtime.execution import ModelFile, Tapped, real_values, weight_bytes, within
from tac_opt.runtime.targets.job import Feed
from tac_opt.tflite.writer import number_tensors, write_model

DIVISORS = {"DIV": 1, "LOG": 0, "RSQRT": 0, "SQRT": 0}  # the operand whose least value matters
_SUMS = ("MEAN", "SUM", "L2_NORMALIZATION")
_MEMORY = 512 * MIB  # besides the weights. A model that needs more runs in slices
Place = tuple[int, int]  # a subgraph, and a tensor's index there


@dataclass(slots=True)
class Range:
    """Of a tensor's finite values."""

    low: float = math.inf
    high: float = -math.inf
    rms: float = math.inf  # in the sample where it is least, unless all its values are 0
    least: float = math.inf  # magnitude above 0; only if it is a divisor or a root
    running_sum: float = 0.0  # the most that the op which made it may have held on the way
    worst_sample: int = 0  # which has the peak
    infinities: frozenset[float] = frozenset()

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def ends(self) -> tuple[float, float]:
        """With the infinities."""
        return min([self.low, *self.infinities]), max([self.high, *self.infinities])

    @classmethod
    def of(cls, values: Array) -> "Range":
        (found := cls()).add(values, 0)
        return found

    @np.errstate(all="ignore")
    def add(self, values: Array, sample: int) -> None:
        values = values.ravel()
        low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
        if not math.isfinite(high - low):
            self.infinities |= {end for end in (-math.inf, math.inf) if (values == end).any()}
            if (finite := values[np.isfinite(values)]).size:
                self.add(finite, sample)
            return
        if (peak := max(-low, high)) > self.peak:
            self.worst_sample = sample
        self.low, self.high = min(self.low, low), max(self.high, high)
        if peak:
            values = values if 1e-12 < peak < 1e12 else values.astype(float)  # for their squares
            self.rms = min(self.rms, math.sqrt(np.einsum("i,i", values, values) / values.size))

    def add_least(self, values: Array) -> None:
        sizes = np.abs(values)
        self.least = min(self.least, float(sizes.min(initial=math.inf, where=sizes > 0)))


class Recording(NamedTuple):
    """The values that some tensors took in some of the calls, kept on disk."""

    folder: Path
    calls: Collection[int]

    def file(self, call: int, place: Place) -> Path:
        return self.folder / "{}_{}_{}.npy".format(call, *place)


def measure_ranges(
    model: Model,
    feeds: Sequence[Feed],
    worker: Worker,
    extremes: Sequence[Feed] = (),
    recording: Recording | None = None,
    recorded: Collection[Place] = (),
) -> dict[Tensor, Range]:
    """For the float activations of the entry points that are fed. `extremes` are calls unlike real
    ones, such as on silence, which only show how small a divisor can get. The `recorded`
    tensors go into the `recording`."""
    with on_disk(model) as path:
        by_place = worker.call(_measure, path, feeds, extremes, recording, recorded)
    ranges: dict[Tensor, Range] = {}
    for index, graph in enumerate(model.subgraphs):
        places = {tensor: (index, number) for tensor, number in number_tensors(graph).items()}
        ranges |= {tensor: by_place[at] for tensor, at in places.items() if at in by_place}
        fill_in(graph.ops, ranges)
    return ranges


def fill_in(ops: Iterable[Op], ranges: dict[Tensor, Range]) -> None:
    """An op that only moves values has its operand's range, unless it was measured."""
    for op in (op for op in ops if op.type in MOVING and op.outputs):
        if seen := next((ranges[tensor] for tensor in op.operands if tensor in ranges), None):
            ranges.setdefault(op.outputs[0], replace(seen, running_sum=0.0))


@contextmanager
def on_disk(model: Model) -> Iterator[Path]:
    """For a child process, which can then map the weights."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "model.tflite")).open("wb") as file:
            write_model(replace(model, archive=None), file, streams_weights=True)
        yield path


def _measure(
    path: Path,
    feeds: Sequence[Feed],
    extremes: Sequence[Feed],
    recording: Recording | None,
    recorded: Collection[Place],
) -> dict[Place, Range]:
    file = ModelFile.read(path, "the model")
    flag_dynamic(file.model)
    entries = file.model.entries_by_key()
    graphs = {entries[feed.key].subgraph for feed in feeds}
    ops = [op for index in graphs for op in file.model.subgraphs[index].ops if op.outputs]
    small = {op.input(DIVISORS[op.type]) for op in ops if op.type in DIVISORS}
    small.update(op.outputs[0] for op in ops if op.type in ("RSQRT", "SQRT"))
    sums: dict[Tensor | None, list[Op]] = {}
    for op in (op for op in ops if op.type in _SUMS):
        sums.setdefault(op.input(0), []).append(op)
    taps = {t for op in ops if op.type not in REARRANGING for t in op.outputs}.union(small, sums)
    floats = (t for t in taps if t and t.dtype == "float32" and not t.is_constant)
    kept = {file.model.subgraphs[graph].tensors[index] for graph, index in recorded}
    tapped, ranges = Tapped(file, [*floats, *kept]), dict[Place, Range]()
    with within(_MEMORY + 2 * weight_bytes(file.model), [tapped]):
        for sample, (key, inputs) in enumerate([*feeds, *extremes]):
            graph = entries[key].subgraph
            for tensor, values in tapped.stream(key, inputs):
                if recording and tensor in kept and sample in recording.calls:
                    np.save(
                        recording.file(sample, (graph, tensor.index)), real_values(tensor, values)
                    )
                if values.dtype != np.float32:
                    continue
                found = ranges.setdefault((graph, tensor.index), Range())
                if tensor in small:
                    found.add_least(values)
                if sample < len(feeds):
                    found.add(values, sample)
                    for op in sums.get(tensor, ()):
                        total = ranges.setdefault((graph, op.outputs[0].index), Range())
                        total.running_sum = max(total.running_sum, _running_sum(op, values))
    return {place: found for place, found in ranges.items() if found.low <= found.high}


@np.errstate(all="ignore")
def _running_sum(op: Op, values: Array) -> float:
    """In the worst order, which takes all terms of one sign first."""
    if not values.ndim:
        return 0.0
    if op.type == "L2_NORMALIZATION":
        sums = np.square(values).sum(-1)
    else:
        axes = tuple({axis % values.ndim for axis in op.integers(1)})
        sums = (np.abs(values).sum(axes) + np.abs(values.sum(axes))) / 2
    return float(np.max(sums, initial=0, where=np.isfinite(sums)))
