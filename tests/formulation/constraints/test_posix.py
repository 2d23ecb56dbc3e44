"""Warnings about patterns, checked against the engine that upstream TAC uses."""

import ast
import ctypes
import importlib.util
import random
from pathlib import Path

import pytest

from tac_opt.base import InputError
from tac_opt.base.isolation import run_isolated
from tac_opt.formulation.constraints.effort import Effort
from tac_opt.formulation.constraints.patterns import match_names, read_pattern
from tac_opt.formulation.constraints.posix import portability_warning
from tests.resources import require

RESPELLED = {
    r"conv\d+": "conv[[:digit:]]+",
    r"\w\W\s\D": "[[:alnum:]_][^[:alnum:]_][[:space:]][^[:digit:]]",
    r"\\\d": r"\\[[:digit:]]",
    r"[\d_]": "[[:digit:]_]",
    r"[^\w/]": "[^[:alnum:]/_]",
    r"[a\-c]": "[ac-]",
    r"[\]]": r"\]",
    "[[:word:]]": "[[:alnum:]_]",
    "(?i)a1[b-d]": "[Aa]1[B-Db-d]",
    "(?i:a)b": "([Aa])b",
    "(?:a|b)(?P<name>c)": "(a|b)(c)",
    "a.*?b": "a.*b",
    "(a|)b": "(a)?b",
    "a|": ".*",
    "": ".*",
    r"\Aa\z": "^a$",
    r"\Qa.b\E": r"a\.b",
    r"\x41": "A",
    "a{1": r"a\{1",
    "é+": "(é)+",
}
PORTABLE = [r"\\d", r"[\\d]", r"a\.b", r"[\._\-]", "[(?i)]", r"\(?i\)", "[*?]", r"\*?", "[]|]"]
PORTABLE += ["()", "a{2,3}", "a{,3}", "^(a|b)+$", "[[:digit:]]", "[^a-z-]", r"a\|", "é"]


def spelling(pattern):
    quoted = portability_warning(pattern).rpartition("; write ")[2]
    return ast.literal_eval(quoted) if quoted[0] in "'\"" and "; " not in quoted else None


@pytest.mark.parametrize(("pattern", "expected"), RESPELLED.items())
def test_a_warning_gives_a_portable_spelling(pattern, expected):
    assert spelling(pattern) == expected


@pytest.mark.parametrize(
    ("pattern", "remedy"),
    [(r"\bconv", "before a word"), (r"\pL", "list the"), ("[é]", "list the"), ("a{300}", "256")],
)
def test_what_posix_cannot_spell_gets_advice(pattern, remedy):
    assert remedy in portability_warning(pattern)


@pytest.mark.parametrize("pattern", PORTABLE)
def test_a_portable_pattern_gets_no_warning(pattern):
    assert portability_warning(pattern) is None


def llvm_matches(library, patterns, names):
    """Through the C functions behind llvm::Regex, which the converter's library exports."""
    llvm, extended, found = ctypes.CDLL(library), 1, {}
    for pattern in patterns:
        found[pattern], regex = [], ctypes.create_string_buffer(256)
        if llvm.llvm_regcomp(regex, pattern.encode(), extended) == 0:
            verdicts = (llvm.llvm_regexec(regex, name.encode(), 0, None, 0) for name in names)
            found[pattern] = [number for number, failed in enumerate(verdicts) if not failed]
            llvm.llvm_regfree(regex)
    return found


def random_patterns(rng, count):
    pieces = r"""a b A 1 _ . ^ $ * + ? | ( ) [ ] [^ - { } {2} {1,} , \d \w \W \S \. \- \] \\ \x41 \A
        \z \Q \E (?i) (?i: (?: (?-i) [:alpha:] [:word:] [. .] [a-b] (a|b) [\d-] é""".split()
    return ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(count)]


@pytest.mark.slow
def test_upstreams_engine_agrees_wherever_there_is_no_warning_and_on_every_spelling():
    converter = importlib.util.find_spec("litert_converter")
    require(converter, "the mlir extra")
    library = str(Path(converter.origin).with_name("libLiteRTCompilerMLIR.so"))
    rng, valid = random.Random(0), {}
    names = ["".join(rng.choices("abAB1d_.-]{^ ", k=rng.randrange(5))) for _ in range(200)]
    for text in [*RESPELLED, *PORTABLE, *random_patterns(rng, 8000)]:
        try:
            valid[text] = read_pattern(text, "a test", Effort())
        except InputError:
            continue
    portable = {text: spelling(text) if portability_warning(text) else text for text in valid}
    portable = {text: new for text, new in portable.items() if new is not None}
    respelled = {new: read_pattern(new, "a test", Effort()) for new in portable.values()}
    ours = match_names([*valid.values(), *respelled.values()], names, Effort())
    theirs = run_isolated(llvm_matches, library, [*respelled], names, seconds=120, what="LLVM")
    assert len(portable) > 1000
    wrong = [
        (text, new)
        for text, new in portable.items()
        if portability_warning(new)
        or not ours[valid[text]].selected == ours[respelled[new]].selected == theirs[new]
    ]
    assert wrong == []
