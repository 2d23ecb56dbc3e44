"""Searches many names for many patterns, in time linear in the names whatever the patterns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import re2

from tac_opt.base import MIB, InputError
from tac_opt.formulation.constraints.rules import Effort

_BATCH_SIZE = 1_200  # instructions; a larger automaton is rebuilt more often than it saves
_COMPILING_STEPS = 100  # for each instruction


class Pattern(NamedTuple):
    """A regular expression that RE2 accepts."""

    source: bytes
    size: int  # of its program, which bounds the steps that it takes for each byte


class Matches(NamedTuple):
    """Positions in a list of names."""

    selected: list[int]
    joined: list[int]  # those where only some parts of a name joined with ";" match


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False
    options.dot_nl = True
    return options


def read_pattern(text: str, where: str, effort: Effort) -> Pattern:
    """Checks a pattern. An error begins with `where`."""
    source = text.encode(errors="replace")
    try:
        size = re2.compile(source, _options()).programsize
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise InputError(
            f"{where}: bad pattern {text!r}: {cause}; patterns are regular expressions, "
            "so write .* for any text, and [(] for a literal bracket"
        ) from None
    effort.spend((size + len(source)) * _COMPILING_STEPS)
    return Pattern(source, size)


def match_names(
    patterns: Iterable[Pattern], names: Sequence[str], effort: Effort
) -> dict[Pattern, Matches]:
    """Finds the names that each pattern selects."""
    found = {pattern: Matches([], []) for pattern in patterns}
    for batch in _batches(found):
        search, results = _Search(batch, effort), [found[pattern] for pattern in batch]
        for position, name in enumerate(names):
            matching = search(name)
            effort.visit(1 + len(matching) * (1 + name.count(";")))
            for number in matching:
                results[number].selected.append(position)
            if matching and ";" in name:
                in_every_part = set(matching).intersection(*map(search, name.split(";")))
                for number in set(matching) - in_every_part:
                    results[number].joined.append(position)
    return found


def _batches(patterns: Iterable[Pattern]) -> Iterator[list[Pattern]]:
    batch: list[Pattern] = []
    size = 0
    for pattern in patterns:
        if batch and size + pattern.size > _BATCH_SIZE:
            yield batch
            batch, size = [], 0
        batch.append(pattern)
        size += pattern.size
    if batch:
        yield batch


class _Search:
    """Tells which of some patterns a name holds, in one pass over each distinct name."""

    def __init__(self, patterns: list[Pattern], effort: Effort) -> None:
        self._effort = effort
        self._size = sum(pattern.size for pattern in patterns)
        self._known: dict[str, list[int]] = {}
        effort.spend(self._size * _COMPILING_STEPS)
        options = _options()
        options.max_mem = 64 * MIB
        self._match: Callable[[bytes], list[int]]
        if len(patterns) == 1:
            # A set needs room for its automaton, which one huge pattern may not leave.
            alone = re2.compile(patterns[0].source, options)
            self._match = lambda name: [0] if alone.search(name) else []
        else:
            together = re2.Set.SearchSet(options)
            for pattern in patterns:
                together.Add(pattern.source)
            together.Compile()
            self._match = lambda name: together.Match(name) or []

    def __call__(self, name: str) -> list[int]:
        if name not in self._known:
            self._effort.spend(len(name) * self._size)
            self._known[name] = self._match(name.encode())
        return self._known[name]
