"""The connection to an Android phone."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tac_opt.base import first_few
from tac_opt.base.errors import TargetError
from tac_opt.base.processes import last_line, run_to_end

HOME = "/data/local/tmp"
ADB_SECONDS = 30
_COPY_SECONDS = 1200
_STATUS = "tac-opt-status:"  # older phones do not pass on an exit code
_STATES = {
    "unauthorized": "unlock it, and allow USB debugging from this computer",
    "offline": "connect it again",
    "no": "this user may not open its USB port; add a udev rule for it",  # "no permissions"
}


class Phone:
    """Its methods raise TargetError if it is gone."""

    def __init__(self, serial: str | None = None) -> None:
        if (adb := shutil.which("adb")) is None:
            raise TargetError(
                "--target: there is no adb on the PATH; install Android's SDK Platform-Tools, or "
                "your system's package adb"
            )
        self.serial = _chosen_phone(adb, serial or os.environ.get("ANDROID_SERIAL"))
        self.name, self._adb = f"the phone {self.serial}", [adb, "-s", self.serial]

    def shell(self, words: list[str], seconds: float | None = ADB_SECONDS) -> tuple[int, str]:
        line = f"{shlex.join(words)} 2>&1; echo {_STATUS}$?"
        output = _run([*self._adb, "shell", line], seconds)[1]
        text, found, status = output.rpartition(_STATUS)
        if not (found and (code := re.match(r"\d+", status))):
            cause = f": {last_words(output)}" if re.search("^(adb|error):", output, re.M) else ""
            raise TargetError(f"lost the connection to {self.name}{cause}")
        return int(code[0]), text

    def getprop(self, name: str) -> str:
        code, output = self.shell(["getprop", name])
        return "" if code else output.strip()

    def has(self, program: str) -> bool:
        return not self.shell(["test", "-x", f"{HOME}/{program}"])[0]

    def files(self) -> list[str]:
        return self.shell(["ls", HOME])[1].split()

    def push(self, contents: Mapping[str, bytes]) -> None:
        """By their paths there."""
        with tempfile.TemporaryDirectory() as folder:
            for remote, content in contents.items():
                (local := Path(folder, "copy")).write_bytes(content)
                self._copy("push", str(local), remote)

    def pull(self, remote: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self._copy("pull", remote, str(local := Path(folder, "copy")))
            return local.read_bytes()

    def _copy(self, verb: str, source: str, destination: str) -> None:
        code, output = _run([*self._adb, verb, source, destination], _COPY_SECONDS)
        if code:
            self.shell(["true"])  # says so if the phone is gone
            way = "to" if verb == "push" else "from"
            raise TargetError(f"cannot copy a file {way} {self.name}: {last_words(output)}")


def _chosen_phone(adb: str, serial: str | None) -> str:
    # This may start adb's server, which other programs share, and which must live on.
    code, output = _run([adb, "devices"], ADB_SECONDS, is_tied=False)
    if code:
        raise TargetError(f"adb cannot list the phones: {last_words(output)}")
    states = dict(re.findall(r"^([^\t\n]+)\t(\w+)", output, re.M))
    if not states:
        raise TargetError("adb sees no phone; connect one, and turn on its USB debugging")
    listed = first_few([*states])
    if serial is None and len(states) > 1:
        raise TargetError(f"adb sees several phones ({listed}); name one with --target adb:SERIAL")
    if (serial := serial or next(iter(states))) not in states:
        raise TargetError(f"adb sees no phone {serial!r}, only {listed}")
    if (state := states[serial]) != "device":
        raise TargetError(f"the phone {serial} is not ready: {_STATES.get(state, state)}")
    return serial


def _run(command: list[str], seconds: float | None, is_tied: bool = True) -> tuple[int, str]:
    done = run_to_end(command, seconds, is_tied=is_tied, stderr=subprocess.STDOUT)
    return done.code, "adb: no answer" if done.exceeded else done.out


def last_words(output: str) -> str:
    return last_line(output) or "no message"
