"""How a backend's compiler is installed, found and set up for a chip."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from tac_opt.backends.compiler import Compiler
from tac_opt.base.clock import Progress
from tac_opt.hardwares.hardware import Hardware


class Dialog(NamedTuple):
    """The terminal, as an installation uses it."""

    say: Callable[[str], None]
    warn: Callable[[str], None]
    steps: Callable[[], AbstractContextManager[Progress]]
    # Given a way to fetch a licence's full text, it returns only if the user accepts.
    accept: Callable[[Callable[[Progress], str]], None]


class Toolchain(ABC):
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
