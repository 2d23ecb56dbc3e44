"""Runs native code in a child process, where a crash or an endless loop cannot take us along."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Any, Self, TypeVar

from tac_opt.base.errors import TacOptError, TimeLimitError

Result = TypeVar("Result")
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; import tac_opt.base.isolation as i; i.serve()"
_MAY_LOOP = "the model may loop forever on these inputs, or need a longer --time-limit"


class NativeError(TacOptError):
    """LiteRT or a compiler crashed."""


class NativeTimeoutError(NativeError, TimeLimitError):
    """LiteRT or a compiler did not finish."""

    exit_code = TimeLimitError.exit_code


class Worker:
    """A child process that answers calls, and is replaced when one of them crashes or hangs."""

    def __init__(self, seconds: float | None, what: str = "LiteRT", remedy: str = _MAY_LOOP):
        self._seconds, self._what, self._remedy = seconds, what, remedy
        self._child: subprocess.Popen[bytes] | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child = None
        with suppress(OSError):  # from closing the pipe to a dead child
            self._resources.close()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a module-level function. Its result and our errors come back, but not its noise."""
        child = self._child = self._child or self._start()
        assert child.stdin and child.stdout  # noqa: PT018
        self._log.truncate(self._log.seek(0))
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            child.kill()

        timer = threading.Timer(min(self._seconds or 0, threading.TIMEOUT_MAX), give_up)
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            pickle.load(child.stdout)  # starting up and importing count against no call's limit
            if self._seconds is not None:
                timer.start()
            answer: tuple[Result, TacOptError | None] = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            failure = self._failure(child.wait(), timed_out.is_set())
            self.__exit__()
            raise failure from None
        finally:
            timer.cancel()
        if answer[1] is not None:
            raise answer[1]
        return answer[0]

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = self._resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        command, pipe = [sys.executable, "-c", _CHILD, *sys.path], subprocess.PIPE
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        self._resources.enter_context(child)
        self._resources.callback(child.kill)  # native destructors can hang
        return child

    def _failure(self, code: int, timed_out: bool) -> NativeError:
        if timed_out:
            waited = f"did not finish in {self._seconds:g} s"
            return NativeTimeoutError(f"{self._what} {waited}; {self._remedy}")
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return NativeError(f"{self._what} crashed ({how}): {last_line(self._log) or 'no message'}")


def last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    return log.read().decode(errors="replace").strip().rpartition("\n")[2]


def run_isolated(
    function: Callable[..., Result],
    *arguments: Any,
    seconds: float | None = None,
    what: str = "LiteRT",
) -> Result:
    """One call, in a worker of its own."""
    with Worker(seconds, what) as worker:
        return worker.call(function, *arguments)


def serve() -> None:
    """The child's side. It ends when the parent does, or when a call fails unexpectedly."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever native code prints belongs in the log

    def send(answer: object) -> None:
        pickle.dump(answer, answers)
        answers.flush()

    try:
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            send(None)
            try:
                send((function(*arguments), None))
            except TacOptError as error:
                send((None, error))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
