"""From `--target` to a machine."""

from collections.abc import Callable, Sequence

from tac_opt.base import InputError
from tac_opt.runtime.targets.android import AndroidTarget
from tac_opt.runtime.targets.hosted import LocalTarget, SshTarget
from tac_opt.runtime.targets.target import Patience, Target

# By how the user writes it. A class gets the patience, and the address if there is a colon.
TARGETS: dict[str, Callable[..., Target]] = {
    "local": LocalTarget,
    "ssh:HOST": SshTarget,
    "adb": AndroidTarget,
    "adb:SERIAL": AndroidTarget,
}


def open_target(
    text: str, remote_python: str | None, patience: Patience, runtimes: Sequence[str] = ()
) -> Target:
    """The machine that `--target` names. Raises TargetError, now or on first use, if it is away.
    Only a phone has several `runtimes`."""
    scheme, colon, address = text.strip().partition(":")
    if remote_python is not None and scheme.lower() != "ssh":
        raise InputError("--remote-python needs --target ssh:HOST")
    if address.isprintable() and not address.startswith("-") and bool(colon) == bool(address):
        for usage, kind in TARGETS.items():
            if usage.partition(":")[:2] == (scheme.lower(), colon):
                if kind is AndroidTarget:
                    return kind(patience, address, runtimes)
                return kind(patience, *filter(None, (address, remote_python)))
    *others, last = TARGETS
    raise InputError(f"--target {text}: expected {', '.join(others)} or {last}")
