"""Runs models on the user's calibration data, for tensors' ranges and outputs' errors."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array, Clock, InputError, PathLike
from tac_opt.base.isolation import Worker
from tac_opt.graph.entry_points import signature_ports
from tac_opt.model import Model, Tensor
from tac_opt.runtime.agreement import MAX_ERROR, AgreementTally
from tac_opt.runtime.execution import real_values
from tac_opt.runtime.litert import CpuModel, read_source
from tac_opt.runtime.ranges import Range, measure_ranges, on_disk
from tac_opt.runtime.samples import Sample, as_stored_in, named_arrays, unstacked
from tac_opt.runtime.sensitivity import Rounding, Source, measure_noise
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.precision import Agreement

_SECONDS = 3600
_THREADS = 2
_GLANCE = 4  # samples: those that are differentiated, and the least that a trial runs
Outputs = dict[str, Array]  # of real values, for one sample


class Measured(NamedTuple):
    """Of a variant of the model, against the model."""

    error: float  # the largest relative RMS error of any output
    agreement: Agreement


class Calibration:
    """A model and its samples. Everything runs in a child process."""

    def __init__(self, model: Model, key: str, samples: list[Sample]) -> None:
        """`key` is the entry point whose inputs the samples name."""
        self.model, self.key, self.samples = model, key, samples
        self.entry = model.entries_by_key()[key]
        self._expected: list[Outputs] | None = None

    @classmethod
    def load(cls, model: Model, path: PathLike) -> "Calibration":
        entry, arrays = named_arrays(path, signature_ports(model))
        samples = unstacked(arrays, entry.inputs, str(path))
        for name, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(f"{path}: {name!r} holds NaN or infinity; expected finite values")
        return cls(model, entry.key, samples)

    def ranges(self, model: Model, clock: Clock) -> dict[Tensor, Range]:
        """Of any form of the model."""
        feeds = [Feed(self.key, sample) for sample in _fitted(model, self.key, self.samples)]
        with _worker(clock, "calibrating") as worker:
            return measure_ranges(model, feeds, worker)

    def noise(self, model: Model, rounding: Rounding, clock: Clock) -> dict[Source, float]:
        """Likewise, on a few samples."""
        some = _fitted(model, self.key, self.samples[:: math.ceil(len(self.samples) / _GLANCE)])
        with _worker(clock, "measuring sensitivities") as worker, on_disk(model) as path:
            return worker.call(measure_noise, path, self.key, some, rounding)

    def expected(self, clock: Clock) -> list[Outputs]:
        """The model's own outputs."""
        if self._expected is None:
            with _worker(clock, "calibrating") as worker, on_disk(self.model) as path:
                self._expected = worker.call(_all_outputs, path, self.key, self.samples)
        return self._expected

    def measure(self, variant: Model, budget: float, clock: Clock) -> Measured:
        """On all samples, unless the first ones alone have used up the `budget`."""
        samples = _fitted(variant, self.key, self.samples)
        with _worker(clock, "measuring errors") as worker, on_disk(variant) as path:
            if self._expected is None:  # a second worker would only take time to start
                with on_disk(self.model) as own:
                    self._expected = worker.call(_all_outputs, own, self.key, self.samples)
            return worker.call(_measure, path, self.key, samples, self._expected, budget)


def _fitted(model: Model, key: str, samples: Sequence[Sample]) -> list[Sample]:
    """The model's inputs may have been quantized since."""
    ports = next(entry.inputs for entry in signature_ports(model) if entry.key == key)
    return [{p.name: as_stored_in(p, sample[p.name]) for p in ports} for sample in samples]


def _worker(clock: Clock, what: str) -> Worker:
    clock.check()
    return Worker(min(_SECONDS, clock.remaining), what)


def _outputs(path: Path, key: str, samples: Sequence[Sample]) -> Iterator[Outputs]:
    entry = read_source(path, "the model").entries_by_key()[key]
    model = CpuModel(path.read_bytes(), _THREADS)
    for sample in samples:
        found = model.call(entry, sample)
        numbers = (name for name in entry.outputs if found[name].dtype.kind in "fiub")
        yield {name: real_values(entry.outputs[name], found[name]) for name in numbers}


def _all_outputs(path: Path, key: str, samples: Sequence[Sample]) -> list[Outputs]:
    return list(_outputs(path, key, samples))


@np.errstate(all="ignore")
def _measure(
    path: Path, key: str, samples: Sequence[Sample], expected: Sequence[Outputs], budget: float
) -> Measured:
    powers = np.array([[_power(values) for values in row.values()] for row in expected])
    # An output that is always zero has no size to compare with, so its error is absolute.
    sizes = np.array([[values.size for values in row.values()] for row in expected])
    powers = np.cumsum(np.where(powers.any(axis=0), powers, sizes), axis=0)
    noise, tally = np.zeros(powers.shape[1]), AgreementTally()
    for number, found in enumerate(_outputs(path, key, samples)):
        # Without a signature, outputs go by their tensors' names, which a plan may change.
        pairs = zip(expected[number].values(), found.values(), strict=True)
        for output, (wanted, got) in enumerate(
            (a.astype(float), b.astype(float)) for a, b in pairs
        ):
            noise[output] += _squared_gap(wanted, got)
            tally.add(wanted, got, output)
        if number + 1 >= _GLANCE and (noise > budget**2 * powers[-1]).any():
            break
    power = np.where(powers[number], powers[number], powers[-1])
    ratios = np.nan_to_num(np.where(noise == 0, 0, noise / power), nan=np.inf)
    return Measured(min(math.sqrt(ratios.max(initial=0)), MAX_ERROR), tally.result)


def _power(values: Array) -> float:
    return float(np.sum(values[np.isfinite(values)].astype(float) ** 2))


def _squared_gap(expected: Array, actual: Array) -> float:
    if expected.shape != actual.shape:
        return math.inf
    is_same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return float(np.sum(np.where(is_same, 0, expected - actual) ** 2))
