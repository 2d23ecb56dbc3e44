"""Runs models on the user's calibration data, for tensors' ranges and outputs' errors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tac_opt.base import Array, Clock, InputError, PathLike
from tac_opt.base.isolation import run_isolated
from tac_opt.graph.entry_points import signature_ports
from tac_opt.model import Model, Signature
from tac_opt.runtime.execution import ModelFile, Tapped, real_values
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.samples import MAX_SAMPLES, Sample, named_arrays, unstacked
from tac_opt.tflite.reader import parse_model
from tac_opt.tflite.writer import model_bytes
from tac_opt.transforms.precision.narrow import Span

MAX_ERROR = 1e6  # also stands for a NaN or an infinity where the original has none
_SECONDS = 3600


@dataclass(frozen=True)
class Calibration:
    """A model and its samples, as plain data that a child process can take."""

    content: bytes
    key: str  # of the entry point whose inputs the data names
    samples: list[Sample]

    @classmethod
    def load(cls, model: Model, path: PathLike) -> "Calibration":
        entry, arrays = named_arrays(path, signature_ports(model))
        samples = unstacked(arrays, entry.inputs, str(path))
        for name, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(f"{path}: {name!r} holds NaN or infinity; expected finite values")
        return cls(model_bytes(replace(model, archive=None)), entry.key, samples)

    def spans(self, clock: Clock) -> dict[tuple[int, int], Span]:
        """By (subgraph, tensor index), for each float activation that stayed finite."""
        return run_isolated(_spans, self, seconds=_seconds(clock), what="calibrating")

    def errors(
        self, variants: list[bytes], clock: Clock, sample_limit: int = MAX_SAMPLES
    ) -> list[float]:
        """For each variant of the model, the largest relative RMS error of any output."""
        some = replace(self, samples=self.samples[:: math.ceil(len(self.samples) / sample_limit)])
        seconds = _seconds(clock)
        return run_isolated(_errors, some, variants, seconds=seconds, what="measuring errors")


def _seconds(clock: Clock) -> float:
    clock.check()
    return min(_SECONDS, clock.remaining)


def _parse(calibration: Calibration) -> tuple[Model, Signature]:
    model = parse_model(memoryview(calibration.content), "the model")
    return model, next(entry for entry in model.entries() if entry.key == calibration.key)


def _spans(calibration: Calibration) -> dict[tuple[int, int], Span]:
    model, entry = _parse(calibration)
    graph = model.subgraphs[entry.subgraph]
    results = (t for op in graph.ops if not op.is_weight_op for t in op.outputs)
    tapped = Tapped(ModelFile(model), (tensor for tensor in results if tensor.dtype == "float32"))
    extremes: dict[int, list[float]] = {}
    for sample in calibration.samples:
        for tensor, value in tapped.stream(entry.key, sample):
            if value.dtype == np.float32 and value.size:
                extremes.setdefault(tensor.index, []).extend([value.min(), value.max()])
    return {
        (entry.subgraph, index): (float(min(seen)), float(max(seen)))
        for index, seen in extremes.items()
        if np.isfinite(seen).all()
    }


def _errors(calibration: Calibration, variants: list[bytes]) -> list[float]:
    _, entry = _parse(calibration)

    def outputs(content: bytes) -> Iterator[list[Array]]:
        model = CpuModel(content)
        for sample in calibration.samples:
            found = model.call(entry, sample)
            yield [
                real_values(tensor, found[name]).astype(float)
                for name, tensor in entry.outputs.items()
                if found[name].dtype.kind in "fiub"
            ]

    expected = list(outputs(calibration.content))
    power = np.sum([[np.sum(v[np.isfinite(v)] ** 2) for v in row] for row in expected], axis=0)
    # An output that is always zero has no size to compare with, so its error is absolute.
    power = np.where(power, power, np.sum([[v.size for v in row] for row in expected], axis=0))
    errors = []
    for variant in variants:
        rows = zip(expected, outputs(variant), strict=True)
        with np.errstate(all="ignore"):
            noise = np.sum([list(map(_squared_gap, *pair)) for pair in rows], axis=0)
            ratios = np.nan_to_num(np.where(noise == 0, 0, noise / power), nan=np.inf)
        errors.append(min(math.sqrt(ratios.max(initial=0)), MAX_ERROR))
    return errors


def _squared_gap(expected: Array, actual: Array) -> float:
    if expected.shape != actual.shape:
        return math.inf
    is_same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return float(np.sum(np.where(is_same, 0, expected - actual) ** 2))
