"""Arrays that are needed later, kept out of memory."""

import pickle
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Self, TypeVar

from tac_opt.base import MIB, Array, InputError

Key = TypeVar("Key", bound=Hashable)
_IN_MEMORY = 16 * MIB


class SpillStore:
    """A temporary file without a name, so that nothing is left if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def keep(self, arrays: Iterable[tuple[Key, Array]]) -> Mapping[Key, Array]:
        """A mapping that reads each array back when it is asked for."""
        return _Kept({key: self._write(array) for key, array in arrays}, self._read)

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


class _Kept(Mapping[Key, Array]):
    def __init__(self, starts: dict[Key, int], read: Callable[[int], Array]) -> None:
        self._starts, self._read = starts, read

    def __getitem__(self, key: Key) -> Array:
        return self._read(self._starts[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)
