"""Runs native code in a child process, where a crash or an endless loop cannot take us along."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from tac_opt.errors import TacOptError, TimeLimitError

Result = TypeVar("Result")
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; import tac_opt.runtime.isolation as i; i.serve()"


class NativeError(TacOptError):
    """LiteRT or a compiler crashed."""


class NativeTimeoutError(NativeError, TimeLimitError):
    """LiteRT or a compiler did not finish."""

    exit_code = TimeLimitError.exit_code


def run_isolated(
    function: Callable[..., Result],
    *arguments: Any,
    seconds: float | None = None,
    what: str = "LiteRT",
) -> Result:
    """Calls a module-level function. Its result and our errors come back; its noise does not."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        call, answer = Path(folder, "call"), Path(folder, "answer")
        call.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-c", _CHILD, folder, *sys.path]
        try:
            child = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise NativeTimeoutError(
                f"{what} did not finish in {seconds:g} s; the model may loop forever on these "
                "inputs, or need a longer --time-limit"
            ) from None
        if not answer.exists():
            code = child.returncode
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise NativeError(f"{what} crashed ({how}): {_last_line(log) or 'no message'}")
        result, error = pickle.loads(answer.read_bytes())
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def serve() -> None:
    """The child's side of `run_isolated`."""
    folder = Path(sys.argv[1])
    function, arguments = pickle.loads((folder / "call").read_bytes())
    try:
        answer = pickle.dumps((function(*arguments), None))
    except TacOptError as error:
        answer = pickle.dumps((None, error))
    (folder / "partial").write_bytes(answer)
    (folder / "partial").replace(folder / "answer")
    os._exit(0)  # native destructors can hang or crash once the work is done


def _last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    return log.read().decode(errors="replace").strip().rpartition("\n")[2]


@contextmanager
def native_log() -> Iterator[Callable[[], str]]:
    """Collects what native code writes to standard error, where LiteRT gives its reasons."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:

        def text() -> str:
            log.seek(0)
            return log.read().decode(errors="replace")

        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield text
        finally:
            os.dup2(saved, 2)
            os.close(saved)
