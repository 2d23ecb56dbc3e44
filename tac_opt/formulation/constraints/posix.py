"""Finds what RE2 reads otherwise than upstream TAC.

TAC uses LLVM's engine for POSIX extended expressions. There an escaped letter is that letter, a
backslash in brackets is a backslash, and a pattern that is not valid matches nothing. Differences
that show only on names with backslashes or line breaks, or in how many bytes `.` takes, are let be.
"""

import re

import re2

from tac_opt.base import shorten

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
    options = re2.Options()
    options.log_errors = False
    try:
        return set(re2.findall(bracket, _ALPHABET, options))
    except re2.error:
        return set()
