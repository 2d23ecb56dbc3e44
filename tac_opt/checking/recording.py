"""Runs files on the CPU one after another, and keeps their results out of memory.

So only one file holds weights at a time.
"""

import pickle
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from tac_opt.base import MIB, Array, InputError
from tac_opt.model import Signature, Tensor
from tac_opt.runtime.execution import ModelFile, Tapped, weight_bytes, within
from tac_opt.runtime.targets.job import Feed

Key = TypeVar("Key", bound=Hashable)
_IN_MEMORY = 16 * MIB
# The promise is 2.5 times the weights and 0.5 GB. The rest is for Python, LiteRT and activations.
_MEMORY_PER_WEIGHT, _MEMORY_BESIDES = 2.2, 160 * MIB


class Result(NamedTuple):
    """What a file made of one call."""

    entry: Signature
    feed: Feed
    values: Mapping[Tensor, Array]  # of its inputs, its outputs and the taps
    xnnpack_failure: str | None  # why it has run without XNNPACK

    @property
    def outputs(self) -> Mapping[str, Array]:
        return _Lazy(self.entry.outputs, self.values.__getitem__)


class Recorder:
    """For the files that are compared with one `original`, whose size bounds their `memory`."""

    def __init__(self, original: ModelFile) -> None:
        self.memory = memory_for(original)
        # It has no name, so that nothing is left if the process is killed.
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def replay(
        self, file: ModelFile, feeds: Sequence[Feed], taps: Iterable[Tensor] = ()
    ) -> list[Result]:
        """Makes the calls from a fresh start."""
        tapped, results = Tapped(file, taps), []
        with within(self.memory, [tapped]):
            for feed in feeds:
                entry, values = tapped.entries[feed.key], self.keep(tapped.stream(*feed))
                results.append(Result(entry, feed, values, tapped.xnnpack_failure))
        return results

    def keep(self, arrays: Iterable[tuple[Key, Array]]) -> Mapping[Key, Array]:
        """A mapping that reads each array back when it is asked for."""
        return _Lazy({key: self._write(array) for key, array in arrays}, self._read)

    def _write(self, array: Array) -> int:
        start = self._file.seek(self._end)
        try:
            if array.nbytes > _IN_MEMORY:
                self._file.rollover()
            pickle.dump(array, self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot keep results there: {error.strerror}; "
                "ask for fewer --calls, or set TMPDIR to a folder with more room"
            ) from None
        self._end = self._file.tell()
        return start

    def _read(self, start: int) -> Array:
        self._file.seek(start)
        return pickle.load(self._file)  # type: ignore[no-any-return]


def memory_for(original: ModelFile) -> int:
    """The bytes that interpreters may take while it is verified."""
    held = len(original.source) if isinstance(original.source, bytes) else 0
    return int(_MEMORY_PER_WEIGHT * weight_bytes(original.model)) + _MEMORY_BESIDES - held


class _Lazy(Mapping[Key, Array]):
    def __init__(self, places: Mapping[Key, Any], read: Callable[[Any], Array]) -> None:
        self._places, self._read = places, read

    def __getitem__(self, key: Key) -> Array:
        return self._read(self._places[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
