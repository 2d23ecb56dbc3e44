"""The filters' patterns: searching names in linear time, and what upstream TAC would misread."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import re2

from tac_opt.base import MIB, InputError, shorten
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


_MAX_COUNT = 255
_NUMBER = "(?:0|[1-9][0-9]*)"
# Only for patterns that RE2 accepts.
_TOKEN = re.compile(
    rf"""\[\^?+\]?+(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]
       | (?P<escape>  \\(?:[pPx]\{{[^}}]*\}}|[pP].|x..|[0-7]{{1,3}}|.) )
       | (?P<flags>   \(\?(?:P?<[^>]*>|[-imsU]*[:)]) )
       | (?P<repeat>  (?:[*+?]|\{{{_NUMBER}(?:,{_NUMBER}?)?\}})(?P<lazy>\?)? )
       | (?P<brace>   \{{(?=[0-9]) )
       | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS = r"\[:(?:alnum|alpha|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit):\]"
_MEMBER = r"(?!\[[.=:])[^\]-]"
_POSIX_BRACKET = re.compile(rf"\[\^?+[\]-]?+(?:{_CLASS}|{_MEMBER}(?:-(?:{_MEMBER}|-))?)*+-?\]")
_ALPHABET = "".join(map(chr, range(128))) + "é"  # the last stands for all beyond ASCII


def portability_warning(pattern: str) -> str | None:
    """Names the first part of a valid pattern that upstream would misread, if there is one."""
    if not pattern:
        return "the empty pattern matches every name here, and none in upstream TAC; write '.*'"
    tokens = list(_TOKEN.finditer(pattern))
    found = map(_difference, ["", *(token[0] for token in tokens)], tokens)
    if (culprit := next(filter(None, found), None)) is None:
        return None
    return (
        f"{shorten(pattern)!r} works here, but upstream TAC's POSIX engine does not read "
        f"{shorten(culprit)} that way; use only POSIX extended syntax, with counts below 256"
    )


def _difference(previous: str, token: re.Match[str]) -> str | None:
    text, following = token[0], token.string[token.end() : token.end() + 1]
    if text == "|" and (previous in ("", "(") or following in ("", ")", "|")):
        return "an empty alternative"
    if token["brace"]:
        return "a { that starts no count"
    if token["repeat"]:
        if token["lazy"] or any(int(count) > _MAX_COUNT for count in re.findall("[0-9]+", text)):
            return text
        if previous in ("^", "$"):
            return f"a repeated {previous}"
        return None if previous.isascii() else previous + text  # it would repeat the last byte
    if text.startswith("["):
        return None if _is_portable_bracket(text) else text
    return text if token["flags"] or (token["escape"] and text[1].isalnum()) else None


def _is_portable_bracket(text: str) -> bool:
    if not (text.isascii() and _POSIX_BRACKET.fullmatch(text)):
        return False
    return "\\" not in text or _members(text) ^ _members(text.replace("\\", r"\\")) <= {"\\"}


def _members(bracket: str) -> set[str]:
    """The characters that RE2 matches with it; none if it is not valid."""
    try:
        return set(re2.findall(bracket, _ALPHABET, _options()))
    except re2.error:
        return set()
