"""A real sshd on the loopback address, with keys of its own, that stands for a board."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
HOST = "board"


class LoopbackBoard:
    """`path` has an `ssh` that runs the system's with this server's configuration, and no other."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, folder / "bin"
        self.path.mkdir(parents=True)
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        driver = os.environ.get("VK_ICD_FILENAMES")
        self._write(
            "sshd_config",
            f"ListenAddress 127.0.0.1:{self._port}",
            f"HostKey {folder / 'host'}",
            f"AuthorizedKeysFile {folder / 'user.pub'}",
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no",
            f"SetEnv VK_ICD_FILENAMES={driver}" if driver else "",
        )
        self._write("known", f"[127.0.0.1]:{self._port} {(folder / 'host.pub').read_text()}")
        self._write(
            "ssh_config",
            f"HostName 127.0.0.1\nPort {self._port}\nUser {getpass.getuser()}",
            f"IdentityFile {folder / 'user'}\nIdentitiesOnly yes\nIdentityAgent none",
            f"UserKnownHostsFile {folder / 'known'}",
        )
        real = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
        self._write("bin/ssh", "#!/bin/sh", f'exec {real} "$@"').chmod(0o755)
        self._server = subprocess.Popen(
            [SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
        )
        self._wait()

    def processes(self) -> list[int]:
        """The server's sessions, and all that they have started."""
        found = [self._server.pid]
        for pid in found:
            with suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        return found[1:]

    def stop(self) -> list[int]:
        """Ends the server and its sessions, but not what they run. Returns those processes."""
        running = []
        for pid in self.processes():
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().startswith("sshd"):
                    os.kill(pid, signal.SIGKILL)
                else:
                    running.append(pid)
        self._server.kill()
        self._server.wait()
        return running

    def _write(self, name: str, *lines: str) -> Path:
        (path := self._folder / name).write_text("\n".join(lines) + "\n")
        return path

    def _wait(self) -> None:
        while self._server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.02)
        raise RuntimeError((self._folder / "log").read_text())


def have_ended(pids: list[int], seconds: float = 30) -> bool:
    def is_alive(pid: int) -> bool:
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        return False

    end = time.monotonic() + seconds
    while any(map(is_alive, pids)) and time.monotonic() < end:
        time.sleep(0.05)
    return not any(map(is_alive, pids))
