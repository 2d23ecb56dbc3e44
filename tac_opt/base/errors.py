"""The errors that a user can cause. Each carries the command's exit code."""

import difflib
from collections.abc import Iterable, Sequence


class TacOptError(Exception):
    """Base of every error that tac-opt raises on purpose."""

    exit_code = 2

    @property
    def lines(self) -> list[str]:
        """As it is printed. A line break in a name from a file does not start a line."""
        return [str(self)]


class InputError(TacOptError, ValueError):
    """A file or an argument is wrong."""


class TargetError(TacOptError):
    """The machine to run on is absent, lacks something, or has gone."""


class MismatchError(TacOptError):
    """A compiler's partitions are not the plan's, or no plan is right on a device."""

    exit_code = 1


class InfeasibleError(TacOptError):
    """No placement meets the constraints."""

    exit_code = 3

    def __init__(self, message: str = "", conflict: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.conflict = conflict  # the constraints that cannot hold together, in words

    @property
    def lines(self) -> list[str]:
        return str(self).split("\n") if self.conflict else super().lines


class TimeLimitError(TacOptError):
    """The search stopped before it had any placement that meets the constraints."""

    exit_code = 4


class GateError(TacOptError):
    """A plan was made, but passes a bound that the user set for their CI."""

    exit_code = 5


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt word: its nearest match, or else the choices."""
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]}?"
    names = list(by_folded.values())
    return "choose from " + ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
