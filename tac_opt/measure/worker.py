"""A child process that answers many calls, and is replaced when one of them crashes or hangs."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from tac_opt.errors import TacOptError
from tac_opt.runtime.isolation import NativeError, NativeTimeoutError

Result = TypeVar("Result")
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; import tac_opt.measure.worker as w; w.serve()"
_START_SECONDS = 120


class Worker:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a module-level function there. Any failure comes back as a TacOptError."""
        try:
            if self._child is None:
                self._start()
            self._pipe.send((function, arguments))
            result, error = self._receive(self._seconds)
        except (EOFError, OSError):
            code = self._stop()
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise NativeError(f"LiteRT crashed ({how})") from None
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._receive(_START_SECONDS)  # so that starting up counts against no call's limit

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            self._stop()
            raise NativeTimeoutError(f"not done in {seconds:g} s; see --op-time-limit")
        return self._pipe.recv()

    def _stop(self) -> int:
        child, self._child = self._child, None
        if child is None:
            return 0
        child.kill()
        self._pipe.close()
        return child.wait()


def serve() -> None:
    """The child's side. It ends when the pipe closes."""
    import ai_edge_litert.interpreter  # noqa: F401

    pipe = Connection(int(sys.argv[1]))
    pipe.send(None)
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            os._exit(0)  # native destructors can hang
        try:
            pipe.send((function(*arguments), None))
        except TacOptError as error:
            pipe.send((None, error))
        except Exception as error:
            pipe.send((None, NativeError(f"LiteRT failed: {error!r}")))
