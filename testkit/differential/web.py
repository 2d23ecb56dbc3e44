"""Judges a deployed case on the real LiteRT.js, with the JavaScript that its plan prints."""

import re
from functools import partial
from pathlib import Path

from playwright.sync_api import Browser

from tac_opt.backends.web import load_failures
from testkit.differential.trial import FAILS, NOT_FOLLOWED, WRONG, Bench, Trial, difference
from testkit.litert_js import PageError, chromium, visit


def web_bench(folder: Path, **settings) -> Bench:
    bench = Bench(folder, runtime="web", gpu_precision="float32", **settings)
    bench.judge = partial(_on_the_web, bench.enter_context(chromium()))
    return bench


def _on_the_web(browser: Browser, trial: Trial) -> tuple[str, str] | None:
    if any(load_failures(trial.outcome.file.model)):
        return None
    code = trial.outcome.plan.deploy.snippets["JavaScript"]
    try:
        seen = visit(browser, code, trial.file, list(trial.calls.items()), seconds=20)
    except PageError as error:
        return FAILS, str(error).partition("\n")[0]
    if not seen.is_whole:
        errors = re.findall(r"^(?:[A-Z_\d]{3,}: (?!\[)|E\d{4} .*?\] ).+$", seen.log, re.M)
        return NOT_FOLLOWED, " | ".join([e for e in errors if not e.startswith("INFO")][:2])
    detail = difference(trial, dict(zip(trial.calls, seen.outputs, strict=True)))
    return (WRONG, detail) if detail else None
