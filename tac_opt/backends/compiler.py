"""The interfaces to a vendor's compiler: how it is installed and set up, and what it is asked."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from tac_opt.backends.marked_file import MarkedFile
from tac_opt.base import first_few, plural, shorten
from tac_opt.base.clock import Progress
from tac_opt.base.errors import MismatchError
from tac_opt.base.isolation import NativeError, NativeTimeoutError
from tac_opt.base.processes import Exit, run_to_end
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Model, Op, Quantization, Subgraph, Tensor
from tac_opt.runtime.dispatching import Dispatcher
from tac_opt.schemas.costs import Verdict
from tac_opt.schemas.plan import Compilation
from tac_opt.tflite.writer import write_model


class CompileError(NativeError):
    """The compiler stopped on a model, and gave no verdicts."""

    def __init__(self, reason: str, culprit: int | None = None, is_crash: bool = False) -> None:
        super().__init__(reason)
        self.culprit = culprit  # the position of the op at fault, if the compiler names it
        self.is_crash = is_crash


class Emulator(ABC):
    """Computes on this machine what one chip would."""

    name: str  # which calls it an emulation
    dispatcher: Dispatcher

    @abstractmethod
    def seconds(self, op: Op) -> float:
        """Roughly how long it takes over the op."""

    @abstractmethod
    def compile(self, model: Model, folder: Path, compiled: Path | None = None) -> Path:
        """A file for its `dispatcher`: `compiled`, which the compiler has made of the model
        already, or a new one in the folder. Raises CompileError."""


class Compiler(ABC):
    """One compiler, set up for one chip. It runs in a child process."""

    name: ClassVar[str]
    source: str  # for the cost file
    chip: str
    takes_recent_layers = False  # as `Narrower` makes them

    @abstractmethod
    def judge(self, model: Model) -> list[Verdict]:
        """A verdict on each op of a model with one subgraph. Raises CompileError if it stops."""

    @abstractmethod
    def compile_plan(
        self, file: MarkedFile, device: str, output: Path, only_divides: bool = False
    ) -> Compilation:
        """Writes the compiled model to `output`, in a folder that it may fill. Raises MismatchError
        if the partitions are not those of the `device` in the plan."""

    def emulator(self) -> Emulator | None:
        """None if it has none. Raises InputError if this machine lacks a part of it."""
        return None

    def is_slow_on(self, model: Model) -> bool:
        """Whether a check should ask only for its division of the model."""
        return False

    def model_failure(self, model: Model) -> str | None:
        """Why it takes no op at all of the model, if something in it rules that out."""
        return None

    def check(self) -> None:
        """Tells a broken compiler from a hard model, by an op that every chip runs."""
        x, y = (Tensor(name, "int8", (1, 8, 8, 8), Quantization.of(0.1)) for name in "xy")
        try:
            self.judge(Model([Subgraph("main", [Op("RELU", (x,), (y,))], [x], [y])]))
        except CompileError as error:
            raise NativeError(
                f"{self.name} fails even on a model of one op for {self.chip}: {error}"
            ) from None

    def check_division(
        self, stays: list[str], left: list[str], planned: int, partitions: int
    ) -> None:
        """`stays` and `left` name the ops outside the NPU, by the plan and by the compiler."""
        differences = {
            "refuses": Counter(left) - Counter(stays),
            "takes or drops": Counter(stays) - Counter(left),
        }
        faults = []
        for verb, names in differences.items():
            if listed := [repr(shorten(name)) for name in names]:
                faults.append(f"it {verb} {plural(names.total(), 'op')} ({first_few(listed, 3)})")
        if partitions != planned:
            faults.append(f"it makes {plural(partitions, 'partition')}, not {planned}")
        if faults:
            raise MismatchError(f"{self.name} does not follow the plan: {', and '.join(faults)}")

    def run(
        self, command: Sequence[str], folder: Path, seconds: float, env: Mapping[str, str] = {}
    ) -> Exit:
        """It ends with this process, and its children end with it."""
        try:
            done = run_to_end(command, min(seconds, 1e6), cwd=folder, env={**os.environ, **env})
        except OSError as error:
            raise NativeError(f"cannot start {self.name}, {command[0]}: {error.strerror}") from None
        if done.exceeded:
            raise NativeTimeoutError(
                f"{self.name} did not finish in {seconds:g} s; raise --op-time-limit"
            )
        return done


def save_numbered(model: Model, path: Path) -> None:
    """Names each result `tN` after its op's position: logs cite names, and stored ones repeat."""
    graph = model.subgraphs[0]
    made = {op.outputs[0]: position for position, op in enumerate(graph.ops) if op.outputs}
    used = [*graph.inputs, *(t for op in graph.ops for t in op.tensors), *graph.outputs]
    others = dict.fromkeys(tensor for tensor in used if tensor not in made)
    numbers = made | {tensor: number for number, tensor in enumerate(others, len(graph.ops))}
    new: dict[Tensor, Tensor] = {t: replace(t, name=f"t{number}") for t, number in numbers.items()}
    bare = Model([Subgraph("main", graph.ops, graph.inputs, graph.outputs)])
    (main,) = bare.with_tensors(new).subgraphs
    with path.open("wb") as file:
        write_model(replace(model, subgraphs=[main, *model.subgraphs[1:]], signatures=[]), file)


class Dialog(NamedTuple):
    """The terminal, as an installation uses it."""

    say: Callable[[str], None]
    warn: Callable[[str], None]
    steps: Callable[[], AbstractContextManager[Progress]]
    # Given a way to fetch a licence's full text, it returns only if the user accepts.
    accept: Callable[[Callable[[Progress], str]], None]


class Toolchain(ABC):
    """How a vendor's compiler is installed, found and set up for a chip."""

    name: str  # as `tac-opt toolchain` and the flag of `tac-opt measure` spell it
    maker: str  # with which the `source` of its cost files begins
    gives_times = False

    def compiles_for(self, device: Hardware) -> bool:
        """Its backend may also steer the devices of other makers."""
        return True

    @abstractmethod
    def compiler(self, chip: str | None, seconds: float, flag: str, **options: float) -> Compiler:
        """Raises InputError if this machine lacks it. `flag` is the one that needs it."""

    @abstractmethod
    def state(self) -> str:
        """Whether it is installed, and if not, how to do that."""

    @abstractmethod
    def install(self, dialog: Dialog, sdk: str | None) -> None:
        """`sdk` is the user's own copy of the vendor's libraries."""
