"""The time left for a search, and a channel for its progress."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tac_opt.base.errors import TimeLimitError

Progress: TypeAlias = Callable[[str, int, int], None]  # what is being done, steps done, steps


class Clock:
    """Without `seconds`, it expires only when it is interrupted."""

    def __init__(
        self, seconds: float | None = None, progress: Callable[[str], None] | None = None
    ) -> None:
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._progress = progress
        self._parent: Clock | None = None
        self._is_interrupted = False

    def share(self, part: float) -> "Clock":
        """A clock for that part of the time that is left. An interrupt stops both."""
        shared = Clock(self.remaining * part, self._progress)
        shared._parent = self
        return shared

    @property
    def interrupted(self) -> bool:
        return self._parent.interrupted if self._parent else self._is_interrupted

    @property
    def remaining(self) -> float:
        if self._is_interrupted or (self._parent and self._parent.expired):
            return 0.0
        return max(0.0, self._deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.remaining == 0

    @property
    def is_watched(self) -> bool:
        return self._progress is not None

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._parent:
            self._parent.interrupt()

    def stop(self) -> None:
        """Ends its own time, and not that of the clock of which it is a share."""
        self._deadline = -math.inf

    def check(self) -> None:
        if self.expired:
            raise TimeLimitError("the time limit has passed; allow a longer --time-limit")

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """For work that a plan can do without: Ctrl-C, or the time running out, ends the block."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt()
        except TimeLimitError:
            if not self.expired:
                raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that the time limit is not meant for."""
        start = time.monotonic()
        try:
            yield
        finally:
            self._deadline += time.monotonic() - start

    def report(self, message: str) -> None:
        if self._progress is not None:
            self._progress(message)
