"""Refusals, and the table of checks that rules can name."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tac_opt.model import Op


@dataclass(frozen=True)
class Refusal:
    """Why a device cannot run an op, and what the user could change."""

    reason: str
    hint: str = ""
    cause: str = field(default="", compare=False)  # shared with other types; else it is the reason
    is_fault: bool = field(default=False, compare=False)  # it would take the op, and get it wrong


Condition = Callable[[Op], Refusal | None]
Register = Callable[[Callable[[Op], bool]], None]
CHECKS: dict[str, Condition] = {}
FAULTS: list[str] = []  # the checks for ops that a device takes, and gets wrong


def check(reason: str, hint: str, is_fault: bool = False) -> Register:
    """Makes a test available to rules, under the test's name."""
    refusal = Refusal(reason, hint, is_fault=is_fault)

    def register(passes: Callable[[Op], bool]) -> None:
        CHECKS[passes.__name__] = lambda op: None if passes(op) else refusal
        FAULTS.extend([passes.__name__] * is_fault)

    return register


def fault(reason: str, hint: str) -> Register:
    """A check against ops that a device takes, and then fails on or gets wrong."""
    return check(reason, hint, is_fault=True)


def miscomputation(mistake: str, hint: str) -> Register:
    """A fault that raises no error."""
    return fault(f"it would {mistake}, and give wrong results", hint)
