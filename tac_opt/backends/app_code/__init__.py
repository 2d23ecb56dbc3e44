"""The lines with which an app loads a deployed file. docs/reference/app.md shows them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tac_opt.backends.app_code import cpp, javascript, kotlin, python, swift
from tac_opt.backends.app_code.choices import App, app_for
from tac_opt.backends.runtimes import COMPILED_MODEL, INTERPRETER, MEDIAPIPE, WEB, Runtime
from tac_opt.schemas.fleet import Ask
from tac_opt.schemas.settings import LANGUAGES


class _Language(NamedTuple):
    runtime: Runtime
    write: Callable[[App], str]
    platform: str | None = None  # whose asks it follows; None for all
    is_for_others: bool = True  # where no ask has that platform, it follows all of them


_LANGUAGES = {
    "Kotlin": _Language(COMPILED_MODEL, kotlin.compiled_model, "android", False),
    "C++": _Language(COMPILED_MODEL, cpp.compiled_model),
    "Python": _Language(COMPILED_MODEL, python.compiled_model, "linux"),
    "Kotlin (Interpreter)": _Language(INTERPRETER, kotlin.interpreter, "android", False),
    "Swift": _Language(INTERPRETER, swift.interpreter, "ios"),
    "Python (Interpreter)": _Language(INTERPRETER, python.interpreter, "linux", False),
    "Kotlin (MediaPipe)": _Language(MEDIAPIPE, kotlin.mediapipe, "android", False),
    "Swift (MediaPipe)": _Language(MEDIAPIPE, swift.mediapipe, "ios"),
    "JavaScript": _Language(WEB, javascript.web),
}


def app_lines(
    file: str, asks: Sequence[Ask], in_float32: bool, needs_opencl: bool = False
) -> dict[str, str]:
    """By language. `file` is the name under which the app ships it."""
    lines = {}
    for name, (runtime, write, platform, is_for_others) in _LANGUAGES.items():
        every = [ask for ask in asks if ask.runtime == runtime.name]
        own = [ask for ask in every if platform in (None, ask.platform)]
        if followed := own or every * is_for_others:
            app = replace(app_for(file, runtime, followed, in_float32), needs_opencl=needs_opencl)
            lines[name] = write(app)
    return lines


def chosen_language(
    written: Collection[str], flag: str | None, platforms: Sequence[str]
) -> str | None:
    """Of the keys of a file's lines: the one that `--language` names, or else the first for the
    first platform. A bare language stands for any of its runtimes."""
    if flag is None:
        own = (n for n in written if n in _LANGUAGES and _LANGUAGES[n].platform in platforms[:1])
        return next(own, None) or next(iter(written), None)
    return next((name for name in written if name.startswith(LANGUAGES[flag])), None)


def runtime_of(language: str | None) -> str | None:
    return _LANGUAGES[language].runtime.name if language in _LANGUAGES else None
