"""Targets that run the agent: this machine, and a board over ssh."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib import import_module
from inspect import getsource
from itertools import count
from typing import Any

from tac_opt.base import TacOptError
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import NativeError
from tac_opt.base.processes import Exit, Supervisor, last_line
from tac_opt.runtime.engines import DeviceUnavailable, RuntimeFailure
from tac_opt.runtime.targets import wire
from tac_opt.runtime.targets.job import Job, Outputs
from tac_opt.runtime.targets.target import Pace, Patience, Target

_PYTHON = "python3"
_MODULES = ("base.errors", "runtime.engines", "runtime.targets.wire", "runtime.targets.agent")
_BOOTSTRAP = "import sys, json; exec(json.loads(sys.stdin.buffer.readline()))"
_LOADER = """
import types
sys.path[:] = filter(None, sys.path)
for name, source in MODULES:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), module.__dict__)
    package, _, attribute = name.rpartition(".")
    setattr(sys.modules.get(package, module), attribute, module)
module.run_as_program()
"""
_KEPT_JOBS = 2  # besides those in use, so that a file that was just checked need not load again
_START_SECONDS = 60
_SSH_FAILED, _NOT_FOUND = 255, (126, 127)
_SSH_OPTIONS = "BatchMode=yes ConnectTimeout=15 ServerAliveInterval=5 ServerAliveCountMax=3"


class LocalTarget(Target):
    """This machine. The agent is a child process, and is replaced when a job crashes or hangs."""

    def __init__(self, patience: Patience, name: str = "this machine") -> None:
        super().__init__(name, patience)
        self._agent = Supervisor()
        self._loaded: dict[Job, int] = {}  # the last used comes last
        self._numbers = count()
        self._system = ""

    def close(self) -> None:
        self._agent.close()
        self._loaded = {}

    @property
    def system(self) -> str:
        self._connect()
        return self._system

    def run(self, job: Job) -> Outputs:
        self._loaded.pop(job, None)
        return list(self._ask({"run": self._load([job])[0]})["outputs"])

    def gpu_division(self, job: Job) -> list[int]:
        """For each subgraph of which the GPU takes ops, how many, or WHOLE."""
        return list(self._ask({"divide": self._load([job])[0]})["division"])

    def time(self, jobs: Sequence[Job], pace: Pace) -> list[list[float]]:
        return list(self._ask({"time": self._load(jobs), "pace": vars(pace)})["times"])

    def _command(self) -> list[str]:
        return [sys.executable, "-c", _BOOTSTRAP]

    def _cannot_start(self, ended: Exit) -> TacOptError:
        cause = last_line(ended.err) or ended.code
        return TargetError(f"LiteRT does not start on {self.name}: {cause}")

    def _failure(self, ended: Exit) -> TacOptError:
        if ended.exceeded:
            return self.patience.exceeded()
        complaint = f": {last_line(ended.err)}" * (ended.code >= 0)
        return NativeError(f"LiteRT crashed ({ended.cause}{complaint})")

    def _load(self, jobs: Sequence[Job]) -> list[int]:
        self._connect()
        others = [job for job in self._loaded if job not in jobs][-_KEPT_JOBS:]
        self._loaded = {job: self._loaded[job] for job in (*others, *jobs) if job in self._loaded}
        for job in (job for job in jobs if job not in self._loaded):
            fields = vars(job) | {"calls": [vars(call) for call in job.calls]}
            self._ask({"load": (number := next(self._numbers)), "job": fields})
            self._loaded[job] = number
        return [self._loaded[job] for job in jobs]

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        agent, seconds, kept = self._agent, self.patience.left, [*self._loaded.values()]
        with agent.exchange(self._failure):
            wire.send(agent.requests, request | {"keep": kept, "seconds": seconds})
            with agent.limited(seconds):
                answer = wire.receive(agent.answers)
            if agent.exceeded:
                raise EOFError
        if "failure" in answer:
            raise (DeviceUnavailable if answer["on_gpu"] else RuntimeFailure)(answer["failure"])
        return answer

    def _connect(self) -> None:
        if (agent := self._agent).is_running:
            return
        self._loaded = {}
        agent.start(self._command())
        with agent.exchange(self._cannot_start), agent.limited(_START_SECONDS):
            agent.requests.write(json.dumps(_program()).encode() + b"\n")
            agent.requests.flush()
            if wire.GREETING not in (line.strip() for line in agent.answers):
                raise EOFError
            self._system = wire.receive(agent.answers)["system"]


class SshTarget(LocalTarget):
    """A board. The system's ssh reaches it, so the user's keys and ~/.ssh/config apply."""

    def __init__(self, patience: Patience, host: str, python: str = _PYTHON) -> None:
        super().__init__(patience, f"ssh:{host}" if host.startswith("//") else host)
        self._python = python.removeprefix("~/")  # a quoted ~ would stay, and ssh starts at home
        self.flags = ["--target", f"ssh:{self.name.removeprefix('ssh:')}"]
        self.flags += ["--remote-python", python] * (python != _PYTHON)

    def _command(self) -> list[str]:
        if (ssh := shutil.which("ssh")) is None:
            raise TargetError("--target: there is no ssh on the PATH; install OpenSSH's client")
        options = [part for option in _SSH_OPTIONS.split() for part in ("-o", option)]
        # The shell turns a crash into an exit code. Else ssh would exit as for a lost connection.
        remote = ["sh", "-c", '"$0" -c "$1"; exit $?', self._python, _BOOTSTRAP]
        return [ssh, "-T", *options, "--", self.name, shlex.join(remote)]

    def _cannot_start(self, ended: Exit) -> TacOptError:
        code, complaint = ended.code, last_line(ended.err)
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

    def _failure(self, ended: Exit) -> TacOptError:
        if not ended.exceeded and (ended.code == _SSH_FAILED or ended.code < 0):
            return self._lost(last_line(ended.err))
        return super()._failure(ended.behind_shell() if os.name == "posix" else ended)

    def _lost(self, complaint: str) -> TargetError:
        cause = f": {complaint.rstrip('.')}" if complaint else ""
        return TargetError(f"lost the connection to {self.name}{cause}")


def _program() -> str:
    """The agent, in packages that hold nothing else."""
    names = [f"tac_opt.{name}" for name in _MODULES]
    packages = dict.fromkeys(["tac_opt", *(name.rpartition(".")[0] for name in names)])
    sources = [(package, "__path__ = []") for package in packages]
    sources += [(name, getsource(import_module(name))) for name in names]
    return f"MODULES = {sources!r}{_LOADER}"
