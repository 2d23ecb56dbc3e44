"""From `--target` to a machine."""

from tac_opt.base import InputError
from tac_opt.runtime.targets.android import AndroidTarget
from tac_opt.runtime.targets.hosted import DEFAULT_PYTHON, LocalTarget, SshTarget
from tac_opt.runtime.targets.target import Patience, Target


def open_target(text: str, remote_python: str | None, patience: Patience) -> Target:
    """Raises TargetError, now or on first use, if the machine is not there."""
    kind, colon, address = text.strip().partition(":")
    kind = kind.lower()
    if remote_python is not None and kind != "ssh":
        raise InputError("--remote-python needs --target ssh:HOST")
    if address.isprintable() and not address.startswith("-") and bool(colon) == bool(address):
        if kind == "local" and not address:
            return LocalTarget(patience)
        if kind == "adb":
            return AndroidTarget(patience, address or None)
        if kind == "ssh" and address:
            host = f"ssh:{address}" if address.startswith("//") else address
            return SshTarget(patience, host, remote_python or DEFAULT_PYTHON)
    raise InputError(f"--target {text}: expected local, ssh:HOST, adb or adb:SERIAL")
