"""Warnings about patterns, checked against the engine that upstream TAC uses."""

import ctypes
import importlib.util
import random
from pathlib import Path

import pytest

from tac_opt.base import InputError
from tac_opt.base.isolation import run_isolated
from tac_opt.formulation.constraints.patterns import match_names, portability_warning, read_pattern
from tac_opt.formulation.constraints.rules import Effort
from tests.resources import require

CULPRITS = {
    r"conv\d+": r"\d",
    r"\\\w\W": r"\w",
    r"\bconv": r"\b",
    r"\pL": r"\pL",
    r"[\d_]": r"[\d_]",
    r"[a\-c]": r"[a\-c]",
    r"[\]]": r"[\]]",
    "[[:word:]]": "[[:word:]]",
    "[é]": "[é]",
    "(?i)a1[b-d]": "(?i)",
    "(?i:a)b": "(?i:",
    "(a|b)(?P<name>c)": "(?P<name>",
    "a.*?b": "*?",
    "a{300}": "{300}",
    "^*a": "a repeated ^",
    "(a|)b": "an empty alternative",
    "(|a)b": "an empty alternative",
    "a||b": "an empty alternative",
    "a|": "an empty alternative",
    r"\Aa\z": r"\A",
    r"\Qa.b\E": r"\Q",
    r"\x41": r"\x41",
    "a{1": "a { that starts no count",
    "é+": "é+",
}
PORTABLE = [r"\\d", r"[\\d]", r"a\.b", r"[\._\-]", "[(?i)]", r"\(?i\)", "[*?]", r"\*?", "[]|]"]
PORTABLE += ["()", "a{2,3}", "a{,3}", "^(a|b)+$", "[[:digit:]]", "[^a-z-]", r"a\|", "é"]


@pytest.mark.parametrize(("pattern", "culprit"), CULPRITS.items())
def test_a_warning_names_what_upstream_misreads(pattern, culprit):
    assert f"does not read {culprit} that way" in portability_warning(pattern)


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
def test_upstreams_engine_agrees_wherever_there_is_no_warning():
    converter = importlib.util.find_spec("litert_converter")
    require(converter, "the mlir extra")
    library = str(Path(converter.origin).with_name("libLiteRTCompilerMLIR.so"))
    rng, valid = random.Random(0), {}
    names = ["".join(rng.choices("abAB1d_.-]{^ ", k=rng.randrange(5))) for _ in range(200)]
    for text in [*CULPRITS, *PORTABLE, *random_patterns(rng, 8000)]:
        try:
            valid[text] = read_pattern(text, "a test", Effort())
        except InputError:
            continue
    portable = {text: read for text, read in valid.items() if not portability_warning(text)}
    ours = match_names(portable.values(), names, Effort())
    theirs = run_isolated(llvm_matches, library, [*portable], names, seconds=120, what="LLVM")
    assert len(portable) > 500
    assert [text for text, read in portable.items() if ours[read].selected != theirs[text]] == []
