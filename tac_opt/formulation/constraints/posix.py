"""Finds what RE2 reads otherwise than upstream TAC, and spells it so that both read it alike.

TAC uses LLVM's engine for POSIX extended expressions. There an escaped letter is that letter, a
backslash in brackets is a backslash, and a pattern that is not valid matches nothing. Differences
that show only on names with backslashes or line breaks, or in how many bytes `.` takes, are let be.
"""

import re
import string
from dataclasses import dataclass, field
from functools import lru_cache

import re2

from tac_opt.base import shorten

_MAX_COUNT = 255
_LONGEST_SPELLING = 400
_NUMBER = "(?:0|[1-9][0-9]*)"
# Only for patterns that RE2 accepts.
_TOKEN = re.compile(
    rf"""(?P<quoted>  \\Q.*?(?:\\E|\Z) )
       | (?P<bracket> \[\^?+\]?+(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\] )
       | (?P<escape>  \\(?:[pPx]\{{[^}}]*\}}|[pP].|x..|[0-7]{{1,3}}|.) )
       | (?P<group>   \((?:\?(?:P?<[^>]*>|(?P<flags>[-imsU]*)[:)]))? )
       | (?P<repeat>  (?P<greedy>[*+?]|\{{{_NUMBER}(?:,{_NUMBER}?)?\}})\?? )
       | (?P<brace>   \{{(?=[0-9]) )
       | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS = r"\[:(?:alnum|alpha|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit):\]"
_MEMBER = r"(?!\[[.=:])[^\]-]"
_POSIX_BRACKET = re.compile(rf"\[\^?+[\]-]?+(?:{_CLASS}|{_MEMBER}(?:-(?:{_MEMBER}|-))?)*+-?\]")
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\(?:[pP]|x[{89a-fA-F]|[2-7][0-7]{2})")
_OTHER = "é"  # stands for every character beyond ASCII
_ALPHABET = frozenset(map(chr, range(128))) | {_OTHER}
_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "digit": string.digits,
    "space": " \t\n\f\r",
}
_REMEDIES = {
    r"\b": "write (^|[^[:alnum:]_]) before a word, and ([^[:alnum:]_]|$) after it",
    r"\B": "write [[:alnum:]_] beside the word",
}


def portability_warning(pattern: str) -> str | None:
    """What upstream would misread in a valid pattern, and what to write instead."""
    if not pattern:
        return "the empty pattern matches every name here, and none in upstream TAC; write '.*'"
    reading = _Reading(pattern)
    if not reading.differences:
        return None
    remedy = f"write {reading.spelling!r}"
    if reading.unspelled:
        general = "list the characters, and keep counts below 256"
        remedy = _REMEDIES.get(reading.unspelled[0], general)
    elif len(reading.spelling) > _LONGEST_SPELLING:
        remedy = "use only POSIX syntax, such as [[:digit:]], [[:alnum:]_] and [Aa]"
    culprit = shorten((reading.unspelled or reading.differences)[0])
    return (
        f"{shorten(pattern)!r} works here, but upstream TAC's POSIX engine does not read "
        f"{culprit} that way; {remedy}"
    )


@dataclass
class _Group:
    ignores_case: bool
    branches: list[list[str]] = field(default_factory=lambda: [[]])


class _Reading:
    """One pass over a pattern, which respells it on the way."""

    def __init__(self, pattern: str) -> None:
        self.differences: list[str] = []
        self.unspelled: list[str] = []  # the differences for which POSIX has no spelling
        self._groups = [_Group(ignores_case=False)]
        for token in _TOKEN.finditer(pattern):
            self._read(token)
        branches = self._close()
        self.spelling = "|".join(branches) if all(branches) else ".*"

    def _read(self, token: re.Match[str]) -> None:
        text, group = token[0], self._groups[-1]
        pieces = group.branches[-1]
        if token["group"]:
            self._open(text, token["flags"] or "")
        elif token["repeat"]:
            self._repeat(text, token["greedy"], pieces)
        elif token["quoted"]:
            self.differences.append(r"\Q")
            pieces += [self._atom(_literal(c)) for c in text[2:].removesuffix(r"\E")]
        elif token["brace"]:
            self.differences.append("a { that starts no count")
            pieces.append(r"\{")
        elif text == "|":
            group.branches.append([])
        elif text == ")":
            branches = self._close()
            inner = f"({'|'.join(filter(None, branches))})"
            is_optional = any(branches) and not all(branches)
            self._groups[-1].branches[-1].append(inner + "?" * is_optional)
        else:
            pieces.append(self._atom(text))

    def _open(self, text: str, flags: str) -> None:
        if text != "(":
            self.differences.append(text)
        on, _, off = flags.partition("-")
        ignores_case = "i" not in off and ("i" in on or self._groups[-1].ignores_case)
        if text.endswith(")"):
            self._groups[-1].ignores_case = ignores_case
        else:
            self._groups.append(_Group(ignores_case))

    def _close(self) -> list[str]:
        branches = ["".join(pieces) for pieces in self._groups.pop().branches]
        if len(branches) > 1 and not all(branches):
            self.differences.append("an empty alternative")
        return branches

    def _repeat(self, text: str, greedy: str, pieces: list[str]) -> None:
        if text != greedy:
            self.differences.append(text)  # being lazy does not change whether a name matches
        if any(int(count) > _MAX_COUNT for count in re.findall("[0-9]+", text)):
            self._give_up(text)
        last = pieces.pop() if pieces else ""
        if last in ("^", "$"):
            self.differences.append(f"a repeated {last}")
            last, greedy = "()" if greedy.startswith(("*", "?", "{0")) else last, ""
        elif len(last) == 1 and not last.isascii():
            self.differences.append(last + text)  # it would repeat the last byte alone
            last = f"({last})"
        elif len(last) > 1 and last[-1] in "*+?}" and last[:-1] != "\\":
            last = f"({last})"  # POSIX allows no second repeat
        pieces.append(last + greedy)

    def _atom(self, text: str) -> str:
        ignores_case = self._groups[-1].ignores_case
        if text in (r"\A", r"\z", r"\C"):
            self.differences.append(text)
            return {"A": "^", "z": "$", "C": "."}[text[1]]
        if text.startswith("["):
            is_portable = _is_portable_bracket(text)
        else:
            is_portable = not (text.startswith("\\") and text[1].isalnum())
        has_case = text.startswith("[") or text.lower() != text.upper()
        if is_portable and not (ignores_case and has_case):
            return text
        if text in _REMEDIES or _BEYOND_ASCII.search(text):
            return self._give_up(text)
        if not is_portable:
            self.differences.append(text)
        return _spell(_members("(?i)" * ignores_case + text)) or self._give_up(text)

    def _give_up(self, text: str) -> str:
        self.differences.append(text)
        self.unspelled.append(text)
        return text


def _literal(character: str) -> str:
    return "\\" + character if character in r"\.[]{}()*+?|^$" else character


@lru_cache(maxsize=1024)
def _members(atom: str) -> frozenset[str]:
    """The characters that RE2 matches with it; none if it is not valid."""
    options = re2.Options()
    options.log_errors = False
    try:
        return frozenset(re2.findall(atom, "".join(_ALPHABET), options))
    except re2.error:
        return frozenset()


def _is_portable_bracket(text: str) -> bool:
    if not (text.isascii() and _POSIX_BRACKET.fullmatch(text)):
        return False
    return "\\" not in text or _members(text) ^ _members(text.replace("\\", r"\\")) <= {"\\"}


def _spell(members: frozenset[str]) -> str | None:
    """One of some characters, for both engines. None if they cannot be typed."""
    is_negated = _OTHER in members
    rest, body = set(_ALPHABET - members if is_negated else members), ""
    if len(rest) == 1 and not is_negated and min(rest).isprintable():
        return _literal(min(rest))
    for name, characters in _CLASSES.items():
        if rest.issuperset(characters):
            rest -= {*characters, *"\v" * (name == "space")}
            body += f"[:{name}:]"
    for alphabet in (string.digits, string.ascii_uppercase, string.ascii_lowercase):
        for run in "".join(c if c in rest else " " for c in alphabet).split():
            body += f"{run[0]}-{run[-1]}" if len(run) > 2 else run
        rest -= set(alphabet)
    # Each of ], ^ and - is itself only in some places.
    body += "".join(sorted(rest - set("]^-"))).replace("\\", r"\\")
    body = "]" * ("]" in rest) + body + "^" * ("^" in rest) + "-" * ("-" in rest)
    if not body or not body.isprintable():
        return None
    return f"[{'^' * is_negated}{'-^' if body == '^-' else body}]"
