"""Supervises child processes: their logs, their limits, and how they end.

None outlives its use, nor a parent that is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO, Any, Literal, NamedTuple, Self

from tac_opt.base.clock import Clock

Limit = Literal["time", "memory"]
_GUARD = 'read -r line; kill -s KILL -- "-$0"'
_WATCH_SECONDS = 0.005  # in which a process can fill some tens of megabytes
_LOG_TAIL = 2000


class Exit(NamedTuple):
    """How a child ended, and what it wrote."""

    code: int  # negative for a signal
    out: str = ""
    err: str = ""
    exceeded: Limit | None = None  # the limit for which it was killed

    @property
    def cause(self) -> str:
        return str(signal.strsignal(-self.code)) if self.code < 0 else f"exit code {self.code}"

    @property
    def ending(self) -> str:
        return f"it crashes ({self.cause})" if self.code < 0 else f"it stops with {self.cause}"

    def behind_shell(self) -> "Exit":
        """That of the shell's command, whose signal the shell reports as a code above 128."""
        is_signal = self.code - 128 in signal.valid_signals()
        return self._replace(code=128 - self.code) if is_signal else self


def last_line(text: str) -> str:
    """Where a program's output says why it stopped."""
    return text.strip().rpartition("\n")[2]


def run_to_end(command: Sequence[str], seconds: float | None, **options: Any) -> Exit:
    """Runs a program that reads no input. Takes the options of `child_process`."""
    options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "errors": "replace", **options}
    with child_process(command, **options) as child:
        try:
            out, err = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return Exit(1, exceeded="time")
    return Exit(child.returncode, out, err or "")


class Supervisor:
    """Keeps one child at a time, which reads `requests` and writes `answers`."""

    requests: IO[bytes]
    answers: IO[bytes]

    def __init__(self) -> None:
        self.is_running = False
        self.exceeded: Limit | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, command: Sequence[str]) -> None:
        enter = self._resources.enter_context
        self._log = enter(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._child = enter(child_process(command, stdin=PIPE, stdout=PIPE, stderr=self._log))
        assert self._child.stdin and self._child.stdout  # noqa: PT018
        self.requests, self.answers = self._child.stdin, self._child.stdout
        self.is_running, self.exceeded = True, None

    def close(self) -> None:
        self.is_running = False
        with suppress(OSError):  # from closing the pipe to a dead child
            self._resources.close()

    @contextmanager
    def exchange(self, explain: Callable[[Exit], Exception]) -> Iterator[None]:
        """For a request and its answer. If the child ends meanwhile, raises what `explain` says."""
        try:
            yield
            self._log.truncate(self._log.seek(0))  # not before: a child may fail as it starts
        except (EOFError, OSError, pickle.UnpicklingError):
            code = self._child.wait()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
            ended = Exit(code, "", self._log.read().decode(errors="replace"), self.exceeded)
            self.close()
            raise explain(ended) from None
        except BaseException:
            self.close()  # its answer would be taken for the next one's
            raise

    @contextmanager
    def limited(self, seconds: float | None, memory: int | None = None) -> Iterator[None]:
        """Kills a child that passes a limit within the block, and records which in `exceeded`."""
        clock, is_over = Clock(seconds), threading.Event()

        def watch() -> None:
            pause = _WATCH_SECONDS if memory else threading.TIMEOUT_MAX
            while not self.exceeded and not is_over.wait(min(pause, clock.remaining)):
                is_full = memory and resident_bytes(self._child.pid) > memory
                if is_full or clock.expired:
                    self.exceeded = "memory" if is_full else "time"
                    self._child.kill()

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()


@contextmanager
def child_process(
    command: Sequence[str], is_tied: bool = True, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """A `Popen` that is killed on leaving. If it `is_tied`, so are its own children.

    It has a session to itself, so that Ctrl-C does not reach it and cannot look like a crash.
    """
    with subprocess.Popen(command, start_new_session=True, **options) as child:
        try:
            with _tied(child.pid) if is_tied else nullcontext():
                yield child
        finally:
            child.kill()


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    @contextmanager
    def _tied(pid: int) -> Iterator[None]:
        """Windows ends a job's processes when its last handle closes, as it does when we die."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        process = wintypes.HANDLE(kernel.OpenProcess(0x0101, False, pid))  # set quota, terminate
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, class 9
        limits[4] = 0x2000  # LimitFlags: JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, process)
        kernel.CloseHandle(process)
        try:
            yield
        finally:
            kernel.CloseHandle(job)

else:

    @contextmanager
    def _tied(pid: int) -> Iterator[None]:
        """A shell waits on a pipe from us, and kills the child's group when that closes.

        A thread in the child could not do so while native code holds the GIL, and Linux's
        PR_SET_PDEATHSIG spares grandchildren and fires when only the starting thread ends.
        """
        command = ["/bin/sh", "-c", _GUARD, str(pid)]
        with subprocess.Popen(
            command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        ) as guard:
            try:
                yield
            finally:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                guard.kill()


def resident_bytes(pid: int) -> int:
    """The memory that a process holds, on Linux without mapped files. 0 where it is unknown."""
    with suppress(OSError, ValueError):
        if sys.platform == "linux":
            resident, mapped = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
            return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
        if sys.platform == "darwin":
            asked = ["/bin/ps", "-o", "rss=", "-p", str(pid)]
            return 1024 * int(subprocess.run(asked, capture_output=True).stdout)
    return 0
