"""Runs native code in a child process, where a crash or an endless loop cannot take us along."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from tac_opt.base.errors import TacOptError, TimeLimitError
from tac_opt.base.files import MIB
from tac_opt.base.processes import Exit, Supervisor, last_line

Result = TypeVar("Result")
# On a busy machine, numpy's threads spend far longer waiting for each other than they save.
_CHILD = (
    "import os, sys; os.environ['OPENBLAS_NUM_THREADS'] = '1'; sys.path[:] = sys.argv[1:]; "
    "import tac_opt.base.isolation as i; i.serve()"
)
_MAY_LOOP = "the model may loop forever on these inputs, or need a longer --time-limit"


class NativeError(TacOptError):
    """LiteRT or a compiler crashed."""


class NativeTimeoutError(NativeError, TimeLimitError):
    """LiteRT or a compiler did not finish."""

    exit_code = TimeLimitError.exit_code


class NativeMemoryError(NativeError):
    """LiteRT took more memory than it was allowed."""


class Worker(Supervisor):
    """A child process that answers calls, and is replaced when one of them crashes or hangs.

    `memory` bounds the bytes that the child holds, Python's own included. It is watched, not
    reserved, so thread stacks and untouched allocations do not count. Windows has no such bound.
    """

    def __init__(
        self,
        seconds: float | None,
        what: str = "LiteRT",
        remedy: str = _MAY_LOOP,
        memory: int | None = None,
    ) -> None:
        super().__init__()
        self._seconds, self._what, self._remedy, self._memory = seconds, what, remedy, memory

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a module-level function. Its result and our errors come back, but not its noise."""
        if not self.is_running:
            self.start([sys.executable, "-c", _CHILD, *sys.path])
        with self.exchange(self._failure):
            pickle.dump((function, arguments), self.requests)
            self.requests.flush()
            pickle.load(self.answers)  # starting up and importing count against no call's limit
            with self.limited(self._seconds, self._memory):
                answer: tuple[Result, TacOptError | None] = pickle.load(self.answers)
        if self.exceeded:  # it answered, and was killed at the same moment
            self.close()
        if answer[1] is not None:
            raise answer[1]
        return answer[0]

    def _failure(self, ended: Exit) -> NativeError:
        if ended.exceeded == "time":
            waited = f"did not finish in {self._seconds:g} s"
            return NativeTimeoutError(f"{self._what} {waited}; {self._remedy}")
        if ended.exceeded and self._memory:
            most = f"{self._memory / MIB:,.0f} MiB"
            return NativeMemoryError(f"{self._what} needs more than {most} of memory")
        complaint = last_line(ended.err) or "no message"
        return NativeError(f"{self._what} crashed ({ended.cause}): {complaint}")


def run_isolated(
    function: Callable[..., Result],
    *arguments: Any,
    seconds: float | None = None,
    what: str = "LiteRT",
    memory: int | None = None,
) -> Result:
    """One call, in a worker of its own."""
    with Worker(seconds, what, memory=memory) as worker:
        return worker.call(function, *arguments)


def serve() -> None:
    """The child's side. It ends when its input does, or when a call fails unexpectedly."""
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
