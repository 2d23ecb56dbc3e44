"""The calls that `verify` makes, and a search for inputs on which a model gives numbers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TypeAlias

import numpy as np

from tac_opt.base import MIB, Array
from tac_opt.checking.checks import is_always_empty
from tac_opt.checking.spill_store import SpillStore
from tac_opt.model import Model, Signature, Tensor
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.execution import Tapped, weight_bytes, within
from tac_opt.runtime.samples import Sample, random_array
from tac_opt.schemas.plan import PlannedSignature, Port
from tac_opt.transforms.precision.narrow import quantized

Range: TypeAlias = tuple[float, float]
Ranges: TypeAlias = Mapping[str, Range]  # by input; one that is absent gets the usual values
# The likeliest first: the domains of logarithms and roots, then ranges that do not overflow.
_RANGES: list[Range] = [(0.1, 1), (1, 4), (0.001, 0.01), (-1, -0.1)]
_RANGES += [(-4, -1), (10, 100), (-100, -10), (200, 1000)]
_MIXED_RANGES: list[Range] = [(0.1, 1), (1, 4), (-1, -0.1)]  # one for each input
_WIDE, _INTEGERS = ("int32", "int64"), (1, 16_000)  # a divisor or a count, and a rate of audio
_MIXED_TRIALS = 24
_LARGE_MODEL, _LARGE_MODEL_TRIALS = 100 * MIB, 4
# These make NaN or infinity from numbers, which a later op may turn into a number again.
_PARTIAL_OPS = frozenset({"LOG", "SQRT", "RSQRT", "POW", "DIV", "FLOOR_DIV", "FLOOR_MOD", "EXP"})


@dataclass(frozen=True)
class Call:
    entry: Signature
    inputs: Mapping[str, Array]


class Stimuli:
    """Rounds of calls, each of which calls every entry once."""

    def __init__(
        self,
        entries: Sequence[tuple[Signature, PlannedSignature]],
        rounds: int,
        seed: int,
        shelf: SpillStore,
    ) -> None:
        self._entries, self._rounds, self._seed, self._shelf = entries, rounds, seed, shelf
        self._integer: int | None = None  # that fills each input of wide integers

    def calls(self, samples: Sequence[Sample] | None) -> list[Call]:
        """On every one of the samples, which are for the only entry; or else on random inputs."""
        if samples is not None:
            rounds = islice(cycle(samples), max(self._rounds, len(samples)))
            return [Call(self._entries[0][0], sample) for sample in rounds]
        return self._kept({entry.key: {} for entry, _ in self._entries})

    def with_other_integers(self) -> Iterator[list[Call]]:
        """For a model that fails on the usual inputs. Later draws keep the last one's integers."""
        ports = (port for _, entry in self._entries for port in entry.inputs)
        for self._integer in _INTEGERS if any(port.dtype in _WIDE for port in ports) else ():
            yield self.calls(None)

    def may_give_blanks(self, model: Model, results: Iterable[Mapping[Tensor, Array]]) -> bool:
        """Whether a `search` is called for, after these results of `calls`."""
        outputs = {tensor for entry, _ in self._entries for tensor in entry.outputs.values()}
        return bool(self._partial_results(model)) or any(
            _blankness(tensor, value, tensor in outputs)
            for values in results
            for tensor, value in values.items()
        )

    def search(
        self, model: Model, tapped: Callable[[list[Tensor]], Tapped], room: int
    ) -> list[Call]:
        """Calls that give more numbers than the usual ones; none if it finds no such calls."""
        watched = tapped(self._partial_results(model))
        chosen: dict[str, Ranges] = {entry.key: {} for entry, _ in self._entries}
        least = self._try(watched, chosen, room)
        is_large = weight_bytes(model) > _LARGE_MODEL
        for trial in list(self._trials())[: _LARGE_MODEL_TRIALS if is_large else None]:
            if not any(least.values()):
                break
            tried = {key: trial[key] if least[key] else chosen[key] for key in chosen}
            for key, blanks in self._try(watched, tried, room).items():
                if blanks < least[key]:
                    chosen[key], least[key] = tried[key], blanks
        return self._kept(chosen) if any(chosen.values()) else []

    def _kept(self, ranges: Mapping[str, Ranges]) -> list[Call]:
        return [Call(c.entry, self._shelf.keep(c.inputs.items())) for c in self._drawn(ranges)]

    def _partial_results(self, model: Model) -> list[Tensor]:
        ops = (op for entry, _ in self._entries for op in model.subgraphs[entry.subgraph].ops)
        results = (tensor for op in ops if op.type in _PARTIAL_OPS for tensor in op.outputs)
        return [tensor for tensor in results if tensor.dtype.startswith("float")]

    def _trials(self) -> Iterator[dict[str, Ranges]]:
        entries = [entry for entry, _ in self._entries]
        for own in _RANGES:
            yield {entry.key: dict.fromkeys(entry.inputs, own) for entry in entries}
        random = np.random.default_rng(self._seed)
        for _ in range(_MIXED_TRIALS * any(len(entry.inputs) > 1 for entry in entries)):
            yield {
                e.key: {
                    name: _MIXED_RANGES[random.integers(len(_MIXED_RANGES))] for name in e.inputs
                }
                for e in entries
            }

    def _try(self, watched: Tapped, ranges: Mapping[str, Ranges], room: int) -> dict[str, float]:
        """By entry, how many tensors' worth of values are not numbers."""
        blanks = dict.fromkeys(ranges, 0.0)
        try:
            with within(room, [watched.execution]):
                for call in self._drawn(ranges):
                    outputs = set(call.entry.outputs.values())
                    for tensor, value in watched.stream(call.entry.key, call.inputs):
                        blanks[call.entry.key] += _blankness(tensor, value, tensor in outputs)
        except RuntimeFailure:
            return dict.fromkeys(ranges, np.inf)  # such as an index that is out of range
        return blanks

    def _drawn(self, ranges: Mapping[str, Ranges]) -> Iterator[Call]:
        random = np.random.default_rng(self._seed)
        for _ in range(self._rounds):
            for entry, ports in self._entries:
                between, tensors = ranges[entry.key].get, entry.inputs
                drawn = {
                    p.name: _draw(tensors[p.name], p, between(p.name), random) for p in ports.inputs
                }
                for port in ports.inputs if self._integer else ():
                    if port.dtype in _WIDE:
                        drawn[port.name] = np.full(port.shape, self._integer, port.dtype)
                yield Call(entry, drawn)


def _draw(tensor: Tensor, port: Port, between: Range | None, random: np.random.Generator) -> Array:
    """The port has the shape that the plan is for."""
    usual = random_array(tensor.dtype, tuple(port.shape), random)
    if between is None or usual.dtype.kind not in "biuf":
        return usual
    values = np.asarray(random.uniform(*between, usual.shape), np.float32)
    if usual.dtype.kind == "f":
        return values.astype(usual.dtype)
    if tensor.quantization is not None and len(tensor.quantization.scales) == 1:
        return np.asarray(quantized(values, tensor.quantization, tensor.dtype))
    return np.asarray(values > 0, usual.dtype)


def _blankness(tensor: Tensor, value: Array, is_output: bool) -> float:
    """The share of its values that say nothing. Inside a model, some infinities may be a mask."""
    if not value.size:
        return float(not is_always_empty(tensor))
    if value.dtype.kind not in "fc":
        return 0.0
    finite = np.isfinite(value)
    if is_output or not finite.any():
        return 1 - np.count_nonzero(finite) / value.size
    return np.count_nonzero(np.isnan(value)) / value.size
