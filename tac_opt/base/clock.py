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
        self.interrupted = False

    @property
    def remaining(self) -> float:
        return 0.0 if self.interrupted else max(0.0, self._deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.remaining == 0

    @property
    def is_watched(self) -> bool:
        return self._progress is not None

    def interrupt(self) -> None:
        self.interrupted = True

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

    def report(self, message: str) -> None:
        if self._progress is not None:
            self._progress(message)
