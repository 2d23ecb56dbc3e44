"""Targets that run the agent: this machine, and a board over ssh."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from inspect import getsource
from itertools import count
from typing import Any

from tac_opt.base import Array, TacOptError
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import NativeError, last_line
from tac_opt.base.processes import child_process
from tac_opt.runtime.engines import DeviceUnavailable, RuntimeFailure
from tac_opt.runtime.targets import wire
from tac_opt.runtime.targets.job import Job
from tac_opt.runtime.targets.target import Pace, Patience, Target

DEFAULT_PYTHON = "python3"
_MODULES = ("base.errors", "runtime.engines", "runtime.targets.wire", "runtime.targets.agent")
_BOOTSTRAP = "import sys, json; exec(json.loads(sys.stdin.buffer.readline()))"
_LOADER = """
import types
sys.path[:] = filter(None, sys.path)
for name, source in MODULES:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), module.__dict__)
    package, _, own = name.rpartition(".")
    setattr(sys.modules.get(package, module), own, module)
module.run_as_program()
"""
_KEPT_JOBS = 2  # besides those in use, so that a file that was just checked need not load again
_START_SECONDS = 60
_SSH_FAILED, _NOT_FOUND = 255, (126, 127)
_SSH_OPTIONS = "BatchMode=yes ConnectTimeout=15 ServerAliveInterval=5 ServerAliveCountMax=3"


class LocalTarget(Target):
    """The agent is replaced when a job crashes or hangs."""

    def __init__(self, patience: Patience, name: str = "this machine") -> None:
        super().__init__(name, patience)
        self._child: subprocess.Popen[bytes] | None = None
        self._resources = ExitStack()
        self._loaded: dict[Job, int] = {}  # the last used comes last
        self._numbers = count()
        self._system = ""

    def close(self) -> None:
        self._child, self._loaded = None, {}
        with suppress(OSError):  # from closing the pipe to a dead child
            self._resources.close()

    @property
    def system(self) -> str:
        self._connect()
        return self._system

    def run(self, job: Job) -> list[list[Array]]:
        self._loaded.pop(job, None)
        return list(self._ask({"run": self._load([job])[0]})["outputs"])

    def gpu_division(self, job: Job) -> list[int]:
        """For each subgraph of which the GPU takes ops, how many, or WHOLE."""
        return list(self._ask({"divide": self._load([job])[0]})["division"])

    def time(self, jobs: Sequence[Job], pace: Pace) -> list[list[float]]:
        return list(self._ask({"time": self._load(jobs), "pace": vars(pace)})["times"])

    def _command(self) -> list[str]:
        return [sys.executable, "-c", _BOOTSTRAP]

    def _cannot_start(self, code: int, complaint: str) -> TacOptError:
        return TargetError(f"LiteRT does not start on {self.name}: {complaint or code}")

    def _ended(self, code: int, complaint: str) -> TacOptError:
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}: {complaint}"
        return NativeError(f"LiteRT crashed ({how})")

    def _load(self, jobs: Sequence[Job]) -> list[int]:
        others = [job for job in self._loaded if job not in jobs][-_KEPT_JOBS:]
        self._loaded = {job: self._loaded[job] for job in (*others, *jobs) if job in self._loaded}
        for job in (job for job in jobs if job not in self._loaded):
            fields = vars(job) | {"calls": [vars(call) for call in job.calls]}
            self._ask({"load": (number := next(self._numbers)), "job": fields})
            self._loaded[job] = number
        return [self._loaded[job] for job in jobs]

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        child, seconds = self._connect(), self.patience.left
        assert child.stdin and child.stdout  # noqa: PT018
        self._log.truncate(self._log.seek(0))
        timer = _Killer(child, seconds)
        try:
            wire.send(child.stdin, request | {"keep": [*self._loaded.values()], "seconds": seconds})
            with timer:
                answer = wire.receive(child.stdout)
            if timer.has_fired:
                raise EOFError
        except (EOFError, OSError):
            ending = child.wait(), last_line(self._log)
            self.close()
            raise (self.patience.exceeded() if timer.has_fired else self._ended(*ending)) from None
        except BaseException:
            self.close()  # its answer would be taken for the next one's
            raise
        if "failure" in answer:
            raise (DeviceUnavailable if answer["on_gpu"] else RuntimeFailure)(answer["failure"])
        return answer

    def _connect(self) -> subprocess.Popen[bytes]:
        if self._child is not None:
            return self._child
        self._log = self._resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        pipe = subprocess.PIPE
        started = child_process(self._command(), stdin=pipe, stdout=pipe, stderr=self._log)
        child: subprocess.Popen[bytes] = self._resources.enter_context(started)
        assert child.stdin and child.stdout  # noqa: PT018
        try:
            with _Killer(child, _START_SECONDS):
                child.stdin.write(json.dumps(_program()).encode() + b"\n")
                child.stdin.flush()
                if wire.GREETING not in (line.strip() for line in child.stdout):
                    raise EOFError
                self._system = wire.receive(child.stdout)["system"]
        except (EOFError, OSError):
            failure = self._cannot_start(child.wait(), last_line(self._log))
            self.close()
            raise failure from None
        self._child = child
        return child


class SshTarget(LocalTarget):
    """The system's ssh does the rest, so the user's keys and ~/.ssh/config apply."""

    def __init__(self, patience: Patience, host: str, python: str) -> None:
        super().__init__(patience, host)
        self._python = python.removeprefix("~/")  # a quoted ~ would stay, and ssh starts at home
        self.flags = ["--target", f"ssh:{host.removeprefix('ssh:')}"]
        self.flags += ["--remote-python", python] * (python != DEFAULT_PYTHON)

    def _command(self) -> list[str]:
        if (ssh := shutil.which("ssh")) is None:
            raise TargetError("--target: there is no ssh on the PATH; install OpenSSH's client")
        options = [part for option in _SSH_OPTIONS.split() for part in ("-o", option)]
        # The shell turns a crash into an exit code. Else ssh would exit as for a lost connection.
        remote = ["sh", "-c", '"$0" -c "$1"; exit $?', self._python, _BOOTSTRAP]
        return [ssh, "-T", *options, "--", self.name, shlex.join(remote)]

    def _cannot_start(self, code: int, complaint: str) -> TacOptError:
        if self._system:
            return self._lost(complaint)
        if code == _SSH_FAILED or code < 0:
            return TargetError(
                f"cannot connect to {self.name}: {complaint.rstrip('.') or 'no answer'}; "
                f"`ssh {shlex.quote(self.name)} true` must work without asking anything, as it "
                "does after ssh-copy-id"
            )
        fault = f"{self.name} has no {self._python}" if code in _NOT_FOUND else complaint
        return TargetError(
            f"LiteRT does not start on {self.name}: {fault}; there, run `python3 -m venv litert && "
            "litert/bin/pip install ai-edge-litert`, and pass --remote-python litert/bin/python"
        )

    def _ended(self, code: int, complaint: str) -> TacOptError:
        if code == _SSH_FAILED or code < 0:
            return self._lost(complaint)
        is_signal = code - 128 in signal.valid_signals() and os.name == "posix"
        return super()._ended(128 - code if is_signal else code, complaint)

    def _lost(self, complaint: str) -> TargetError:
        cause = f": {complaint.rstrip('.')}" if complaint else ""
        return TargetError(f"lost the connection to {self.name}{cause}")


class _Killer:
    """Kills a process that outlasts a block."""

    def __init__(self, child: subprocess.Popen[bytes], seconds: float | None) -> None:
        self.has_fired, self._child = False, child
        self._timer = None if seconds is None else threading.Timer(seconds, self._fire)

    def __enter__(self) -> None:
        if self._timer is not None:
            self._timer.start()

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _fire(self) -> None:
        self.has_fired = True
        self._child.kill()


def _program() -> str:
    """The agent, in packages that hold nothing else."""
    packages = [
        "tac_opt",
        *dict.fromkeys(f"tac_opt.{name.rpartition('.')[0]}" for name in _MODULES),
    ]
    modules = [import_module(f"tac_opt.{own}") for own in _MODULES]
    sources = [(name, "__path__ = []") for name in packages]
    sources += [(module.__name__, getsource(module)) for module in modules]
    return f"MODULES = {sources!r}{_LOADER}"
