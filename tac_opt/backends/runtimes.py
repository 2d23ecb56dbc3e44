"""The runtimes that load a deployed file, and what each needs of it."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Runtime:
    name: str  # as `--runtime` spells it
    title: str
    takes_marks: bool = True
    takes_subgraphs: bool = True  # that marks add
    takes_variables: bool = True  # it loads variable tensors, which the app may then reset
    splits: bool = True  # if not, its accelerator takes every op or fails
    classic_gpu: bool = False  # its GPU is the classic delegate
    sets_precision: bool = True  # the app can ask its GPU for float32
    sets_threads: bool = True  # and its CPU for a number of threads
    not_run: str = ""  # why the check of a deployed file cannot ask it

    @property
    def short_title(self) -> str:
        return self.title.removeprefix("LiteRT's ")


COMPILED_MODEL = Runtime("compiled-model", "LiteRT's CompiledModel", takes_variables=False)
INTERPRETER = Runtime(
    "interpreter",
    "LiteRT's Interpreter",
    classic_gpu=True,
    not_run="no build of its GPU delegate runs here",
)
MEDIAPIPE = Runtime(
    "mediapipe",
    "MediaPipe",
    takes_subgraphs=False,
    splits=False,
    classic_gpu=True,
    sets_precision=False,
    sets_threads=False,
    not_run="tac-opt never starts it, since it sends telemetry",
)
LITERT_LM = Runtime("litert-lm", "LiteRT-LM", takes_marks=False, splits=False)
WEB = Runtime(
    "web",
    "LiteRT.js",
    takes_marks=False,
    takes_variables=False,
    splits=False,
    not_run="it needs a browser",
)
MICRO = Runtime("micro", "TFLite Micro", takes_marks=False)
RUNTIMES = {r.name: r for r in (COMPILED_MODEL, INTERPRETER, MEDIAPIPE, LITERT_LM, WEB, MICRO)}


@dataclass(frozen=True)
class Loaders:
    """Who will load the file. A plan for separate files has none, unless the user names them."""

    planned: tuple[Runtime, ...] = ()  # the plan keeps within the limits of each
    possible: tuple[Runtime, ...] = ()  # whatever these could do with the input, they still can
    allowed: frozenset[str] | None = None  # the container's `backend_constraint`: cpu, gpu, npu
    wants_npu: bool = False  # the call names it, for a runtime that otherwise goes without

    @property
    def all(self) -> tuple[Runtime, ...]:
        return (*self.planned, *self.possible)

    def unsplit(self, among: Collection[Runtime]) -> Runtime | None:
        """A planned one of those runtimes, whose accelerator must take every op or none."""
        return next((r for r in self.planned if r in among and not r.splits), None)

    @property
    def rules_out_cpu(self) -> bool:
        return self.allowed is not None and "gpu" in self.allowed and "cpu" not in self.allowed


def micro_lines(arena_size: str) -> str:
    """For TFLite Micro, in C++."""
    return (
        f"// kArenaSize: {arena_size}\n"
        "tflite::MicroInterpreter interpreter(model, resolver, arena, kArenaSize);"
    )
