"""The lines with which an app loads a deployed file. docs/app.md shows them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tac_opt.backends.app_code import cpp, javascript, kotlin, python, swift
from tac_opt.backends.app_code.choices import App, app_for
from tac_opt.backends.runtimes import COMPILED_MODEL, INTERPRETER, MEDIAPIPE, WEB, Runtime
from tac_opt.schemas.fleet import Ask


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
    """By language. `file` is the name under which the app ships it. A runtime whose defaults
    already do what every ask wants gets none."""
    lines = {}
    for name, (runtime, write, platform, is_for_others) in _LANGUAGES.items():
        every = [ask for ask in asks if ask.runtime == runtime.name]
        own = [ask for ask in every if platform in (None, ask.platform)]
        if followed := own or every * is_for_others:
            app = replace(app_for(file, runtime, followed, in_float32), needs_opencl=needs_opencl)
            # Left to itself, LiteRT.js takes the GPU. The others take one thread of the CPU.
            if runtime is WEB or not app.is_plain:
                lines[name] = write(app)
    return lines
